"""Cooperative matrices as a matrix unit, for FlashAttention. A fragment is a row of an array of matrices.

Only the driver knows which lane holds which element of a matrix. So whatever a kernel reads or writes by
lanes passes through the subgroup's own square of shared memory, where a lane has adjacent cells of a row.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm_stack.artifact.profiles import VulkanProfile
from tvm_stack.kernels.builder import Array, Expr, reinterpreted, run
from tvm_stack.kernels.gpu import intrinsics
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder
from tvm_stack.kernels.gpu.intrinsics import address
from tvm_stack.kernels.gpu.matrix_unit import SIDE, Fragment, MatrixUnit
from tvm_stack.kernels.gpu.staging import PaddedTile, SwizzledTile

_STRIDE = SIDE + QUAD  # words in a row of a square; an odd number of quads avoids bank conflicts
SQUARE_WORDS = SIDE * _STRIDE
_HALVES = 2 * QUAD  # f16 values in a chunk


class CooperativeUnit(MatrixUnit):
    adjacent = QUAD
    flushes = True  # a Vulkan driver may

    def __init__(self, b: GpuBuilder) -> None:
        profile = b.gpu.profile
        assert isinstance(profile, VulkanProfile)
        self.lanes, (self._m, self._n, self._k) = profile.subgroup_size, profile.matrix_shape
        super().__init__(b, "float16")
        self.cells = SIDE * SIDE // self.lanes
        self.words, self._run = self.cells // 2, min(self.cells, SIDE)  # a lane has a run in each of its rows
        self._row_masks = tuple(mask for mask in (SIDE, 2 * SIDE) if mask < self.lanes)
        row, self._column = b.let(self._lane % SIDE, "row"), b.let(self._lane // SIDE * self._run, "column")
        self.rows = [row + first for first in range(0, SIDE, self.lanes)]
        self._squares = b.shared("squares", (b.threads // self.lanes * SQUARE_WORDS,), "uint32")
        self._square = b.let(b.thread // self.lanes * SQUARE_WORDS, "square")

    def cell(self, index: int) -> tuple[int, Expr]:
        return index // self._run, self._column + index % self._run

    def left_pair(self, index: int) -> tuple[Expr, Expr]:
        row, column = self.cell(2 * index)
        return self.rows[row], column

    right_pair = left_pair

    def _matrices(self, name: str, count: int, shape: tuple[int, int], scope: str) -> Array:
        dtype = "float32" if scope == intrinsics.SUMS_MATRIX else "float16"
        return self._b.alloc(name, (count, len(_corners(*shape))), dtype, scope)

    def sums(self, name: str, count: int) -> Array:
        sums = self._matrices(name, count, (self._m, self._n), intrinsics.SUMS_MATRIX)
        for fragment in self._b.unrolled(count, "f"):
            for index in range(len(_corners(self._m, self._n))):
                self._b.call(intrinsics.matrix_zero(address(sums, (fragment, index))))
        return sums

    def rights(self, name: str, count: int) -> Array:
        return self._matrices(name, count, (self._k, self._n), intrinsics.RIGHT_MATRIX)

    def load_left(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        self._load(into, tile, row, strip, _corners(self._m, self._k), False)

    def load_right(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        self._load(into, tile, row, strip, [(n, k) for k, n in _corners(self._k, self._n)], True)

    def load_right_transposed(self, into: Fragment, tile: SwizzledTile, row: Expr, strip: Expr) -> None:
        self._load(into, tile, row, strip, _corners(self._k, self._n), False)

    def _load(
        self,
        into: Fragment,
        tile: SwizzledTile,
        row: Expr,
        strip: Expr,
        corners: list[tuple[int, int]],
        by_column: bool,
    ) -> None:
        assert isinstance(tile, PaddedTile)  # a matrix is loaded by a stride
        for index, (top, left) in enumerate(corners):
            first = address(tile.pool, tile.word(row + top, strip * 2 + left // _HALVES))
            self._b.call(intrinsics.matrix_load(_matrix(into, index), first, tile.row_words, by_column))

    def multiply(self, sums: Fragment, left: Fragment, right: Fragment) -> None:
        lefts, rights = _corners(self._m, self._k), _corners(self._k, self._n)
        for k in range(0, SIDE, self._k):
            for index, (m, n) in enumerate(_corners(self._m, self._n)):
                operands = _matrix(left, lefts.index((m, k))), _matrix(right, rights.index((k, n)))
                self._b.call(intrinsics.matrix_multiply(_matrix(sums, index), *operands))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """The square's writes come before this, and the next writes after it."""
        self._b.call(intrinsics.subgroup_barrier())
        yield
        self._b.call(intrinsics.subgroup_barrier())

    def _corner(self, row: int, column: int) -> Expr:
        return address(self._squares, self._square + (row * _STRIDE + column))

    def _vectors(self, per_word: int) -> Iterator[tuple[run, run]]:
        """Yields each vector of this lane's words, and its place in the square."""
        count = min(self._run // per_word, QUAD)
        for first in range(0, self.cells // per_word, count):
            row, column = self.cell(first * per_word)
            yield run(first, count), run(self._square + self.rows[row] * _STRIDE + column // per_word, count)

    def as_lefts(self, words: Array) -> Array:
        count = int(words.buffer.shape[0])
        lefts = self._matrices("lefts", count, (self._m, self._k), intrinsics.LEFT_MATRIX)
        square = PaddedTile(self._squares, self._square, SIDE, _STRIDE // QUAD)
        for fragment in self._b.unrolled(count, "f"):
            for own, place in self._vectors(2):
                self._squares[place] = words[fragment, own]
            with self._reading():
                self.load_left((lefts, fragment), square, 0, 0)
        return lefts

    def cells_of(self, sums: Array) -> Array:
        b, count = self._b, int(sums.buffer.shape[0])
        cells = b.alloc("cells", (count, self.cells))
        for fragment in b.unrolled(count, "f"):
            for index, corner in enumerate(_corners(self._m, self._n)):
                b.call(
                    intrinsics.matrix_store(address(sums, (fragment, index)), self._corner(*corner), _STRIDE)
                )
            with self._reading():
                for own, place in self._vectors(1):
                    cells[fragment, own] = reinterpreted(self._squares[place], "float32")
        return cells

    def scale_rows(self, sums: Array, factors: Sequence[Expr]) -> None:
        b, tops = self._b, range(0, SIDE, self._m)
        spread = b.alloc("spread", (self.cells,), "uint32")
        for index in range(self.cells):
            spread[index] = reinterpreted(factors[self.cell(index)[0]], "uint32")
        for own, place in self._vectors(1):
            self._squares[place] = spread[own]
        scales = self._matrices("scales", 1, (self._m, SIDE), intrinsics.SUMS_MATRIX)
        with self._reading():
            for index, top in enumerate(tops):
                b.call(
                    intrinsics.matrix_load(address(scales, (0, index)), self._corner(top, 0), _STRIDE, False)
                )
        for fragment in b.unrolled(int(sums.buffer.shape[0]), "f"):
            for index, (top, _) in enumerate(_corners(self._m, self._n)):
                scale = address(scales, (0, tops.index(top)))
                b.call(intrinsics.matrix_scale(address(sums, (fragment, index)), scale))


def _corners(rows: int, columns: int) -> list[tuple[int, int]]:
    """Where each matrix of that shape starts within a fragment."""
    return list(itertools.product(range(0, SIDE, rows), range(0, SIDE, columns)))


def _matrix(fragment: Fragment, index: int) -> Expr:
    return address(fragment[0], (fragment[1], index))
