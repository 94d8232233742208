"""Norm: RMSNorm and LayerNorm."""

from collections.abc import Mapping

import numpy as np

from tvm_stack.ops.base import Array, Op, present


class Norm(Op, frozen=True):
    """RMSNorm, or LayerNorm if centered.

    (x [n, width], weight [width]?, bias [width]?, inner_weight?, residual?, stream?, out [n, width])

    With `inner`, it is two norms and the residual add between them, as in Gemma's sandwich:
    stream = inner(x) + residual, and `out` is the norm of that. Only GPUs take `offset` and `inner`.
    """

    name = "norm"

    width: int
    epsilon: float
    centered: bool = False
    weight: bool = False
    bias: bool = False
    quantize: bool = False  # `out` is what Quantize would make of the result
    out_dtype: str = "float32"
    offset: float = 0.0  # is added to the weight; Gemma stores its weights less one
    inner: "Norm | None" = None  # an RMSNorm with no bias

    @property
    def parameters(self) -> list[str]:
        inner = present(inner_weight=self.inner.weight, residual=True) if self.inner else []
        return ["x", *present(weight=self.weight, bias=self.bias), *inner]

    @property
    def side_outputs(self) -> list[str]:
        return present(stream=self.inner)

    @property
    def precision(self) -> str:
        return self.out_dtype

    def side_results(self, out: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if not self.inner:
            return {}
        return {"stream": self.inner.reference(inputs["x"], inputs.get("inner_weight")) + inputs["residual"]}

    def reference(
        self, x: Array, weight: Array | None = None, bias: Array | None = None, **inner: Array
    ) -> Array:
        """The result before any quantizing or narrowing."""
        x = self.side_results(x, {"x": x, **inner}).get("stream", x)
        if self.centered:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + np.float32(self.epsilon))
        if weight is not None:
            x = x * (weight + np.float32(self.offset) if self.offset else weight)
        return x + bias if self.bias else x
