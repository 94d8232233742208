"""FlashAttention over whole sequences. Q, K and V are rounded to f16 as they are loaded.

A block takes some queries of one head. A value that f16 cannot hold makes NaN of the results that it reaches.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.dense_params import AttentionParams
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.feeding import Feed, Put, overlapping
from tvm_stack.kernels.gpu.flash_block import WIDEST_HEAD, Block, Layout, sharing_for
from tvm_stack.kernels.gpu.matrix_unit import SIDE, MatrixUnit
from tvm_stack.kernels.gpu.numbers import f32, within_f16
from tvm_stack.kernels.gpu.online_softmax import Read, Softmax, Write
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.staging import SwizzledTile
from tvm_stack.ops import DenseAttention, Heads

LOWEST = float(np.finfo(np.float32).min)  # the first peak: finite, so that a score of -inf weighs nothing
_CHUNK = 8  # values in 16 bytes of a tile
_HELD_REGISTERS = 32  # for the next turn's K and V


def fit(gpu: Gpu, op: DenseAttention) -> Layout | None:
    cooperative = gpu.profile.matrix_unit == "cooperative"
    tiles = gpu.schedule.cooperative if cooperative else gpu.schedule.tensor if gpu.has_matrix_unit else None
    head_dim, value_dim = (ceil_div(size, SIDE) * SIDE for size in (op.head_dim, op.value_dim))
    if not tiles or max(head_dim, value_dim) > WIDEST_HEAD:
        return None
    threads, keys = gpu.threads(tiles.prefill.threads), int(tiles.prefill.keys)
    sharing = min(sharing_for(gpu, value_dim), threads // gpu.profile.subgroup_size)
    while True:
        layout = Layout(gpu, threads, keys, head_dim, value_dim, sharing)
        fits = _stage_words(layout) + layout.query_words <= layout.room
        if (fits and keys * (head_dim + value_dim) <= _HELD_REGISTERS * threads) or keys == SIDE:
            return layout if fits else None
        keys //= 2


def _stage_words(layout: Layout) -> int:
    return sum(layout.tile_words(size // _CHUNK) for size in (layout.head_dim, layout.value_dim))


def launch(b: GpuBuilder, p: AttentionParams, layout: Layout) -> None:
    grid = [p.batch.astype("int32"), p.op.q.count, ceil_div(p.queries.astype("int32"), layout.rows)]
    for item, head, tile in b.launch(grid, layout.threads):
        _Block(b, layout, _Work(b, p, item, head, b.let(tile * layout.rows, "first"))).emit()


class _Item(Array):
    """One item of a batch, indexed as [tokens, width]."""

    def __init__(self, b: GpuBuilder, whole: Array, item: Expr) -> None:
        super().__init__(b, whole.buffer)
        self._item = item

    def _indices(self, index: Any) -> list[Expr]:
        return super()._indices((self._item, *index))


class _Head:
    """A head of Q, K or V, with zeros after its `size` columns. Tokens past the last repeat it."""

    def __init__(self, b: GpuBuilder, source: _Item, heads: Heads, start: Expr, size: int) -> None:
        self._b, self._source, self._start, self._size = b, source, b.let(start, "column"), size
        self._tokens = source.buffer.shape[1].astype("int32")
        self._alignment = math.gcd(heads.offset, heads.stride, size)

    def load(self, token: Expr, index: Expr, count: int) -> list[Expr]:
        """Columns [index * count, +count). Only the loads are made here."""
        b, size, lanes = self._b, self._size, math.gcd(count, self._alignment)
        token, padded, values = b.clamped(token, self._tokens), size % SIDE > 0, []
        for part in range(count // lanes):
            vector = index * (count // lanes) + part
            place = self._start // lanes + b.clamped(vector, size // lanes, padded)
            loaded = b.load(self._source, token, place, lanes)
            for i in range(lanes):
                values.append(tirx.Select(vector < size // lanes, loaded[i], f32(0)) if padded else loaded[i])
        return values


class _Work:
    """A block's queries, from the `first` on."""

    def __init__(self, b: GpuBuilder, p: AttentionParams, item: Expr, head: Expr, first: Expr) -> None:
        op, self.p, self.item, self.head, self.first = p.op, p, item, head, first
        self.queries, self.keys = p.queries.astype("int32"), p.keys.astype("int32")
        starts = p.columns(head)
        self.q = _Head(b, _Item(b, p.q, item), op.q, starts[0], op.head_dim)
        self.k = _Head(b, _Item(b, p.k, item), op.k, starts[1], op.head_dim)
        self.v = _Head(b, _Item(b, p.v, item), op.v, starts[2], op.value_dim)


