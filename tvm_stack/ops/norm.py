"""Norm: RMSNorm and LayerNorm."""

import numpy as np

from tvm_stack.ops.base import Array, Op, present


class Norm(Op, frozen=True):
    """(x [n, width], weight [width]?, bias [width]?, out [n, width]): RMSNorm, or LayerNorm if centered."""

    name = "norm"

    width: int
    epsilon: float
    centered: bool = False
    weight: bool = False
    bias: bool = False
    quantize: bool = False  # `out` is what Quantize would make of the result
    out_dtype: str = "float32"

    @property
    def parameters(self) -> list[str]:
        return ["x", *present(weight=self.weight, bias=self.bias)]

    @property
    def precision(self) -> str:
        return self.out_dtype

    def reference(self, x: Array, weight: Array | None = None, bias: Array | None = None) -> Array:
        """The result before any quantizing or narrowing."""
        if self.centered:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + np.float32(self.epsilon))
        if self.weight:
            x = x * weight
        return x + bias if self.bias else x
