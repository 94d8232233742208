"""Paged attention with online softmax, for any mix of prefill and decode.

A row is one query head of one token. A tile is several rows that read the same keys: the heads of a GQA
group, times some adjacent tokens in prefill. Keys go by in blocks at fixed positions, and a key that a
row cannot see adds exactly zero, so a row's bits do not depend on its tile.
"""

import math
import operator
from collections.abc import Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, run
from tvm_stack.kernels.cpu.pages import KEYS, VALUES, Cache
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import (
    absolute,
    cast,
    exp,
    exp2_negative,
    fma,
    fold,
    like,
    pad,
    prefetch,
    spans,
    splat,
    widen,
)
from tvm_stack.kernels.paged import first_seen, head_slope
from tvm_stack.ops import PAGE_SIZE, SCALE_BYTES, Attention

# These fix the order of the sums, so a schedule may not change them.
_LANES = PAGE_SIZE
_BLOCK_PAGES = 4
_BLOCK = _BLOCK_PAGES * PAGE_SIZE
_CACHE_LINE = 64  # bytes
# Scores are in powers of two. A row's peak starts far above a masked score, whose weight is therefore 0.
_UNSEEN, _FIRST_PEAK, _LOG2_E = -3e38, -2e38, 1 / math.log(2)


def attention(cpu: Cpu, op: Attention) -> tirx.PrimFunc:
    return _Attention(cpu, op).build()


def _capped(b: Builder, score: Expr, cap: float) -> Expr:
    """cap * tanh(score / cap). Near zero it takes the series: the cap would magnify what exp's form loses."""
    x = b.let(score * like(1 / cap, score))
    square, series, one = b.let(x * x), like(62 / 2835, x), like(1.0, x)
    for coefficient in (-17 / 315, 2 / 15, -1 / 3, 1.0):
        series = fma(series, square, like(coefficient, x))
    far = one - (one + one) / (exp(b, x + x) + one)
    return tirx.Select(absolute(x) < like(0.25, x), x * series, far) * like(cap, x)


