"""Rounding each matrix to suit a text.

The graph runs on two copies of the text at once. The first half of every activation's rows goes through the
source's weights, and the second through the rounded ones. So each matrix is rounded for the inputs that
it will really get. One that ends a block is also fitted to the source's outputs, and so makes up for part of
the error before it.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.weights import Weight
from tvm_stack.errors import BuildError
from tvm_stack.formats import dequantize, quantize
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.decoder.to_relax import vocabulary_names
from tvm_stack.ir.calls import OpCall, module_calls
from tvm_stack.ops import Embed, GroupedLinear, Linear, TopK
from tvm_stack.quant import products
from tvm_stack.quant.calibration_runner import SequenceRunner, epilogue
from tvm_stack.quant.feedback import round_with_feedback
from tvm_stack.quant.interpreter import Array
from tvm_stack.quant.passthrough import KeptValues
from tvm_stack.quant.store import Shifted, held_by_format

_CHUNK = 1024  # tokens in one matmul
_OUTLIER = 2  # a token whose output is over this many times the median counts as if it were not

Sink = Callable[[Weight, list[list[NDArray[Any]]]], None]  # its arrays, in runs of rows
# Rounds a matrix for its inputs and for what its outputs lack, and gives its new values.
_Fit = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], Array]


class InputOverflowError(BuildError):
    pass


def calibrated_weights(mod: tvm.IRModule, source: SourceModel, kept: KeptValues) -> list[Weight]:
    """The rounded weights that exactly one matmul reads, except the vocabulary's."""
    calls, vocabulary = module_calls(mod), vocabulary_names(source)
    uses = collections.Counter(call.weight for call in calls)
    return [
        weight
        for call in calls
        if isinstance(call.op, Linear | GroupedLinear) and (weight := call.weight) and uses[weight] == 1
        if weight.format.quantized and not kept.is_exact(weight) and weight.parts[0].source not in vocabulary
    ]


def matrix_names(mod: tvm.IRModule) -> tuple[str, ...]:
    """All the names that `calibrate` could return."""
    names = []
    for call in module_calls(mod):
        if call.weight and isinstance(call.op, GroupedLinear):
            names += [f"{call.weight.name}[{index}]" for index in range(call.op.experts)]
        elif call.weight and isinstance(call.op, Linear):
            names.append(call.weight.name)
    return tuple(names)


def calibrate(
    mod: tvm.IRModule,
    source: SourceModel,
    kept: KeptValues,
    weights: Sequence[Weight],
    sequences: NDArray[np.int32],
    sink: Sink,
) -> tuple[str, ...]:
    """Gives `sink` each weight's arrays in turn. Returns the matrices and experts that got no input."""
    calibrator = _Calibrator(source, kept, weights, sink)
    encoded = source.encoded(sequences)
    twice = None if encoded is None else np.concatenate([encoded, encoded])
    calibrator.run(mod, np.concatenate([sequences, sequences]), twice)
    return tuple(calibrator.unseen)


