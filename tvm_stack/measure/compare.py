"""Comparing a kernel's result with its reference, within what rounding may cost."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from tvm_stack.kernels import reference
from tvm_stack.kernels.ops import GROUP, Linear

Array = NDArray[Any]

# Of an element's size plus its row's. Rounding costs a small share of these, and a fault far more.
TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "int8": 1e-2, "bfloat16": 3e-2}
_TANH_ERROR = 3e-7  # made from exp, tanh is off by a few steps of 1.0 even where it is near zero


class Disagreement(msgspec.Struct, frozen=True):
    kernel: str
    tokens: int  # rows that it was given, which choose among its variants
    detail: str


@dataclass(frozen=True)
class Expected:
    values: Array  # [rows, columns]
    allowed: Array
    columns: Array | None = None  # of the output, if not all
    also: str | None = None  # a kernel before it, whose result shows only through this one
    rows: Array | None = None  # of the output, if not all


def as_floats(array: Array) -> Array:
    """16-bit floats become f32. Kernels keep bf16 as its bits."""
    array = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def as_stored(array: Array) -> Array:
    """As kernels take it."""
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


class Products:
    """The products of some inputs with some rows of a matrix, from which a Linear's outputs follow."""

    def __init__(self, op: Linear, x: Array, weights: Array) -> None:
        self._op = msgspec.structs.replace(op, residual=False)
        rounded = reference.round_activations(x) if op.quantized_input else x
        self._products = rounded.astype(np.float64) @ weights.T
        self._slack = _doubtful_steps(x) @ np.abs(weights).T if op.quantized_input else None

    def outputs(self, bias: list[Array], rows: Array | slice = slice(None)) -> tuple[Array, Array]:
        """What a matrix of those rows gives, before any residual, and the error that is allowed."""
        op, product = self._op, self._products[:, rows]
        values = reference.linear_epilogue(op, product, *bias)
        allowed = within(values, max(op.x_dtype, op.out_dtype, key=TOLERANCE.__getitem__)).allowed
        if op.activation and op.activation.uses("tanh"):
            shifted = reference.linear_epilogue(op, product, *bias, tanh_error=_TANH_ERROR)
            allowed = allowed + np.abs(shifted - values)
        if self._slack is not None:
            slack, count, parts = self._slack[:, rows], product.shape[1], 1 + op.matrix.paired
            for part in np.arange(count) * parts // count == np.arange(parts)[:, None]:
                moved = [
                    reference.linear_epilogue(op, product + way * part * slack, *bias) for way in (-1, 1)
                ]
                allowed = allowed + 2 * np.abs(np.stack(moved) - values).max(axis=0)
        return values, allowed


def with_residual(op: Linear, values: Array, allowed: Array, residual: Array) -> tuple[Array, Array]:
    """The residual may be far larger than the product, and must not hide an error in that."""
    total = values + residual
    return total, allowed + np.abs(total) * (1e-6 if op.out_dtype == "float32" else TOLERANCE[op.out_dtype])


def _doubtful_steps(x: Array) -> Array:
    """One int8 step for each value so near halfway between two levels that it may round either way."""
    groups = np.pad(np.abs(x), ((0, 0), (0, -x.shape[1] % GROUP))).reshape(len(x), -1, GROUP)
    step = np.maximum(groups.max(axis=-1, keepdims=True), 1e-30) / 127
    doubtful: Array = step * (np.abs(groups / step % 1 - 0.5) < 2e-3)
    return doubtful.reshape(len(x), -1)[:, : x.shape[1]]


def as_matrix(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1).astype(np.float64)


def within(values: Array, dtype: str) -> Expected:
    sizes = np.where(np.isfinite(values), np.abs(values), 0).astype(np.float64)
    typical = np.sqrt(np.square(sizes).mean(axis=1, keepdims=True))
    smallest = 2.0**-23 if dtype == "float16" else 1e-30  # f16 has fixed steps near zero
    return Expected(values, TOLERANCE[dtype] * (sizes + typical) + smallest)


def compare(name: str, result: Array, expected: Expected) -> Disagreement | None:
    result = as_matrix(result) if expected.columns is None else result[:, expected.columns]
    count, result = len(result), result if expected.rows is None else result[expected.rows]
    with np.errstate(invalid="ignore"):
        right = (np.abs(result - expected.values) <= expected.allowed) | (result == expected.values)
    if (right := right | (np.isnan(result) & np.isnan(expected.values))).all():
        return None
    row, column = np.argwhere(~right)[0]
    line = row if expected.rows is None else expected.rows[row]
    place = column if expected.columns is None else expected.columns[column]
    detail = (
        f"row {line}, column {place} is {result[row, column]:.6g}, and should be "
        f"{expected.values[row, column]:.6g}; {(~right).sum()} of {right.size} values are wrong"
    )
    if expected.also:
        detail += f". The fault may also be in {expected.also}, whose result only this kernel reads"
    return Disagreement(name, count, detail)
