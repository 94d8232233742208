"""Attention over whole sequences in f32: tiles in shared memory, and online softmax.

A block takes a tile of one head's queries. A wide head goes by in slabs of columns: those of the keys in
turn, and those of the values in separate blocks.

With f16 operands, FlashAttention runs first. This kernel then redoes only the tiles that hold a NaN, so a
value beyond f16's range costs time, and no result.
"""

import math
from collections.abc import Iterator

from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.dense_params import AttentionParams
from tvm_stack.kernels.gpu import dense_flash
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.dense_flash import LOWEST
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.tile import Accumulator, Tile, tile_shape
from tvm_stack.ops import DenseAttention

_WIDEST_SLAB = 128
_BYTES_FOR_A_COLUMN = 256  # shared memory for each, so that a slab leaves room for tiles of a useful height


def operand_dtype(gpu: Gpu, op: DenseAttention) -> str:
    """The narrowest type that this device has a kernel for."""
    return "float16" if dense_flash.fit(gpu, op) else "float32"


def dense_attention(gpu: Gpu, op: DenseAttention) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    p = AttentionParams(b, op)
    if rounds := op.operand_dtype != "float32":
        if op.operand_dtype != "float16" or not (layout := dense_flash.fit(gpu, op)):
            raise BuildError(f"{op} has {op.operand_dtype} operands, and {gpu.profile.name} takes float32.")
        dense_flash.launch(b, p, layout)
    _Attention(b, p, mends=rounds).launch()
    return b.finish()


