"""The portable GEMM: tiles are unpacked into shared memory, as f32 or for cooperative matrices as f16."""

import dataclasses
import math
from functools import cached_property, partial
from typing import Any, cast

from msgspec.structs import replace
from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu import split_k
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES, GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.cooperative import CooperativeTiles, tiles_for
from tvm_stack.kernels.gpu.feeding import Feed, Put, alternating, overlapping
from tvm_stack.kernels.gpu.integer_gemm import IntegerTiling
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.matrix import FloatPiece
from tvm_stack.kernels.gpu.products import Parts, Tiling
from tvm_stack.kernels.gpu.schedule import GemmTile, Gpu
from tvm_stack.kernels.gpu.tile import PlainTiles, Tiles, add_products
from tvm_stack.ops import Linear

_LEAST_DEPTH = 32  # a whole group
_MOST_DOUBLED = 32768  # bytes; a second stage is not worth the second block of a compute unit


def tilings(gpu: Gpu, op: Linear) -> list[Tiling]:
    """The schedule's pipelined tiles that fit, smallest first. If there are none, its plain one."""
    found = [tiling for tile in gpu.schedule.gemm.tiles if (tiling := _pipelined(gpu, op, tile))]
    return found or [_plain(gpu, op)]


def _tiling(gpu: Gpu, op: Linear, tile: GemmTile, pipelined: bool) -> Tiling:
    """With a tile that has whole subgroups and whole matrices."""
    tiling = (IntegerTiling if op.quantized_input else _FloatTiling)(gpu, op, tile, pipelined)
    tokens, rows = max(tile.tokens, tiling.least), max(tile.rows, tiling.least * tiling.parts)
    tile = replace(tile, threads=gpu.threads(tile.threads), tokens=tokens, rows=rows)
    return dataclasses.replace(tiling, tile=tile)


def _plain(gpu: Gpu, op: Linear) -> Tiling:
    own = gpu.schedule.gemm
    whole = _tiling(gpu, op, GemmTile(own.threads, own.tokens, own.rows, cast(Any, own.depth)), False)

    def sized(tokens: int, rows: int) -> Tiling:
        return dataclasses.replace(whole, tile=replace(whole.tile, tokens=tokens, rows=rows))

    wanted, least = (whole.tile.tokens, whole.tile.rows), (whole.least, whole.least * whole.parts)
    return sized(*gpu.shrink(wanted, least, lambda *size: sized(*size).shared_bytes))


