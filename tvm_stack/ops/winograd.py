"""Winograd: a 3 x 3 convolution with fewer products, by Lavin and Gray's minimal filtering."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from tvm_stack.ops.base import Array, Call, Cost, Op
from tvm_stack.ops.conv_window import ConvWindow
from tvm_stack.ops.linear import Linear
from tvm_stack.ops.matrix import Matrix
from tvm_stack.ops.patches import Patches

# Where the polynomials are evaluated, for each size of tile. These round less than 0, ±1 and ±2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
TILES = tuple(_POINTS)
FILTER_FORMATS = ("f32", "f16", "bf16", "q8")


class Filters(Matrix, frozen=True):
    """A 3 x 3 convolution's matrix, which a device holds in f32, transformed for this size of tile."""

    tile: int = 2

    @property
    def channels(self) -> int:
        return self.columns // 9

    @property
    def side(self) -> int:
        """Of the square of pixels that a tile reads, and of its transform."""
        return self.tile + 2


class Transforms(NamedTuple):
    """Along one axis, a tile's outputs are `outputs @ ((filters @ taps) * (inputs @ pixels))`."""

    inputs: Array  # [side, side]
    filters: Array  # [side, 3]
    outputs: Array  # [tile, side]


@cache
def transforms(tile: int) -> Transforms:
    """Toom and Cook's construction, whose last point is infinity."""
    points = np.array(_POINTS[tile], float)
    others = [np.delete(points, index) for index in range(len(points))]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    inputs: Iterable[Array] = (*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points))
    scales = [*(np.prod(point - rest) for point, rest in zip(points, others, strict=True)), 1]
    return Transforms(np.array([*inputs]), powers(3) / np.array(scales)[:, None], powers(tile).T)


class Winograd(Op, frozen=True):
    """(x [batch, height, width, channels], matrix, bias [rows]?, residual [batch, out_height, out_width,
    rows]?, out of the residual's shape): the `linear` of the `patches` of x.

    A NaN or an infinity in x makes NaN of each tile of outputs that reads it.
    """

    name = "winograd"

    linear: Linear
    before: tuple[int, int]  # padding
    tile: int

    @property
    def matrix(self) -> Filters:
        plain = self.linear.matrix
        return Filters(plain.rows, plain.columns, plain.format, tile=self.tile)

    @property
    def patches(self) -> Patches:
        return Patches(ConvWindow((3, 3), before=self.before), self.matrix.channels)

    @property
    def parameters(self) -> list[str]:
        return self.linear.parameters

    def reference(
        self,
        x: Array,
        matrix: Array,
        bias: Array | None = None,
        residual: Array | None = None,
        *,
        out_size: tuple[int, int],
    ) -> Array:
        return self.linear.reference(self.patches.reference(x, out_size=out_size), matrix, bias, residual)

    def cost(self, call: Call) -> Cost:
        (batch, height, width, rows), matrix = call.shapes["out"], self.matrix
        tiles = batch * -(-height // self.tile) * -(-width // self.tile)
        products = tiles * matrix.side**2 * rows * matrix.channels
        return Cost(call.bytes_of("x", "matrix", "residual", "out"), 2 * products)
