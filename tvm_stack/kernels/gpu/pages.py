"""The norms of Q's and K's heads, and RoPE, fused with the write of K and V to their page.

A page is [K, V][kv head][token][head_dim]. In a quantized pool, [K, V][kv head][token] scales follow.
Latent attention has only K.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.codes import page_code
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.paged import LARGEST_F16, PagedCache, page_scale
from tvm_stack.ops import PAGE_SIZE, SCALE_BYTES, Attention, HeadNorm, Heads

_MOST_LANES = 32  # the largest team is a warp, which reduces without a barrier
KEYS, VALUES = 0, 1


class Cache(PagedCache):
    def locate(
        self, b: GpuBuilder, sequence: Expr, position: Expr, side: int, head: Expr
    ) -> tuple[Expr, Expr]:
        """The page, and the place of one head's key or value in it, in units of head_dim."""
        page = b.let(self.block_table[sequence, position // PAGE_SIZE], "page")
        return page, (side % self.op.sides * self.op.k.count + head) * PAGE_SIZE + position % PAGE_SIZE

    def scale_at(self, place: Expr) -> Expr:
        return self.op.sides * self.op.k.count * PAGE_SIZE * self.op.head_dim + place * SCALE_BYTES

    def scale(self, b: GpuBuilder, page: Expr, place: Expr) -> Expr:
        low, high = (self.pool[page, self.scale_at(place) + byte].astype("int32") & 0xFF for byte in (0, 1))
        return b.let(tirx.reinterpret("float32", low << 16 | high << 24))


@dataclass(frozen=True)
class _Source:
    """Q, K or V, and what is done to its heads."""

    array: Array
    heads: Heads
    side: int | None  # K's or V's half of a page; None for Q
    angles: Sequence[Array] = ()  # cos and sin
    norm: HeadNorm | None = None
    weight: Array | None = None


def write_pages(gpu: Gpu, op: Attention) -> tirx.PrimFunc:
    """A team of lanes for each head. A block's teams all take Q, or K, or V, and so branch alike."""
    b = GpuBuilder(gpu)
    n = b.dim("n")
    q, k, *v = (b.param(name, (n, heads.width)) for name, heads in op.layouts.items())
    angles = [b.param(name, (n, op.rotary_dim)) for name in ("cos", "sin") if op.rotary_dim]
    q_weight, k_weight = (
        b.param(name, (op.head_dim,)) if norm and norm.weight else None
        for name, norm in (("q_weight", op.q_norm), ("k_weight", op.k_norm))
    )
    cache = Cache.params(b, op, n)
    queries = b.param("queries", (n, op.q.count * op.head_dim))
    sources = [
        _Source(q, op.q, None, angles, op.q_norm, q_weight),
        _Source(k, op.k, KEYS, angles, op.k_norm, k_weight),
        *([_Source(v[0], op.v, VALUES)] if op.v else []),
    ]

    places = [size for heads in op.layouts.values() for size in (heads.offset, heads.stride)]
    count = math.gcd(QUAD, op.head_dim, op.rotary_dim // 2, *places)
    threads, tokens = gpu.threads(gpu.schedule.threads), n.astype("int32")
    lanes = min(threads, _MOST_LANES, power_above(op.head_dim // count))
    teams = threads // lanes
    blocks = [ceil_div(tokens * source.heads.count, teams) for source in sources]
    for (block,) in b.launch([sum(blocks)], threads):
        for index, source in enumerate(sources):
            first = sum(blocks[:index])
            with b.when(tirx.all(block >= first, block < first + blocks[index])):
                item = b.let((block - first) * teams + b.thread // lanes, "item")
                team = _Team(b, op, source, item, tokens, lanes, count)
                if source.side is None:
                    team.store(queries, team.token, team.head, team.read())
                else:
                    team.write(cache, source.side)
    return b.finish()


class _Team:
    """The lanes that share one token's head. In each turn, a lane takes a vector of `count` elements.

    Teams past the last head, and lanes past the last vector, repeat its reads and write nothing.
    """

    def __init__(
        self, b: GpuBuilder, op: Attention, source: _Source, item: Expr, tokens: Expr, lanes: int, count: int
    ) -> None:
        self._b, self._op, self._source, self._lanes, self._count = b, op, source, lanes, count
        heads, total = source.heads.count, op.head_dim // count
        self._live = item < tokens * heads
        item = b.clamped(item, tokens * heads)
        self.token, self.head = b.let(item // heads, "token"), b.let(item % heads, "head")
        self._lane = b.let(b.thread % lanes, "lane")
        starts = range(0, total, lanes)
        self._vectors = [b.clamped(self._lane + at, b.index(total), at + lanes > total) for at in starts]
        self._inside = [self._lane + at < total for at in starts]

    def read(self) -> list[list[Expr]]:
        """Returns each turn's values. The norm's factor commutes with RoPE, so no load waits for it."""
        b, norm = self._b, self._source.norm
        raw = [self._load(vector) for vector in self._vectors]
        turns = [self._rotated(vector, x) for vector, x in zip(self._vectors, raw, strict=True)]
        if norm is None:
            return turns
        total = b.register(f32(0))
        for inside, x in zip(self._inside, raw, strict=True):
            total.value = total.value + tirx.Select(inside, sum(value * value for value in x), f32(0))
        mean = b.sum_across(total.value, self._lanes) / f32(self._op.head_dim)
        root = b.let(tirx.sqrt(mean + f32(norm.epsilon)))
        # An overflowed sum of squares would scale the head to zeros; root / root makes it NaN instead.
        factor = b.let(root / root / root)
        return [[b.let(value * factor) for value in values] for values in turns]

    def write(self, cache: Cache, side: int) -> None:
        b, op = self._b, self._op
        page, place = cache.locate(
            b, cache.sequences[self.token], cache.positions[self.token], side, self.head
        )
        place, turns = b.let(place, "place"), self.read()
        if not op.quantized:
            self.store(cache.pool, page, place, [[_narrowed(x, op.kv_dtype) for x in turn] for turn in turns])
            return
        peak = b.register(b.index(0))  # compared as bits, where NaN is larger than any number
        for value in (value for values in turns for value in values):
            peak.value = tirx.max(peak.value, tirx.reinterpret("int32", value) & 0x7FFFFFFF)
        bits, scale = page_scale(b, b.across(peak.value, self._lanes, tirx.max), op.kv_dtype)
        codes = [[page_code(b, op.kv_dtype, x / scale) for x in turn] for turn in turns]
        self.store(cache.pool, page, place, codes)
        with b.when(tirx.all(self._live, tirx.EQ(self._lane, b.index(0)))):
            for byte in range(SCALE_BYTES):
                cache.pool[page, cache.scale_at(place) + byte] = (bits >> 8 * byte).astype("int8")

    def store(self, target: Array, row: Expr, place: Expr, turns: list[list[Expr]]) -> None:
        """`place` is in units of head_dim."""
        b, count = self._b, self._count
        for vector, inside, values in zip(self._vectors, self._inside, turns, strict=True):
            staged = b.alloc("stored", (count,), str(target.buffer.dtype))
            for i, value in enumerate(values):
                staged[i] = value
            # This counts vectors: given place * head_dim + vector * count, NVRTC splits the store.
            index = b.let(place * (self._op.head_dim // count) + vector, "index")
            with b.when(tirx.all(self._live, inside)):
                target[row, run(index * count, count)] = staged[run(0, count)]

    def _load(self, vector: Expr) -> list[Expr]:
        heads, count = self._source.heads, self._count
        first = heads.offset // count + self.head * (heads.stride // count)
        loaded = self._b.load(self._source.array, self.token, first + vector, count)
        return [loaded[i] for i in range(count)]

    def _weighted(self, vector: Expr, values: list[Expr]) -> list[Expr]:
        norm, weight = self._source.norm, self._source.weight
        if norm is None or weight is None:
            return values
        scales = self._b.load(weight, None, vector, self._count)
        return [
            value * (scales[i] + f32(norm.offset) if norm.offset else scales[i])
            for i, value in enumerate(values)
        ]

    def _rotated(self, vector: Expr, values: list[Expr]) -> list[Expr]:
        b, op, half = self._b, self._op, self._op.rotary_dim // 2 // self._count
        result = [b.register(value) for value in self._weighted(vector, values)]
        if self._source.angles:
            with b.guard(op.rotary_dim < op.head_dim, vector < 2 * half):
                low = vector < half
                other = b.let(vector + tirx.Select(low, b.index(half), b.index(-half)), "partner")
                cos, sin = (b.load(table, self.token, vector, self._count) for table in self._source.angles)
                for i, partner in enumerate(self._weighted(other, self._load(other))):
                    result[i].value = result[i].value * cos[i] + tirx.Select(low, -partner, partner) * sin[i]
        return [register.value for register in result]


def _narrowed(value: Expr, dtype: str) -> Expr:
    if dtype == "float32":
        return value
    # An infinite key can get a weight of zero and go unnoticed; NaN cannot.
    return tirx.Select(tirx.abs(value) > f32(LARGEST_F16), f32(float("nan")), value).astype(dtype)