class _Calibrator(SequenceRunner):
    def __init__(self, source: SourceModel, kept: KeptValues, weights: Sequence[Weight], sink: Sink) -> None:
        super().__init__(Shifted(source), weights)
        self._kept, self._sink = kept, sink
        self._experts: list[list[NDArray[Any]]] = []  # the arrays of this weight's experts, so far
        self.unseen: list[str] = []

    def evaluate(self, call: OpCall, inputs: list[Array]) -> Array:
        if isinstance(call.op, GroupedLinear):  # an expert is fitted on the same tokens in both halves
            inputs[1] = _first_half_twice(inputs[1])
        out = super().evaluate(call, inputs)
        if isinstance(call.op, Embed) and call.weight:
            half = len(out) // 2
            out[half:] = call.op.reference(inputs[0][half:], self._rounded(call.weight))
        return _first_half_twice(out) if isinstance(call.op, TopK) else out

    def linear(self, op: Linear, weight: Weight, x: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        def fit(values: torch.Tensor, x: torch.Tensor, missing: torch.Tensor | None) -> Array:
            if weight not in self.pending:
                return np.concatenate(list(self._rounded(weight)))
            self._sink(weight, [arrays := self._round(weight, weight.name, values, x, missing)])
            return dequantize(arrays, weight.format, weight.shape[1])

        return _both_halves(op, torch.from_numpy(self.whole(weight)), fit, x, *extras)

    def expert(
        self,
        op: GroupedLinear,
        weight: Weight,
        index: int,
        matrix: Array,
        x: torch.Tensor,
        *bias: torch.Tensor,
    ) -> torch.Tensor:
        def fit(values: torch.Tensor, x: torch.Tensor, missing: torch.Tensor | None) -> Array:
            if weight not in self.pending:  # floats, or a source's own integers
                return matrix
            self._experts.append(arrays := self._round(weight, f"{weight.name}[{index}]", values, x, missing))
            if len(self._experts) == op.experts:
                self._sink(weight, self._experts)
                self._experts = []
            return dequantize(arrays, weight.format, weight.shape[1])

        return _both_halves(op.linear, torch.from_numpy(matrix), fit, x, *bias)

    def _rounded(self, weight: Weight) -> Iterator[Array]:
        with held_by_format(weight):
            yield from (
                dequantize(each, weight.format, weight.shape[1]) for each in self._kept.encode(weight)
            )

    def _round(
        self, weight: Weight, name: str, values: torch.Tensor, x: torch.Tensor, missing: torch.Tensor | None
    ) -> list[NDArray[Any]]:
        self._kept.note_rounded(weight)
        with held_by_format(weight):
            try:
                if x.any():
                    return round_with_feedback(values, x, missing, weight.format)
            except FloatingPointError:
                raise InputOverflowError(
                    f"On the calibration text, the inputs of {name} overflow. Build with --no-calibrate."
                ) from None
            self.unseen.append(name)
            return quantize(
                values.numpy(), weight.format, self._kept.importance.of(weight.parts[0], weight.shifts)
            )


def _first_half_twice(rows: Array) -> Array:
    return np.concatenate([rows[: len(rows) // 2]] * 2)


def _both_halves(
    op: Linear,
    values: torch.Tensor,
    fit: _Fit,
    x: torch.Tensor,
    *extras: torch.Tensor,
) -> torch.Tensor:
    """Runs the first half, lets `fit` round the matrix, and runs the second half with the result."""
    half, out = len(x) // 2, torch.empty(len(x), op.matrix.outputs)
    ends = [(start, min(start + _CHUNK, half)) for start in range(0, half, _CHUNK)]
    chunks = [(slice(start, end), slice(half + start, half + end)) for start, end in ends]
    # Fitting the matrices that start a block as well would double their cost, and gains nothing.
    ends_block = not op.activation and (op.residual or len(values) <= values.shape[1])
    inputs, missing = torch.empty_like(x[half:]), torch.empty(half, len(values)) if ends_block else None

    def finish(rows: slice, product: torch.Tensor) -> None:
        out[rows] = epilogue(op, product, *extras[: op.bias], *(each[rows] for each in extras[op.bias :]))

    for exact, ours in chunks:
        finish(exact, wanted := products.product(x[exact], values.T))
        sizes = (out[exact] if op.residual else wanted).norm(dim=1, keepdim=True)
        # A norm follows, so it is a token's relative error that counts.
        shares = (_OUTLIER * sizes.median() / sizes).nan_to_num(nan=1).clamp(max=1)
        torch.mul(x[ours], shares, out=inputs[exact])
        if missing is not None:
            if op.residual:  # the residual stream's error can be mended here too
                wanted += extras[-1][exact] - extras[-1][ours]
            missing[exact] = wanted.sub_(products.product(x[ours], values.T)).mul_(shares)
    rounded = torch.from_numpy(fit(values, inputs, missing))
    for _, ours in chunks:
        finish(ours, products.product(x[ours], rounded.T))
    return out
