"""FlashAttention on a matrix unit, for f16 and int8 pages.

Each subgroup keeps 16 rows of queries, their scores and their output in registers, and all share a
pipeline of K and V tiles. int8 tiles are widened to f16 once for the block, in shared memory.
Several subgroups may share their rows: each then computes all the scores, and a part of the output's columns.
In latent attention, one tile serves as both K and V.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.matrix_unit import SIDE, UNITS, matrix_unit
from tvm_stack.kernels.gpu.numbers import f32, level
from tvm_stack.kernels.gpu.online_softmax import Rows, scaled_query
from tvm_stack.kernels.gpu.schedule import Gpu, MmaAttentionTile, power_above
from tvm_stack.kernels.gpu.span import Shape, Span
from tvm_stack.kernels.gpu.staging import Copy, SwizzledTile, pipeline, stage_count, tile_words
from tvm_stack.kernels.paged import LARGEST_F16
from tvm_stack.ops import PAGE_SIZE, Attention

_WIDEST_HEAD = 256  # a wider one would not fit in the registers of one subgroup
_QUERY_REGISTERS = 32  # queries that need more wait in shared memory
_UNROLLED_STRIPS = 4  # the swizzle repeats after this many
_ENOUGH_STAGES = 3  # this many suffice with asynchronous copies
# Without asynchronous copies, K and V pass through registers. These bounds leave room for that.
_RELAY_REGISTERS, _RESULT_REGISTERS = 32, 64


@dataclass(frozen=True)
class Tiling:
    gpu: Gpu
    op: Attention
    shape: Shape
    pipeline_bytes: int
    sharing: int  # subgroups with the same rows
    rounds = True

    @property
    def chunks(self) -> int:
        """The number of 16-byte chunks in a stored key."""
        return self.op.head_dim * (1 if self.op.quantized else 2) // VECTOR_BYTES

    @property
    def stage_words(self) -> int:
        return self.op.sides * tile_words(self.shape.keys, self.chunks)

    @property
    def widened_words(self) -> int:
        return self.op.sides * tile_words(self.shape.keys, 2 * self.chunks) * self.op.quantized

    @property
    def stages(self) -> int:
        return stage_count(self.gpu, (self.pipeline_bytes // 4 - self.widened_words) // self.stage_words)

    @property
    def rows(self) -> int:
        return self.shape.threads // self.gpu.profile.subgroup_size // self.sharing * SIDE

    @property
    def query_words(self) -> int:
        dim = self.op.head_dim
        registers = dim // SIDE * UNITS[self.gpu.profile.matrix_unit].words
        return tile_words(self.rows, 2 * dim // VECTOR_BYTES) if registers > _QUERY_REGISTERS else 0

    @property
    def words(self) -> int:
        return self.widened_words + self.stages * self.stage_words + self.query_words

    def attend(self, b: GpuBuilder, span: Span) -> None:
        _Block(b, self, span).emit()


def fit(gpu: Gpu, op: Attention, lone: bool) -> Tiling | None:
    mma, profile = gpu.schedule.tensor, gpu.profile
    if not gpu.has_matrix_unit or not mma or op.kv_dtype == "float32":
        return None
    if op.head_dim % SIDE or op.value_dim % SIDE or (op.head_dim > _WIDEST_HEAD and not op.latent_dim):
        return None
    tile = mma.decode if lone else mma.prefill
    if op.latent_dim:
        return _fit_latent(gpu, op, tile, lone)
    threads = gpu.threads(tile.threads)
    subgroups, group, keys = (
        threads // profile.subgroup_size,
        op.q.count // op.k.count,
        min(tile.keys, threads),
    )
    relays, strips = not gpu.copies_asynchronously, op.head_dim // SIDE
    sharing = 1
    if lone:  # subgroups with no rows of their own share another's
        sharing = max(subgroups // power_above(ceil_div(group, SIDE)), 1)
    if relays and strips * UNITS[profile.matrix_unit].cells > _RESULT_REGISTERS:
        sharing = max(sharing, min(subgroups, 2))
    while True:
        shape = Shape.of(threads, subgroups // sharing * SIDE, keys, group, lone)
        tiling = Tiling(gpu, op, shape, min(tile.pipeline_bytes, profile.shared_memory_bytes), sharing)
        least = (1 if relays else _ENOUGH_STAGES) * tiling.stage_words + tiling.widened_words
        fits = 4 * tiling.words <= profile.shared_memory_bytes
        crowded = relays and keys * op.head_dim > _RELAY_REGISTERS * threads  # a word holds two values
        if (fits and 4 * least <= tiling.pipeline_bytes and not crowded) or keys == PAGE_SIZE:
            return tiling if fits else None
        keys //= 2


def _fit_latent(gpu: Gpu, op: Attention, tile: MmaAttentionTile, lone: bool) -> Tiling | None:
    """A key is so wide that a stage has one page, and that subgroups must share the output's columns."""
    profile, group, relays = gpu.profile, op.q.count // op.k.count, not gpu.copies_asynchronously
    cells = op.value_dim // SIDE * UNITS[profile.matrix_unit].cells
    sharing = power_above(ceil_div(cells, _RESULT_REGISTERS if relays else 2 * _RESULT_REGISTERS))
    copiers = power_above(2 * op.head_dim // VECTOR_BYTES) * (2 if relays else 1)  # a thread for each chunk
    least = max(sharing * profile.subgroup_size, copiers)
    if (threads := gpu.threads(max(tile.threads, least))) < least:
        return None
    subgroups = threads // profile.subgroup_size
    if lone:
        sharing = max(sharing, subgroups // power_above(ceil_div(group, SIDE)))
    while sharing <= subgroups:
        shape = Shape.of(threads, subgroups // sharing * SIDE, PAGE_SIZE, group, lone)
        tiling = Tiling(gpu, op, shape, min(tile.pipeline_bytes, profile.shared_memory_bytes), sharing)
        if 4 * tiling.words <= profile.shared_memory_bytes:
            return tiling
        sharing *= 2
    return None


class _Tiles:
    """Moves K and V from their pages to shared memory."""

    def __init__(self, b: GpuBuilder, tiling: Tiling, span: Span, pool: Array) -> None:
        self._b, self._tiling, self._span, self._pool = b, tiling, span, pool
        self._sides = range(tiling.op.sides)
        # Each thread widens one key and its value, and fetches their scales a turn ahead.
        if tiling.op.quantized:
            self._key = b.let(b.thread % tiling.shape.keys, "key")
            self._scales = b.alloc("scales", (tiling.op.sides,))
            self._fetch_scales(b.index(0))

    def _pair(self, start: Expr, chunks: int) -> list[SwizzledTile]:
        keys = SwizzledTile(self._pool, start, self._tiling.shape.keys, chunks)
        return [keys, SwizzledTile(self._pool, keys.end, keys.rows, chunks)][: len(self._sides)]

    def _stored(self, stage: Expr) -> list[SwizzledTile]:
        tiling = self._tiling
        return self._pair(stage * tiling.stage_words + tiling.widened_words, tiling.chunks)

    def fill(self, turn: Expr, stage: Expr, copy: Copy) -> None:
        b, span, cache, tiles = self._b, self._span, self._span.cache, self._stored(stage)
        dim, chunks = cache.op.head_dim, self._tiling.chunks
        firsts = [b.let(span.first_key(turn) + at, "first") for at in range(0, tiles[0].rows, PAGE_SIZE)]
        pages = [
            b.let(cache.block_table[span.sequence, span.nearest_readable(key) // PAGE_SIZE]) for key in firsts
        ]
        for index, (first, page) in enumerate(zip(firsts, pages, strict=True)):
            for slot, offset, chunk in SwizzledTile(self._pool, 0, PAGE_SIZE, chunks).cells(b):
                # Widened before the constants are added, so that all the copies share one address register.
                own = ((span.kv_head * PAGE_SIZE + slot) * dim + chunk * (dim // chunks)).astype("int64")
                for side, tile in enumerate(tiles):
                    source = cache.pool, (page, own + (side * cache.op.k.count * PAGE_SIZE + offset) * dim)
                    target = self._pool, tile.word(slot + (index * PAGE_SIZE + offset), chunk)
                    copy(VECTOR_BYTES, target, source, span.readable(first + slot, offset))

    def ready(self, turn: Expr, stage: Expr) -> list[SwizzledTile]:
        """The f16 keys, and then any values, of a turn whose copies have arrived."""
        b, tiling, stored = self._b, self._tiling, self._stored(stage)
        if not tiling.op.quantized:
            return stored
        widened, sharing = self._pair(0, 2 * tiling.chunks), b.threads // tiling.shape.keys
        scales = [b.let(self._scales[side]) for side in self._sides]
        self._fetch_scales(turn + 1)
        for side, scale in enumerate(scales):
            scale = b.let(tirx.Select(scale * f32(127) > f32(LARGEST_F16), f32(math.nan), scale))
            for chunk in b.strided(tiling.chunks, b.thread // tiling.shape.keys, sharing, unroll=4):
                packed = b.viewed(self._pool[run(stored[side].word(self._key, chunk), QUAD)], "uint32")
                values = [level(packed[i // 4], i % 4 * 8, 8, 0) * scale for i in range(VECTOR_BYTES)]
                for half in range(2):
                    widened[side].store(b, self._key, chunk * 2 + half, values[8 * half :][:8])
        b.barrier()
        return widened

    def _fetch_scales(self, turn: Expr) -> None:
        b, span = self._b, self._span
        key = b.let(span.nearest_readable(span.first_key(turn) + self._key), "key")
        for side in self._sides:
            self._scales[side] = span.cache.scale(
                b, *span.cache.locate(b, span.sequence, key, side, span.kv_head)
            )


class _Block:
    def __init__(self, b: GpuBuilder, tiling: Tiling, span: Span) -> None:
        self._b, self._tiling, self._span = b, tiling, span
        self._unit = unit = matrix_unit(b, "float16")
        self._pool = b.pool(tiling.words)
        start, chunks = tiling.words - tiling.query_words, 2 * tiling.op.head_dim // VECTOR_BYTES
        self._query_tile = SwizzledTile(self._pool, start, tiling.rows, chunks)
        self._strips, self._groups = tiling.op.head_dim // SIDE, tiling.shape.keys // SIDE
        subgroup, sharing = b.thread // b.gpu.profile.subgroup_size, tiling.sharing
        self._row = b.let(subgroup // sharing * SIDE, "row")
        # A subgroup's output columns, in fragments. If they do not divide, the last subgroups overlap.
        self._value_strips = tiling.op.value_dim // SIDE
        self._own_strips = ceil_div(self._value_strips, sharing)
        self._first_strip = self._first_written = b.index(0)
        if sharing > 1:
            self._first_written = b.let(subgroup % sharing * self._own_strips, "written")
            last = self._value_strips - self._own_strips
            self._first_strip = b.let(tirx.min(self._first_written, last), "step")
        self._rows = Rows(b, unit, span, self._row, self._own_strips)

    def emit(self) -> None:
        b, unit, span, rows = self._b, self._unit, self._span, self._rows
        tiles = _Tiles(b, self._tiling, span, self._pool)
        queries = self._park_queries() if self._tiling.query_words else rows.queries()
        for turn, stage in pipeline(b, self._tiling.stages, b.let(span.turns, "turns"), tiles.fill):
            ready = tiles.ready(turn, stage)
            keys, values = ready[0], ready[-1]
            scores, right = unit.sums("scores", self._groups), unit.operands("right", 1)
            for strip, slot in self._key_strips():
                if self._tiling.query_words:
                    unit.load_left((queries, slot), self._query_tile, self._row, strip)
                for group in b.unrolled(self._groups, "group"):
                    unit.load_right((right, 0), keys, group * SIDE, strip)
                    unit.multiply((scores, group), (queries, slot), (right, 0))
                unit.end_batch()
            rows.decay(rows.weigh(scores, b.let(span.first_key(turn), "first")))
            weights = unit.operands("weights", self._groups)
            rows.pack(scores, weights)
            for group in b.unrolled(self._groups, "group"):
                for strip in b.unrolled(self._own_strips, "step"):
                    unit.load_right_transposed((right, 0), values, group * SIDE, self._first_strip + strip)
                    unit.multiply((rows.result, strip), (weights, group), (right, 0))
                    unit.end_batch()
        overlap = self._value_strips % self._tiling.sharing
        rows.write(self._first_strip, self._first_written if overlap else None)

    def _key_strips(self) -> Iterator[tuple[Expr, Expr]]:
        """Yields each strip, and its place in the queries' registers.

        A latent's strips are not all unrolled, or their addresses would fill the registers.
        """
        b = self._b
        if not (self._tiling.op.latent_dim and self._tiling.query_words):
            yield from ((strip, strip) for strip in b.unrolled(self._strips, "step"))
            return
        together = math.gcd(self._strips, _UNROLLED_STRIPS)
        for turn in b.loop(self._strips // together, "turn"):
            for slot in b.unrolled(together, "step"):
                yield turn * together + slot, slot

    def _park_queries(self) -> Array:
        """Stores the queries for the pipeline's first barrier to share, and returns their registers."""
        b, tile = self._b, self._query_tile
        for row, chunk in b.spread(tile.rows, tile.chunks):
            token, head = self._span.query(b, row)
            values = b.load(self._span.queries, token, head * tile.chunks + chunk, 2 * QUAD)
            tile.store(b, row, chunk, [scaled_query(self._span, values[i]) for i in range(2 * QUAD)])
        return self._unit.operands("queries", self._strips)
