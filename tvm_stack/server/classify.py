"""The bodies of /classify, whose answer has vLLM's shape and the likeliest labels."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.chat.attachments import Attachment, detached
from tvm_stack.engine.media.limits import MediaLimits, over_limit
from tvm_stack.engine.media.picture_files import opened
from tvm_stack.engine.tensor.classifier import TOP_K, Classifier, check_top_k
from tvm_stack.errors import RequestError
from tvm_stack.server.kserve.protocol import Answer
from tvm_stack.server.parsing import Fields, Neutral, parse
from tvm_stack.server.pieces import Later, pieces_of


class ClassifyBody(Fields, kw_only=True):
    neutral: ClassVar[Neutral] = {"use_activation": (True,), "activation": (True,)}
    idle: ClassVar[frozenset[str]] = frozenset({"user", "priority", "request_id"})

    input: str | list[str] | None = None  # data URLs
    messages: list[dict[str, Any]] | None = None  # as vLLM takes a picture
    top_k: int = TOP_K


class Question(NamedTuple):
    model: str
    files: list[tuple[bytes, str]]  # each with its field
    top_k: int


def read_request(data: bytes, content_type: str, query: Mapping[str, str], limits: MediaLimits) -> Question:
    """A body is JSON, or else one picture's file. No picture is decoded yet."""
    if "json" not in content_type.lower() and not data[:256].lstrip().startswith(b"{"):
        count = query.get("top_k", str(TOP_K))
        body = ClassifyBody(model=query.get("model", ""))
        top_k: Any = int(count) if count.isascii() and count.isdigit() and len(count) < 10 else count
        attachments = [Attachment("image", data, "The body")]
    else:
        body = parse(data, ClassifyBody)
        attachments, top_k = _attachments(body, limits), body.top_k
    check_top_k(top_k)
    if len(attachments) > limits.max_images:
        raise over_limit(f"input has {len(attachments)} pictures", "max_images", limits.max_images, "input")
    files = [(each.content(limits), each.field) for each in attachments]
    for content, field in files:
        opened(content, limits, field)
    return Question(body.model, files, top_k)


def write_response(
    model: str, classifier: Classifier, rows: Sequence[NDArray[np.float64]], top_k: int
) -> Answer:
    def entry(index: int, row: NDArray[np.float64]) -> dict[str, Any]:
        top = [label._asdict() for label in classifier.likeliest(row, top_k)]
        return {
            "index": index,
            "label": top[0]["label"],
            "top": top,
            "probs": row.tolist(),
            "num_classes": len(row),
        }

    data = (entry(index, row) for index, row in enumerate(rows))
    body = {"object": "list", "model": model, "data": Later(data, 1)}
    return Answer(pieces_of(body), {"content-type": "application/json"})


def _attachments(body: ClassifyBody, limits: MediaLimits) -> list[Attachment]:
    if body.input and body.messages is None:
        if isinstance(body.input, str):
            return [Attachment("image", body.input, "input", is_url=True)]
        return [Attachment("image", url, f"input[{i}]", is_url=True) for i, url in enumerate(body.input)]
    if body.messages and body.input is None:
        _, found = detached(body.messages, limits)
        contents = [message.get("content") for message in body.messages]
        parts = sum(len(content) if isinstance(content, list) else 1 for content in contents)
        if len(found) == parts > 0 and all(each.modality == "image" for each in found):
            return found
        raise RequestError("An image classifier reads only pictures. Give only image_url parts.", "messages")
    raise RequestError("Give one of input, which has a data URL or a list of them, and messages.", "input")
