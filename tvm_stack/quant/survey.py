"""Finding where a build's rounding does harm: each matmul and attention is rounded alone, on exact inputs.

An error is a share of the spread of each output channel. So a large channel, or a large constant, does not
hide what the others lose.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace

from tvm_stack.artifact.weights import Shifts, Weight
from tvm_stack.formats import codec_of, dequantize, quantize
from tvm_stack.ir.calls import OpCall
from tvm_stack.ops import Attention, Embed, GroupedLinear, Linear, TopK
from tvm_stack.ops.quantize import rounded_input
from tvm_stack.quant.calibration_runner import SequenceRunner, epilogue
from tvm_stack.quant.interpreter import Array
from tvm_stack.quant.mend_pass import Site
from tvm_stack.quant.passthrough import KeptValues
from tvm_stack.quant.products import product
from tvm_stack.quant.shifts import balancing_shifts, factors
from tvm_stack.quant.store import WeightSource

_ROWS, _EXPERT_ROWS = 64, 16  # rows sampled from a matrix, and from one expert
_PAGES = ("e4m3", "int8", "float16", "float32")

Sample = tuple[Array, Array]  # inputs [tokens, columns], and some of the rows that they meet


@dataclass(frozen=True)
class Finding:
    errors: dict[str, float]  # keyed by format: the one asked for, then ever wider ones
    shifts: Shifts = ()
    shifted_errors: dict[str, float] | None = None  # the errors once `shifts` are applied
    exact: bool = False  # it keeps a quantized source's own values, so only its input is rounded

    @property
    def asked(self) -> str:
        return next(iter(self.errors))


class Survey(SequenceRunner):
    """A run on one sequence fills `findings`, and `routes` with what each router chose."""

    def __init__(self, source: WeightSource, kept: KeptValues) -> None:
        super().__init__(source)
        self._kept = kept
        self.findings: dict[Site, Finding] = {}
        self.routes: list[Array] = []
        self._experts: list[Sample] = []  # the samples of this weight's experts, so far
        self._looked_up: dict[Weight, Array] = {}

    def evaluate(self, call: OpCall, inputs: list[Array]) -> Array:
        op, out = call.op, super().evaluate(call, inputs)
        if isinstance(op, TopK):
            self.routes.append(out)
        elif type(op) is Attention:
            dtypes = _PAGES[_PAGES.index(op.kv_dtype) : -1]
            errors = {dtype: _channel_error(self.attention(call, inputs, dtype), out) for dtype in dtypes}
            self.findings[call.layer] = Finding(errors | {"float32": 0.0})
        elif isinstance(op, Embed) and call.weight:
            self._looked_up[call.weight] = out
            self._examine(call.weight, [])
        return out

    def linear(self, op: Linear, weight: Weight, x: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        parts, some = [], []
        for rows in self.source.slices(weight):
            parts.append(product(x, torch.from_numpy(rows).T))
            some.append(rows[:: max(op.matrix.rows // _ROWS, 1)].copy())
        self._examine(weight, [(x.numpy(), np.concatenate(some))])
        return epilogue(op, torch.cat(parts, dim=1), *extras)

    def expert(
        self,
        op: GroupedLinear,
        weight: Weight,
        index: int,
        matrix: Array,
        x: torch.Tensor,
        *bias: torch.Tensor,
    ) -> torch.Tensor:
        if len(x):
            self._experts.append((x.numpy(), matrix[:: max(len(matrix) // _EXPERT_ROWS, 1)].copy()))
        if index == op.experts - 1:
            self._examine(weight, self._experts)
            self._experts = []
        return epilogue(op.linear, product(x, torch.from_numpy(matrix).T), *bias)

    def _examine(self, weight: Weight, samples: list[Sample]) -> None:
        """A weight that is used again, as a tied head is, goes by its last use and by its lookups."""
        form = weight.format
        if form.bits == 32:
            return
        exact = form.quantized and self._kept.is_exact(weight)  # only f32 holds the same values

        def errors(shifts: Shifts) -> dict[str, float]:
            forms = form, *(() if exact else codec_of(form).widenings[:-1])
            weights = (replace(weight, format=each, shifts=shifts) for each in forms)
            return {w.format.name: self._error(w, weight, samples) for w in weights} | {"f32": 0.0}

        shifts: Shifts = ()
        if samples and form.quantized and not exact:
            shifts = balancing_shifts(*(np.concatenate(side) for side in zip(*samples, strict=True)))
        self.findings[weight.name] = Finding(errors(()), shifts, errors(shifts) if shifts else None, exact)

    def _error(self, tried: Weight, asked: Weight, samples: list[Sample]) -> float:
        form, columns = tried.format, tried.shape[1]
        scale = factors(tried.shifts, columns)
        importance = self._kept.importance.of(tried.parts[0], tried.shifts)

        def stored(rows: Array) -> Array:
            if form.quantized and self._kept.is_exact(tried):
                return rows
            return dequantize(quantize(rows * scale, form, importance), form, columns) / scale

        def taken(x: Array) -> Array:
            return rounded_input(x / scale, form) * scale

        try:
            table = self._looked_up.get(asked)
            error = 0.0 if table is None else _channel_error(stored(table), table)
            if not samples:
                return error
            middle = np.median(np.concatenate([x for x, _ in samples]), axis=0)
            errors = [taken(x) @ stored(rows).T - x @ rows.T for x, rows in samples]
            variances = [np.square(x - middle) @ np.square(rows).T for x, rows in samples]
            return max(error, _share(errors, variances))
        except OverflowError:
            return math.inf


def _channel_error(ours: Array, exact: Array) -> float:
    variance, square = exact.var(axis=0), np.square(exact).mean(axis=0)
    variance = np.where(variance > 1e-8 * square, variance, square)  # a constant goes by its own size
    return _share([ours - exact], [np.broadcast_to(variance, exact.shape)])


def _share(errors: list[Array], variances: list[Array]) -> float:
    """The root mean square of errors [tokens, channels] over their spreads. Infinite after an overflow."""
    shares = []
    for error, variance in zip(errors, variances, strict=True):
        spread = np.sqrt(variance + 0.1 * np.median(variance, axis=0))  # some tokens hardly vary
        shares.append(np.divide(error, spread, out=error * 0, where=spread > 0).ravel())
    share = float(np.sqrt(np.square(np.concatenate(shares), dtype=np.float64).mean()))
    return share if math.isfinite(share) else math.inf