def _pipelined(gpu: Gpu, op: Linear, tile: GemmTile) -> Tiling | None:
    """Its depth shrinks to fit, and it takes a second stage if there is room."""
    tiling = _tiling(gpu, op, tile, True)
    if tiling.tile.threads < tile.threads:  # its sums would not fit in the registers
        return None
    room = gpu.static_bytes - shared_bytes((1,)) * tiling.splits  # a word elects a split tile's last block
    while tiling.shared_bytes > room:
        if tiling.tile.depth == _LEAST_DEPTH:
            return None
        tiling = dataclasses.replace(tiling, tile=replace(tiling.tile, depth=tiling.tile.depth // 2))
    double = dataclasses.replace(tiling, stages=2)
    return double if double.shared_bytes <= min(room, _MOST_DOUBLED) else tiling


def gemm(b: GpuBuilder, layer: Layer, tiling: Tiling) -> None:
    own = tiling.tile
    tile = split_k.Tile(own.tokens, own.rows, tiling.depth, own.threads)
    for parts in split_k.launch(b, layer, tile, own.blocks if tiling.splits else None):
        for part in parts:
            _block(b, layer, tiling, part)


def _block(b: GpuBuilder, layer: Layer, tiling: Tiling, part: split_k.Part) -> None:
    first_output, most = part.output_block * tiling.outputs, ceil_div(layer.op.matrix.columns, tiling.depth)
    feeds, multiply, sums = tiling.start(b, layer, part.token, first_output)
    if tiling.pipelined:
        # The constant bound tells a Vulkan runtime how long the launch may take.
        turns = tirx.min(b.index(part.turns), most)
        for _, stage in overlapping(b, feeds, turns, tiling.stages, part.first_turn):
            multiply(stage)
    else:
        for stage in alternating(b, feeds, most):
            multiply(stage)
    for accumulator in sums:
        accumulator.settle()
    with part.completed([each.values for each in sums], b.threads // tiling.slices):
        count = sums[0].adjacent
        for t, output, (row, first) in sums[0].cells():
            values = [[each.values[row, first + i] for i in range(count)] for each in sums]
            layer.finish(part.token + t, (first_output + output) // count, values)


class _FloatTiling(Tiling):
    @cached_property
    def _tiles(self) -> Tiles:
        tiles = tiles_for(self.gpu, self.op.x_dtype == "float16")
        if not isinstance(tiles, CooperativeTiles):
            return PlainTiles(self.pipelined)
        if not self.pipelined:
            return tiles
        slices = min(self.tile.slices, self.tile.threads // tiles.lanes, self.depth // tiles.k)
        adjacent = math.gcd(self.op.matrix.outputs, QUAD, tiles.m * tiles.n // tiles.lanes)
        return dataclasses.replace(tiles, pipelined=True, slices=slices, adjacent=adjacent)

    @property
    def least(self) -> int:
        return self._tiles.least

    @property
    def slices(self) -> int:
        return self._tiles.slices if isinstance(self._tiles, CooperativeTiles) else 1

    @property
    def least_cells(self) -> int:
        tiles = self._tiles
        return tiles.m * tiles.n // tiles.lanes if isinstance(tiles, CooperativeTiles) else 1

    @property
    def depth(self) -> int:
        return self.tile.depth

    @property
    def shared_bytes(self) -> int:
        tiles, heights = self._tiles, (self.tile.tokens, *[self.outputs] * self.parts)
        exchanges = tiles.sums_bytes(self.tile.threads) * (1 if self.pipelined else self.parts)
        return sum(tiles.tile_bytes(self.stages * rows, self.depth) for rows in heights) + exchanges

    def start(self, b: GpuBuilder, layer: Layer, first_token: Expr, first_output: Expr) -> Parts:
        tiles, weights, stages, depth = self._tiles, layer.weights, self.stages, self.depth
        count, pieces = VECTOR_BYTES * 8 // layer.x.bits, depth // weights.piece_size
        tokens, outputs, overhangs = self.tile.tokens, self.outputs, weights.pieces % pieces > 0
        x_tile = tiles.tile(b, "x_tile", stages * tokens, depth)
        weight_tiles = [tiles.tile(b, "weight_tile", stages * outputs, depth) for _ in range(self.parts)]
        sums = [tiles.sums(b, tokens, outputs, transposed=True)]
        if self.parts > 1:
            sums.append(sums[0].another() if self.pipelined else tiles.sums(b, tokens, outputs, True))

        def fetch_x(turn: Expr, t: Expr, index: Expr) -> Put:
            token = layer.input_row(first_token + t)
            x = b.load(layer.x, token, turn * (depth // count) + index, count, weights.ragged or overhangs)

            def put(stage: Expr) -> None:
                if x_tile.takes_as_is(layer.op.x_dtype):
                    x_tile.stage(stage, stages).copy(t, index, x)
                else:
                    tiles.store(b, x_tile.stage(stage, stages), t, index, [x[k] for k in range(count)])

            return put

        def fetch_weights(part: int, turn: Expr, output: Expr, piece: Expr) -> Put:
            # Weights are finite, so those repeated past the row's end vanish against x's zeros.
            source = b.clamped(turn * pieces + piece, weights.pieces, overhangs)
            fetched = weights.fetch(layer.row(first_output + output, part), source)

            def put(stage: Expr) -> None:
                tile = weight_tiles[part].stage(stage, stages)
                if isinstance(fetched, FloatPiece) and tile.takes_as_is(str(weights.data.buffer.dtype)):
                    tile.copy(output, piece, fetched.stored)
                else:
                    tiles.store(b, tile, output, piece, weights.values(fetched))

            return put

        def multiply(stage: Expr) -> None:
            rights = [each.stage(stage, stages) for each in weight_tiles]
            add_products(sums, x_tile.stage(stage, stages), rights, self.pipelined)

        feeds = [Feed(outputs, pieces, partial(fetch_weights, part)) for part in range(self.parts)]
        return Parts([Feed(tokens, depth // count, fetch_x), *feeds], multiply, sums)
