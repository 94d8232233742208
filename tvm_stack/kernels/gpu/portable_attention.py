"""Attention with online softmax on tiles in shared memory: f32, or f16 for cooperative matrices.

The keys of latent attention are too wide for that, so they go through the tiles a slab of columns at a time.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES, GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.codes import page_level
from tvm_stack.kernels.gpu.cooperative import tiles_for
from tvm_stack.kernels.gpu.intrinsics import exp2
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.pages import KEYS, VALUES
from tvm_stack.kernels.gpu.schedule import Gpu, power_below
from tvm_stack.kernels.gpu.span import LOWEST, Shape, Span
from tvm_stack.kernels.gpu.tile import PlainTiles, Sums, Tile, Tiles, tile_shape
from tvm_stack.ops import Attention

_WIDEST_SLAB = 128
_RESULT_REGISTERS = 64  # of each thread, where the output has several slabs


@dataclass(frozen=True)
class Tiling:
    shape: Shape
    tiles: Tiles
    slab: int  # columns of a head that the tiles hold at once
    results: int  # slabs in a value

    @property
    def dim(self) -> int:
        """The slab, rounded up to what the tiles need."""
        multiple = max(self.tiles.least, QUAD)
        return int(ceil_div(self.slab, multiple)) * multiple

    @property
    def rounds(self) -> bool:
        return not isinstance(self.tiles, PlainTiles)

    @property
    def rows(self) -> int:
        return int(ceil_div(self.shape.tokens * self.shape.heads, self.tiles.least)) * self.tiles.least

    @property
    def shared_bytes(self) -> int:
        rows, keys, threads = self.rows, self.shape.keys, self.shape.threads
        operands = sum(
            self.tiles.tile_bytes(*size) for size in ((rows, self.dim), (keys, self.dim), (rows, keys))
        )
        softmax = shared_bytes(tile_shape(rows, keys), (rows,), (rows,), (threads,))
        return operands + softmax + 2 * self.tiles.sums_bytes(threads)

    def attend(self, b: GpuBuilder, span: Span) -> None:
        _attend(b, self, span)


def fit(gpu: Gpu, op: Attention, lone: bool) -> Tiling:
    schedule = gpu.schedule.decode if lone else gpu.schedule.prefill
    group, threads = op.q.count // op.k.count, gpu.threads(schedule.threads)

    slab = op.head_dim
    if op.latent_dim and slab > _WIDEST_SLAB:
        slab = math.gcd(op.head_dim, op.value_dim, _WIDEST_SLAB)
    results, most_rows = ceil_div(op.value_dim, slab), min(schedule.rows, threads)
    if results > 1:
        most_rows = min(most_rows, power_below(max(_RESULT_REGISTERS * threads // op.value_dim, 1)))

    def best(tiles: Tiles) -> Tiling:
        multiple = max(tiles.least, QUAD)

        def tiling(rows: int, keys: int) -> Tiling:
            return Tiling(Shape.of(threads, rows, keys, group, lone), tiles, slab, results)

        wanted = max(most_rows, tiles.least), max(schedule.keys, multiple)
        return tiling(*gpu.shrink(wanted, (tiles.least, multiple), lambda *tile: tiling(*tile).shared_bytes))

    # A lone token has too few rows for cooperative matrices.
    found = best(tiles_for(gpu, not lone and op.kv_dtype != "float32"))
    return found if found.shared_bytes <= gpu.static_bytes and found.rows <= threads else best(PlainTiles())


class _Softmax:
    """The running maximum and total of each row. A few adjacent threads share a row."""

    def __init__(self, b: GpuBuilder, span: Span, tiles: Tiles, rows: int, keys: int) -> None:
        self._b, self._span, self._lanes = b, span, min(power_below(b.threads // rows), keys // QUAD)
        self.scores, self.weights = Tile.shared(b, "scores", rows, keys), tiles.tile(b, "weights", rows, keys)
        self.factors = b.shared("factors", (rows,))  # what each row of the output must be multiplied by
        self.peaks = b.shared("peaks", (rows,))
        self._totals = b.shared("totals", (b.threads,))
        self._row, self._lane = b.let(b.thread // self._lanes, "row"), b.let(b.thread % self._lanes, "lane")
        self._peak, self._total = b.register(f32(LOWEST)), b.register(f32(0))
        self._slope = span.slope(b, self._row) if span.cache.op.slopes else None
        self._head = span.query(b, self._row)[1] if span.cache.op.distances else None

    def _biased(self, first_key: Expr, quad: Expr) -> Array:
        """Four scores of this thread's row, with any bias by distance."""
        scores = self._b.load(self.scores.array, self._row, quad, QUAD)
        for i in range(QUAD):
            age = self._span.age(self._row, first_key + quad * QUAD + i)
            if self._slope is not None:
                scores[i] = scores[i] - self._slope * age.astype("float32")
            if self._head is not None:
                scores[i] = scores[i] + self._span.bias(self._head, age)
        return scores

    def update(self, first_key: Expr) -> None:
        """Turns `scores` into `weights`, and sets `factors` to the decay of all earlier weights."""
        b, row, quads = self._b, self._row, self.scores.columns // QUAD
        with b.when(row < self.scores.rows):
            before = b.let(self._peak.value)
            for quad in b.loop(quads, "quad"):
                scores = self._biased(first_key, quad)
                for i in range(QUAD):
                    self._peak.value = tirx.max(self._peak.value, scores[i])
            decay = b.let(exp2(before - self._peak.value))
            self._total.value = self._total.value * decay
            for quad in b.strided(quads, self._lane, self._lanes):
                scores = self._biased(first_key, quad)
                weights = [b.let(exp2(scores[i] - self._peak.value)) for i in range(QUAD)]
                self._total.value = sum(weights, self._total.value)
                b.store(self.weights.array, row, quad, weights)
            with b.when(tirx.EQ(self._lane, b.index(0))):
                self.factors[row] = decay

    def finish(self) -> None:
        """Sets `peaks`, and sets `factors` to each row's total."""
        b = self._b
        self._totals[b.thread] = self._total.value
        with b.when(tirx.all(self._row < self.scores.rows, tirx.EQ(self._lane, b.index(0)))):
            self.peaks[self._row] = self._peak.value
        b.barrier()
        with b.when(b.thread < self.scores.rows):
            total = b.register(f32(0))
            for lane in b.loop(self._lanes, "lane"):
                total.value = total.value + self._totals[b.thread * self._lanes + lane]
            self.factors[b.thread] = total.value
        b.barrier()


