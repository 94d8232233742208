"""Narrow: rounding activations to 16 bits, for a matrix unit."""

import ml_dtypes
import numpy as np

from tvm_stack.ops.base import Array, Op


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
