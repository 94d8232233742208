"""The tile primitive on cooperative matrices: f16 tiles, and f32 sums.

Only the driver knows which lane holds which element of a matrix. So sums reach the kernel through shared
memory, one matrix at a time.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

from tvm_stack.artifact.profiles import VulkanProfile
from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu import intrinsics
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.intrinsics import address
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.tile import PlainTiles, Sums, Tile, Tiles

_PADDING = 8  # halves after a row: the next stays aligned, and starts in other banks


def tiles_for(gpu: Gpu, f16_will_do: bool) -> Tiles:
    profile = gpu.profile
    if f16_will_do and isinstance(profile, VulkanProfile) and profile.matrix_unit == "cooperative":
        return CooperativeTiles(*profile.matrix_shape, profile.subgroup_size)
    return PlainTiles()


@dataclass
class CooperativeTiles:
    m: int
    n: int
    k: int
    lanes: int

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


class _Sums:
    """Subgroups form a grid, and each takes a block of matrices. Those past the edge repeat the last."""

    def __init__(
        self, b: GpuBuilder, unit: CooperativeTiles, rows: int, columns: int, transposed: bool
    ) -> None:
        self._b, self._unit, self._transposed = b, unit, transposed
        self._counts, subgroups = (rows // unit.m, columns // unit.n), b.threads // unit.lanes

        def share(across: int) -> tuple[int, int]:
            return ceil_div(self._counts[0], subgroups // across), ceil_div(self._counts[1], across)

        def cost(across: int) -> tuple[int, int]:
            height, width = share(across)
            return height * width, height + width  # multiplications, then loads

        across = min((subgroups >> shift for shift in range(subgroups.bit_length())), key=cost)
        self._height, self._width = share(across)
        self._subgroup = b.let(b.thread // unit.lanes, "subgroup")
        self._lane = b.let(b.thread % unit.lanes, "lane")
        self._y, self._x = self._subgroup // across * self._height, self._subgroup % across * self._width
        self._size, self._cells = self._height * self._width, unit.m * unit.n // unit.lanes
        self._exchange = b.shared("exchange", (subgroups, unit.m * unit.n))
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

    def add_product(self, left: Tile, right: Tile) -> None:
        b, unit = self._b, self._unit
        rights = b.alloc("right", (self._width,), "float16", intrinsics.RIGHT_MATRIX)
        lefts = b.alloc("left", (1,), "float16", intrinsics.LEFT_MATRIX)

        def load(into: Expr, tile: Tile, first: tuple[Expr, Expr], by_column: bool) -> None:
            b.call(
                intrinsics.matrix_load(into, address(tile.array, first), tile.columns + _PADDING, by_column)
            )

        for k_step in b.loop(left.columns // unit.k, "step"):
            for j in b.unrolled(self._width, "j"):
                first = b.clamped(self._x + j, self._counts[1]) * unit.n, k_step * unit.k
                load(address(rights, j), right, first if self._transposed else first[::-1], self._transposed)
            for i in b.unrolled(self._height):
                row = b.clamped(self._y + i, self._counts[0]) * unit.m
                load(address(lefts, 0), left, (row, k_step * unit.k), False)
                for j in b.unrolled(self._width, "j"):
                    sums = address(self._matrices, i * self._width + j)
                    b.call(intrinsics.matrix_multiply(sums, address(lefts, 0), address(rights, j)))

    def settle(self) -> None:
        b, unit = self._b, self._unit
        for f in b.unrolled(self._size, "f"):
            matrix = address(self._matrices, f)
            b.call(intrinsics.matrix_store(matrix, address(self._exchange, (self._subgroup, 0)), unit.n))
            b.call(intrinsics.matrix_zero(matrix))
            b.call(intrinsics.subgroup_barrier())
            for i in b.unrolled(self._cells):
                product = self._exchange[self._subgroup, i * unit.lanes + self._lane]
                self.values[f, i] = self.values[f, i] + product
            b.call(intrinsics.subgroup_barrier())

    def cells(self) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr]]]:
        b, unit = self._b, self._unit
        for f in b.unrolled(self._size, "f"):
            y, x = b.let(self._y + f // self._width, "y"), b.let(self._x + f % self._width, "x")
            with b.when(y < self._counts[0]), b.when(x < self._counts[1]):
                for i in b.unrolled(self._cells):
                    element = i * unit.lanes + self._lane
                    row, column = y * unit.m + element // unit.n, x * unit.n + element % unit.n
                    yield b.let(row, "row"), b.let(column, "column"), (f, i)
