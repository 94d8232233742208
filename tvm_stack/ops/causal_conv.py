"""CausalConv: a short convolution of each channel over its last few tokens."""

from collections.abc import Mapping

import numpy as np

from tvm_stack.ops.base import Array, Call
from tvm_stack.ops.heads import Heads
from tvm_stack.ops.recurrent import Recurrent


class CausalConv(Recurrent, frozen=True):
    """out[t] = bias + the sum over j of weight[:, j] * x[t - (taps - 1 - j) * dilation], and then any SiLU.

    The channels are one head of `x`. The state is the inputs that later tokens still see.
    """

    name = "causal_conv"

    x: Heads
    channels: int
    taps: int
    dilation: int = 1
    bias: bool = False
    silu: bool = False

    @property
    def history(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def sources(self) -> dict[str, tuple[int | None, ...]]:
        shapes: dict[str, tuple[int | None, ...]] = {
            "x": (None, self.x.width),
            "weight": (self.channels * self.taps,),
        }
        return shapes | {"bias": (self.channels,)} if self.bias else shapes

    @property
    def out_width(self) -> int:
        return self.channels

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.history, self.channels

    def advance(self, state: Array, inputs: Mapping[str, Array]) -> Array:
        x, weight = self.x.split(inputs["x"], self.channels)[:, 0], inputs["weight"].reshape(-1, self.taps)
        seen = np.concatenate([state, x])
        state[:] = seen[len(x) :]
        terms = [seen[j * self.dilation :][: len(x)] * weight[:, j] for j in range(self.taps)]
        out: Array = np.sum(terms, axis=0) + inputs.get("bias", 0)
        with np.errstate(over="ignore"):
            return out / (1 + np.exp(-out)) if self.silu else out

    def operations(self, call: Call) -> int:
        return 2 * call.shapes["out"][0] * self.channels * self.taps
