"""Narrow: rounding activations to 16 bits, for a matrix unit. Some kernels and pages round further."""

import ml_dtypes
import numpy as np

from tvm_stack.formats.factors import E4M3, E4M3_OVER_F16, LARGEST_E4M3, to_e4m3
from tvm_stack.ops.base import Array, Op

LEAST_PEAK = 2.0**-24  # the smallest f16, which stands in for the peak of a row of zeros
# By the type of KV pages that have scales. Kernels read an e4m3 code as an f16, so its level is smaller.
LARGEST_LEVELS = {"int8": 127.0, "e4m3": LARGEST_E4M3 / E4M3_OVER_F16}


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


def nearest_levels(x: Array, kv_dtype: str) -> Array:
    """Rounds to the levels of a page."""
    return np.rint(x) if kv_dtype == "int8" else E4M3[to_e4m3(x * E4M3_OVER_F16)] / E4M3_OVER_F16


def round_to_e4m3(x: Array) -> Array:
    """What an FP8 GEMM multiplies by: each row is scaled to a peak of 448, and rounded. NaN fills its row."""
    x = x.astype(np.float32)
    peak = np.maximum(np.abs(x).max(axis=-1, keepdims=True), np.float32(LEAST_PEAK))
    largest = np.float32(LARGEST_E4M3)
    rounded: Array = E4M3[to_e4m3(x * (largest / peak))] * (peak / largest)
    return rounded
