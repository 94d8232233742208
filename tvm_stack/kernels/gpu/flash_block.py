"""A block of FlashAttention on a matrix unit, for both paged and dense attention.

Each subgroup keeps 16 rows of queries, their scores and their output in registers, and all share tiles of K
and V. Several subgroups may share their rows: each then computes all the scores, and a part of the output's
columns.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.cooperative_unit import SQUARE_WORDS, CooperativeUnit
from tvm_stack.kernels.gpu.matrix_unit import SIDE, UNITS, matrix_unit
from tvm_stack.kernels.gpu.online_softmax import Softmax
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.gpu.staging import PaddedTile, SwizzledTile, tile_words

WIDEST_HEAD = 256  # a wider one would not fit in the registers of one subgroup
RESULT_REGISTERS = 64  # where K and V pass through registers, this bound leaves room for them
_QUERY_REGISTERS = 32  # queries that need more wait in shared memory
_UNROLLED_STRIPS = 4  # the swizzle repeats after this many


def sharing_for(gpu: Gpu, value_dim: int, registers: int = RESULT_REGISTERS) -> int:
    """How many subgroups must share their rows, for the output to take that many registers."""
    return power_above(ceil_div(value_dim * SIDE // gpu.profile.subgroup_size, registers))


@dataclass(frozen=True)
class Layout:
    gpu: Gpu
    threads: int
    keys: int  # in each turn
    head_dim: int  # this and the next are multiples of SIDE
    value_dim: int
    sharing: int  # subgroups with the same rows

    @property
    def cooperative(self) -> bool:
        return self.gpu.profile.matrix_unit == "cooperative"

    @property
    def rows(self) -> int:
        return self.threads // self.gpu.profile.subgroup_size // self.sharing * SIDE

    @property
    def room(self) -> int:
        """The words of shared memory that the matrix unit leaves for tiles."""
        squares = self.threads // self.gpu.profile.subgroup_size * SQUARE_WORDS * self.cooperative
        return self.gpu.profile.shared_memory_bytes // 4 - squares

    def tile(self, pool: Array, start: Expr, chunks: int) -> SwizzledTile:
        """A turn's keys or values."""
        return (PaddedTile if self.cooperative else SwizzledTile)(pool, start, self.keys, chunks)

    def tile_words(self, chunks: int) -> int:
        return self.keys * self.tile(cast(Array, None), 0, chunks).row_words

    @property
    def query_words(self) -> int:
        if self.cooperative:
            return 0
        registers = self.head_dim // SIDE * UNITS[self.gpu.profile.matrix_unit].words
        return tile_words(self.rows, 2 * self.head_dim // VECTOR_BYTES) if registers > _QUERY_REGISTERS else 0


class Block(ABC):
    """The kernel's pool has that many `words`, and any queries that wait in it come last."""

    _rows: Softmax  # a subclass makes it of `_unit`, `_row` and `_own_strips`

    def __init__(self, b: GpuBuilder, layout: Layout, words: int) -> None:
        self._b, self._layout = b, layout
        self._unit = CooperativeUnit(b) if layout.cooperative else matrix_unit(b, "float16")
        self._pool = b.pool(words)
        start, chunks = words - layout.query_words, 2 * layout.head_dim // VECTOR_BYTES
        self._query_tile = SwizzledTile(self._pool, start, layout.rows, chunks)
        self._strips, self._groups = layout.head_dim // SIDE, layout.keys // SIDE
        subgroup, sharing = b.thread // b.gpu.profile.subgroup_size, layout.sharing
        self._row = b.let(subgroup // sharing * SIDE, "row")
        # A subgroup's output columns, in fragments. If they do not divide, the last subgroups overlap.
        self._value_strips = layout.value_dim // SIDE
        self._own_strips = ceil_div(self._value_strips, sharing)
        self._first_strip = self._first_written = b.index(0)
        if sharing > 1:
            self._first_written = b.let(subgroup % sharing * self._own_strips, "written")
            last = self._value_strips - self._own_strips
            self._first_strip = b.let(tirx.min(self._first_written, last), "step")

    @abstractmethod
    def _turns(self) -> Iterator[tuple[Expr, SwizzledTile, SwizzledTile]]:
        """Yields each turn's first key, and its f16 keys and values. A barrier comes before the first."""

    def emit(self) -> None:
        b, unit, rows, parked = self._b, self._unit, self._rows, self._layout.query_words > 0
        queries = self._park_queries() if parked else rows.queries()
        for first_key, keys, values in self._turns():
            products, right = unit.sums("scores", self._groups), unit.rights("right", 1)
            for strip, slot in self._key_strips():
                if parked:
                    unit.load_left((queries, slot), self._query_tile, self._row, strip)
                for group in b.unrolled(self._groups, "group"):
                    unit.load_right((right, 0), keys, group * SIDE, strip)
                    unit.multiply((products, group), (queries, slot), (right, 0))
                unit.end_batch()
            scores = unit.cells_of(products)
            rows.decay(rows.weigh(scores, b.let(first_key, "first")))
            pairs = unit.operands("weights", self._groups)
            rows.pack(scores, pairs)
            weights = unit.as_lefts(pairs)
            for group in b.unrolled(self._groups, "group"):
                for strip in b.unrolled(self._own_strips, "step"):
                    unit.load_right_transposed((right, 0), values, group * SIDE, self._first_strip + strip)
                    unit.multiply((rows.result, strip), (weights, group), (right, 0))
                    unit.end_batch()
        overlap = self._value_strips % self._layout.sharing
        rows.write(self._first_strip, self._first_written if overlap else None)

    @property
    def _rolls_strips(self) -> bool:
        """Whether there are so many that, if all were unrolled, their addresses would fill the registers."""
        return False

    def _key_strips(self) -> Iterator[tuple[Expr, Expr]]:
        """Yields each strip, and its place in the queries' registers."""
        b = self._b
        if not (self._rolls_strips and self._layout.query_words):
            yield from ((strip, strip) for strip in b.unrolled(self._strips, "step"))
            return
        together = math.gcd(self._strips, _UNROLLED_STRIPS)
        for turn in b.loop(self._strips // together, "turn"):
            for slot in b.unrolled(together, "step"):
                yield turn * together + slot, slot

    def _park_queries(self) -> Array:
        """Stores the queries for the first turn's barrier to share, and returns their registers."""
        b, tile = self._b, self._query_tile
        for row, chunk in b.spread(tile.rows, tile.chunks):
            tile.store(b, row, chunk, self._rows.query(row)(0, chunk, 2 * QUAD))
        return self._unit.operands("queries", self._strips)
