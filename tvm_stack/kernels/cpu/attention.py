"""Paged attention with online softmax, for any mix of prefill and decode.

A row is one query head of one token. A tile is several rows that read the same keys: the heads of a GQA
group, times some adjacent tokens in prefill. Keys go by in blocks at fixed positions, and a key that a
row cannot see adds exactly zero, so a row's bits do not depend on its tile.

In a step with few rows, a tile's keys are split among tasks, as `attention_parts.py` describes.
"""

import math
import operator
from collections.abc import Iterator
from functools import cache
from itertools import product

from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, Register, run
from tvm_stack.kernels.cpu.attention_parts import (
    BLOCK,
    BLOCK_PAGES,
    LANES,
    UNSEEN,
    Sums,
    first_block,
    part_of,
    sums_width,
)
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

_PARTS_BYTES = 2**20  # on the stack, for the parts of a step that is split
_CACHE_LINE = 64  # bytes
_LOG2_E = 1 / math.log(2)

_Run = tuple[Expr, Expr, int]  # a page, the first element in it, and their count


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
        self.out = b.param("out", (n, op.q.count * op.value_dim))
        self.group = op.q.count // op.k.count
        most = cpu.schedule.attention.tile_rows
        self.tile_heads = max(size for size in range(1, most + 1) if self.group % size == 0)
        self.tile_tokens = most // self.tile_heads

    def build(self) -> tirx.PrimFunc:
        b, sequences, size, heads = self.b, self.cache.sequences, self.tile_tokens, self.op.q.count
        dim = self.op.value_dim
        self.sums = Sums(b, max(_PARTS_BYTES // 4 // sums_width(dim), 1), dim)  # [token, head, part]
        most = b.register(b.index(1))
        for token in b.loop(self.n, "token"):
            first, end = self.parts_seen(token, token)
            most.value = tirx.max(most.value, end - first)
        fits = self.n * heads * most.value <= self.sums.rows
        self.parts = parts = b.let(tirx.Select(fits, most.value, b.index(1)))  # with 1, nothing is split
        tiles = b.let(tirx.ceildiv(self.n, size))
        # A tile's tokens may lie on both sides of a part's start, so it can have more parts than any of them.
        tasks = b.let(tirx.Select(parts > 1, parts + int(size > 1 and bool(self.op.window)), parts))
        for task in b.parallel(tiles * (heads // self.tile_heads) * tasks):
            part, turn = b.let(task % tasks), b.let(task // tasks % tiles)
            head = b.let(task // tasks // tiles * self.tile_heads)
            # Threads start with equal ranges, and late tokens cost more: alternate early and late tiles.
            first = b.let(tirx.Select(turn % 2 == 0, turn // 2, tiles - 1 - turn // 2) * size)
            count = b.let(tirx.min(self.n - first, size))
            if size == 1:
                _Tile(self, first, 1, head).emit(part)
                continue
            with b.when(tirx.all(count == size, sequences[first] == sequences[first + count - 1])):
                _Tile(self, first, size, head).emit(part)
            with b.otherwise():
                for token in b.loop(count, "token"):
                    _Tile(self, b.let(first + token), 1, head).emit(part)
        with b.when(parts > 1):
            for row in b.parallel(self.n * heads, "row"):
                token, merged = b.let(row // heads), Sums(b, 1, dim).clear()
                first, end = self.parts_seen(token, token)
                for part in b.loop(end - first, "part"):
                    merged.merge(0, self.sums, b.let(row * parts + part))
                self.finish(merged, 0, token, b.let(row % heads))
        return b.finish()

    def parts_seen(self, first: Expr, last: Expr) -> tuple[Expr, Expr]:
        """The range of parts in which those tokens of one sequence see keys."""
        b, positions = self.b, self.cache.positions
        start = part_of(b, first_seen(self.op, b.index(positions[first]))) if self.op.window else b.index(0)
        return start, b.let(part_of(b, b.index(self.cache.ends[last])) + 1)

    def finish(self, sums: Sums, row: Expr, token: Expr, head: Expr) -> None:
        b, dim = self.b, self.op.value_dim
        total, peak = b.let(sums.array[row, sums.total]), sums.array[row, sums.peak]
        if self.cache.sinks:
            total = b.let(total + exp(b, fma(peak, splat(-math.log(2), 1), self.cache.sinks[head])))
        for start, count in spans(b, dim, LANES):
            result = sums.array[row, run(start, count)] / splat(total, count)
            self.out[token, run(head * dim + start, count)] = result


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
        self.newest = b.let(self._end(tokens - 1))
        self.weights = b.alloc("weights", (self.rows, BLOCK))  # holds the scores at first
        self.part = Sums(b, self.rows, op.value_dim)
        self.mixed = self.part.array
        self.total = b.alloc("total", (self.rows, LANES))
        self.head_start = b.let(self.kv_head * op.sides * op.head_dim * PAGE_SIZE)  # in each page
        self.ahead, self.fetched = b.alloc("ahead", (BLOCK_PAGES,), "int64"), b.register(b.index(0))
        # A tile that waits for memory prefetches in both products. Others do all of it for the keys'.
        self.paced = tokens == 1 or not op.v
        self.decay = b.alloc("decay", (self.rows,))
        self.slopes = b.alloc("slopes", (self.rows,)) if op.slopes else None

    def emit(self, own: Expr) -> None:
        """In a step that is split, it takes only its part of that number."""
        b, kernel, split = self.b, self.kernel, self.kernel.parts > 1
        if self.slopes:
            for row, _, head in self._rows():
                self.slopes[row] = head_slope(b, self.op, head)
        merged = Sums(b, self.rows, self.op.value_dim).clear()
        first, end = kernel.parts_seen(self.token, self.token + self.tokens - 1)
        for turn in b.loop(tirx.Select(split, b.index(first + own < end), end - first), "part"):
            part = b.let(first + own + turn)
            self._sum_part(part)
            for row, token, head in self._rows():
                with b.when(split):
                    its_first, its_end = kernel.parts_seen(token, token)
                    with b.when(tirx.all(its_first <= part, part < its_end)):
                        place = b.let((token * self.op.q.count + head) * kernel.parts + part - its_first)
                        kernel.sums.copy(place, self.part, row)
                with b.otherwise():
                    merged.merge(row, self.part, row)
        with b.when(tirx.Not(split)):
            for row, token, head in self._rows():
                kernel.finish(merged, row, token, head)

    def _end(self, index: Expr) -> Expr:
        """The last key that the tile's token of that index sees."""
        return (
            self.b.index(self.cache.ends[self.token + index]) if self.op.takes_ends else self.position + index
        )

    def _rows(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Each row, with its token and its head."""
        for row in self.b.loop(self.rows, "row"):
            yield row, *map(self.b.let, self._place(row, 1))

    def _sum_part(self, part: Expr) -> None:
        b, dim = self.b, self.op.value_dim
        self.part.clear()
        for row in b.loop(self.rows, "row"):
            self.total[row, run(0, LANES)] = splat(0.0, LANES)
        first = b.let(tirx.max(first_block(b, part), self.oldest // BLOCK))
        for turn in b.loop(tirx.min(first_block(b, part + 1), self.newest // BLOCK + 1) - first, "block"):
            block = b.let(first + turn)
            self._aim_at(block + 1)
            (self._score if self.op.v else self._score_latents)(block)
            self._softmax(block)
            for start, count in spans(b, dim, self.vectors * LANES):
                self._mix(block, start, count)
        for row in b.loop(self.rows, "row"):
            self.mixed[row, self.part.total] = fold(b, self.total[row, run(0, LANES)], operator.add)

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
        b, lanes = self.b, self.kernel.cpu.lanes
        together = max(size for size in (1, 2, 4) if size <= self.vectors)
        for part in b.loop(BLOCK_PAGES // together, "part"):
            pages = [self._page(block * BLOCK_PAGES + part * together + i) for i in range(together)]
            places = [(page, slot) for page in pages for slot in range(0, PAGE_SIZE, lanes)]
            sums = [[b.register(splat(0.0, lanes)) for _ in places] for _ in range(self.rows)]
            with b.when(block * BLOCK + part * together * PAGE_SIZE <= self.newest):
                for start, count in spans(b, self.op.head_dim, self.kernel.cpu.schedule.attention.unroll):
                    self._prefetch(together * count * PAGE_SIZE * (1 if self.paced else 2))
                    for element in (start + i for i in range(count)):
                        columns = (self._place(row, self.op.head_dim) for row in range(self.rows))
                        queries = [self.kernel.queries[token, column + element] for token, column in columns]
                        keys = [
                            (page, self.cache.key(self.kv_head, slot, element), lanes)
                            for page, slot in places
                        ]
                        self._add_products(sums, queries, keys)
            for row, registers in enumerate(sums):
                for i, total in enumerate(registers):
                    self.weights[row, run(part * together * PAGE_SIZE + i * lanes, lanes)] = total.value

    def _add_products(self, sums: list[list[Register]], factors: list[Expr], runs: list[_Run]) -> None:
        """Each row's factor times each run of the pool. Whichever are fewer stay in registers."""
        factor = cache(lambda row, count: self.b.let(splat(factors[row], count)))
        loaded = cache(lambda index: self._load(*runs[index]))
        pairs = list(product(range(self.rows), range(len(runs))))
        for row, index in sorted(pairs, key=operator.itemgetter(1)) if self.rows < len(runs) else pairs:
            total = sums[row][index]
            total.value = fma(factor(row, runs[index][2]), loaded(index), total.value)

    def _aim_at(self, block: Expr) -> None:
        for i in range(BLOCK_PAGES):
            self.ahead[i] = self._page(block * BLOCK_PAGES + i) * self.op.page_elements + self.head_start
        self.fetched.value = self.b.index(0)

    def _prefetch(self, count: int) -> None:
        """Asks for so many more elements of the next block, a cache line from each of its pages in turn."""
        line = _CACHE_LINE * 8 // self.cache.pool.bits
        for offset in range(0, count, line):
            # A signed division would cost as much as the products.
            turn = self.b.let(self.fetched.value + offset >> line.bit_length() - 1)
            at = self.ahead[turn & BLOCK_PAGES - 1] + (turn >> BLOCK_PAGES.bit_length() - 1) * line
            prefetch(self.b, self.cache.pool[0, at])
        self.fetched.value = self.fetched.value + count

    def _score_latents(self, block: Expr) -> None:
        """Each lane sums some elements of one key's product, since a key lies in one run."""
        b, cpu, dim = self.b, self.kernel.cpu, self.op.head_dim
        fitting = cpu.schedule.attention.accumulators * LANES // cpu.lanes // self.rows
        together = max(size for size in (1, 2, 4, 8) if size <= max(fitting, 1))
        for part in b.loop(tirx.min(self.newest - block * BLOCK, BLOCK - 1) // together + 1, "part"):
            first = b.let(part * together)
            page = self._page(block * BLOCK_PAGES + first // PAGE_SIZE)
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

    def _scales(self, block: Expr, side: int) -> dict[int, Expr]:
        """A quantized pool's scales for each page, keyed by the page's first index in the block."""
        b, scales = self.b, {}
        for i in range(BLOCK_PAGES if self.op.quantized else 0):
            where = run(self.cache.scale(self.kv_head, side, 0), LANES * SCALE_BYTES)
            stored = self.cache.pool[self._page(block * BLOCK_PAGES + i), where]
            scales[i * PAGE_SIZE] = b.let(widen(b, stored, "bfloat16", self.kernel.cpu.profile))
        return scales

    def _biases(self, row: Expr, distance: Expr) -> Array:
        """A row's learned bias for each key of a block, whose first key is at that distance."""
        b, table, last = self.b, self.cache.biases, self.op.distances - 1
        assert table
        head, found = b.let(self._place(row, 1)[1]), b.alloc("biases", (BLOCK,))
        with b.when(distance - (BLOCK - 1) >= last):
            for start in range(0, BLOCK, LANES):
                found[run(start, LANES)] = splat(table[head, last], LANES)
        with b.otherwise():
            for key in b.loop(BLOCK, "key"):
                found[key] = table[head, tirx.min(tirx.max(distance - key, 0), last)]
        return found

    def _softmax(self, block: Expr) -> None:
        b, window, cap = self.b, self.op.window, self.op.softcap
        scale = self.op.scale if cap else self.op.scale * _LOG2_E
        starts = range(0, BLOCK, LANES)
        key_scales, value_scales = (self._scales(block, side) for side in (KEYS, VALUES))
        for row in b.loop(self.rows, "row"):
            position = self.position + row // self.kernel.tile_heads
            own = splat(b.let(cast(self._end(row // self.kernel.tile_heads) - block * BLOCK, "int32")), LANES)
            if window:
                oldest = splat(b.let(cast(first_seen(self.op, position) - block * BLOCK, "int32")), LANES)
            masks, scores = [], []
            biases = self._biases(row, position - block * BLOCK) if self.op.distances else None
            for start in starts:
                keys = tirx.Ramp(tirx.const(start, "int32"), tirx.const(1, "int32"), LANES)
                masks.append(tirx.And(keys <= own, keys >= oldest) if window else keys <= own)
                scaled = self.weights[row, run(start, LANES)] * splat(scale, LANES)
                scaled = scaled * key_scales[start] if key_scales else scaled
                scaled = _capped(b, scaled, cap) * splat(_LOG2_E, LANES) if cap else scaled
                if self.slopes:
                    scaled = fma(splat(self.slopes[row], LANES), cast(keys - own, "float32"), scaled)
                if biases:
                    scaled = fma(biases[run(start, LANES)], splat(_LOG2_E, LANES), scaled)
                scores.append(b.let(tirx.Select(masks[-1], scaled, splat(UNSEEN, LANES))))
            highest = tirx.max(tirx.max(scores[0], scores[1]), tirx.max(scores[2], scores[3]))
            before = b.let(self.mixed[row, self.part.peak])
            peak = b.let(tirx.max(fold(b, highest, tirx.max), before))
            decay = exp2_negative(b, before - peak)
            self.mixed[row, self.part.peak], self.decay[row] = peak, decay
            total = self.total[row, run(0, LANES)]
            for start, mask, score in zip(starts, masks, scores, strict=True):
                weight = exp2_negative(b, score - splat(peak, LANES))
                # The fma is explicit: given two products, LLVM may fuse a different one in each tile.
                total = total + weight if start else fma(total, splat(decay, LANES), weight)
                if value_scales:  # an unseen slot's scale may be NaN
                    weight = tirx.Select(mask, weight * value_scales[start], splat(0.0, LANES))
                self.weights[row, run(start, LANES)] = weight
            self.total[row, run(0, LANES)] = total

    def _mix(self, block: Expr, start: Expr, count: int) -> None:
        """Add the block's weighted values to `count` columns of every row."""
        b, lanes = self.b, self.kernel.cpu.lanes
        runs = [run(start + offset, min(lanes, count - offset)) for offset in range(0, count, lanes)]
        sums = [
            [b.register(self.mixed[row, part] * splat(self.decay[row], part[1])) for part in runs]
            for row in range(self.rows)
        ]
        for page, slot, key in self._keys(block):
            self._prefetch(count if self.paced else 0)
            values = [(page, self.cache.value(self.kv_head, slot, at), size) for at, size in runs]
            self._add_products(sums, [self.weights[row, key] for row in range(self.rows)], values)
        for row, registers in enumerate(sums):
            for part, total in zip(runs, registers, strict=True):
                self.mixed[row, part] = total.value

    def _keys(self, block: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """(page, slot, index in the block) of each key in range. Others may be NaN."""
        b = self.b
        for i in b.loop(BLOCK_PAGES, "page"):
            index = b.let(block * BLOCK_PAGES + i)
            page, first = self._page(index), b.let(tirx.max(self.oldest - index * PAGE_SIZE, 0))
            end = b.let(tirx.min(self.newest + 1 - index * PAGE_SIZE, PAGE_SIZE))
            for turn in b.loop(tirx.max(end - first, 0), "slot"):
                yield page, first + turn, i * PAGE_SIZE + first + turn
