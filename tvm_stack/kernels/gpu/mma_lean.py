"""Two quicker methods for the GEMM on a matrix unit.

"lean" does the basic method's arithmetic. A thread's copies lie at constant distances from its first, and
integer weights are loaded a chunk at a time. Other formats, and shapes that end within a tile, go the basic
way.

"int8" multiplies integer weights as they are. A block rounds each stage's activations as Quantize does, and
scales each group's exact sums in f32.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_stack.formats import groups_of
from tvm_stack.kernels.builder import Array, Expr, reinterpreted, run
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.intrinsics import call, mask_and_flip, permute, scaled_pair, word
from tvm_stack.kernels.gpu.matrix_unit import SIDE
from tvm_stack.kernels.gpu.mma_gemm import Block
from tvm_stack.kernels.gpu.mma_tiling import GROUP, HALVES, Stage
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.staging import Copy, SwizzledTile

_LINE_CHUNKS = 8  # adjacent threads copy this many, which is a line of the cache and a turn of the swizzle
# An integer within 2**22, added to these bits, gives those of the f32 that is so much above this number.
_BIAS, _BIAS_BITS = 1.5 * 2**23, 0x4B400000
_ONLY_IN_NAN = 0x20000000  # a bit of the exponent that numbers near the bias lack

_Place = Callable[[Expr, Expr], Expr]  # gives the word at which a part of a row starts


class _Copies(NamedTuple):
    """Those of one thread from one array, in each turn."""

    source: Array
    size: int  # bytes in each
    step: int  # elements from one turn to the next
    takes_part: Expr | None  # if not every thread does
    places: list[
        tuple[Expr, Expr, Expr]
    ]  # a word of a stage, an element in the first turn, and if it is wanted


class LeanBlock(Block):
    def emit(self) -> None:
        self._copies = list(self._plan_copies()) if self._even else []
        super().emit()

    @property
    def _plain(self) -> bool:
        form = self._tiling.format
        return form.quantized and groups_of(form).plain

    @property
    def _even(self) -> bool:
        """Whether no copy can pass an edge of the matrix, and a thread's rows repeat the swizzle."""
        tiling, matrix = self._tiling, self._layer.op.matrix
        whole = not (matrix.outputs % self._outputs or matrix.columns % tiling.depth)
        return whole and (self._plain or not tiling.format.quantized) and tiling.threads >= 8 * _LINE_CHUNKS

    def _lanes(self, chunks: int) -> int:
        return min(chunks, _LINE_CHUNKS) if self._even else super()._lanes(chunks)

    def _plan_copies(self) -> Iterator[_Copies]:
        b, layer, tiling = self._b, self._layer, self._tiling
        stage, first_row = Stage(self._pool, tiling, 0), layer.row(self._first_output, 0)

        def plan(source: Array, rows: int, size: int, parts: int, at: _Place, row_words: int) -> _Copies:
            """A stage has so many `rows`, each with so many `parts` of that size."""
            lanes, count, width = self._lanes(parts), size * 8 // source.bits, int(source.buffer.shape[1])
            row, part, stride = b.thread // lanes, b.thread % lanes, b.threads // lanes

            def element(source_row: Expr) -> Expr:
                column = (self._part.first_turn * parts + part) * count
                return _kept(b, source_row.astype("int64") * width + column.astype("int64"))

            if source is layer.x:
                starts = [element(self._input_row(i)) for i in range(ceil_div(rows, stride))]
            else:
                first = element(first_row + self._matrix_row(row))
                starts = [first + self._matrix_row(i) * width for i in range(0, rows, stride)]
            wanted = [tirx.const(True, "bool")] * len(starts)
            # Tokens past the last repeat it. Only an asynchronous copy can skip them without a branch.
            if source is layer.x and b.gpu.copies_asynchronously:
                wanted = [self._first_token + row + i < layer.tokens for i in range(0, rows, stride)]
            own = _kept(b, at(row, part).astype("int64")).astype("int32")
            places = [
                (own + (i * stride * row_words + across * size // 4), start + across * count, wanted[i])
                for i, start in enumerate(starts)
                for across in range(0, parts, lanes)
            ]
            return _Copies(source, size, parts * count, row < rows if stride > rows else None, places)

        for source, tile in ((layer.x, stage.x), (layer.weights.data, stage.weights)):
            yield plan(source, tile.rows, VECTOR_BYTES, tile.chunks, tile.word, tile.row_words)
        if words := tiling.other_words.get("scales"):
            each, scales = 1 if words % QUAD else QUAD, layer.weights.others["scales"]
            yield plan(
                scales,
                tiling.rows,
                4 * each,
                words // each,
                lambda r, i: stage.other("scales", r, i * each),
                words,
            )

    def _matrix_row(self, row: Expr) -> Expr:
        """For a row of the tile, counted from its first."""
        return row % self._outputs + row // self._outputs * self._layer.outputs

    def _fill(self, turn: Expr, stage: Stage, copy: Copy) -> None:
        if not self._copies:
            super()._fill(turn, stage, copy)
        for source, size, step, takes_part, places in self._copies:
            with self._b.guard(takes_part is not None, takes_part):
                for at, element, wanted in places:  # the element counts from the array's start
                    origin = 0, turn.astype("int64") * step + element
                    copy(size, (self._pool, stage.x.start + at), (source, origin), wanted)

    def _groups(self) -> Iterator[Expr]:
        """With one slice they are constants, and so is each scale's half of its word."""
        return super()._groups() if self._tiling.slices > 1 else self._b.unrolled(self._tiling.depth // GROUP)

    def _multiply_stage(self, stage: Stage, turn: Expr) -> None:
        if not self._plain:
            super()._multiply_stage(stage, turn)
            return
        b, unit, tiling = self._b, self._unit, self._tiling
        rows = list(dict.fromkeys(unit.right_pair(at)[0] for at in range(unit.words)))
        if tiling.slices > 1:
            for group in self._groups():
                self._multiply_group(stage, group, rows, self._scale_words(stage, rows, group // 2, 1), 0)
        else:
            scales = self._scale_words(stage, rows, b.index(0), tiling.other_words["scales"])
            for group in self._groups():
                self._multiply_group(stage, group, rows, scales, group // 2)

    def _scale_words(self, stage: Stage, rows: list[Expr], first: Expr, count: int) -> Array:
        """So many adjacent words of each row that this lane unpacks, fragment by fragment."""
        b = self._b
        words = b.alloc("scales", (self._width * len(rows), count), "uint32")
        for j in b.unrolled(self._width, "j"):
            for i, row in enumerate(rows):
                at = stage.other("scales", self._row + j * SIDE + row, first)
                words[j * len(rows) + i, run(0, count)] = self._pool[run(at, count)]
        return words

    def _multiply_group(
        self, stage: Stage, group: Expr, rows: list[Expr], scales: Array, index: Expr
    ) -> None:
        b, unit, form = self._b, self._unit, self._tiling.format
        codes = unit.operands("codes", self._width)
        for half in range(2):
            left, right = self._lefts(stage.x, group * 2 + half), unit.operands("right", self._width)
            chunk, shift = (group, 4 * half) if form.bits == 4 else (group * 2 + half, 0)
            for j in b.unrolled(self._width, "j"):
                if not shift:
                    unit.load_right_bytes((codes, j), stage.weights, self._row + j * SIDE, chunk)
                for at in range(unit.words):
                    both = scales[j * len(rows) + at * len(rows) // unit.words, index]
                    scale = call("uint32", "repeat_half", both, group % 2)
                    right[j, at] = scaled_pair(
                        codes[j, at], shift, form.bits, form.zero_point, scale, signed=not form.zero_point
                    )
            self._add_products(left, right)


class Int8Block(LeanBlock):
    def _groups(self) -> Iterator[Expr]:
        """Unrolled, they would take twice as long to compile, and more registers than there are."""
        b, tiling = self._b, self._tiling
        for i in b.loop(tiling.depth // GROUP // tiling.slices):
            yield b.let(i * tiling.slices + self._slice, "group")

    def _multiply_stage(self, stage: Stage, turn: Expr) -> None:
        """The barrier before each turn shows that all have left the last turn's rounded activations."""
        b, unit, tiling = self._b, self._unit, self._tiling
        start = tiling.stages * tiling.stage_words
        levels = SwizzledTile(self._pool, start, tiling.tokens, tiling.depth // VECTOR_BYTES)
        for group, token in b.spread(tiling.depth // GROUP, tiling.tokens, unroll=1):
            self._round(stage.x, levels, token, group)
        b.barrier()
        for group in self._groups():
            left, x_scales = self._lefts(levels, group), b.alloc("x_scales", (self._height, len(unit.rows)))
            for i in b.unrolled(self._height):
                for index, row in enumerate(unit.rows):
                    at = levels.end + group * tiling.tokens + self._token + i * SIDE + row
                    x_scales[i, index] = reinterpreted(self._pool[at], "float32")
            for j in b.unrolled(self._width, "j"):
                self._add_group(stage, group, j, left, x_scales)
            unit.end_batch()

    def _round(self, x: SwizzledTile, levels: SwizzledTile, token: Expr, group: Expr) -> None:
        """If a value is not finite, some level is NaN, and so is the scale."""
        b, chunks, values = self._b, GROUP // HALVES, list[Expr]()
        for i in range(chunks):
            held = b.viewed(self._pool[run(x.word(token, group * chunks + i), QUAD)], "float16")
            values += [b.let(held[k].astype("float32")) for k in range(HALVES)]
        peak, seen = b.register(f32(1e-30)), b.register(word(0))
        for value in values:
            peak.value = tirx.max(peak.value, tirx.abs(value))
        factor, words = b.let(f32(127) / peak.value), b.alloc("levels", (GROUP // 4,), "uint32")
        for index in range(GROUP // 4):
            quad = values[4 * index : 4 * index + 4]
            bits = [b.let(reinterpreted(value * factor + f32(_BIAS), "uint32")) for value in quad]
            seen.value = seen.value | bits[0] | bits[1] | bits[2] | bits[3]
            low, high = (permute(bits[i], bits[i + 1], word(0x0400)) for i in (0, 2))
            words[index] = permute(low, high, word(0x05040100))
        for i in range(2):
            self._pool[run(levels.word(token, 2 * group + i), QUAD)] = words[run(i * QUAD, QUAD)]
        scale = peak.value * f32(2 ** (self._tiling.format.bits - 8) / 127)
        scale = tirx.Select(seen.value & word(_ONLY_IN_NAN) > word(0), f32(math.nan), scale)
        self._pool[levels.end + group * self._tiling.tokens + token] = reinterpreted(scale, "uint32")

    def _add_group(self, stage: Stage, group: Expr, j: Expr, left: Array, x_scales: Array) -> None:
        """Converting is slow on GPUs, so the sums start at the bias. An f16 scale times the bias is exact."""
        b, unit, top = self._b, self._unit, self._row + j * SIDE
        right = self._levels_as_bytes(stage, top, group)
        by_row = [[c for c in range(unit.cells) if unit.cell(c)[0] == row] for row in range(len(unit.rows))]
        held = [self._pool[stage.other("scales", top + unit.cell(c)[1], group // 2)] for c in by_row[0]]
        halves = [call("uint32", "repeat_half", each, group % 2).astype("uint16") for each in held]
        scales = [b.let(reinterpreted(half, "float16").astype("float32")) for half in halves]
        biases = [b.let(scale * f32(-_BIAS)) for scale in scales]
        for i in b.unrolled(self._height):
            products, fragment = unit.multiply_bytes((left, i), (right, 0), _BIAS_BITS), i * self._width + j
            for row, cells in enumerate(by_row):
                for cell, scale, bias in zip(cells, scales, biases, strict=True):
                    scaled = _fused(reinterpreted(products[cell], "float32"), scale, bias)
                    self._sums[fragment, cell] = _fused(scaled, x_scales[i, row], self._sums[fragment, cell])

    def _levels_as_bytes(self, stage: Stage, top: Expr, group: Expr) -> Array:
        """A right operand with each level at the top of its byte, which the activations' scales allow for."""
        unit, right = self._unit, self._unit.operands("right", 1)
        if self._tiling.format.bits == 8:
            unit.load_right((right, 0), stage.weights, top, group)
            return right
        unit.load_right_nibbles((right, 0), stage.weights, top, group)
        for at in range(unit.words):
            right[0, at] = mask_and_flip(right[0, at], 0xF0F0F0F0, 0x80808080)
        return right


def _kept(b: GpuBuilder, value: Expr) -> Expr:
    """An int64 that stays in registers. A compiler might otherwise work it out again in each turn."""
    return b.let(call("int64", "opaque", value), "kept")


def _fused(first: Expr, second: Expr, addend: Expr) -> Expr:
    return call("float32", "fused", first, second, addend)
