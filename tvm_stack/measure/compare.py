"""Comparing a kernel's result with its reference, within what rounding may cost."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from tvm_stack.ops.tolerance import rounding_error

Array = NDArray[Any]


class Disagreement(msgspec.Struct, frozen=True):
    kernel: str
    tokens: int  # rows that it was given, which choose among its variants
    detail: str


@dataclass(frozen=True)
class Expected:
    values: Array  # [rows, columns]
    allowed: Array
    columns: Array | None = None  # the output's columns that `values` has, if not all
    also: str | None = None  # a kernel before it, whose result shows only through this one
    rows: Array | None = None  # the output's rows that `values` has, if not all


def as_floats(array: Array) -> Array:
    """16-bit floats become f32. Kernels keep bf16 as its bits."""
    array = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def as_stored(array: Array) -> Array:
    """Views bf16 as its bits, which is how kernels take it."""
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def as_matrix(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1).astype(np.float64)


def within(values: Array, dtype: str) -> Expected:
    return Expected(values, rounding_error(values, dtype))


def compare(name: str, result: Array, expected: Expected) -> Disagreement | None:
    result = as_matrix(result if expected.columns is None else result[..., expected.columns])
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
