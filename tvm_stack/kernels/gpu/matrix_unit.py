"""The tile primitive for matrix units: a subgroup adds left @ right.T, both [16, 16], to f32 sums.

A fragment is one lane's share of such a tile, and a row of a register array. Kernels ask the unit which
elements a lane holds, and assume nothing else of its layout.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder
from tvm_stack.kernels.gpu.intrinsics import (
    address,
    multiply_fragments,
    pack_f16,
    permute,
    pick_bytes,
    shuffle_xor,
    word,
)
from tvm_stack.kernels.gpu.staging import SwizzledTile
from tvm_stack.kernels.levels import EACH_BYTE

SIDE = 16
OPERAND_TYPES = {"float16": "f16", "bfloat16": "bf16"}  # as the instructions name them
Fragment = tuple[Array, Expr]


class MatrixUnit(ABC):
    lanes: int
    words: int  # words in an operand's fragment
    cells: int  # sums in a fragment
    adjacent: int  # cells come in runs of this many columns
    flushes = False  # some of its chips take subnormal operands for zero
    rows: list[Expr]  # the rows in which this lane has sums
    _row_masks: tuple[int, ...]  # the bits in which lanes with the same rows differ

    def __init__(self, b: GpuBuilder, dtype: str) -> None:
        self._b, self._type = b, OPERAND_TYPES[dtype]
        self._lane = b.let(b.thread % self.lanes, "lane")

    def operands(self, name: str, count: int) -> Array:
        return self._b.alloc(name, (count, self.words), "uint32")

    def sums(self, name: str, count: int) -> Array:
        return self._b.zeros(name, (count, self.cells))

    @abstractmethod
    def cell(self, index: int) -> tuple[int, Expr]:
        """Which of `rows` a sum is in, and its column."""

    @abstractmethod
    def left_pair(self, index: int) -> tuple[Expr, Expr]:
        """The row and the first column of the pair in a word."""

    @abstractmethod
    def right_pair(self, index: int) -> tuple[Expr, Expr]: ...

    @abstractmethod
    def load_left(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        """Loads rows [row, +16) of a tile's strip, which is columns [16 * strip, +16)."""

    @abstractmethod
    def load_right(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None: ...

    @abstractmethod
    def load_right_transposed(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None: ...

    @abstractmethod
    def multiply(self, sums: Fragment, left: Fragment, right: Fragment) -> None: ...

    def load_right_bytes(self, into: Fragment, tile: SwizzledTile, row: Expr, chunk: Expr) -> None:
        """Takes a chunk for 16 columns of a byte each, and puts each at the bottom of its half word."""
        raise NotImplementedError

    def load_right_nibbles(self, into: Fragment, tile: SwizzledTile, row: Expr, chunk: Expr) -> None:
        """Takes a chunk's low nibbles and then its high ones for 32 columns, and puts each atop its byte."""
        raise NotImplementedError

    def multiply_bytes(self, left: Fragment, right: Fragment, start: int) -> Array:
        """The int32 cells of start + left @ right.T, where each pair of an operand is four int8 values."""
        raise NotImplementedError

    def end_batch(self) -> None:
        """Where operands are large, keeps the compiler from loading later ones before this point."""
        if self.words > QUAD:
            self._b.do("schedule_barrier")

    def pack_left(self, into: Fragment, cells: Sequence[Expr]) -> None:
        """Packs f32 values that are laid out as sums into an f16 left operand."""
        for index in range(self.words):
            into[0][into[1], index] = pack_f16(cells[2 * index], cells[2 * index + 1])

    # Where the sums and operands are opaque, as cooperative matrices are, these four do some work.

    def rights(self, name: str, count: int) -> Array:
        """Operands for `load_right` and `load_right_transposed` to fill."""
        return self.operands(name, count)

    def as_lefts(self, words: Array) -> Array:
        """The left operands whose pairs these are."""
        return words

    def cells_of(self, sums: Array) -> Array:
        """The sums in registers, each where `cell` says."""
        return sums

    def scale_rows(self, sums: Array, factors: Sequence[Expr]) -> None:
        """Multiplies all fragments by a factor for each of `rows`."""
        cells = [(index, self.cell(index)[0]) for index in range(self.cells)]
        for fragment in self._b.unrolled(int(sums.buffer.shape[0]), "step"):
            for index, row in cells:
                sums[fragment, index] = sums[fragment, index] * factors[row]

    def across_row(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combines a value over the lanes that have sums in the same rows."""
        result = self._b.register(value)
        for mask in self._row_masks:
            result.value = combine(result.value, self._b.let(shuffle_xor(result.value, mask)))
        return result.value


class _Mma(MatrixUnit):
    """`mma.sync.m16n8k16`, twice, with `ldmatrix`. The layouts are those of the PTX manual."""

    lanes, words, cells, adjacent, _row_masks = 32, 4, 8, 2, (1, 2)

    def __init__(self, b: GpuBuilder, dtype: str) -> None:
        super().__init__(b, dtype)
        row, self._column = b.let(self._lane // 4, "row"), b.let(self._lane % 4 * 2, "column")
        self.rows = [row, row + 8]

    def cell(self, index: int) -> tuple[int, Expr]:
        return index // 2 % 2, self._column + (index // 4 * 8 + index % 2)

    def left_pair(self, index: int) -> tuple[Expr, Expr]:
        return self.rows[index % 2], self._column + index // 2 * 8

    def right_pair(self, index: int) -> tuple[Expr, Expr]:
        return self.rows[index // 2], self._column + index % 2 * 8

    def load_left(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        self._load("ldmatrix", into, tile, row + self._lane % 16, strip * 2 + self._lane // 16)

    def load_right(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        lane = self._lane
        self._load("ldmatrix", into, tile, row + lane // 16 * 8 + lane % 8, strip * 2 + lane // 8 % 2)

    def load_right_transposed(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        self._load("ldmatrix_transposed", into, tile, row + self._lane % 16, strip * 2 + self._lane // 16)

    def _load(self, name: str, into: Fragment, tile: SwizzledTile, row: Expr, chunk: Expr) -> None:
        self._b.do(name, _first(into), address(tile.pool, tile.word(row, chunk)))

    def multiply(self, sums: Fragment, left: Fragment, right: Fragment) -> None:
        for half in range(2):
            operands = _first(sums, 4 * half), _first(left), _first(right, 2 * half)
            self._b.do(f"mma_{self._type}", *operands)

    def load_right_bytes(self, into: Fragment, tile: SwizzledTile, row: Expr, chunk: Expr) -> None:
        selector = word(0x01010000) + self._column.astype("uint32") * word(EACH_BYTE)
        first = self._b.let(tile.word(self.rows[0], chunk), "first")
        for side in range(2):
            held = self._b.viewed(tile.pool[run(tile.below(first, row + 8 * side), QUAD)], "uint32")
            for half in range(2):
                into[0][into[1], 2 * side + half] = permute(held[2 * half], held[2 * half + 1], selector)

    def load_right_nibbles(self, into: Fragment, tile: SwizzledTile, row: Expr, chunk: Expr) -> None:
        first = self._b.let(tile.word(self.rows[0], chunk) + self._column // 2, "first")
        for side in range(2):
            held = self._b.let(tile.pool[tile.below(first, row + 8 * side)])
            into[0][into[1], 2 * side], into[0][into[1], 2 * side + 1] = held << word(4), held

    def multiply_bytes(self, left: Fragment, right: Fragment, start: int) -> Array:
        cells = self._b.alloc("products", (self.cells,), "int32")
        for half in range(2):
            self._b.do("mma_s8", address(cells, 4 * half), _first(left), _first(right, 2 * half), start)
        return cells


class _RowPerLane(MatrixUnit):
    """AMD's 16x16x16 instructions. Lane l has adjacent columns of row l % 16, in operands and in sums.

    The hardware gives a lane one column of its result. So `right` is its A, and it computes our transpose.
    """

    def __init__(self, b: GpuBuilder, dtype: str) -> None:
        super().__init__(b, dtype)
        self.rows, self._part = [b.let(self._lane % SIDE, "row")], b.let(self._lane // SIDE, "part")
        self._column = b.let(self._part * (2 * self.words) % SIDE, "column")  # an operand's first column

    def cell(self, index: int) -> tuple[int, Expr]:
        return 0, self._part * self.cells + index

    def left_pair(self, index: int) -> tuple[Expr, Expr]:
        return self.rows[0], self._column + 2 * index

    right_pair = left_pair

    def load_left(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        count = min(self.words, QUAD)
        for first in range(0, self.words, count):
            at = self._word(tile, row, self.rows[0], strip, self._column + 2 * first)
            into[0][into[1], run(first, count)] = tile.pool[run(self._b.let(at // count) * count, count)]

    load_right = load_left

    def load_right_transposed(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        # The bytes of both words' low halves, or of their high halves.
        selector = word(0x05040100) + (self.rows[0] % 2).astype("uint32") * word(0x02020202)
        for index in range(self.words):
            first = self._column + 2 * index
            low, high = (tile.pool[self._word(tile, row, first + i, strip, self.rows[0])] for i in range(2))
            into[0][into[1], index] = permute(low, high, selector)

    @staticmethod
    def _word(tile: SwizzledTile, top: Expr, row: Expr, strip: Expr, column: Expr) -> Expr:
        return tile.below(tile.word(row, strip * 2 + column // 8) + column % 8 // 2, top)

    def multiply(self, sums: Fragment, left: Fragment, right: Fragment) -> None:
        a, b = (array[index, run(0, self.words)] for array, index in (right, left))
        place = sums[1], run(0, self.cells)
        sums[0][place] = multiply_fragments(self._type, a, b, sums[0][place])

    def load_right_bytes(self, into: Fragment, tile: SwizzledTile, row: Expr, chunk: Expr) -> None:
        held = self._words(tile, row, chunk, self._column // 4, self.words // 2)
        for index in range(self.words):
            into[0][into[1], index] = pick_bytes(held[index // 2], word(0x4342 if index % 2 else 0x4140))

    def load_right_nibbles(self, into: Fragment, tile: SwizzledTile, row: Expr, chunk: Expr) -> None:
        held = self._words(tile, row, chunk, self._column // 2 % QUAD, min(self.words, QUAD))
        for index in range(self.words):
            shift = 4 - (self._column // 8 + index // QUAD) * 4
            into[0][into[1], index] = held[index % QUAD] << shift.astype("uint32")

    def _words(self, tile: SwizzledTile, top: Expr, chunk: Expr, first: Expr, count: int) -> Array:
        """Some of a chunk in this lane's row."""
        at = self._b.let(tile.below(tile.word(self.rows[0], chunk) + first, top) // count)
        return self._b.viewed(tile.pool[run(at * count, count)], "uint32")

    def multiply_bytes(self, left: Fragment, right: Fragment, start: int) -> Array:
        a, b = (array[index, run(0, self.words)] for array, index in (right, left))
        starts = tirx.Broadcast(tirx.const(start, "int32"), self.cells)
        return self._b.viewed(multiply_fragments("s8", a, b, starts), "int32")


class _Mfma(_RowPerLane):
    lanes, words, cells, adjacent, _row_masks = 64, 2, 4, 4, (16, 32)
    flushes = True  # gfx90a does


class _Wmma12(_RowPerLane):
    """The hardware numbers K in another order, but in the same one for both operands."""

    lanes, words, cells, adjacent, _row_masks = 32, 4, 8, 4, (16,)


class _Wmma11(_RowPerLane):
    """Both halves of a wave hold whole rows of an operand, and they take turns at the columns of sums."""

    lanes, words, cells, adjacent, _row_masks = 32, 8, 8, 1, (16,)

    def cell(self, index: int) -> tuple[int, Expr]:
        return 0, self._part + 2 * index

    def pack_left(self, into: Fragment, cells: Sequence[Expr]) -> None:
        odd = self._part > 0
        for index, own in enumerate(cells):
            other = self._b.let(shuffle_xor(own, SIDE))
            into[0][into[1], index] = pack_f16(tirx.Select(odd, other, own), tirx.Select(odd, own, other))


UNITS: dict[str, type[MatrixUnit]] = {
    "mma": _Mma,
    "wgmma": _Mma,
    "mfma": _Mfma,
    "wmma11": _Wmma11,
    "wmma12": _Wmma12,
}


def matrix_unit(b: GpuBuilder, dtype: str) -> MatrixUnit:
    profile = b.gpu.profile
    unit = UNITS[profile.matrix_unit]
    if unit.lanes != profile.subgroup_size:
        raise BuildError(
            f"The profile {profile.name} has a `subgroup_size` of {profile.subgroup_size}, and its "
            f"matrix unit, {profile.matrix_unit}, needs {unit.lanes}. Correct the one or the other."
        )
    return unit(b, dtype)


def _first(fragment: Fragment, offset: int = 0) -> Expr:
    return address(fragment[0], (fragment[1], offset))
