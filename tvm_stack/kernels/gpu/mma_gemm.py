"""GEMM on a matrix unit. Weights reach shared memory as they are stored, and are unpacked in registers.

A block's subgroups tile its outputs, and can also split K among them in `slices`: slice s takes every
group of 32 columns whose index is s modulo `slices`. So `slices` alone fixes the order of the sums,
unless blocks split K too, as `split_k.py` has them do.
"""

import math
from collections.abc import Iterator

from tvm import tirx

from tvm_stack.formats import groups_of
from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import Plane
from tvm_stack.kernels.builder import Array, Expr, reinterpreted, run
from tvm_stack.kernels.gpu import split_k
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.codes import Scaling, element_of, float_levels
from tvm_stack.kernels.gpu.intrinsics import call, pack_f16, pick_bytes, scaled_pair, word
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.matrix_unit import SIDE, matrix_unit
from tvm_stack.kernels.gpu.mma_tiling import GROUP, HALVES, PADDING, Stage, Tiling
from tvm_stack.kernels.gpu.schedule import power_above
from tvm_stack.kernels.gpu.staging import Copy, SwizzledTile, pipeline
from tvm_stack.kernels.levels import quad_codes


class Block:
    """The "basic" method, which takes any format and shape. The others are in the files `mma_*.py`."""

    @classmethod
    def launch(cls, b: GpuBuilder, layer: Layer, tiling: Tiling) -> None:
        tile = split_k.Tile(tiling.tokens, tiling.rows, tiling.depth, tiling.threads)
        wave = call("int32", "card_multiprocessors") * tiling.blocks if tiling.blocks else None
        for parts in split_k.launch(b, layer, tile, wave):
            pool = b.pool(tiling.words)
            for part in parts:
                cls(b, layer, tiling, pool, part).emit()
            layer.fold_norm()

    def __init__(self, b: GpuBuilder, layer: Layer, tiling: Tiling, pool: Array, part: split_k.Part) -> None:
        self._b, self._layer, self._tiling, self._part = b, layer, tiling, part
        self._outputs = tiling.rows // layer.parts
        self._first_token, self._first_output = part.token, part.output_block * self._outputs
        self._pool, self._unit = pool, matrix_unit(b, layer.op.x_dtype)
        # This subgroup's part of the tile, in fragments, and where it starts.
        self._height, self._width = tiling.tokens // tiling.down // SIDE, tiling.rows // tiling.across // SIDE
        subgroup = b.thread // b.gpu.profile.subgroup_size
        self._row = b.let(subgroup % tiling.across * (self._width * SIDE), "row")
        self._token = b.let(subgroup // tiling.across % tiling.down * (self._height * SIDE), "token")
        self._slice = b.let(subgroup // (tiling.across * tiling.down), "slice")
        self._sums = self._unit.sums("sums", self._height * self._width)
        lanes = self._lanes(tiling.depth // HALVES)
        self._stride = b.threads // lanes
        copies = ceil_div(tiling.tokens, self._stride)
        self._input_row = layer.input_rows(part.token + b.thread // lanes, copies, self._stride, clamped=True)

    def emit(self) -> None:
        b, tiling = self._b, self._tiling
        self._take_turns()
        if tiling.slices > 1:
            self._add_slices()
        with self._part.completed([self._sums], b.threads // tiling.slices):
            for index in range(tiling.rounds):
                self._share_sums(index)
                self._finish(index)

    def _take_turns(self) -> None:
        tiling, first = self._tiling, self._part.first_turn

        def fill(turn: Expr, index: Expr, copy: Copy) -> None:
            self._fill(turn, Stage(self._pool, tiling, index), copy)

        for turn, index in pipeline(self._b, tiling.stages, self._part.turns, fill):
            self._multiply_stage(Stage(self._pool, tiling, index), turn + first)

    def _lanes(self, chunks: int) -> int:
        """The threads that copy a row of a stage."""
        return power_above(chunks)

    def _fill(self, turn: Expr, stage: Stage, copy: Copy) -> None:
        """`turn` counts from the part's first."""
        b, layer, tiling = self._b, self._layer, self._tiling
        turn, overhangs = turn + self._part.first_turn, layer.op.matrix.columns % tiling.depth > 0

        def start(
            size: int,
            at: Expr,
            source: Array,
            row: Expr,
            part: Expr,
            parts: int,
            wanted: Expr,
            turn: Expr = turn,
        ) -> None:
            """Copies one of the `parts` that a row has in this turn."""
            width, count = int(source.buffer.shape[1]), size * 8 // source.bits
            column = turn.astype("int64") * (parts * count) + (part * count).astype("int64")
            if overhangs:
                wanted, column = tirx.all(wanted, column < width), tirx.min(column, width - count)
            copy(size, (self._pool, at), (source, (row, column)), wanted)

        def matrix_row(row: Expr) -> Expr:
            return layer.row(self._first_output + row % self._outputs, row // self._outputs)

        always = tirx.const(True, "bool")
        for first, offset, chunk in stage.x.cells(b):
            t = first + offset
            row, real = self._input_row(offset // self._stride), self._first_token + t < layer.tokens
            start(VECTOR_BYTES, stage.x.word(t, chunk), layer.x, row, chunk, stage.x.chunks, real)
        for first, offset, chunk in stage.weights.cells(b):
            r = first + offset
            at = stage.weights.word(r, chunk)
            start(VECTOR_BYTES, at, layer.weights.data, matrix_row(r), chunk, stage.weights.chunks, always)
        for name, words in tiling.other_words.items():
            span = tiling.word_spans[name]  # a word that covers several turns is copied in each
            own_turn = turn // ceil_div(span, tiling.depth) if span else b.index(0)
            for first in range(0, tiling.rows * words, b.threads):
                r, i = (first + b.thread) // words, (first + b.thread) % words
                with b.guard(first + b.threads > tiling.rows * words, r < tiling.rows):
                    source = layer.weights.others[name]
                    start(4, stage.other(name, r, i), source, matrix_row(r), i, words, always, own_turn)

    def _multiply_stage(self, stage: Stage, turn: Expr) -> None:
        for group in self._groups():
            self._multiply(stage, turn, group)

    def _groups(self) -> Iterator[Expr]:
        """Those of a stage that are this slice's."""
        b, tiling = self._b, self._tiling
        for i in b.unrolled(tiling.depth // GROUP // tiling.slices):
            yield b.let(i * tiling.slices + self._slice, "group")

    def _multiply(self, stage: Stage, turn: Expr, group: Expr) -> None:
        b, unit = self._b, self._unit
        for half in range(2):
            left, right = self._lefts(stage.x, group * 2 + half), unit.operands("right", self._width)
            for j in b.unrolled(self._width, "j"):
                if self._tiling.format.quantized and not groups_of(self._tiling.format).plain:
                    scalings: dict[Expr, Scaling] = {}  # by row, which several of a lane's pairs share
                    for at in range(unit.words):
                        row, column = unit.right_pair(at)
                        own = self._row + j * SIDE + row
                        if row not in scalings:
                            scalings[row] = self._scaling(stage, turn, own, group * GROUP + half * SIDE)
                        levels = self._levels(stage, own, group, half * SIDE + column)
                        right[j, at] = pack_f16(*map(scalings[row].weight, levels))
                elif self._tiling.format.quantized:
                    for at in range(unit.words):
                        row, column = unit.right_pair(at)
                        right[j, at] = self._unpack(stage, self._row + j * SIDE + row, group, half, column)
                else:
                    unit.load_right((right, j), stage.weights, self._row + j * SIDE, group * 2 + half)
            self._add_products(left, right)

    def _lefts(self, tile: SwizzledTile, strip: Expr) -> Array:
        left = self._unit.operands("left", self._height)
        for i in self._b.unrolled(self._height):
            self._unit.load_left((left, i), tile, self._token + i * SIDE, strip)
        return left

    def _add_products(self, left: Array, right: Array) -> None:
        for j in self._b.unrolled(self._width, "j"):
            for i in self._b.unrolled(self._height):
                self._unit.multiply((self._sums, i * self._width + j), (left, i), (right, j))
        self._unit.end_batch()

    def _unpack(self, stage: Stage, row: Expr, group: Expr, half: int, column: Expr) -> Expr:
        """Two adjacent weights of a plain format, as a pair."""
        form = self._tiling.format
        chunk, shift = (group, 4 * half) if form.bits == 4 else (group * 2 + half, 0)
        stored = self._pool[stage.weights.word(row, chunk) + column // 4]
        spread = pick_bytes(stored, word(0x4140) + (column % 4).astype("uint32") * word(0x0101))
        scales = self._pool[stage.other("scales", row, group // 2)]
        scale = pick_bytes(scales, word(0x1010) + (group % 2).astype("uint32") * word(0x2222))
        return scaled_pair(spread, shift, form.bits, form.zero_point, scale, signed=not form.zero_point)

    def _levels(self, stage: Stage, row: Expr, group: Expr, column: Expr) -> list[Expr]:
        """Two adjacent levels as f32, from an even column of the group."""

        def held(plane: Plane, index: Expr) -> Expr:
            at = group * plane.bits + index
            if plane.shift:
                return self._pool[stage.other(plane.suffix[1:], row, at)]
            return self._pool[stage.weights.word(row, at // QUAD) + at % QUAD]

        codec, column = groups_of(self._tiling.format), self._b.index(column)
        codes = quad_codes(codec, column // 4, held) >> (column % 4 * 8).astype("uint32")
        return float_levels(self._b, codec, codes, range(2))

    def _scaling(self, stage: Stage, turn: Expr, row: Expr, column: Expr) -> Scaling:
        """Of a row at that column of the stage."""
        tiling = self._tiling

        def stored(factor: Factor) -> Expr:
            if not (span := tiling.word_spans[factor.array]):
                return element_of(self._pool[stage.other(factor.array, row, 0)], 0, factor)
            held = self._pool[stage.other(factor.array, row, column // span if span < tiling.depth else 0)]
            return element_of(
                held, (turn * tiling.depth + column) % span // factor.span * factor.size, factor
            )

        return Scaling.of(self._b, groups_of(tiling.format), stored)

    def _sums_at(self, token: Expr, row: Expr, count: int) -> run:
        return run(token * (self._tiling.rows + PADDING) + row, count)

    def _add_slices(self) -> None:
        """Sums the slices into the first one's registers, through the stages' shared memory."""
        b, slices, fragments = self._b, self._tiling.slices, self._height * self._width
        threads = b.threads // slices

        def cells(source: Expr) -> Iterator[tuple[tuple[Expr, Expr], Expr]]:
            for f in b.unrolled(fragments, "f"):
                for i in b.unrolled(self._unit.cells):
                    yield (
                        (f, i),
                        (((source - 1) * fragments + f) * self._unit.cells + i) * threads
                        + b.thread % threads,
                    )

        b.barrier()
        with b.when(self._slice > 0):
            for cell, at in cells(self._slice):
                self._pool[at] = reinterpreted(self._sums[cell], "uint32")
        b.barrier()
        with b.when(tirx.EQ(self._slice, b.index(0))):
            for source in range(1, slices):
                for cell, at in cells(source):
                    self._sums[cell] = self._sums[cell] + reinterpreted(self._pool[at], "float32")

    def _share_sums(self, round_index: int) -> None:
        """Moves the sums to shared memory, so that the epilogue is one short loop over whole rows.

        A round takes an equal part of each subgroup's tokens.
        """
        b, unit, count, rounds = self._b, self._unit, self._unit.adjacent, self._tiling.rounds
        fragments = self._height // rounds * self._width
        b.barrier()
        with b.when(tirx.EQ(self._slice, b.index(0))):
            for f in b.unrolled(fragments, "f"):
                for first in range(0, unit.cells, count):
                    row, column = unit.cell(first)
                    token = self._token // rounds + f // self._width * SIDE + unit.rows[row]
                    at = self._sums_at(token, self._row + f % self._width * SIDE + column, count)
                    sums = self._sums[round_index * fragments + f, run(first, count)]
                    self._pool[at] = reinterpreted(sums, "uint32")
        b.barrier()

    def _finish(self, round_index: int) -> None:
        b, count, rounds = self._b, math.gcd(self._layer.outputs, QUAD), self._tiling.rounds
        part = self._height // rounds * SIDE  # tokens of a subgroup
        for t, index in b.spread(self._tiling.tokens // rounds, self._outputs // count, unroll=1):
            places = [
                self._sums_at(t, p * self._outputs + index * count, count) for p in range(self._layer.parts)
            ]
            sums = [
                [values[i] for i in range(count)]
                for values in (b.viewed(self._pool[at], "float32") for at in places)
            ]
            token = t + (t // part * (rounds - 1) + round_index) * part if rounds > 1 else t
            self._layer.finish(self._first_token + token, self._first_output // count + index, sums)
