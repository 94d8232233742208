"""The bodies of OpenAI's /v1/embeddings."""

import base64
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from tvm_stack.engine.encoder import Encoder, Tokens
from tvm_stack.errors import RequestError
from tvm_stack.server.parsing import Fields, Neutral
from tvm_stack.server.responses import json_response

MAX_INPUTS = 2048  # as at OpenAI


class EmbeddingBody(Fields, kw_only=True):
    # From vLLM and Text Embeddings Inference.
    neutral: ClassVar[Neutral] = {
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
        "prompt_name": (),
        "truncation_direction": ("right", "Right"),
        "truncation_side": ("right",),
    }

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = None  # -1 stands for the model's limit


def tokenize(body: EmbeddingBody, encoder: Encoder) -> list[Tokens]:
    """Checks all of the request."""
    single = isinstance(body.input, str) or (body.input and isinstance(body.input[0], int))
    texts = [body.input] if single else body.input
    if not 1 <= len(texts) <= MAX_INPUTS:
        raise RequestError(f"input has {len(texts)} texts, but must have 1 to {MAX_INPUTS}.", "input")
    encoder.check_dimensions(body.dimensions)
    if body.normalize not in (None, encoder.normalizes):
        does = "normalizes" if encoder.normalizes else "does not normalize"
        raise RequestError(f"The model {does} its embeddings. Leave out normalize.", "normalize")
    keep = body.truncate_prompt_tokens
    if keep == -1 or (keep is None and body.truncate):
        keep = encoder.max_tokens
    if keep is not None and not 1 <= keep <= encoder.max_tokens:
        message = f"truncate_prompt_tokens must be -1, or from 1 to {encoder.max_tokens}, but is {keep}."
        raise RequestError(message, "truncate_prompt_tokens")
    return encoder.tokenize(texts, "input", keep)


def write_response(model: str, encoding_format: str, vectors: NDArray[np.float32], tokens: int) -> Response:
    if encoding_format == "base64":
        encoded = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    else:
        encoded = vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(encoded)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": data, "model": model, "usage": usage})
