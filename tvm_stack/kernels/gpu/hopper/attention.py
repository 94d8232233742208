"""Prefill attention in the manner of FlashAttention-3, on persistent blocks.

One warp copies pages of K, and another those of V. Each warpgroup holds 64 rows of queries in registers. It
starts the next scores and the last weights' product with V together, and takes the softmax while those run.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.hopper import warpgroup
from tvm_stack.kernels.gpu.hopper.warpgroup import (
    CONSUMERS,
    PANEL,
    PANEL_WORDS,
    WARP,
    WARPGROUP,
    Operand,
    Ring,
)
from tvm_stack.kernels.gpu.intrinsics import address, call, subgroup_barrier
from tvm_stack.kernels.gpu.matrix_unit import SIDE, matrix_unit
from tvm_stack.kernels.gpu.online_softmax import Rows
from tvm_stack.kernels.gpu.pages import KEYS, VALUES, Cache
from tvm_stack.kernels.gpu.schedule import Gpu, WarpgroupAttentionTile
from tvm_stack.kernels.gpu.span import Shape, Span
from tvm_stack.kernels.gpu.staging import SwizzledTile
from tvm_stack.ops import PAGE_SIZE, Attention

_ROWS = 128
_HEAD_SIZES = 64, 128  # whole panels, whose queries and output fit in registers
_CHUNKS = PANEL_WORDS // QUAD  # in a row of a panel
_MOST_STAGES = 4


@dataclass(frozen=True)
class Tiling:
    op: Attention
    tile: WarpgroupAttentionTile
    shape: Shape
    stages: int  # of K, and as many of V

    @property
    def stage_words(self) -> int:
        return self.shape.keys * self.op.head_dim // 2

    def attend_all(
        self, b: GpuBuilder, cache: Cache, most: Expr, count: Callable[[], Expr], span: Callable[[Expr], Span]
    ) -> None:
        """The spans are `count`, at `most`. They are dealt back and forth, since they shorten as they go."""
        rows = cache.pool.buffer.shape[0] * (self.op.page_elements // self.op.head_dim)
        pages = warpgroup.tensor_map(b, cache.pool, rows, self.op.head_dim, PAGE_SIZE)
        blocks = b.let(tirx.min(most, self.tile.blocks), "blocks")
        for (block,) in b.launch([blocks], self.shape.threads):
            stride = b.let(tirx.min(blocks, call("int32", "multiprocessors")), "stride")

            def spans(block: Expr = block, stride: Expr = stride) -> Iterator[Span]:
                items = count()
                for i in b.loop(ceil_div(items, stride)):
                    item = b.let(i * stride + tirx.Select(i % 2 > 0, stride - 1 - block, block), "item")
                    with b.when(item < items):
                        yield span(item)

            with b.when(block < stride):
                _Block(b, self, pages).emit(spans)


def fit(gpu: Gpu, op: Attention) -> Tiling | None:
    schedule = gpu.schedule.warpgroup
    if not gpu.has_warpgroups or not schedule or op.kv_dtype != "float16" or op.head_dim not in _HEAD_SIZES:
        return None
    if op.latent_dim or op.distances:  # its registers have no room for a load of each score's bias
        return None
    tile = schedule.prefill
    shape = Shape.of(CONSUMERS + WARPGROUP, _ROWS, tile.keys, op.q.count // op.k.count, lone=False)
    room = min(tile.pipeline_bytes, gpu.profile.shared_memory_bytes) // 4
    stages = min(room // (tile.keys * op.head_dim + 2 * Ring.words(1)), _MOST_STAGES)
    return Tiling(op, tile, shape, stages) if stages > 1 else None


class _Block:
    """A stage is [panels, keys, 64 columns]."""

    def __init__(self, b: GpuBuilder, tiling: Tiling, pages: Expr) -> None:
        self._b, self._tiling, self._map = b, tiling, pages
        self._keys, self._panels = tiling.shape.keys, tiling.op.head_dim // PANEL
        end, barriers = 2 * tiling.stages * tiling.stage_words, Ring.words(tiling.stages)
        self._pool = b.pool(end + 2 * barriers, dynamic=True)
        self._rings = [
            Ring(b, self._pool, end + side * barriers, tiling.stages, self._keys // PAGE_SIZE)
            for side in (KEYS, VALUES)
        ]
        b.barrier()

    def _at(self, side: int, stage: Expr, panel: Expr, key: Expr) -> Expr:
        first = (side * self._tiling.stages + stage) * self._tiling.stage_words
        return first + (panel * self._keys + key) * PANEL_WORDS

    def emit(self, spans: Callable[[], Iterator[Span]]) -> None:
        b = self._b
        with warpgroup.producers(b) as warp:
            for side in (KEYS, VALUES):
                with b.when(tirx.EQ(warp, b.index(side))):
                    for span in spans():
                        if side == KEYS:
                            self._prefetch_queries(span)
                        for turn in b.loop(span.turns, "turn"):
                            self._copy(span, side, b.let(span.first_key(turn), "first"))
        with warpgroup.consumers(b):
            self._group = b.let(call("int32", "uniform", b.thread // WARPGROUP), "group")
            with b.when(self._group > 0):
                self._pass_turn()
            for span in spans():
                self._attend(span)
            with b.when(self._group < 1):
                self._take_turn()

    def _prefetch_queries(self, span: Span) -> None:
        b, dim = self._b, self._tiling.op.head_dim
        for row in b.strided(_ROWS, b.thread % WARP, WARP):
            token, head = span.query(b, row)
            b.do("prefetch_bytes", address(span.queries, (token, head * dim)), 4 * dim)

    def _copy(self, span: Span, side: int, first: Expr) -> None:
        """A lane for each page. One that has no key to read comes from outside the pool, and so is zeros."""
        b, lane, (start, end) = self._b, self._b.thread % WARP, span.keys
        key = b.let(first + lane * PAGE_SIZE, "key")
        page, place = span.cache.locate(
            b, span.sequence, span.nearest_readable(key) // PAGE_SIZE * PAGE_SIZE, side, span.kv_head
        )
        whole = tirx.all(key >= start, key + PAGE_SIZE <= end)
        row = b.let(
            tirx.Select(
                whole,
                page * (span.cache.op.page_elements // span.cache.op.head_dim) + place,
                b.index(-PAGE_SIZE),
            )
        )
        stage, full = self._rings[side].to_fill()
        for edge in (start, end) if span.cache.op.window else (end,):
            with b.when(tirx.all(edge % PAGE_SIZE > 0, edge > first, edge < first + self._keys)):
                self._copy_part(span, side, stage, first, b.let(edge // PAGE_SIZE * PAGE_SIZE, "key"))
        with b.when(lane < self._keys // PAGE_SIZE):
            with b.when(tirx.any(whole, key >= end, key + PAGE_SIZE <= start)):
                b.do("arrive_expecting", full, 4 * self._panels * PAGE_SIZE * PANEL_WORDS)
                for panel in range(self._panels):
                    target = address(self._pool, self._at(side, stage, panel, lane * PAGE_SIZE))
                    b.do("copy_box", target, self._map, panel * PANEL, row, full)
            with b.otherwise():
                b.do("arrive", full)

    def _copy_part(self, span: Span, side: int, stage: Expr, first: Expr, key: Expr) -> None:
        """The whole warp copies a page of which only some slots may be read, with zeros for the rest."""
        b, chunks = self._b, self._panels * _CHUNKS
        page, place = span.cache.locate(b, span.sequence, key, side, span.kv_head)
        # If it saw this count, the compiler would unroll the loop, and lack registers for the addresses.
        for i in b.loop(call("int32", "uniform", PAGE_SIZE * chunks // WARP)):
            item = b.let(i * WARP + b.thread % WARP, "item")
            slot, chunk = item // chunks, item % chunks
            tile = SwizzledTile(self._pool, self._at(side, stage, chunk // _CHUNKS, 0), self._keys, _CHUNKS)
            target = address(self._pool, tile.word(key - first + slot, chunk % _CHUNKS))
            source = address(span.cache.pool, (page, (place * chunks + item) * 2 * QUAD))
            b.do("copy_16", target, source, span.readable(key + slot, 0))
        b.do("commit_copies")
        b.do("wait_for_copies", 0)
        b.do("fence_proxies")
        b.call(subgroup_barrier())

    def _take_turn(self) -> None:
        """The warpgroups start their products in turns, so that one's softmax runs beside the other's."""
        if self._tiling.tile.alternates:
            self._b.do("named_barrier", 1 + self._group, CONSUMERS)

    def _pass_turn(self) -> None:
        if self._tiling.tile.alternates:
            self._b.do("named_arrive", 2 - self._group, CONSUMERS)

    def _attend(self, span: Span) -> None:
        b, unit, steps = self._b, matrix_unit(self._b, "float16"), self._tiling.op.head_dim // SIDE
        rows, keys = Rows(b, unit, span, b.let(b.thread // WARP * SIDE, "row"), steps), self._rings[KEYS]
        queries, scores = rows.queries(), unit.sums("scores", self._keys // SIDE)
        weights = unit.operands("weights", self._keys // SIDE)
        warpgroup.pin(b, queries)

        stage, turns = b.register(keys.to_read()), b.let(span.turns, "turns")

        def weigh(turn: Expr, pending: int) -> list[Expr]:
            b.do("wait_for_products", pending)
            warpgroup.pin(b, scores)
            keys.release(stage.value)
            decays = rows.weigh(scores, b.let(span.first_key(turn), "first"))
            warpgroup.pin(b, scores)
            # This branch also keeps the assembler from moving the next wait for products above the softmax.
            with b.when(turn + 1 < turns):
                stage.value = keys.to_read()
            return decays

        self._start_scores(scores, queries, stage.value)
        weigh(b.index(0), pending=0)
        rows.pack(scores, weights)
        for turn in b.loop(turns - 1, "turn"):
            self._take_turn()
            self._start_scores(scores, queries, stage.value)
            earlier = self._start_result(rows.result, weights)
            self._pass_turn()
            decays = weigh(turn + 1, pending=1)
            self._await_result(rows.result, earlier)
            rows.decay(decays)
            rows.pack(scores, weights)
        self._await_result(rows.result, self._start_result(rows.result, weights))
        rows.write()

    def _start_scores(self, scores: Array, queries: Array, stage: Expr) -> None:
        b = self._b
        b.do("start_products")
        for step in range(self._panels * 4):
            right = Operand(
                self._pool, self._at(KEYS, stage, 0, 0), step // 4 * self._keys * PANEL_WORDS + step % 4 * 8
            )
            warpgroup.multiply(b, "float16", scores, (queries, step), right, adds=step > 0)
        b.do("commit_products")

    def _start_result(self, result: Array, weights: Array) -> Expr:
        b, stage = self._b, self._rings[VALUES].to_read()
        warpgroup.pin(b, result)
        warpgroup.pin(b, weights)
        b.do("start_products")
        for group in range(self._keys // SIDE):
            first = self._at(VALUES, stage, 0, 0)
            right = Operand(self._pool, first, group * SIDE * PANEL_WORDS, self._keys * PANEL_WORDS)
            warpgroup.multiply(b, "float16", result, (weights, group), right)
        b.do("commit_products")
        return stage

    def _await_result(self, result: Array, stage: Expr) -> None:
        self._b.do("wait_for_products", 0)
        warpgroup.pin(self._b, result)
        self._rings[VALUES].release(stage)
