"""The tile primitive on cooperative matrices: f16 tiles, and f32 sums.

Only the driver knows which lane holds which element of a matrix. So sums reach the kernel through shared
memory, one matrix at a time.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from tvm import tirx

from tvm_stack.artifact.profiles import VulkanProfile
from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu import intrinsics
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.intrinsics import address, pack_f16
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.tile import PlainTiles, Sums, Tile, Tiles

_PADDING = 8  # halves after a row: the next stays aligned, and starts in other banks


def tiles_for(gpu: Gpu, f16_will_do: bool) -> Tiles:
    profile = gpu.profile
    if f16_will_do and isinstance(profile, VulkanProfile) and profile.matrix_unit == "cooperative":
        return CooperativeTiles(*profile.matrix_shape, profile.subgroup_size)
    return PlainTiles()


@dataclass
class CooperativeTiles(Tiles):
    m: int
    n: int
    k: int
    lanes: int
    # A pipelined GEMM sets these.
    pipelined: bool = False
    slices: int = 1  # subgroups split K: slice s takes each matrix whose place in a tile is s modulo this
    adjacent: int = 1  # columns that a lane takes together from the sums

    def __post_init__(self) -> None:
        self.least = max(self.m, self.n, self.k)

    def tile_bytes(self, rows: int, columns: int) -> int:
        return shared_bytes((rows, (columns + _PADDING) // 2))

    def sums_bytes(self, threads: int) -> int:
        return shared_bytes((threads // self.lanes, self.m * self.n))

    def tile(self, b: GpuBuilder, name: str, rows: int, columns: int) -> Tile:
        return Tile(b.shared(name, (rows, columns + _PADDING), "float16"), rows, columns)

    def sums(self, b: GpuBuilder, rows: int, columns: int, transposed: bool) -> Sums:
        return _Sums(b, self, rows, columns, transposed)

    def store(self, b: GpuBuilder, tile: Tile, row: Expr, index: Expr, values: Sequence[Expr]) -> None:
        if not self.pipelined:
            super().store(b, tile, row, index, values)
            return
        vectors = len(values) // (2 * QUAD)
        for vector in range(vectors):
            pairs = b.alloc("pairs", (QUAD,), "uint32")
            for i in range(QUAD):
                pairs[i] = pack_f16(*values[2 * (vector * QUAD + i) :][:2])
            tile.copy(row, index * vectors + vector, b.viewed(pairs[run(0, QUAD)], "float16"))


class _Sums(Sums):
    """A slice's subgroups form a grid, each with a block of matrices. Any past the edge repeat the last."""

    def __init__(
        self, b: GpuBuilder, unit: CooperativeTiles, rows: int, columns: int, transposed: bool
    ) -> None:
        self._b, self._unit, self._transposed, self.adjacent = b, unit, transposed, unit.adjacent
        self._counts = rows // unit.m, columns // unit.n
        self._subgroups = subgroups = b.threads // unit.lanes // unit.slices  # of a slice

        def share(across: int) -> tuple[int, int]:
            return ceil_div(self._counts[0], subgroups // across), ceil_div(self._counts[1], across)

        def cost(across: int) -> tuple[int, int]:
            height, width = share(across)
            return height * width, height + width  # multiplications, then loads

        across = min((subgroups >> shift for shift in range(subgroups.bit_length())), key=cost)
        self._height, self._width = share(across)
        self._subgroup = place = b.let(b.thread // unit.lanes, "subgroup")
        self._lane, self._slice = b.let(b.thread % unit.lanes, "lane"), b.index(0)
        if unit.slices > 1:
            place, self._slice = self._subgroup % subgroups, self._subgroup // subgroups
        self._y, self._x = place // across * self._height, place % across * self._width
        self._size, self._cells = self._height * self._width, unit.m * unit.n // unit.lanes
        self._exchange = b.shared("exchange", (b.threads // unit.lanes, unit.m * unit.n))
        self._start()

    def another(self) -> "_Sums":
        other = copy.copy(self)
        other._start()
        return other

    def _start(self) -> None:
        b = self._b
        self._matrices = b.alloc("matrices", (self._size,), "float32", intrinsics.SUMS_MATRIX)
        for f in b.unrolled(self._size, "f"):
            b.call(intrinsics.matrix_zero(address(self._matrices, f)))
        self.values: Array = b.zeros("sums", (self._size, self._cells))

    def add_together(self, left: Tile, products: Sequence[tuple[Self, Tile]]) -> None:
        b, unit = self._b, self._unit
        rights = [b.alloc("right", (self._width,), "float16", intrinsics.RIGHT_MATRIX) for _ in products]
        lefts = b.alloc("left", (1,), "float16", intrinsics.LEFT_MATRIX)

        def load(into: Expr, tile: Tile, row: Expr, column: Expr, by_column: bool) -> None:
            first = address(tile.array, (tile.top + row, column))
            b.call(intrinsics.matrix_load(into, first, tile.columns + _PADDING, by_column))

        # Unrolled, the products stand between a pipeline's loads and their use with no branch.
        steps = b.unrolled if unit.pipelined else b.loop
        for k_step in steps(left.columns // unit.k // unit.slices, "step"):
            k = (k_step * unit.slices + self._slice) * unit.k
            for held, (_, right) in zip(rights, products, strict=True):
                for j in b.unrolled(self._width, "j"):
                    n = b.clamped(self._x + j, self._counts[1]) * unit.n
                    load(address(held, j), right, *((n, k) if self._transposed else (k, n)), self._transposed)
            for i in b.unrolled(self._height):
                load(address(lefts, 0), left, b.clamped(self._y + i, self._counts[0]) * unit.m, k, False)
                for held, (own, _) in zip(rights, products, strict=True):
                    for j in b.unrolled(self._width, "j"):
                        sums = address(own._matrices, i * self._width + j)
                        b.call(intrinsics.matrix_multiply(sums, address(lefts, 0), address(held, j)))

    def settle(self) -> None:
        """Every subgroup adds up all the slices of its matrices, in order."""
        b, unit, count = self._b, self._unit, self.adjacent

        def barrier() -> None:
            b.barrier() if unit.slices > 1 else b.call(intrinsics.subgroup_barrier())

        for f in b.unrolled(self._size, "f"):
            matrix = address(self._matrices, f)
            b.call(intrinsics.matrix_store(matrix, address(self._exchange, (self._subgroup, 0)), unit.n))
            b.call(intrinsics.matrix_zero(matrix))
            barrier()
            for i in b.unrolled(self._cells // count):
                for source in range(unit.slices):
                    subgroup = self._subgroup + (source - self._slice) * self._subgroups
                    product = self._exchange[subgroup, run((i * unit.lanes + self._lane) * count, count)]
                    own = f, run(i * count, count)
                    self.values[own] = self.values[own] + product
            barrier()

    def cells(self) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr]]]:
        b, unit, count = self._b, self._unit, self.adjacent
        with b.guard(unit.slices > 1, tirx.EQ(self._slice, b.index(0))):
            for f in b.unrolled(self._size, "f"):
                y, x = b.let(self._y + f // self._width, "y"), b.let(self._x + f % self._width, "x")
                with b.when(y < self._counts[0]), b.when(x < self._counts[1]):
                    for i in b.unrolled(self._cells // count):
                        element = (i * unit.lanes + self._lane) * count
                        row, column = y * unit.m + element // unit.n, x * unit.n + element % unit.n
                        yield b.let(row, "row"), b.let(column, "column"), (f, i * count)
