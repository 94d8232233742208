"""What a tensor model takes and gives."""

from typing import Any, Literal

import msgspec

from tvm_stack.artifact.classifier import ClassifierInfo
from tvm_stack.artifact.conditions import Term, names_in
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE
from tvm_stack.formats import Count

DENSE_FILE = "pooler.safetensors"
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len", "weightedmean", "last")


class TensorSpec(msgspec.Struct, frozen=True):
    name: str
    dtype: str  # as NumPy names it
    shape: tuple[Count | str, ...]  # a dimension's name; in an output also a formula of them, or "?"


class Dimension(msgspec.Struct, frozen=True, omit_defaults=True):
    """A size that each run chooses. Axes that share its name must agree."""

    name: str
    least: Count = 1
    most: int | None = None


class ValueCheck(msgspec.Struct, frozen=True):
    """Values that the graph computes, such as indices, and the range outside which its source fails."""

    problem: str  # the start of the error, such as "Gather in layer.0 got the index"
    least: int | str | Term
    most: int | str | Term
    flags: bool = False  # the values only say whether there is a fault, so `problem` is the whole error


class IndexRange(msgspec.Struct, frozen=True):
    """An input whose values select rows of a table, and so must lie from `least` to `most`."""

    input: str
    least: int
    most: int


class ChatFraming(msgspec.Struct, frozen=True):
    """A text goes through the artifact's chat template as a user's message, and a prompt as the system's.

    A pair has the roles query and document.
    """

    structured: bool  # a message's content is a list of parts, and not a string
    variables: dict[str, Any]


class PairScoring(msgspec.Struct, frozen=True):
    """A reranker reads a query and a document as one text, whose embedding is one number: the score."""

    activation: Literal["identity", "sigmoid", "tanh"]
    typed: bool = False  # token_type_ids are the tokenizer's own for a pair, and not all 0


class EncoderInfo(msgspec.Struct, frozen=True):
    """How text becomes an embedding: the artifact's tokenizer.json, the model, and then pooling."""

    output: str  # [batch, tokens, width], or [batch, width] where `pooling` is "none"
    pooling: str  # POOLING_MODES joined by +, whose vectors are concatenated; none; or "" if it is not stated
    normalize: bool
    max_tokens: int
    pad_id: int = 0
    lower_case: bool = False
    prefix: str = ""  # the checkpoint's default prompt, put before each text
    dense: tuple[str, ...] = ()  # tanh or identity for each layer N after pooling; N.weight is in DENSE_FILE
    dimensions: int | None = None  # by default only so many numbers are kept, after normalizing
    unpooled: Count = 0  # tokens at the start, which belong to the prompt and are left out of the pooling
    keeps_end: bool = False  # a text that must be cut loses its start
    chat: ChatFraming | None = None
    prompts: dict[str, str] = {}  # that a request may name in the place of `prefix`
    pairs: PairScoring | None = None  # with this it is a reranker, and gives no embeddings

    @property
    def files(self) -> list[str]:
        needed = {TOKENIZER_FILE: True, DENSE_FILE: self.dense, CHAT_TEMPLATE_FILE: self.chat}
        return [name for name in needed if needed[name]]


class TensorInfo(msgspec.Struct, frozen=True):
    model_type: str  # onnx, pytorch, or Transformers' name for it
    parameters: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    dimensions: tuple[Dimension, ...] = ()
    batched: bool = False  # all tensors share a dynamic first axis, whose rows do not affect each other
    indices: tuple[IndexRange, ...] = ()
    encoder: EncoderInfo | None = None
    conditions: tuple[Term, ...] = ()  # on the dimensions, beyond their ranges
    checks: tuple[ValueCheck, ...] = ()  # for each, `main` gives one more result after the outputs
    classifier: ClassifierInfo | None = None

    def dimension(self, name: str) -> Dimension:
        return next((found for found in self.dimensions if found.name == name), Dimension(name))

    @property
    def most_rows(self) -> int | None:
        """How many rows of different requests may share a step. None is any number."""
        if not self.batched:
            return 1
        batch = str(self.inputs[0].shape[0])
        tied = any(batch in names_in(condition) for condition in self.conditions)  # a sum might break it
        return 1 if tied else self.dimension(batch).most
