"""FlashAttention for f16 and quantized pages: its tilings, and the pipeline that brings K and V.

Quantized tiles are widened to f16 once for the block, in shared memory. In latent attention, one tile serves
as both K and V.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu import portable_attention
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.codes import page_levels
from tvm_stack.kernels.gpu.flash_block import RESULT_REGISTERS, WIDEST_HEAD, Block, Layout, sharing_for
from tvm_stack.kernels.gpu.matrix_unit import SIDE
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.online_softmax import Rows
from tvm_stack.kernels.gpu.schedule import Gpu, MmaAttentionTile, power_above
from tvm_stack.kernels.gpu.span import Shape, Span
from tvm_stack.kernels.gpu.staging import Copy, SwizzledTile, pipeline, stage_count
from tvm_stack.kernels.paged import LARGEST_F16
from tvm_stack.ops import PAGE_SIZE, Attention
from tvm_stack.ops.narrow import LARGEST_LEVELS

_ENOUGH_STAGES = 3  # this many suffice with asynchronous copies
_RELAY_REGISTERS = 32  # without those, K and V pass through at most this many


@dataclass(frozen=True)
class Tiling:
    gpu: Gpu
    op: Attention
    shape: Shape
    most_bytes: int  # that the schedule allows for the pipeline
    sharing: int  # subgroups with the same rows
    rounds = True

    @property
    def layout(self) -> Layout:
        shape, op = self.shape, self.op
        return Layout(self.gpu, shape.threads, shape.keys, op.head_dim, op.value_dim, self.sharing)

    @property
    def pipeline_words(self) -> int:
        return min(self.most_bytes // 4, self.layout.room)

    @property
    def chunks(self) -> int:
        """The number of 16-byte chunks in a stored key."""
        return self.op.head_dim * (1 if self.op.quantized else 2) // VECTOR_BYTES

    @property
    def stage_words(self) -> int:
        return self.op.sides * self.layout.tile_words(self.chunks)

    @property
    def widened_words(self) -> int:
        return self.op.sides * self.layout.tile_words(2 * self.chunks) * self.op.quantized

    @property
    def stages(self) -> int:
        return stage_count(self.gpu, (self.pipeline_words - self.widened_words) // self.stage_words)

    @property
    def words(self) -> int:
        return self.widened_words + self.stages * self.stage_words + self.layout.query_words

    @property
    def fits(self) -> bool:
        return self.words <= self.layout.room

    def attend(self, b: GpuBuilder, span: Span) -> None:
        _Block(b, self, span).emit()


def _tile(gpu: Gpu, op: Attention, lone: bool) -> MmaAttentionTile | None:
    tiles, cooperative = gpu.schedule.tensor, gpu.schedule.cooperative
    if gpu.has_matrix_unit and tiles:
        return tiles.decode if lone else tiles.prefill
    if gpu.profile.matrix_unit == "cooperative" and cooperative and cooperative.paged and not op.latent_dim:
        return cooperative.decode if lone else cooperative.prefill
    return None


def fit(gpu: Gpu, op: Attention, lone: bool) -> Tiling | None:
    if op.kv_dtype == "float32" or not (tile := _tile(gpu, op, lone)):
        return None
    if op.head_dim % SIDE or op.value_dim % SIDE or (op.head_dim > WIDEST_HEAD and not op.latent_dim):
        return None
    if op.latent_dim:
        return _fit_latent(gpu, op, tile, lone)
    threads, relays = gpu.threads(tile.threads), not gpu.copies_asynchronously
    subgroups, group = threads // gpu.profile.subgroup_size, op.q.count // op.k.count
    keys, sharing = min(tile.keys, threads), 1
    if threads < 2 * op.head_dim // VECTOR_BYTES:  # a thread copies each chunk of a key
        return None
    if lone:  # subgroups with no rows of their own share another's
        sharing = max(subgroups // power_above(ceil_div(group, SIDE)), 1)
    if relays:
        sharing = max(sharing, min(subgroups, sharing_for(gpu, op.value_dim)))
    rows = subgroups // sharing * SIDE
    if (
        lone and not gpu.has_matrix_unit
    ):  # as a variant of the portable kernel, it has the same scratch memory
        rows = min(rows, portable_attention.fit(gpu, op, lone).shape.heads)
    while True:
        shape = Shape.of(threads, rows, keys, group, lone)
        tiling = Tiling(gpu, op, shape, tile.pipeline_bytes, sharing)
        least = (1 if relays else _ENOUGH_STAGES) * tiling.stage_words + tiling.widened_words
        crowded = relays and keys * op.head_dim > _RELAY_REGISTERS * threads  # a word holds two values
        if (tiling.fits and least <= tiling.pipeline_words and not crowded) or keys == PAGE_SIZE:
            return tiling if tiling.fits else None
        keys //= 2


def _fit_latent(gpu: Gpu, op: Attention, tile: MmaAttentionTile, lone: bool) -> Tiling | None:
    """A key is so wide that a stage has one page, and that subgroups must share the output's columns."""
    profile, group, relays = gpu.profile, op.q.count // op.k.count, not gpu.copies_asynchronously
    sharing = sharing_for(gpu, op.value_dim, RESULT_REGISTERS if relays else 2 * RESULT_REGISTERS)
    copiers = power_above(2 * op.head_dim // VECTOR_BYTES) * (2 if relays else 1)  # a thread for each chunk
    least = max(sharing * profile.subgroup_size, copiers)
    if (threads := gpu.threads(max(tile.threads, least))) < least:
        return None
    subgroups = threads // profile.subgroup_size
    if lone:
        sharing = max(sharing, subgroups // power_above(ceil_div(group, SIDE)))
    while sharing <= subgroups:
        shape = Shape.of(threads, subgroups // sharing * SIDE, PAGE_SIZE, group, lone)
        if (tiling := Tiling(gpu, op, shape, tile.pipeline_bytes, sharing)).fits:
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
        layout = self._tiling.layout
        keys = layout.tile(self._pool, start, chunks)
        return [keys, layout.tile(self._pool, keys.end, chunks)][: len(self._sides)]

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
            peak = scale * f32(LARGEST_LEVELS[tiling.op.kv_dtype])
            scale = b.let(tirx.Select(peak > f32(LARGEST_F16), f32(math.nan), scale))
            for chunk in b.strided(tiling.chunks, b.thread // tiling.shape.keys, sharing, unroll=4):
                packed = b.viewed(self._pool[run(stored[side].word(self._key, chunk), QUAD)], "uint32")
                values = [
                    x * scale for i in range(QUAD) for x in page_levels(b, tiling.op.kv_dtype, packed[i])
                ]
                for half in range(2):
                    widened[side].store(b, self._key, chunk * 2 + half, values[8 * half :][:8])
        b.barrier()
        return widened

    def _fetch_scales(self, turn: Expr) -> None:
        b, span = self._b, self._span
        key = b.let(span.nearest_readable(span.first_key(turn) + self._key), "key")
        for side in self._sides:
            if span.fresh:
                self._scales[side] = f32(0)
            with b.guard(bool(span.fresh), span.in_pool(key)):
                located = span.cache.locate(b, span.sequence, key, side, span.kv_head)
                self._scales[side] = span.cache.scale(b, *located)


class _Block(Block):
    def __init__(self, b: GpuBuilder, tiling: Tiling, span: Span) -> None:
        super().__init__(b, tiling.layout, tiling.words)
        self._tiling, self._span = tiling, span
        self._rows = Rows(b, self._unit, span, self._row, self._own_strips)
        self._tiles = _Tiles(b, tiling, span, self._pool)

    def _turns(self) -> Iterator[tuple[Expr, SwizzledTile, SwizzledTile]]:
        b, span, tiles = self._b, self._span, self._tiles
        for turn, stage in pipeline(b, self._tiling.stages, b.let(span.turns, "turns"), tiles.fill):
            ready = tiles.ready(turn, stage)
            yield span.first_key(turn), ready[0], ready[-1]

    @property
    def _rolls_strips(self) -> bool:
        return self._tiling.op.latent_dim > 0
