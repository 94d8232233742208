"""The workload of a Linear or a GroupedLinear."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tvm_stack.formats import dequantize, quantize
from tvm_stack.measure.compare import Array, Expected, as_stored, compare, within
from tvm_stack.measure.device import Device, Kernel, Launch
from tvm_stack.measure.side_outputs import compare_sides
from tvm_stack.measure.subjects import Bucket, Subject
from tvm_stack.measure.verdict import Rejected
from tvm_stack.measure.workloads import LAYOUTS, Kernels, Trial, copy_count
from tvm_stack.ops import GroupedLinear, Linear
from tvm_stack.ops.linear import Products, with_residual
from tvm_stack.ops.narrow import narrowed

# Batches and matrices are drawn from so many distinct rows, which makes the reference cheap at any size.
_TOKENS, _WEIGHT_ROWS = 61, 509
_CHUNK = 2048  # outputs that the reference works on at once
_ROUTINGS = 16  # a timed GroupedLinear takes this many in turn


class MatmulWorkload:
    size = _TOKENS

    def __init__(
        self,
        op: Linear | GroupedLinear,
        subject: Subject,
        quantizer: Kernel | None,
        device: Device,
        cold_bytes: int,
    ) -> None:
        self._op, self._subject, self._device, self._cold_bytes = op, subject, device, cold_bytes
        self._rng = rng = np.random.default_rng(0)
        self._linear = linear = op.linear if isinstance(op, GroupedLinear) else op
        matrix, parts = op.matrix, op.inputs if isinstance(op, GroupedLinear) else 1
        weights = rng.standard_normal((_WEIGHT_ROWS, matrix.columns), np.float32) * matrix.columns**-0.5
        self._distinct = quantize(weights, matrix.format)
        self._floats = dequantize(self._distinct, matrix.format, matrix.columns)
        self._rows = rng.integers(_WEIGHT_ROWS, size=matrix.rows)
        x = rng.standard_normal((_TOKENS, parts * matrix.columns), np.float32)
        x[-4:] *= np.array([[0], [1e-3], [20], [1]], np.float32)
        x[-1, -1] = np.nan  # it must reach this row's results, and no other's
        if quantizer:
            self._x = device.call(quantizer, [x]).copy()
        else:
            x = narrowed(x, linear.x_dtype)
            self._x = as_stored(x.astype(linear.x_dtype))
        self._bias = [rng.standard_normal(matrix.rows, np.float32)] if linear.bias else []
        self._chosen, self._residual = [], []
        if isinstance(op, GroupedLinear):
            self._chosen = [rng.random((_TOKENS, op.experts)).argsort()[:, : op.k].astype(np.int32)]
        if linear.residual:
            self._residual = [rng.standard_normal((_TOKENS, matrix.outputs), np.float32)]
        shapes = [linear.norm.shape_of(x, _TOKENS) for x in linear.norm.parameters[1:]] if linear.norm else []
        arrays = (rng.standard_normal(shape, np.float32) for shape in shapes)
        self._norm = dict(zip(linear.norm_parameters, arrays, strict=True))
        self.sampled, self.expected = np.arange(_TOKENS), self._expect(x)
        self._packed = functools.lru_cache(LAYOUTS)(self._pack)
        self._copies = functools.lru_cache(LAYOUTS)(self._copy)

    def _expect(self, x: Array) -> Expected:
        op, matrix = self._op, self._linear.matrix
        chosen = self._chosen[0].ravel() if self._chosen else np.zeros(_TOKENS, int)
        x = x.reshape(-1, matrix.columns)
        x = np.repeat(x, op.k // op.inputs, axis=0) if isinstance(op, GroupedLinear) else x
        both = np.empty((2, len(x), matrix.outputs), np.float32)
        for expert in np.unique(chosen):
            with np.errstate(all="ignore"):
                products = Products(self._linear, x[chosen == expert], self._floats)
                for part, rows in self._chunks(expert):
                    bias = [each[rows] for each in self._bias]
                    both[:, chosen == expert, part] = products.outputs(bias, self._rows[rows])
        values, allowed = both.reshape(2, _TOKENS, -1)
        if self._residual:
            values, allowed = with_residual(self._linear, values, allowed, self._residual[0])
        return Expected(values, allowed)

    def _chunks(self, expert: int) -> Iterator[tuple[slice, Array]]:
        """Yields ranges of outputs, each with the rows that feed it."""
        matrix = self._linear.matrix
        for outputs in np.array_split(np.arange(matrix.outputs), -(-matrix.outputs // _CHUNK)):
            rows = np.concatenate([outputs, outputs + matrix.outputs]) if matrix.paired else outputs
            yield slice(outputs[0], outputs[-1] + 1), rows + expert * matrix.rows

    def _pack(self, layout: Kernel | None) -> list[Array]:
        stored = [as_stored(array)[self._rows] for array in self._distinct]
        return [self._device.call(layout, stored)] if layout else stored

    def _copy(self, layout: Kernel | None) -> list[list[Any]]:
        arrays = self._packed(layout)
        return self._device.copies(arrays, copy_count(self._cold_bytes, sum(x.nbytes for x in arrays)))

    def _extras(self, batch: Array) -> list[Array]:
        own = [*(x[batch] for x in self._chosen), *self._bias, *(x[batch] for x in self._residual)]
        return [*own, *self._norm_inputs(batch).values()]

    def _norm_inputs(self, batch: Array) -> dict[str, Array]:
        return {name: x[batch] if x.ndim > 1 else x for name, x in self._norm.items()}

    def start(self, kernels: Kernels) -> Trial:
        device, last = self._device, len(self._rows) - 1
        weights = [device.put(array) for array in self._packed(kernels.layout)]
        for kernel in kernels.embeds:
            indices = np.array([0, last, *self._rng.integers(last + 1, size=_TOKENS)], np.int32)
            expected = within(self._floats[self._rows[indices]], "float32")
            if found := compare("embed", device.call(kernel, [indices, *weights]), expected):
                raise Rejected("wrong", f"in the embedding that shares its layout, {found.detail}")

        def run(batch: Array, deterministic: bool) -> Array:
            made = device.outputs(
                kernels.main, [self._x[batch], *weights, *self._extras(batch)], deterministic
            )
            out = made[kernels.main.names[-1]]
            if found := compare_sides("", self._op, self._norm_inputs(batch), made | {"out": out}):
                raise Rejected("wrong", f"given {len(batch)} rows, {found.detail}")
            return out

        def finish() -> None:
            for array in weights:
                array.check_unchanged("matrix")

        return Trial(run, finish)

    def in_order(self) -> list[Array]:
        return np.array_split(self.sampled, -(-_TOKENS // self._subject.most_rows))

    def ragged(self, counts: Sequence[int]) -> list[Array]:
        sizes = sorted({*counts, *(bucket.rows for bucket in self._subject.buckets)})
        return [np.resize(self._rng.permutation(_TOKENS), size) for size in sizes]

    def launches(self, kernels: Kernels, bucket: Bucket, deterministic: bool) -> list[Launch]:
        device, copies, calls = self._device, self._copies(kernels.layout), []
        for turn in range(_ROUTINGS if self._chosen and bucket.rows < _TOKENS else 1):
            batch = (np.arange(bucket.rows) + turn * bucket.rows) % (_TOKENS - 4)  # the ordinary rows
            inputs = [device.put(x) for x in (self._x[batch], *self._extras(batch))]
            calls.append(device.arguments(kernels.main, inputs, deterministic)[0])
        turns = range(max(len(copies), len(calls)))
        pairs = ((calls[turn % len(calls)], copies[turn % len(copies)]) for turn in turns)
        return [[(kernels.main.function, (x, *weights, *rest))] for (x, *rest), weights in pairs]

    def release(self) -> None:
        self._packed.cache_clear()
        self._copies.cache_clear()
