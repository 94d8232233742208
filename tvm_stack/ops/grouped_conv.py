"""GroupedConv: a grouped or depthwise convolution."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tvm_stack.ops.base import Array, Call, Op, present
from tvm_stack.ops.conv_window import ConvWindow
from tvm_stack.ops.formula import NUMPY, Formula


class GroupedConv(Op, frozen=True):
    """(x [batch, height, width, channels], weight [size, size, channels / groups, outputs], bias [outputs]?,
    out [batch, out_height, out_width, outputs]).

    out = activation(convolution + bias). With as many groups as channels, it is depthwise.
    """

    name = "grouped_conv"

    window: ConvWindow
    channels: int
    outputs: int
    groups: int
    bias: bool = False
    activation: Formula | None = None

    @property
    def parameters(self) -> list[str]:
        return ["x", "weight", *present(bias=self.bias)]

    def reference(
        self, x: Array, weight: Array, bias: Array | None = None, *, out_size: tuple[int, int]
    ) -> Array:
        inputs, outputs = self.channels // self.groups, self.outputs // self.groups
        weights = weight.reshape(-1, inputs, self.groups, outputs).swapaxes(1, 2)
        sums = np.zeros((self.groups, len(x) * math.prod(out_size), outputs), np.float32)
        for tap, matrices in zip(self.window.taps(x, out_size), weights, strict=True):
            sums += tap.reshape(-1, self.groups, inputs).swapaxes(0, 1) @ matrices
        out: Array = sums.swapaxes(0, 1).reshape(len(x), *out_size, self.outputs)
        if self.bias:
            out = out + bias
        with np.errstate(over="ignore"):
            return self.activation.evaluate([out], NUMPY) if self.activation else out

    def result(self, inputs: Mapping[str, Array], out_shape: Sequence[int]) -> Array:
        return self.reference(**inputs, out_size=(out_shape[1], out_shape[2]))

    def operations(self, call: Call) -> int:
        return 2 * math.prod(call.shapes["out"]) * math.prod(self.window.size) * self.channels // self.groups
