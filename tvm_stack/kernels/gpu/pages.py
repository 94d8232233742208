"""The norms of the heads, and RoPE, fused with the write of K and V to their page.

A page is [K, V][kv head][token][head_dim]. In a quantized pool, [K, V][kv head][token] scales follow.
Latent attention has only K.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.codes import page_code, page_level
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.paged import LARGEST_F16, PagedCache, page_scale
from tvm_stack.ops import PAGE_SIZE, SCALE_BYTES, Attention, HeadNorm, Heads

_MOST_LANES = 32  # the largest team is a warp, which reduces without a barrier
_NARROWING = 4  # within a block of attention, teams get up to this much smaller so that all run at once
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
    b = GpuBuilder(gpu)
    n = b.dim("n")
    writer = PageWriter(b, op, n)
    cache = Cache.params(b, op, n)
    writer.launch(cache, b.param("queries", (n, op.q.count * op.head_dim)) if "q" in op.layouts else None)
    return b.finish()


class PageWriter:
    """The page write within any host function. It declares the op's `sources`."""

    def __init__(self, b: GpuBuilder, op: Attention, n: Expr) -> None:
        self._b, self._op, self.tokens = b, op, n.astype("int32")
        arrays = {name: b.param(name, (n, heads.width)) for name, heads in op.layouts.items()}
        angles = [b.param(name, (n, op.rotary_dim)) for name in ("cos", "sin") if op.rotary_dim]
        q_weight, k_weight = (
            b.param(name, (op.head_dim,)) if norm and norm.weight else None
            for name, norm in (("q_weight", op.q_norm), ("k_weight", op.k_norm))
        )
        source = {
            "q": partial(_Source, side=None, angles=angles, norm=op.q_norm, weight=q_weight),
            "k": partial(_Source, side=KEYS, angles=angles, norm=op.k_norm, weight=k_weight),
            "v": partial(_Source, side=VALUES, norm=op.v_norm),
        }
        self._sources = [source[name](arrays[name], heads) for name, heads in op.layouts.items()]
        places = [size for heads in op.layouts.values() for size in (heads.offset, heads.stride)]
        self._count = math.gcd(QUAD, op.head_dim, op.value_dim, op.rotary_dim // 2, *places)
        self._lanes = min(_MOST_LANES, power_above(op.head_dim // self._count))

    def launch(self, cache: Cache, queries: Array | None) -> None:
        """A team of lanes for each head. A block's teams all take Q, or K, or V, and so branch alike."""
        b, threads = self._b, self._b.gpu.threads(self._b.gpu.schedule.threads)
        lanes = min(threads, self._lanes)
        teams = threads // lanes
        blocks = [ceil_div(self.tokens * source.heads.count, teams) for source in self._sources]
        for (block,) in b.launch([sum(blocks)], threads):
            for index, source in enumerate(self._sources):
                first, heads = sum(blocks[:index]), source.heads.count
                with b.when(tirx.all(block >= first, block < first + blocks[index])):
                    own = b.let((block - first) * teams + b.thread // lanes, "item")
                    item = b.clamped(own, self.tokens * heads)
                    team = self.team(
                        source.side, item // heads, item % heads, own < self.tokens * heads, lanes
                    )
                    if source.side is None:
                        assert queries
                        team.store(queries, team.token, team.head, team.read())
                    else:
                        team.write(cache, team.locate(cache, source.side), team.read())

    def write_queries(
        self, queries: Array, row: Expr, token: Expr, first: Expr, end: Expr, most: int
    ) -> None:
        """A block writes a token's heads from `first` to `end`, no more than `most`, from that `row` on."""
        b, widest = self._b, min(self._lanes, self._b.gpu.profile.subgroup_size)
        lanes = min(max(b.threads // power_above(most), ceil_div(widest, _NARROWING)), widest)
        teams = b.threads // lanes
        for turn in b.loop(ceil_div(most, teams), "turn"):
            head = b.let(first + turn * teams + b.thread // lanes, "head")
            team = self.team(None, token, b.clamped(head, end), head < end, lanes)
            team.store(queries, row, team.head, team.read())

    def team(self, side: int | None, token: Expr, head: Expr, live: Expr, lanes: int) -> "_Team":
        source = next(source for source in self._sources if source.side == side)
        return _Team(self._b, self._op, source, (token, head), live, lanes, self._count)


class _Team:
    """The lanes that share one token's head. In each turn, a lane takes a vector of `count` elements.

    A team that is not `live`, and lanes past the last vector, repeat another's reads and write nothing.
    """

    def __init__(
        self,
        b: GpuBuilder,
        op: Attention,
        source: _Source,
        place: tuple[Expr, Expr],
        live: Expr,
        lanes: int,
        count: int,
    ) -> None:
        self._b, self._op, self._source, self._lanes, self._count = b, op, source, lanes, count
        self._live, total = live, op.head_dim // count
        self.token, self.head = b.let(place[0], "token"), b.let(place[1], "head")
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
        mean = self.dot(raw, raw) / f32(self._op.head_dim)
        root = b.let(tirx.sqrt(mean + f32(norm.epsilon)))
        # An overflowed sum of squares would scale the head to zeros; root / root makes it NaN instead.
        factor = b.let(root / root / root)
        return [[b.let(value * factor) for value in values] for values in turns]

    def locate(self, cache: Cache, side: int) -> tuple[Expr, Expr]:
        page, place = cache.locate(
            self._b, cache.sequences[self.token], cache.positions[self.token], side, self.head
        )
        return page, self._b.let(place, "place")

    def write(
        self, cache: Cache, located: tuple[Expr, Expr], turns: list[list[Expr]]
    ) -> Iterable[list[Expr]]:
        """Returns the values that the pool then stands for, which are emitted only if they are taken."""
        b, op, (page, place) = self._b, self._op, located
        if not op.quantized:
            self.store(
                cache.pool, page, place, narrow := [[_narrowed(x, op.kv_dtype) for x in t] for t in turns]
            )
            return [[x.astype("float32") for x in turn] for turn in narrow]
        peak = b.register(b.index(0))  # compared as bits, where NaN is larger than any number
        for value in (value for values in turns for value in values):
            peak.value = tirx.max(peak.value, tirx.reinterpret("int32", value) & 0x7FFFFFFF)
        bits, scale = page_scale(b, b.across(peak.value, self._lanes, tirx.max), op.kv_dtype)
        codes = [[page_code(b, op.kv_dtype, x / scale) for x in turn] for turn in turns]
        self.store(cache.pool, page, place, codes)
        with b.when(tirx.all(self._live, tirx.EQ(self._lane, b.index(0)))):
            for byte in range(SCALE_BYTES):
                cache.pool[page, cache.scale_at(place) + byte] = (bits >> 8 * byte).astype("int8")
        return self._scaled(codes, scale)

    def stored(self, cache: Cache, located: tuple[Expr, Expr]) -> Iterable[list[Expr]]:
        """The values that an earlier launch wrote there."""
        turns = self.load(cache.pool, *located)
        if self._op.quantized:
            return self._scaled(turns, cache.scale(self._b, *located))
        return [[x.astype("float32") for x in turn] for turn in turns]

    def _scaled(self, codes: list[list[Expr]], scale: Expr) -> Iterable[list[Expr]]:
        return ([page_level(self._b, self._op.kv_dtype, x) * scale for x in turn] for turn in codes)

    def dot(self, left: list[list[Expr]], right: list[list[Expr]]) -> Expr:
        total = self._b.register(f32(0))
        for inside, x, y in zip(self._inside, left, right, strict=True):
            total.value = total.value + tirx.Select(inside, sum(map(operator.mul, x, y)), f32(0))
        return self._b.sum_across(total.value, self._lanes)

    def load(self, source: Array, row: Expr, place: Expr) -> list[list[Expr]]:
        """The inverse of `store`."""
        first = place * (self._op.head_dim // self._count)
        loaded = [self._b.load(source, row, first + vector, self._count) for vector in self._vectors]
        return [[values[i] for i in range(self._count)] for values in loaded]

    def store(self, target: Array, row: Expr, place: Expr, turns: list[list[Expr]], most: int = 0) -> None:
        """`place` is in units of head_dim. With `most`, it stores only so many elements."""
        b, count = self._b, self._count
        for vector, inside, values in zip(self._vectors, self._inside, turns, strict=True):
            staged = b.alloc("stored", (count,), str(target.buffer.dtype))
            for i, value in enumerate(values):
                staged[i] = value
            # This counts vectors: given place * head_dim + vector * count, NVRTC splits the store.
            index = b.let(place * (self._op.head_dim // count) + vector, "index")
            with b.when(tirx.all(self._live, inside, *([vector < most // count] if most else []))):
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