class _Rows(Softmax):
    """Scores are natural logarithms, since a bias may be so low that it would overflow in any other base."""

    _lowest = LOWEST

    def __init__(
        self, b: GpuBuilder, unit: MatrixUnit, row: Expr, head_dim: int, strips: int, work: _Work
    ) -> None:
        super().__init__(b, unit, row, head_dim, strips)
        self._work, self._op = work, work.p.op

    def _power(self, difference: Expr) -> Expr:
        return difference * f32(math.log2(math.e))

    def query(self, row: Expr) -> Read:
        def read(strip: Expr, index: Expr, count: int) -> list[Expr]:
            values = self._work.q.load(self._work.first + row, strip * (SIDE // count) + index, count)
            return [within_f16(value * f32(self._op.scale)) for value in values]

        return read

    def _adjust(self, scores: Array, first_key: Expr) -> None:
        b, work, op, groups = self._b, self._work, self._op, int(scores.buffer.shape[0])
        tokens = [work.first + self._row + row for row in self._unit.rows]

        def cells() -> Iterator[tuple[tuple[Expr, int], int, Expr]]:
            for group in b.unrolled(groups, "group"):
                for i, row, column in self._cells:
                    yield (group, i), row, first_key + group * SIDE + column

        if op.bias:
            places = [work.p.bias_row(work.item, work.head, b.clamped(x, work.queries)) for x in tokens]
            for cell, row, key in cells():
                scores[cell] = scores[cell] + work.p.bias[(*places[row], tirx.min(key, work.keys - 1))]
        seen_by_all = tirx.min(work.keys, work.first + 1) if op.causal else work.keys
        with b.when(first_key + groups * SIDE > seen_by_all):
            for cell, row, key in cells():
                visible = tirx.all(key < work.keys, *([key <= tokens[row]] if op.causal else []))
                scores[cell] = tirx.Select(visible, scores[cell], f32(-math.inf))

    def _writer(self, row: Expr, peak: Expr, total: Expr) -> Iterator[Write]:
        b, work, size = self._b, self._work, self._op.value_dim
        out, token = _Item(b, work.p.out, work.item), b.let(work.first + row, "token")
        empty, inverse = f32(0 if self._op.zero_empty_rows else math.nan), b.let(f32(1) / total)

        def write(index: Expr, sums: Sequence[Expr]) -> None:
            results = [tirx.Select(tirx.EQ(total, f32(0)), empty, x * inverse) for x in sums]
            lanes = math.gcd(len(sums), size)
            for first in range(0, len(sums), lanes):
                vector = index * (len(sums) // lanes) + first // lanes
                with b.guard(size % SIDE > 0, vector < size // lanes):
                    b.store(out, token, work.head * (size // lanes) + vector, results[first : first + lanes])

        with b.when(token < work.queries):
            yield write


class _Block(Block):
    def __init__(self, b: GpuBuilder, layout: Layout, work: _Work) -> None:
        self._work, self._stage_words = work, _stage_words(layout)
        self._stages = min((layout.room - layout.query_words) // self._stage_words, 2)
        super().__init__(b, layout, self._stages * self._stage_words + layout.query_words)
        self._rows = _Rows(b, self._unit, self._row, layout.head_dim, self._own_strips, work)

    def _tiles(self, stage: Expr) -> tuple[SwizzledTile, SwizzledTile]:
        layout = self._layout
        keys = layout.tile(self._pool, stage * self._stage_words, layout.head_dim // _CHUNK)
        return keys, layout.tile(self._pool, keys.end, layout.value_dim // _CHUNK)

    def _feed(self, side: int, head: _Head) -> Feed:
        keys = self._layout.keys

        def fetch(turn: Expr, key: Expr, chunk: Expr) -> Put:
            values = [within_f16(x) for x in head.load(turn * keys + key, chunk, _CHUNK)]
            return lambda stage: self._tiles(stage)[side].store(self._b, key, chunk, values)

        return Feed(keys, self._tiles(0)[side].chunks, fetch)

    def _turns(self) -> Iterator[tuple[Expr, SwizzledTile, SwizzledTile]]:
        b, work, layout = self._b, self._work, self._layout
        seen = tirx.min(work.first + layout.rows, work.keys) if work.p.op.causal else work.keys
        turns, feeds = (
            b.let(ceil_div(seen, layout.keys), "turns"),
            [self._feed(0, work.k), self._feed(1, work.v)],
        )
        with b.when(turns > 0):
            for turn, stage in overlapping(b, feeds, turns, self._stages):
                yield turn * layout.keys, *self._tiles(stage)
