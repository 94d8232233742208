"""Clients that ask a tensor model's server for as much as its limits allow, and for ten times that."""

import gzip
import json
import math
import random
from typing import Any, Literal

from benchmarks.loads import WORDS, Load
from tvm_stack.server.openai.embeddings import MAX_INPUTS
from tvm_stack.server.parsing import MAX_BODY_BYTES, MAX_VALUES
from tvm_stack.server.settings import MAX_BODY

Metadata = dict[str, Any]  # what GET /v2/models/NAME gives
Manner = Literal["reads", "unread", "hangs up", "stalls"]

_EMBEDDINGS = "/v1/embeddings"
_SIZE = 64  # of a dynamic axis that is not the first, where the model is no encoder


def small_request(metadata: Metadata, context: int | None) -> Load:
    """`context` is an encoder's max_model_len, and None for any other model."""
    return Load("", _EMBEDDINGS, b'{"input": "Hello"}') if context else _infer(metadata, "", 1, _SIZE)


def tensor_loads(metadata: Metadata, context: int | None, scale: int) -> list[Load]:
    """At a `scale` of 1 each is within the stated limits. It multiplies a request's size or its clients."""
    size, most = context or _SIZE, MAX_BODY - 2**12

    def infer(name: str, body: int, clients: int = 4, manner: Manner = "reads", **form: Any) -> Load:
        """With as many rows as `body` bytes hold."""
        row = len(_infer(metadata, "", 2, size, **form).body) - len(
            _infer(metadata, "", 1, size, **form).body
        )
        load = _infer(metadata, name, max(body // max(row, 1) - 1, 1), size, **form)
        return load._replace(clients=clients, manner=manner)

    beyond = most * min(scale, 2)  # any excess is refused by its header, and more would only fill the client
    least = min(metadata["outputs"], key=lambda output: len(output["shape"]))["name"]
    bomb = infer("Compressed tensors", most, 20 * scale, only=least)
    structure = b'{"inputs":[%b{}]}' % (b'{"name":""},' * (most // 12))
    return [
        *(_text_loads(context, scale) if context else ()),
        infer("The largest JSON", beyond, only=least),
        infer("Large JSON", most // 6, 12 * scale, only=least),
        infer("The same, hanging up", most // 6, 12 * scale, "hangs up", only=least),
        infer("Nested JSON", most // 6, 12 * scale, only=least, nested=True),
        infer("The largest binary", beyond, only=least, binary=True),
        infer("JSON outputs", 2**17, 4 * scale),
        infer("JSON outputs, unread", 2**17, 40 * scale, "unread"),
        infer("Binary outputs", 2**19, 4 * scale, binary=True),
        infer("Binary outputs, unread", 2**19, 40 * scale, "unread", binary=True),
        infer("Single rows, unread", 0, 400 * scale, "unread"),
        infer("Stalled uploads", most, 60 * scale, "stalls", binary=True),
        bomb._replace(body=gzip.compress(bomb.body, 1), headers="Content-Encoding: gzip\r\n"),
        Load("Many objects", bomb.path, structure, 4 * scale),
    ]


def _text_loads(context: int, scale: int) -> list[Load]:
    chance, most, count = random.Random(scale), MAX_BODY_BYTES - 2**14, MAX_INPUTS * scale

    def load(name: str, texts: object, clients: int = 4, manner: Manner = "reads", **fields: object) -> Load:
        body = json.dumps({"input": texts} | fields, separators=(",", ":"), ensure_ascii=False).encode()
        return Load(name, _EMBEDDINGS, body, clients, manner)

    def text(size: int) -> str:
        return (" ".join(chance.choices(WORDS, k=5000)) * (size // 20_000 + 1))[:size]

    long = [text(most // MAX_INPUTS)] * count
    return [
        load("Many long texts", long, truncate=True),
        load("The same, cut short", long, truncate_prompt_tokens=8),
        load("The same, hanging up", long, 8, "hangs up", truncate=True),
        load("One huge text", f"\U0001f642{text(most * scale)}", 60, truncate=True),
        load("Many short texts", ["a"] * MAX_INPUTS, 400 * scale),
        load("The same, unread", ["a"] * MAX_INPUTS, 60 * scale, "unread"),
        load("Full contexts", text(8 * context), 400 * scale, truncate=True),
        load("Many token ids", [[1] * (MAX_VALUES // MAX_INPUTS - 1)] * count, truncate=True),
    ]


def _infer(
    metadata: Metadata,
    name: str,
    rows: int,
    size: int,
    only: str | None = None,
    binary: bool = False,
    nested: bool = False,
) -> Load:
    """Tensors of zeros. `only` names the one output to ask for."""
    inputs, tail = [], 0
    for tensor in metadata["inputs"]:
        shape = [n if n >= 0 else size if axis else rows for axis, n in enumerate(tensor["shape"])]
        datatype = tensor["datatype"]
        if binary:
            tail += (count := math.prod(shape) * int("".join(filter(str.isdigit, datatype)) or 8) // 8)
            values = b'"parameters":{"binary_data_size":%d}' % count
        else:
            values = b"false" if datatype == "BOOL" else b"0"
            for length in shape[::-1] if nested else [math.prod(shape)]:
                values = b"[%b%b]" % ((values + b",") * (length - 1), values)
            values = b'"data":' + values
        inputs.append(b"%b,%b}" % (json.dumps(tensor | {"shape": shape}).encode()[:-1], values))
    rest = {"outputs": [{"name": only}] if only else None, "parameters": {"binary_data_output": binary}}
    head = b'{"inputs":[%b],%b' % (b",".join(inputs), json.dumps(rest).encode()[1:])
    headers = f"Inference-Header-Content-Length: {len(head)}\r\n" if binary else ""
    return Load(name, f"/v2/models/{metadata['name']}/infer", head + bytes(tail), headers=headers)
