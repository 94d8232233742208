"""The bodies of OpenAI's /v1/embeddings."""

import base64
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.tensor.encoder import Encoder, Ids
from tvm_stack.engine.tensor.encoder_text import SEND_TEXT
from tvm_stack.errors import RequestError
from tvm_stack.server.kserve.protocol import Answer
from tvm_stack.server.parsing import Fields, Neutral
from tvm_stack.server.pieces import Later, pieces_of

MAX_INPUTS = 2048  # as at OpenAI


class TruncatingBody(Fields, kw_only=True):
    idle: ClassVar[frozenset[str]] = frozenset({"user", "priority", "request_id"})

    truncate: bool = False
    truncate_prompt_tokens: int | None = None  # -1 stands for the model's limit
    truncation_side: Literal["left", "right"] | None = None
    truncation_direction: Literal["left", "Left", "right", "Right"] | None = None

    def cut(self, most: int) -> tuple[int | None, bool | None]:
        """The tokens that a text is cut to, and whether it keeps its end. None leaves that to the model."""
        keep = self.truncate_prompt_tokens
        if keep == -1 or (keep is None and self.truncate):
            keep = most
        if keep is not None and not 1 <= keep <= most:
            message = f"truncate_prompt_tokens must be -1, or from 1 to {most}, but is {keep}."
            raise RequestError(message, "truncate_prompt_tokens")
        sides = {side.lower() for side in (self.truncation_side, self.truncation_direction) if side}
        if len(sides) > 1:
            raise RequestError(
                "truncation_side and truncation_direction differ. Give one.", "truncation_side"
            )
        return keep, "left" in sides if sides else None


class EmbeddingBody(TruncatingBody, kw_only=True):
    # These fields are from vLLM, llama.cpp, Text Embeddings Inference and hosted services.
    neutral: ClassVar[Neutral] = {
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
        **dict.fromkeys(("input_type", "task", "instruction", "chat_template"), ()),
        **dict.fromkeys(("pooling_type", "embd_normalize"), ()),
        "output_dtype": ("float",),
        "use_activation": (True,),
    }

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None


def tokenize(body: EmbeddingBody, encoder: Encoder, proceed: Callable[[], None]) -> list[Ids]:
    """Checks all of the request. `proceed` may raise to stop the work."""
    single = isinstance(body.input, str) or (body.input and isinstance(body.input[0], int))
    texts = [body.input] if single else body.input
    if not 1 <= len(texts) <= MAX_INPUTS:
        raise RequestError(f"input has {len(texts)} texts, but must have 1 to {MAX_INPUTS}.", "input")
    if not encoder.text.is_recognizable and any(isinstance(text, list) for text in texts):
        raise RequestError(
            "input has token ids, but this model has no special tokens that would tell its own ids from "
            f"another tokenizer's. {SEND_TEXT}",
            "input",
        )
    encoder.width(body.dimensions)
    if body.normalize not in (None, normalizes := encoder.normalizes(body.dimensions)):
        does = "normalizes" if normalizes else "does not normalize"
        raise RequestError(f"The model {does} its embeddings. Leave out normalize.", "normalize")
    rows = []
    for ids in encoder.tokenize(texts, "input", *body.cut(encoder.max_tokens), body.prompt_name):
        proceed()
        rows.append(ids)
    return rows


def write_response(model: str, encoding_format: str, vectors: NDArray[np.float32], tokens: int) -> Answer:
    def encoded(vector: NDArray[np.float32]) -> object:
        if encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    data = ({"object": "embedding", "index": i, "embedding": encoded(row)} for i, row in enumerate(vectors))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    body = {"object": "list", "data": Later(data, 1), "model": model, "usage": usage}
    return Answer(pieces_of(body), {"content-type": "application/json"})
