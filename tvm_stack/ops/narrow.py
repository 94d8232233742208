"""Narrow: rounding activations to 16 bits, for a matrix unit. Some kernels round them further, to FP8."""

import ml_dtypes
import numpy as np

from tvm_stack.formats.factors import E4M3, LARGEST_E4M3, to_e4m3
from tvm_stack.ops.base import Array, Op

LEAST_PEAK = 2.0**-24  # the smallest f16, which stands in for the peak of a row of zeros


class Narrow(Op, frozen=True):
    """(x [n, width], out [n, width]): rounds to float16 or bfloat16. A value too large becomes NaN."""

    name = "narrow"

    width: int
    out_dtype: str

    @property
    def precision(self) -> str:
        return self.out_dtype

    def reference(self, x: Array) -> Array:
        return narrowed(x, self.out_dtype)


def narrowed(x: Array, dtype: str) -> Array:
    """The values that the result of Narrow stands for."""
    kind = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    held = np.where(np.abs(x) <= float(ml_dtypes.finfo(kind).max), x, np.nan)
    return held.astype(kind).astype(np.float32)


def round_to_e4m3(x: Array) -> Array:
    """What an FP8 GEMM multiplies by: each row is scaled to a peak of 448, and rounded. NaN fills its row."""
    x = x.astype(np.float32)
    peak = np.maximum(np.abs(x).max(axis=-1, keepdims=True), np.float32(LEAST_PEAK))
    largest = np.float32(LARGEST_E4M3)
    rounded: Array = E4M3[to_e4m3(x * (largest / peak))] * (peak / largest)
    return rounded
