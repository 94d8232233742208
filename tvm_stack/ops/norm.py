"""Norm: RMSNorm and LayerNorm."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvm_stack.ops.base import Array, Op, present


class Norm(Op, frozen=True):
    """RMSNorm, or LayerNorm if centered.

    (x [n, width], weight [width]?, bias [width]?, inner_weight?, residual?, scale [1]?, stream?, out)

    With `inner`, it is two norms and the residual add between them, as in Gemma's sandwich:
    stream = (inner(x) + residual) * scale, and `out` is the norm of that.
    Only GPUs take `inner` or `offset`.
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
    scaled: bool = False  # only with `inner`

    @property
    def parameters(self) -> list[str]:
        inner = (
            present(inner_weight=self.inner.weight, residual=True, scale=self.scaled) if self.inner else []
        )
        return ["x", *present(weight=self.weight, bias=self.bias), *inner]

    def shape_of(self, parameter: str, rows: Any) -> tuple[Any, ...]:
        return (
            (rows, self.width)
            if parameter in ("x", "residual")
            else (1 if parameter == "scale" else self.width,)
        )

    @property
    def side_outputs(self) -> list[str]:
        return present(stream=self.inner)

    @property
    def precision(self) -> str:
        return self.out_dtype

    def side_results(self, out: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if not self.inner:
            return {}
        total = self.inner.reference(inputs["x"], inputs.get("inner_weight")) + inputs["residual"]
        return {"stream": total * inputs["scale"] if self.scaled else total}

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
