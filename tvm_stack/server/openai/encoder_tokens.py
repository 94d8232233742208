"""/tokenize and /detokenize for a sentence encoder or a reranker, in the shapes of a language model's."""

from array import array

from tvm_stack.engine.tensor.encoder import Encoder
from tvm_stack.errors import RequestError
from tvm_stack.server.openai.tokens import DetokenizeBody, TokenizeBody
from tvm_stack.server.pieces import Later
from tvm_stack.server.responses import Json

_BATCH = 1024  # tokens that are written at once


def tokenize(encoder: Encoder, body: TokenizeBody) -> Json:
    """With special tokens, an encoder's ids are those that it embeds: any default prompt is among them."""
    if body.messages is not None or (body.prompt is None) == (body.content is None):
        raise RequestError("This model reads no messages. Give exactly one of prompt and content.", "prompt")
    special = body.add_special if body.add_special_tokens is None else body.add_special_tokens
    framed = body.prompt is not None if special is None else special
    ids = array("i", encoder.text.tokenize(body.prompt or body.content or "", framed))
    tokens = ({"id": token, "piece": encoder.text.piece(token)} for token in ids) if body.with_pieces else ids
    return {"tokens": Later(tokens, _BATCH), "count": len(ids), "max_model_len": encoder.max_tokens}


def detokenize(encoder: Encoder, body: DetokenizeBody) -> Json:
    return dict.fromkeys(("prompt", "content"), encoder.text.detokenize(body.tokens))
