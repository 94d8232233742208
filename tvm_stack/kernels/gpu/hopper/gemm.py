"""The GEMM for any number of tokens. It computes the transpose, so that the tokens are `wgmma`'s free size.

One warp copies a tile's weights, and starts before the last launch has ended. Another copies activations.
The two warpgroups unpack 64 rows each into registers, and multiply them with all the tile's tokens.
`fp8.py` has the products that need no unpacking.

A tile that is not persistent has a cluster of blocks, which split K and add their parts in a fixed order.
A persistent block takes many tiles, and copies the next while it writes one. Unless it is split,
every tile on `wgmma` sums K in the same order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, reinterpreted, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.hopper import fp8, warpgroup
from tvm_stack.kernels.gpu.hopper.packed import PAIRS, QUADS, offset
from tvm_stack.kernels.gpu.hopper.tiling import MOST_SPLITS, OCTET, Tiling
from tvm_stack.kernels.gpu.hopper.warpgroup import (
    CONSUMERS,
    PANEL,
    PANEL_WORDS,
    WARP,
    Operand,
    Ring,
)
from tvm_stack.kernels.gpu.intrinsics import address, call, pick_bytes, scaled_pair, word
from tvm_stack.kernels.gpu.layer import Addends, Layer
from tvm_stack.kernels.gpu.matrix_unit import OPERAND_TYPES
from tvm_stack.kernels.gpu.staging import SwizzledTile

_BAND = 2048  # tokens, whose activations stay in L2 while the blocks go through the rows
_LINE_FLOATS = 32  # in a line of L2


def gemm(b: GpuBuilder, layer: Layer, tiling: Tiling) -> None:
    (_Persistent if tiling.tile.persistent else _Split)(b, layer, tiling).emit()


@dataclass(frozen=True)
class _Work:
    tile: Expr  # of the matrix's rows
    token: Expr
    first_turn: Expr
    turns: Expr


class _Kernel:
    def __init__(self, b: GpuBuilder, layer: Layer, tiling: Tiling) -> None:
        self._b, self._layer, self._tiling, self._tile = b, layer, tiling, tiling.tile
        self._token_blocks = b.let(ceil_div(layer.tokens, self._tile.tokens), "token_blocks")
        rows, columns = layer.x.buffer.shape[0], layer.op.matrix.columns
        x, halves = (layer.scratch, columns // 2) if tiling.fp8 else (layer.x, columns)
        self._map = warpgroup.tensor_map(b, x, rows, halves, self._tile.tokens)

    def _works(self) -> Iterator[_Work]:
        raise NotImplementedError

    def _start(self) -> None:
        b, tiling = self._b, self._tiling
        b.do("note_resident_blocks", tiling.resident)
        self._pool = b.pool(tiling.words, dynamic=True)
        self._ring = Ring(b, self._pool, tiling.barriers_at, tiling.stages, fillers=2, loaded=True)
        self._sums = b.alloc("sums", (self._tile.tokens // OCTET, QUAD))
        b.barrier()

    def _x_at(self, stage: Expr, slab: int) -> Expr:
        return stage * self._tiling.x_words + slab * self._tile.tokens * PANEL_WORDS

    def _weights_at(self, stage: Expr) -> Expr:
        return self._tiling.stages * self._tiling.x_words + stage * self._tiling.weight_words

    def _produce(self, warp: Expr) -> None:
        b = self._b
        with b.when(tirx.EQ(b.thread % WARP, b.index(0))):
            with b.when(tirx.EQ(warp, b.index(0))):
                for work in self._works():
                    self._copy_weights(work)
            with b.when(tirx.EQ(warp, b.index(1))):
                b.do("prefetch_map", self._map)
                b.wait_for_inputs()
                for work in self._works():
                    self._copy_activations(work)

    def _copy_weights(self, work: _Work) -> None:
        b, words = self._b, self._tiling.weight_words
        for turn in b.loop(work.turns, "turn"):
            stage, full = self._ring.to_fill()
            b.do("arrive_expecting", full, 4 * words)
            source = address(self._layer.weights.data, (work.tile, (work.first_turn + turn) * words))
            target = address(self._pool, self._weights_at(stage))
            b.do("copy_bytes", target, source, 4 * words, full, self._token_blocks < 2)

    def _copy_activations(self, work: _Work) -> None:
        b, tiling = self._b, self._tiling
        for turn in b.loop(work.turns, "turn"):
            stage, full = self._ring.to_fill()
            b.do("arrive_expecting", full, 4 * tiling.x_words)
            for panel in range(tiling.panels):
                column = ((work.first_turn + turn) * tiling.panels + panel) * PANEL
                b.do(
                    "copy_box",
                    address(self._pool, self._x_at(stage, panel)),
                    self._map,
                    column,
                    work.token,
                    full,
                )

    def _multiply(self, work: _Work) -> None:
        for i in self._b.unrolled(self._tile.tokens // 2):
            self._sums[i // QUAD, i % QUAD] = tirx.const(0, "float32")
        if self._tiling.fp8:
            self._multiply_fp8(work)
        elif self._tiling.by_warps:
            self._multiply_by_warps(work)
        else:
            self._multiply_by_warpgroups(work)

    def _multiply_fp8(self, work: _Work) -> None:
        products = fp8.Products(self._b, self._tiling, self._pool, self._sums)
        for _ in self._b.loop(work.turns, "turn"):
            stage = self._ring.to_read()
            products.add_stage(
                self._x_at(stage, 0), self._weights_at(stage), partial(self._ring.release, stage)
            )
        products.scale(self._layer, work.token)

    def _multiply_by_warps(self, work: _Work) -> None:
        """`mma.sync` takes the same left operands as `wgmma`."""
        b, lane, kind = self._b, self._b.thread % WARP, OPERAND_TYPES[self._layer.op.x_dtype]
        for _ in b.loop(work.turns, "turn"):
            stage = self._ring.to_read()
            for slab in range(self._tiling.slabs):
                left = self._unpack(stage, 4 * slab, 4)
                x = SwizzledTile(self._pool, self._x_at(stage, slab), self._tile.tokens, PANEL_WORDS // QUAD)
                for half in range(2):
                    right = b.alloc("right", (2, 2), "uint32")
                    row = x.word(lane % OCTET, half * 4 + lane // 8)
                    b.do("ldmatrix", address(right, (0, 0)), address(self._pool, row))
                    for i in range(2):
                        operands = (self._sums, (0, 0)), (left, (2 * half + i, 0)), (right, (i, 0))
                        b.do(f"mma_{kind}", *(address(*each) for each in operands))
            self._ring.release(stage)

    def _multiply_by_warpgroups(self, work: _Work) -> None:
        """Each half of a stage is unpacked while the products of the half before it run."""
        b, steps = self._b, self._tile.depth // 32
        warpgroup.pin(b, self._sums)
        last = b.register(b.index(0))
        for turn in b.loop(work.turns, "turn"):
            stage = self._ring.to_read()
            for half in range(2):
                left = self._unpack(stage, half * steps, steps)
                warpgroup.pin(b, left)
                b.do("start_products")
                for i in range(steps):
                    slab, step = divmod(half * steps + i, 4)
                    right = Operand(self._pool, self._x_at(stage, 0), self._x_at(0, slab) + step * 8)
                    warpgroup.multiply(b, self._layer.op.x_dtype, self._sums, (left, i), right)
                b.do("commit_products")
                b.do("wait_for_products", 1)
                if not half:
                    with b.when(turn > 0):
                        self._ring.release(last.value)
            last.value = stage
        b.do("wait_for_products", 0)
        warpgroup.pin(b, self._sums)
        self._ring.release(last.value)

    def _unpack(self, stage: Expr, first_step: int, steps: int) -> Array:
        """The left operands of some steps of 16 columns, which lie within one slab."""
        b, layout, form = self._b, self._tiling.layout, self._layer.op.matrix.format
        slab, first = divmod(first_step * QUAD, PAIRS)
        start = self._weights_at(stage) + slab * layout.slab_words
        if layout.factored:
            return layout.factored.unpack(b, self._pool, start, first // QUAD, steps)
        count = steps * QUAD // layout.pairs_per_word
        words, lanes = b.alloc("words", (count,), "uint32"), min(count, QUAD)
        for i in range(0, count, lanes):
            vector, within = divmod(first // layout.pairs_per_word + i, QUAD)
            at = b.let(start + (vector * CONSUMERS + b.thread) * QUAD + within, "at")
            words[run(i, lanes)] = self._pool[run(at, lanes)]
        if form.quantized:
            groups, scales = steps // 2, b.alloc("scales", (steps // 2,), "uint32")
            at = b.let(start + layout.scales_at + b.thread // 4 * 2 + first // 8, "at")
            scales[run(0, groups)] = self._pool[run(at, groups)]
        left = b.alloc("left", (steps, QUAD), "uint32")
        for pair in range(steps * QUAD):
            index, slot = divmod(pair, layout.pairs_per_word)
            value = words[index]
            if form.quantized:
                scale = pick_bytes(scales[pair // 8], word(0x3232 if pair % 2 else 0x1010))
                value = scaled_pair(value, slot * form.bits, form.bits, offset(form), scale)
            left[pair // QUAD, pair % QUAD] = value
        return left

    def _places(self, work: _Work, octet: Expr) -> list[tuple[Expr, Expr, list[list[int]]]]:
        """For `Layer.finish`: a token, an index, and the cells of this thread's quad that are its sums."""
        b, matrix = self._b, self._layer.op.matrix
        token, quad = work.token + octet * OCTET + b.thread % 4 * 2, work.tile * QUADS + b.thread // 4
        if matrix.paired:
            return [(token + t, quad, [[t], [t + 2]]) for t in range(2)]
        if matrix.rows % 2:
            return [(token + t, 2 * quad + side, [[t + 2 * side]]) for t in range(2) for side in range(2)]
        return [(token + t, quad, [[t, t + 2]]) for t in range(2)]

    def _addends(self, work: _Work, octet: Expr) -> list[Addends]:
        places = self._places(work, octet)
        return [self._layer.addends(token, index, len(cells[0])) for token, index, cells in places]

    def _finish(self, work: _Work, octet: Expr, sums: Array, row: Expr, addends: list[Addends]) -> None:
        for (token, index, cells), loaded in zip(self._places(work, octet), addends, strict=True):
            self._layer.finish(token, index, [[sums[row, cell] for cell in part] for part in cells], loaded)