class _Attention:
    def __init__(self, cpu: Cpu, op: Attention) -> None:
        self.cpu, self.op = cpu, op
        self.b = b = Builder()
        self.n = n = b.dim("n")
        self.queries = b.param("queries", (n, op.q.count * op.head_dim))
        self.cache = Cache.params(b, op, n)
        self.sinks = b.param("sinks", (op.q.count,)) if op.sinks else None
        self.out = b.param("out", (n, op.q.count * op.value_dim))
        self.group = op.q.count // op.k.count
        most = cpu.schedule.attention.tile_rows
        self.tile_heads = max(size for size in range(1, most + 1) if self.group % size == 0)
        self.tile_tokens = most // self.tile_heads

    def build(self) -> tirx.PrimFunc:
        b, sequences, size = self.b, self.cache.sequences, self.tile_tokens
        tiles = b.let(tirx.ceildiv(self.n, size))
        for task in b.parallel(tiles * (self.op.q.count // self.tile_heads)):
            head, turn = b.let(task // tiles * self.tile_heads), b.let(task % tiles)
            # Threads start with equal ranges, and late tokens cost more: alternate early and late tiles.
            first = b.let(tirx.Select(turn % 2 == 0, turn // 2, tiles - 1 - turn // 2) * size)
            count = b.let(tirx.min(self.n - first, size))
            if size == 1:
                _Tile(self, first, 1, head).emit()
                continue
            with b.when(tirx.all(count == size, sequences[first] == sequences[first + count - 1])):
                _Tile(self, first, size, head).emit()
            with b.otherwise():
                for token in b.loop(count, "token"):
                    _Tile(self, b.let(first + token), 1, head).emit()
        return b.finish()


class _Tile:
    def __init__(self, kernel: _Attention, token: Expr, tokens: int, head: Expr) -> None:
        b, op, cache = kernel.b, kernel.op, kernel.cache
        self.kernel, self.b, self.op, self.cache = kernel, b, op, cache
        self.token, self.tokens, self.head = token, tokens, head
        self.rows = tokens * kernel.tile_heads
        self.vectors = max(kernel.cpu.schedule.attention.accumulators // self.rows, 1)  # for each row
        self.kv_head = b.let(head // kernel.group)
        self.sequence = b.let(b.index(cache.sequences[token]))
        self.position = b.let(b.index(cache.positions[token]))
        # The first and last key that any row sees. Nothing outside them reaches a sum.
        self.oldest = b.let(first_seen(op, self.position)) if op.window else b.index(0)
        self.newest = b.let(self.position + tokens - 1)
        self.weights = b.alloc("weights", (self.rows, _BLOCK))  # holds the scores at first
        self.mixed = b.alloc("mixed", (self.rows, op.value_dim))
        self.total = b.alloc("total", (self.rows, _LANES))
        self.peak = b.alloc("peak", (self.rows,))
        self.decay = b.alloc("decay", (self.rows,))
        self.slopes = b.alloc("slopes", (self.rows,)) if op.slopes else None

    def emit(self) -> None:
        b, dim = self.b, self.op.value_dim
        for row in b.loop(self.rows, "row"):
            self.peak[row] = splat(_FIRST_PEAK, 1)
            if self.slopes:
                self.slopes[row] = head_slope(b, self.op, self.head + row % self.kernel.tile_heads)
            self.total[row, run(0, _LANES)] = splat(0.0, _LANES)
            for start, count in spans(b, dim, _LANES):
                self.mixed[row, run(start, count)] = splat(0.0, count)
        for turn in b.loop(self.newest // _BLOCK - self.oldest // _BLOCK + 1, "block"):
            block = b.let(self.oldest // _BLOCK + turn)
            (self._score if self.op.v else self._score_latents)(block)
            self._softmax(block)
            for start, count in spans(b, dim, self.vectors * _LANES):
                self._mix(block, start, count)
        for row in b.loop(self.rows, "row"):
            total = fold(b, self.total[row, run(0, _LANES)], operator.add)
            if (sinks := self.kernel.sinks) is not None:
                sink = sinks[self.head + row % self.kernel.tile_heads]
                total = b.let(total + exp(b, fma(self.peak[row], splat(-math.log(2), 1), sink)))
            token, column = self._place(row, dim)
            for start, count in spans(b, dim, _LANES):
                result = self.mixed[row, run(start, count)] / splat(total, count)
                self.kernel.out[token, run(column + start, count)] = result

    def _place(self, row: Expr, dim: int) -> tuple[Expr, Expr]:
        """A row's token, and its first column among heads of that size."""
        heads = self.kernel.tile_heads
        return self.token + row // heads, (self.head + row % heads) * dim

    def _page(self, index: Expr) -> Expr:
        """An index outside the tile's range gives the nearest page in it, whose scores get masked."""
        index = tirx.max(tirx.min(index, self.newest // PAGE_SIZE), self.oldest // PAGE_SIZE)
        return self.b.let(self.b.index(self.cache.block_table[self.sequence, index]))

    def _load(self, page: Expr, start: Expr, count: int) -> Expr:
        stored = self.cache.pool[page, run(start, count)]
        return self.b.let(widen(self.b, stored, self.op.kv_dtype, self.kernel.cpu.profile))

    def _score(self, block: Expr) -> None:
        b, cache = self.b, self.cache
        together = max(size for size in (1, 2, 4) if size <= self.vectors)
        for part in b.loop(_BLOCK_PAGES // together, "part"):
            pages = [self._page(block * _BLOCK_PAGES + part * together + i) for i in range(together)]
            sums = [[b.register(splat(0.0, _LANES)) for _ in pages] for _ in range(self.rows)]
            with b.when(block * _BLOCK + part * together * PAGE_SIZE <= self.newest):
                for element, new_line in self._elements():
                    keys = [self._load(page, cache.key(self.kv_head, 0, element), _LANES) for page in pages]
                    for page in pages if new_line else ():  # V is as large as K, and is read next
                        prefetch(b, cache.pool[page, cache.value(self.kv_head, 0, element * _LANES)])
                    for row, registers in enumerate(sums):
                        token, column = self._place(row, self.op.head_dim)
                        query = b.let(splat(self.kernel.queries[token, column + element], _LANES))
                        for total, key in zip(registers, keys, strict=True):
                            total.value = fma(query, key, total.value)
            for row, registers in enumerate(sums):
                for i, total in enumerate(registers):
                    self.weights[row, run((part * together + i) * _LANES, _LANES)] = total.value

    def _score_latents(self, block: Expr) -> None:
        """Each lane sums some elements of one key's product, since a key lies in one run."""
        b, cpu, dim = self.b, self.kernel.cpu, self.op.head_dim
        fitting = cpu.schedule.attention.accumulators * _LANES // cpu.lanes // self.rows
        together = max(size for size in (1, 2, 4, 8) if size <= max(fitting, 1))
        for part in b.loop(tirx.min(self.newest - block * _BLOCK, _BLOCK - 1) // together + 1, "part"):
            first = b.let(part * together)
            page = self._page(block * _BLOCK_PAGES + first // PAGE_SIZE)
            base = b.let(self.cache.value(self.kv_head, first % PAGE_SIZE, 0))
            sums = [[b.register(splat(0.0, cpu.lanes)) for _ in range(together)] for _ in range(self.rows)]
            for start, count in spans(b, dim, cpu.lanes):
                keys = [self._load(page, base + i * dim + start, count) for i in range(together)]
                for row, registers in enumerate(sums):
                    token, column = self._place(row, dim)
                    query = b.let(pad(self.kernel.queries[token, run(column + start, count)], cpu.lanes))
                    for total, key in zip(registers, keys, strict=True):
                        total.value = fma(query, pad(key, cpu.lanes), total.value)
            for row, registers in enumerate(sums):
                for i, total in enumerate(registers):
                    self.weights[row, first + i] = fold(b, total.value, operator.add)

    def _elements(self) -> Iterator[tuple[Expr, bool]]:
        """A head's elements, and whether a page's keys start a cache line there."""
        per_line = _CACHE_LINE * 8 // (self.cache.pool.bits * _LANES)
        for start, count in spans(
            self.b, self.op.head_dim, max(per_line, self.kernel.cpu.schedule.attention.unroll)
        ):
            for offset in range(count):
                yield start + offset, offset % per_line == 0

    def _scales(self, block: Expr, side: int) -> dict[int, Expr]:
        """An int8 pool's scales for each page, keyed by the page's first index in the block."""
        b, scales = self.b, {}
        for i in range(_BLOCK_PAGES if self.op.quantized else 0):
            where = run(self.cache.scale(self.kv_head, side, 0), _LANES * SCALE_BYTES)
            stored = self.cache.pool[self._page(block * _BLOCK_PAGES + i), where]
            scales[i * PAGE_SIZE] = b.let(widen(b, stored, "bfloat16", self.kernel.cpu.profile))
        return scales

    def _softmax(self, block: Expr) -> None:
        b, window, cap = self.b, self.op.window, self.op.softcap
        scale = self.op.scale if cap else self.op.scale * _LOG2_E
        starts = range(0, _BLOCK, _LANES)
        key_scales, value_scales = (self._scales(block, side) for side in (KEYS, VALUES))
        for row in b.loop(self.rows, "row"):
            position = self.position + row // self.kernel.tile_heads
            own = splat(b.let(cast(position - block * _BLOCK, "int32")), _LANES)
            if window:
                oldest = splat(b.let(cast(first_seen(self.op, position) - block * _BLOCK, "int32")), _LANES)
            masks, scores = [], []
            for start in starts:
                keys = tirx.Ramp(tirx.const(start, "int32"), tirx.const(1, "int32"), _LANES)
                masks.append(tirx.And(keys <= own, keys >= oldest) if window else keys <= own)
                scaled = self.weights[row, run(start, _LANES)] * splat(scale, _LANES)
                scaled = scaled * key_scales[start] if key_scales else scaled
                scaled = _capped(b, scaled, cap) * splat(_LOG2_E, _LANES) if cap else scaled
                if self.slopes:
                    scaled = fma(splat(self.slopes[row], _LANES), cast(keys - own, "float32"), scaled)
                scores.append(b.let(tirx.Select(masks[-1], scaled, splat(_UNSEEN, _LANES))))
            highest = tirx.max(tirx.max(scores[0], scores[1]), tirx.max(scores[2], scores[3]))
            peak = b.let(tirx.max(fold(b, highest, tirx.max), self.peak[row]))
            decay = exp2_negative(b, self.peak[row] - peak)
            self.peak[row], self.decay[row] = peak, decay
            total = self.total[row, run(0, _LANES)]
            for start, mask, score in zip(starts, masks, scores, strict=True):
                weight = exp2_negative(b, score - splat(peak, _LANES))
                # The fma is explicit: given two products, LLVM may fuse a different one in each tile.
                total = total + weight if start else fma(total, splat(decay, _LANES), weight)
                if value_scales:  # an unseen slot's scale may be NaN
                    weight = tirx.Select(mask, weight * value_scales[start], splat(0.0, _LANES))
                self.weights[row, run(start, _LANES)] = weight
            self.total[row, run(0, _LANES)] = total

    def _mix(self, block: Expr, start: Expr, count: int) -> None:
        """Add the block's weighted values to `count` columns of every row."""
        b = self.b
        runs = [run(start + offset, min(_LANES, count - offset)) for offset in range(0, count, _LANES)]
        sums = [
            [b.register(self.mixed[row, part] * splat(self.decay[row], part[1])) for part in runs]
            for row in range(self.rows)
        ]
        for page, ahead, slot, key in self._keys(block):
            for offset in range(0, count, _CACHE_LINE * 8 // self.cache.pool.bits):  # the next block's K
                if self.op.v:
                    place = self.cache.key(self.kv_head, slot * self.op.head_dim + start + offset, 0)
                else:
                    place = self.cache.value(self.kv_head, slot, start + offset)
                prefetch(b, self.cache.pool[ahead, place])
            values = [self._load(page, self.cache.value(self.kv_head, slot, at), size) for at, size in runs]
            for row, registers in enumerate(sums):
                weight = b.let(self.weights[row, key])
                for total, value in zip(registers, values, strict=True):
                    total.value = fma(like(weight, value), value, total.value)
        for row, registers in enumerate(sums):
            for part, total in zip(runs, registers, strict=True):
                self.mixed[row, part] = total.value

    def _keys(self, block: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """(page, page a block later, slot, index in the block) of each key in range. Others may be NaN."""
        b = self.b
        for i in b.loop(_BLOCK_PAGES, "page"):
            index = b.let(block * _BLOCK_PAGES + i)
            page, ahead = self._page(index), self._page(index + _BLOCK_PAGES)
            first = b.let(tirx.max(self.oldest - index * PAGE_SIZE, 0))
            end = b.let(tirx.min(self.newest + 1 - index * PAGE_SIZE, PAGE_SIZE))
            for turn in b.loop(tirx.max(end - first, 0), "slot"):
                yield page, ahead, first + turn, i * PAGE_SIZE + first + turn
