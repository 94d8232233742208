"""The window of a convolution. Images are channels-last, and pairs are (height, width)."""

from collections.abc import Iterator

import msgspec
import numpy as np

from tvm_stack.ops.base import Array


class ConvWindow(msgspec.Struct, frozen=True):
    """How a convolution's kernel moves over an image, which is padded with zeros."""

    size: tuple[int, int]
    strides: tuple[int, int] = (1, 1)
    dilations: tuple[int, int] = (1, 1)
    before: tuple[int, int] = (0, 0)  # padding; the output's own size decides how much comes after

    def taps(self, x: Array, out_size: tuple[int, int]) -> Iterator[Array]:
        """Yields, for each place in the window, what every output pixel sees there."""
        padded = np.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))  # index -1 is then a zero

        def indices(axis: int, tap: int) -> Array:
            found = np.arange(out_size[axis]) * self.strides[axis] + tap * self.dilations[axis]
            found = found - self.before[axis]
            return np.where((found >= 0) & (found < x.shape[1 + axis]), found, -1)

        for row, column in np.ndindex(*self.size):
            yield padded[:, indices(0, row)[:, None], indices(1, column)]