class _Attention:
    def __init__(self, b: GpuBuilder, p: AttentionParams, mends: bool) -> None:
        self.b, self.p, self.op, self.mends = b, p, p.op, mends
        gpu, op, schedule = b.gpu, p.op, b.gpu.schedule.prefill
        self.queries, self.keys = p.queries.astype("int32"), p.keys.astype("int32")
        self.threads = gpu.threads(schedule.threads)
        widest = max(min(_WIDEST_SLAB, gpu.static_bytes // _BYTES_FOR_A_COLUMN), QUAD)
        self.depth, self.width = (
            ceil_div(size, ceil_div(size, widest) * QUAD) * QUAD for size in (op.head_dim, op.value_dim)
        )

        def needed(rows: int, keys: int) -> int:
            tiles = (rows, self.depth), (keys, self.depth), (keys, self.width), (rows, keys)
            votes = (2 * self.threads * mends,)
            return shared_bytes(*(tile_shape(*tile) for tile in tiles), *[(rows,)] * 3, votes)

        self.rows, self.block = gpu.shrink((schedule.rows, schedule.keys), (1, QUAD), needed)

    def launch(self) -> None:
        b, p, op = self.b, self.p, self.op
        slabs, tiles = ceil_div(op.value_dim, self.width), ceil_div(self.queries, self.rows)
        for place in b.launch([p.batch.astype("int32"), op.q.count, slabs, tiles], self.threads):
            self.item, self.head, slab, tile = place
            self.first, self.slab = b.let(tile * self.rows, "first"), b.let(slab * self.width, "slab")
            with b.guard(self.mends, self._holds_nan() if self.mends else None):
                self._block()

    def _holds_nan(self) -> Expr:
        """Whether this block's part of the output does. Every thread gets the same answer."""
        b, size, found = self.b, self.op.value_dim, self.b.register(self.b.index(0))
        for row, column in b.spread(self.rows, self.width):
            token, column = b.clamped(self.first + row, self.queries), b.clamped(self.slab + column, size)
            value = self.p.out[self.item, token, self.head * size + column]
            found.value = found.value | tirx.isnan(b.let(value)).astype("int32")
        return b.across(found.value, b.threads, tirx.max) > 0

    def _block(self) -> None:
        b, p, op = self.b, self.p, self.op
        q_tile, k_tile = (
            Tile.shared(b, "q", self.rows, self.depth),
            Tile.shared(b, "k", self.block, self.depth),
        )
        v_tile = Tile.shared(b, "v", self.block, self.width)
        self.weights = Tile.shared(b, "weights", self.rows, self.block)  # holds the scores at first
        self.peak, self.total, self.decay = (b.shared(x, (self.rows,)) for x in ("peak", "total", "decay"))
        self.mixed = Accumulator(b, self.rows, self.width, transposed=False)
        q_head, k_head, v_head = (b.let(column, "column") for column in p.columns(self.head))
        for row in b.strided(self.rows, b.thread, b.threads):
            self.peak[row], self.total[row] = f32(LOWEST), f32(0)
        slabs = ceil_div(op.head_dim, self.depth)
        if slabs == 1:
            self._fill(q_tile, p.q, self.first, q_head, 0, op.head_dim)
        seen = b.let(tirx.min(self.first + self.rows, self.keys)) if op.causal else self.keys
        for block in b.loop(ceil_div(seen, self.block), "block"):
            start = b.let(block * self.block, "start")
            scores = Accumulator(b, self.rows, self.block, transposed=True)
            self._fill(v_tile, p.v, start, v_head, self.slab, op.value_dim)
            for slab in b.loop(slabs, "slab"):
                if slabs > 1:
                    b.barrier()
                    self._fill(q_tile, p.q, self.first, q_head, slab * self.depth, op.head_dim)
                self._fill(k_tile, p.k, start, k_head, slab * self.depth, op.head_dim)
                b.barrier()
                scores.add_product(q_tile, k_tile)
            self._softmax(scores, start)
            self.mixed.add_product(self.weights, v_tile)
            b.barrier()
        b.barrier()  # is needed when there are no keys
        for row, column, cell in self.mixed.cells():
            with b.when(tirx.all(self.first + row < self.queries, self.slab + column < op.value_dim)):
                total = b.let(self.total[row])
                empty = f32(0 if op.zero_empty_rows else math.nan)
                result = tirx.Select(tirx.EQ(total, f32(0)), empty, self.mixed.values[cell] / total)
                p.out[self.item, self.first + row, self.head * op.value_dim + self.slab + column] = result

    def _fill(self, tile: Tile, source: Array, token: Expr, head: Expr, start: Expr, dim: int) -> None:
        """Copies a head's columns from `start` on. Zeros lie past the last token and the head's end."""
        b, tokens = self.b, source.buffer.shape[1].astype("int32")
        for row, column in b.spread(tile.rows, tile.columns):
            value = b.register(f32(0))
            with b.when(tirx.all(token + row < tokens, start + column < dim)):
                value.value = source[self.item, token + row, head + start + column]
            tile.array[row, column] = value.value

    def _softmax(self, scores: Accumulator, start: Expr) -> None:
        """Fills `weights`, and shrinks the earlier sums to match."""
        b, p, op, weights = self.b, self.p, self.op, self.weights.array
        for row, key, cell in scores.cells():
            score = b.register(f32(-math.inf))
            causal = [start + key <= self.first + row] if op.causal else []
            with b.when(tirx.all(start + key < self.keys, *causal)):
                score.value = scores.values[cell] * f32(op.scale)
                if op.bias:
                    place = p.bias_row(self.item, self.head, b.clamped(self.first + row, self.queries))
                    score.value = score.value + p.bias[(*place, start + key)]
            weights[row, key] = scores.values[cell] = score.value
        b.barrier()
        for row in b.strided(self.rows, b.thread, b.threads):
            peak = b.register(self.peak[row])
            for value in self._row(row):
                peak.value = tirx.max(peak.value, value)
            self.decay[row] = tirx.exp(self.peak[row] - peak.value)
            self.peak[row] = peak.value
        b.barrier()
        for row, key, cell in scores.cells():
            weights[row, key] = tirx.exp(scores.values[cell] - self.peak[row])
        for row, _, cell in self.mixed.cells():
            self.mixed.values[cell] = self.mixed.values[cell] * self.decay[row]
        b.barrier()
        for row in b.strided(self.rows, b.thread, b.threads):
            total = b.register(self.total[row] * self.decay[row])
            for value in self._row(row):
                total.value = total.value + value
            self.total[row] = total.value

    def _row(self, row: Expr) -> Iterator[Expr]:
        for index in self.b.unrolled(self.block // QUAD):
            quad = self.b.load(self.weights.array, row, index, QUAD)
            yield from (quad[i] for i in range(QUAD))
