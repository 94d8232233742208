"""The memory that a tensor model's step takes, from the shapes of its inputs."""

import ast
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

from tvm_stack.artifact.conditions import Term, evaluate
from tvm_stack.artifact.entry_points import PACKED_TOKENS
from tvm_stack.artifact.tensors import TensorInfo

Shapes = tuple[tuple[int, ...], ...]  # of the inputs in the model's order, and then of any `packed_inputs`
Buffers = Sequence[tuple[int, int | str | Term]]

# A library that records no buffers is taken to need so many times its inputs and outputs. BERT needs 10.
_UNRECORDED_SCRATCH = 16
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}


class StepMemory:
    def __init__(
        self, info: TensorInfo, buffers: Buffers = (), room: float = math.inf, packed_buffers: Buffers = ()
    ) -> None:
        """The buffers are the library's. `room` is the bytes that the budget leaves beside the weights."""
        self.room = room
        self._info, self._buffers, self._packed_buffers = info, buffers, packed_buffers
        names = {size for spec in info.inputs for size in spec.shape if isinstance(size, str)}
        self._outputs = [[_formula(size, names) for size in spec.shape] for spec in info.outputs]
        self.step_bytes = lru_cache(1024)(self._step_bytes)

    def input_bytes(self, shapes: Shapes) -> int:
        pairs = zip(self._info.inputs, shapes, strict=True)
        return sum(math.prod(shape) * np.dtype(spec.dtype).itemsize for spec, shape in pairs)

    def output_bytes(self, shapes: Shapes) -> list[int]:
        """A size that has no formula is taken to be the largest dimension."""
        sizes = self._sizes(shapes)
        largest = max(sizes.values(), default=1)
        return [
            math.prod(largest if term is None else max(evaluate(term, sizes), 0) for term in terms)
            * np.dtype(spec.dtype).itemsize
            for spec, terms in zip(self._info.outputs, self._outputs, strict=True)
        ]

    def _step_bytes(self, shapes: Shapes) -> int:
        """The device's buffers, and the inputs and outputs on their way there and back."""
        shapes, packing = shapes[: len(self._info.inputs)], shapes[len(self._info.inputs) :]
        sizes, ends = self._sizes(shapes), self.input_bytes(shapes) + sum(self.output_bytes(shapes))
        buffers = self._packed_buffers if packing else self._buffers
        sizes = {**sizes, PACKED_TOKENS: packing[0][0]} if packing else sizes
        scratch = sum(count * max(evaluate(size, sizes), 0) for count, size in buffers)
        return 2 * ends + (scratch if buffers else _UNRECORDED_SCRATCH * ends)

    def _sizes(self, shapes: Shapes) -> Mapping[str, int]:
        return {
            name: size
            for spec, shape in zip(self._info.inputs, shapes, strict=True)
            for name, size in zip(spec.shape, shape, strict=True)
            if isinstance(name, str)
        }


def _formula(size: int | str, names: set[str]) -> int | str | Term | None:
    """An output's size, which the manifest holds as text."""

    def term(node: ast.expr) -> int | str | Term:
        match node:
            case ast.Name(name) if name in names:
                return name
            case ast.BinOp(left, operator, right):
                return Term(_OPERATORS[type(operator)], term(left), term(right))
            case ast.Call(ast.Name("min" | "max" as function), [left, right]):
                return Term(function, term(left), term(right))
        return int(ast.unparse(node))

    try:
        return size if isinstance(size, int) or size in names else term(ast.parse(size, mode="eval").body)
    except (SyntaxError, ValueError, KeyError, RecursionError):
        return None
