"""A tensor model as each frontend hands it to the compiler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.conditions import Term
from tvm_stack.artifact.manifest import Source
from tvm_stack.artifact.tensors import Dimension, IndexRange, TensorSpec, ValueCheck

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class TensorSource:
    """`module` has one Relax function, `main(*inputs) -> tuple of outputs`: a single dataflow block.

    Weights are constants in it. Each dimension is one symbolic variable of the same name.
    """

    name: str
    source: Source
    model_type: str
    module: tvm.IRModule
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    dimensions: tuple[Dimension, ...]
    reference: Callable[[Tensors], Tensors]  # what the source's own framework computes
    examples: tuple[Tensors, ...] = ()  # the user's own inputs, of which an artifact may hold nothing
    made_up: tuple[Tensors, ...] = ()  # valid inputs, where random ones would not be
    folder: Path | None = None  # where a tokenizer and a sentence encoder's settings may lie
    conditions: tuple[Term, ...] = ()
    indices: tuple[IndexRange, ...] = ()
    checks: tuple[ValueCheck, ...] = ()  # the tensor that each is about follows the outputs in the result
    rounds_to_half: bool = False  # the reference computes in 16-bit floats
    output_dtypes: tuple[str, ...] = ()  # if not the graph's own: it takes and gives bf16 as f32
