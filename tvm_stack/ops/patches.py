"""Patches: the im2col step of a convolution."""

from collections.abc import Mapping, Sequence

import numpy as np

from tvm_stack.ops.base import Array, Op
from tvm_stack.ops.conv_window import ConvWindow


class Patches(Op, frozen=True):
    """(x [batch, height, width, channels], out [batch, out_height, out_width, size * size * channels]).

    What each output pixel of a convolution sees, so that a Linear can do the rest.
    """

    name = "patches"

    window: ConvWindow
    channels: int
    inexact: bool = False  # the Linear's weights have fractions, so no caller counts on exact sums

    def reference(self, x: Array, *, out_size: tuple[int, int]) -> Array:
        return np.concatenate(list(self.window.taps(x, out_size)), axis=-1)

    def result(self, inputs: Mapping[str, Array], out_shape: Sequence[int]) -> Array:
        return self.reference(**inputs, out_size=(out_shape[1], out_shape[2]))
