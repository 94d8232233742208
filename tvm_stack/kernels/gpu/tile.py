"""The tile primitive: a product of two tiles in shared memory, accumulated in the block's registers.

Kernels never learn which thread holds which cell, so a device's matrix unit can take its place.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div, shared_bytes


def tile_shape(rows: int, columns: int) -> tuple[int, int]:
    """An odd number of quads in a row puts the same quad of adjacent rows in different banks."""
    return rows, (ceil_div(columns, QUAD) | 1) * QUAD


@dataclass(frozen=True)
class Tile:
    """[rows, columns] in shared memory, from row `top` of its array. `columns` is a multiple of QUAD."""

    array: Array
    rows: int
    columns: int
    top: Expr = 0

    @classmethod
    def shared(cls, b: GpuBuilder, name: str, rows: int, columns: int) -> "Tile":
        return cls(b.shared(name, tile_shape(rows, columns)), rows, columns)

    def stage(self, index: Expr, count: int) -> "Tile":
        """One of `count` equal runs of its rows."""
        return replace(self, rows=self.rows // count, top=index * (self.rows // count))

    def takes_as_is(self, dtype: str) -> bool:
        """Whether these are halves that need not pass through f32."""
        return dtype == str(self.array.buffer.dtype) == "float16"

    def copy(self, row: Expr, index: Expr, values: Array) -> None:
        """Writes one vector of the tile's own type. `index` counts such vectors."""
        count = int(values.buffer.shape[0])
        self.array[self.top + row, run(index * count, count)] = values[run(0, count)]


class Sums(Protocol):
    """Sums like `Accumulator`'s. Products reach `values` when the whole block next calls `settle`."""

    values: Array
    adjacent: int  # each of `cells` is the first of this many, in its row and in `values`

    def add_product(self, left: Tile, right: Tile) -> None:
        self.add_together(left, [(self, right)])

    def add_together(self, left: Tile, products: Sequence[tuple[Self, Tile]]) -> None: ...

    def settle(self) -> None: ...

    def cells(self) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr]]]: ...

    def another(self) -> "Sums":
        """More sums of this shape, which take no more shared memory."""


class Tiles(Protocol):
    """One way to multiply tiles."""

    least: int  # a tile's rows are a multiple of this, and its columns of this and of QUAD

    def tile_bytes(self, rows: int, columns: int) -> int: ...

    def sums_bytes(self, threads: int) -> int:
        """The shared memory that each `sums` takes."""

    def tile(self, b: GpuBuilder, name: str, rows: int, columns: int) -> Tile: ...

    def sums(self, b: GpuBuilder, rows: int, columns: int, transposed: bool) -> Sums: ...

    def store(self, b: GpuBuilder, tile: Tile, row: Expr, index: Expr, values: Sequence[Expr]) -> None:
        """Writes f32 values. `index` counts runs of that many."""
        b.store(tile.array, tile.top + row, index, values)


def add_products(sums: Sequence[Sums], left: Tile, rights: Sequence[Tile], together: bool) -> None:
    """Adds a product to each of several sums of one shape. `together`, they share each load from `left`."""
    products = list(zip(sums, rights, strict=True))
    for some in [products] if together else [[each] for each in products]:
        some[0][0].add_together(left, some)


@dataclass
class PlainTiles(Tiles):
    """Multiplies tiles in f32, on any device."""

    pipelined: bool = False
    least = 1

    def tile_bytes(self, rows: int, columns: int) -> int:
        return shared_bytes(tile_shape(rows, columns))

    def sums_bytes(self, threads: int) -> int:
        return 0

    def tile(self, b: GpuBuilder, name: str, rows: int, columns: int) -> Tile:
        return Tile.shared(b, name, rows, columns)

    def sums(self, b: GpuBuilder, rows: int, columns: int, transposed: bool) -> Sums:
        return Accumulator(b, rows, columns, transposed, self.pipelined)


class Accumulator(Sums):
    """[rows, columns] of f32, starting at zero. Two of one shape give a thread the same cells.

    It sums left @ right.T if `transposed`, and otherwise left @ right.
    """

    adjacent = 1

    def __init__(
        self, b: GpuBuilder, rows: int, columns: int, transposed: bool, pipelined: bool = False
    ) -> None:
        self._b, self._rows, self._transposed, self._pipelined = b, rows, transposed, pipelined
        self._unit = 1 if transposed else QUAD  # adjacent columns that one load of `right` serves
        self._units = columns // self._unit

        def share(across: int) -> tuple[int, int]:
            return ceil_div(rows, b.threads // across), ceil_div(self._units, across) * self._unit

        def cost(across: int) -> tuple[int, int]:
            height, width = share(across)
            return height * width, height + width  # multiplications, then loads

        # Threads form a grid, and each takes every `_down`th row and every `_across`th unit.
        self._across = min((b.threads >> shift for shift in range(b.threads.bit_length())), key=cost)
        self._down = b.threads // self._across
        self._height, self._width = share(self._across)
        self._y, self._x = b.let(b.thread // self._across, "y"), b.let(b.thread % self._across, "x")
        self.values = b.zeros("sums", (self._height, self._width))

    def another(self) -> "Accumulator":
        other = copy.copy(self)
        other.values = self._b.zeros("sums", (self._height, self._width))
        return other

    def add_together(self, left: Tile, products: Sequence[tuple[Self, Tile]]) -> None:
        for k_step in self._b.loop(self._steps(left), "step"):
            for sums, right in products:
                sums._add_step(left, right, k_step)
            if self._pipelined:  # a compiler may unroll the steps, and would start all their loads at once
                self._b.do("schedule_barrier")

    def _steps(self, left: Tile) -> int:
        return left.columns // QUAD

    def _add_step(self, left: Tile, right: Tile, k_step: Expr) -> None:
        b, sums = self._b, self.values
        factors = b.alloc("factors", (self._width, QUAD))
        for j in b.unrolled(self._width // self._unit, "j"):
            unit = self._own_unit(j)
            if self._transposed:
                quad = b.load(right.array, right.top + unit, k_step, QUAD)
                for k in b.unrolled(QUAD, "k"):
                    factors[j, k] = quad[k]
            else:
                for k in b.unrolled(QUAD, "k"):
                    quad = b.load(right.array, right.top + k_step * QUAD + k, unit, QUAD)
                    for i in b.unrolled(QUAD):
                        factors[j * QUAD + i, k] = quad[i]
        for i in b.unrolled(self._height):
            row = self._own_row(i)
            quad = b.load(left.array, left.top + row, k_step, QUAD)
            for j in b.unrolled(self._width, "j"):
                for k in b.unrolled(QUAD, "k"):
                    sums[i, j] = sums[i, j] + quad[k] * factors[j, k]

    def _own_row(self, index: Expr) -> Expr:
        return self._b.clamped(index * self._down + self._y, self._rows, self._rows % self._down > 0)

    def _own_unit(self, index: Expr) -> Expr:
        return self._b.clamped(index * self._across + self._x, self._units, self._units % self._across > 0)

    def settle(self) -> None:
        """Does nothing, since products go straight to `values`."""

    def cells(self) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr]]]:
        """Yields this thread's cells, as (row, column, index into `values`)."""
        b = self._b
        for i in b.unrolled(self._height):
            row = b.let(i * self._down + self._y, "row")
            with b.guard(self._rows % self._down > 0, row < self._rows):
                for j in b.unrolled(self._width, "j"):
                    unit = j // self._unit * self._across + self._x
                    with b.guard(self._units % self._across > 0, unit < self._units):
                        yield row, b.let(unit * self._unit + j % self._unit, "column"), (i, j)