def _attend(b: GpuBuilder, tiling: Tiling, span: Span) -> None:
    cache, op, rows, keys = span.cache, span.cache.op, tiling.rows, tiling.shape.keys
    query_tile = tiling.tiles.tile(b, "query_tile", rows, tiling.dim)
    cached = tiling.tiles.tile(b, "cached", keys, tiling.dim)  # keys, then their values
    softmax = _Softmax(b, span, tiling.tiles, rows, keys)
    results = [tiling.tiles.sums(b, rows, tiling.dim, transposed=False)]
    results += [results[0].another() for _ in range(tiling.results - 1)]
    width, slabs = tiling.slab, op.head_dim // tiling.slab

    def fill(
        tile: Tile, source: Array, row: Expr, vector: Expr, count: int, place: tuple[Expr, Expr], slab: Expr
    ) -> None:
        """Copies part of a head into a tile. `place` is the source's row, and the head within it."""
        index = place[1] * (op.head_dim // count) + vector
        values = b.load(source, place[0], index + slab * (width // count) if slabs > 1 else index, count)
        if tile.takes_as_is(str(source.buffer.dtype)):
            tile.copy(row, vector, values)
            return
        floats = [values[i].astype("float32") for i in range(count)]
        if source is cache.pool and op.quantized:
            scale = cache.scale(b, *place)
            floats = [page_level(b, op.kv_dtype, values[i]) * scale for i in range(count)]
        b.store(tile.array, row, vector, floats)

    def stage(first: Expr, side: int, slab: Expr) -> None:
        count = math.gcd(width, VECTOR_BYTES // (4 if op.kv_dtype == "float32" else 2))
        for key, vector in b.spread(keys, width // count):
            position = b.let(span.nearest_readable(first + key), "position")
            place = cache.locate(b, span.sequence, position, side, span.kv_head)
            with b.guard(bool(span.fresh), span.in_pool(position)):
                fill(cached, cache.pool, key, vector, count, place, slab)
            if span.fresh:
                with b.otherwise():
                    b.store(cached.array, key, vector, [f32(0)] * count)

    def stage_queries(slab: Expr) -> None:
        count = math.gcd(width, QUAD)
        for row, vector in b.spread(rows, width // count):
            fill(query_tile, span.queries, row, vector, count, span.query(b, row), slab)

    def score(first: Expr) -> Sums:
        if slabs == 1:
            stage(first, KEYS, 0)
            b.barrier()
            scores = tiling.tiles.sums(b, rows, keys, transposed=True)
            scores.add_product(query_tile, cached)
            return scores
        scores = tiling.tiles.sums(b, rows, keys, transposed=True)
        for slab in b.loop(slabs, "slab"):
            stage_queries(slab)
            stage(first, KEYS, slab)
            b.barrier()
            scores.add_product(query_tile, cached)
            b.barrier()
        return scores

    for tile in (query_tile, cached):
        for row, column in b.spread(tile.rows, tiling.dim - width):
            tile.array[row, width + column] = tirx.const(0, str(tile.array.buffer.dtype))
    if slabs == 1:
        stage_queries(0)

    for turn in b.loop(span.turns, "turn"):
        first = b.let(span.first_key(turn), "first")
        scores = score(first)
        scores.settle()
        for row, key, cell in scores.cells():
            scaled = span.capped(scores.values[cell] * span.query_factor)
            softmax.scores.array[row, key] = tirx.Select(
                span.visible(row, first + key), scaled, f32(-math.inf)
            )
        b.barrier()
        for slab, result in enumerate(results):
            stage(first, VALUES, slab)
            if not slab:
                softmax.update(first)
            b.barrier()
            for row, _, cell in result.cells():
                result.values[cell] = result.values[cell] * softmax.factors[row]
            result.add_product(softmax.weights, cached)
            result.settle()
            b.barrier()

    softmax.finish()
    written = min(width, op.value_dim)
    for slab, result in enumerate(results):
        for row, column, cell in result.cells():
            with b.guard(tiling.dim > written, column < written):
                for write in span.writer(b, row, softmax.peaks[row], softmax.factors[row]):
                    write(column + slab * width if slab else column, [result.values[cell]])
