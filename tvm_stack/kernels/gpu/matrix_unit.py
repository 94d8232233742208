"""The tile primitive for matrix units: a subgroup adds left @ right.T, both [16, 16], to f32 sums.

A fragment is one lane's share of such a tile, and a row of a register array. Kernels ask the unit which
elements a lane holds, and assume nothing else of its layout.
"""

from collections.abc import Callable, Sequence

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.intrinsics import address, call, pack_f16
from tvm_stack.kernels.gpu.staging import SwizzledTile

SIDE = 16
Fragment = tuple[Array, Expr]


class MatrixUnit:
    """`mma.sync.m16n8k16`, twice, with `ldmatrix`. The layouts are those of the PTX manual."""

    words = 4  # in an operand's fragment
    cells = 8  # in a fragment of sums
    adjacent = 2  # cells come in runs of this many columns

    def __init__(self, b: GpuBuilder, dtype: str) -> None:
        self._b, self._type = b, {"float16": "f16", "bfloat16": "bf16"}[dtype]
        self._lane = b.let(b.thread % 32, "lane")
        row, self._column = b.let(self._lane // 4, "row"), b.let(self._lane % 4 * 2, "column")
        self.rows = [row, row + 8]  # those in which this lane has sums

    def operands(self, name: str, count: int) -> Array:
        return self._b.alloc(name, (count, self.words), "uint32")

    def sums(self, name: str, count: int) -> Array:
        return self._b.zeros(name, (count, self.cells))

    def cell(self, index: int) -> tuple[int, Expr]:
        """Which of `rows` a sum is in, and its column."""
        return index // 2 % 2, self._column + (index // 4 * 8 + index % 2)

    def left_pair(self, word: int) -> tuple[Expr, Expr]:
        """The row and the first column of the pair in a word."""
        return self.rows[word % 2], self._column + word // 2 * 8

    def right_pair(self, word: int) -> tuple[Expr, Expr]:
        return self.rows[word // 2], self._column + word % 2 * 8

    def load_left(self, into: Fragment, tile: SwizzledTile, row: Expr, step: Expr) -> None:
        """From rows [row, +16) and columns [16 * step, +16) of a tile."""
        self._load("ldmatrix", into, tile, row + self._lane % 16, step * 2 + self._lane // 16)

    def load_right(self, into: Fragment, tile: SwizzledTile, row: Expr, step: Expr) -> None:
        lane = self._lane
        self._load("ldmatrix", into, tile, row + lane // 16 * 8 + lane % 8, step * 2 + lane // 8 % 2)

    def load_right_transposed(self, into: Fragment, tile: SwizzledTile, row: Expr, step: Expr) -> None:
        self._load("ldmatrix_transposed", into, tile, row + self._lane % 16, step * 2 + self._lane // 16)

    def _load(self, name: str, into: Fragment, tile: SwizzledTile, row: Expr, chunk: Expr) -> None:
        self._b.call(call("void", name, _first(into), address(tile.pool, tile.word(row, chunk))))

    def pack_left(self, into: Fragment, cells: Sequence[Expr]) -> None:
        """From f32 values that lie as sums do, to f16."""
        for word in range(self.words):
            into[0][into[1], word] = pack_f16(cells[2 * word], cells[2 * word + 1])

    def multiply(self, sums: Fragment, left: Fragment, right: Fragment) -> None:
        for half in range(2):
            operands = _first(sums, 4 * half), _first(left), _first(right, 2 * half)
            self._b.call(call("void", f"mma_{self._type}", *operands))

    def across_row(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Over the lanes that have sums in the same rows."""
        return self._b.across(value, 4, combine)


def _first(fragment: Fragment, offset: int = 0) -> Expr:
    return address(fragment[0], (fragment[1], offset))
