"""What a tensor model takes and gives."""

import msgspec

from tvm_stack.artifact.conditions import Term, names_in
from tvm_stack.artifact.text import TOKENIZER_FILE
from tvm_stack.artifact.weights import Count

DENSE_FILE = "pooler.safetensors"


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


class EncoderInfo(msgspec.Struct, frozen=True):
    """How text becomes an embedding: the artifact's tokenizer.json, the model, and then pooling."""

    output: str  # [batch, tokens, width], or [batch, width] where `pooling` is "none"
    pooling: str  # mean, cls, max, last or none
    normalize: bool
    max_tokens: int
    pad_id: int = 0
    lower_case: bool = False
    prefix: str = ""  # the checkpoint's default prompt, put before each text
    dense: tuple[str, ...] = ()  # tanh or identity for each layer N after pooling; N.weight is in DENSE_FILE

    @property
    def files(self) -> list[str]:
        return [TOKENIZER_FILE, DENSE_FILE] if self.dense else [TOKENIZER_FILE]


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