class _Split(_Kernel):
    _rank: Expr  # of the block in its cluster

    def emit(self) -> None:
        b, tiling = self._b, self._tiling
        tiles = b.let(self._token_blocks * tiling.layout.tiles, "tiles")
        splits, count = b.index(1), 2
        while count <= tiling.most_splits:
            splits, count = tirx.Select(tiles * count <= self._tile.blocks, b.index(count), splits), 2 * count
        self._splits = splits = b.let(tirx.Select(self._layer.deterministic, b.index(1), splits), "splits")
        grid = [tiling.layout.tiles, self._token_blocks, splits]
        for tile, token_block, self._rank in b.launch(grid, tiling.threads, cluster=splits, waits=False):
            first, end = (b.let((self._rank + i) * tiling.turns // splits, "turn") for i in range(2))
            self._work = _Work(tile, token_block * self._tile.tokens, first, end - first)
            self._start()
            with warpgroup.producers(b) as warp:
                self._produce(warp)
            with warpgroup.consumers(b):
                b.wait_for_inputs()
                self._multiply(self._work)
            self._add_parts()
            self._layer.fold_norm()

    def _works(self) -> Iterator[_Work]:
        yield self._work

    def _add_parts(self) -> None:
        """The cluster's blocks take turns at the octets of tokens."""
        b, work, splits, octets = self._b, self._work, self._splits, self._tile.tokens // OCTET
        b.barrier()
        with b.when(b.thread < CONSUMERS):
            for octet in b.unrolled(octets, "octet"):
                quad = reinterpreted(self._sums[octet, run(0, QUAD)], "uint32")
                self._pool[run((octet * CONSUMERS + b.thread) * QUAD, QUAD)] = quad
        b.do("cluster_barrier")
        used = tirx.min(ceil_div(self._layer.tokens - work.token, OCTET), octets)
        batch = min(octets, 2)  # whose loads are under way together
        with b.when(b.thread < CONSUMERS):
            for turn in b.loop(ceil_div(used - self._rank, splits * batch), "turn"):
                own = [b.let((turn * batch + i) * splits + self._rank, "octet") for i in range(batch)]
                addends, totals = [self._addends(work, octet) for octet in own], self._totals(own, used)
                for i, octet in enumerate(own):
                    with b.when(octet < used):
                        self._finish(work, octet, totals, i, addends[i])
        b.do("cluster_barrier")  # a block's shared memory ends with it

    def _totals(self, own: list[Expr], used: Expr) -> Array:
        b, width = self._b, MOST_SPLITS // 2
        totals = b.zeros("totals", (len(own), QUAD))
        for first in b.loop(ceil_div(self._splits, width), "first"):
            parts = b.zeros("parts", (len(own) * width, QUAD))
            for i, octet in enumerate(own):
                place = address(self._pool, (octet * CONSUMERS + b.thread) * QUAD)
                for j in b.unrolled(width, "j"):
                    with b.when(tirx.all(octet < used, first * width + j < self._splits)):
                        b.do("load_from_block", address(parts, (i * width + j, 0)), place, first * width + j)
            for i in b.unrolled(len(own) * width):
                for cell in range(QUAD):
                    totals[i // width, cell] = totals[i // width, cell] + parts[i, cell]
        return totals


class _Persistent(_Kernel):
    _block: Expr

    def emit(self) -> None:
        b, tiles = self._b, self._token_blocks * self._tiling.layout.tiles
        blocks = b.let(tirx.min(tiles, self._tile.blocks), "blocks")
        for (block,) in b.launch([blocks], self._tiling.threads, waits=False):
            self._block = block
            # On a smaller card, the blocks that could not run at once leave their work to the others.
            self._stride = b.let(tirx.min(blocks, call("int32", "multiprocessors")), "stride")
            with b.when(self._block < self._stride):
                self._start()
                with warpgroup.producers(b) as warp:
                    self._produce(warp)
                with warpgroup.consumers(b):
                    b.wait_for_inputs()
                    for work in self._works():
                        self._prefetch_residual(work)
                        self._multiply(work)
                        self._write(work)

    def _works(self) -> Iterator[_Work]:
        b, band, tiles = self._b, _BAND // self._tile.tokens, self._tiling.layout.tiles
        for i in b.loop(ceil_div(self._token_blocks * tiles - self._block, self._stride), "i"):
            item = b.let(i * self._stride + self._block, "item")
            top, rest = b.let(item // (band * tiles) * band, "top"), item % (band * tiles)
            height = b.let(tirx.min(self._token_blocks - top, band), "height")
            token = b.let((top + rest % height) * self._tile.tokens, "token")
            yield _Work(b.let(rest // height, "tile"), token, b.index(0), b.index(self._tiling.turns))

    def _prefetch_residual(self, work: _Work) -> None:
        b, layer, outputs = self._b, self._layer, 2 * QUADS // self._layer.parts
        if layer.residual:
            for item in b.strided(self._tile.tokens * outputs // _LINE_FLOATS, b.thread, CONSUMERS):
                token, line = item // (outputs // _LINE_FLOATS), item % (outputs // _LINE_FLOATS)
                column = b.clamped(work.tile * outputs + line * _LINE_FLOATS, layer.outputs)
                b.do(
                    "prefetch", address(layer.residual, (b.clamped(work.token + token, layer.tokens), column))
                )

    def _write(self, work: _Work) -> None:
        """A batch's addends are loaded first, since the compiler may not move a load above a store."""
        b, octets = self._b, self._tile.tokens // OCTET
        batch = min(octets, 8)

        def write(first: Expr, count: int) -> None:
            addends = [self._addends(work, first + i) for i in range(count)]
            for i, loaded in enumerate(addends):
                self._finish(work, first + i, self._sums, first + i, loaded)

        for first in b.unrolled(octets // batch, "first"):
            write(first * batch, batch)
        write(b.index(octets - octets % batch), octets % batch)
