"""Where attention finds its heads in the output of a projection."""

import msgspec
import numpy as np

from tvm_stack.ops.base import Array


class Heads(msgspec.Struct, frozen=True):
    """Where the heads of Q, K or V lie in a source [n, width]: head h starts at offset + h * stride."""

    count: int
    width: int
    offset: int
    stride: int

    def split(self, source: Array, size: int) -> Array:
        """Takes [..., width] to [..., count, size]."""
        return source[..., self.offset + np.arange(self.count)[:, None] * self.stride + np.arange(size)]
