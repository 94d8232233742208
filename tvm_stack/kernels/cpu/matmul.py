"""GEMM and GEMV, with bias, activation and residual in the epilogue.

They are one template: GEMV is the tile of one row. Every output adds its terms in column order, in one
accumulator, so a row's bits depend on neither its tile nor the thread count.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from tvm import tirx

from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import CHUNK
from tvm_stack.kernels.builder import Array, Builder, Expr, Register, run
from tvm_stack.kernels.cpu.dot import FLOAT_SUMS, GROUP_WORDS, OFFSET_WORD, SCALE_WORD, SUM_WORDS, Tile
from tvm_stack.kernels.cpu.layout import Panels, in_record
from tvm_stack.kernels.cpu.norm import quantized_param
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.unpacked import Unpacked, unpacked_shape
from tvm_stack.kernels.cpu.vector import (
    InMemory,
    bitcast,
    cast,
    fma,
    formula_functions,
    prefetch,
    spans,
    splat,
    take,
    unrolled,
    widen,
)
from tvm_stack.kernels.levels import QUADS, e4m3_as_f16, factor_value, offset_of, scale_of
from tvm_stack.ops import Linear

_CACHE_LINE = 64  # bytes
_RECORDS_AHEAD = 4
_SHARING_TILES = 16  # in a block, which repays unpacking even where their rows outgrow the cache
_SHARING_WEIGHTS = 2**19  # in a q4 matrix. It gains 7%, which in a smaller one is not worth the compile time.

Factors = Callable[[int, int, Factor], Expr]  # (first column of a run, vector, factor): its f32 values
Sums = Sequence[Sequence[Register | InMemory]]  # for each row and vector


def linear(cpu: Cpu, op: Linear) -> tirx.PrimFunc:
    return Matmul(cpu, op).build()


class Matmul:
    """A subclass may declare other parameters, list its own tasks, redirect rows, or take other tiles."""

    def __init__(self, cpu: Cpu, op: Linear) -> None:
        self.cpu, self.op, self.panels = cpu, op, Panels(cpu, op.matrix)
        self.b = Builder()
        self.n = self.b.dim("n")
        self.expert: Expr = 0  # which matrix of a stack, and which part of the bias
        if op.quantized_input != op.matrix.format.integer:
            raise ValueError("on CPU, integer weights take quantized activations, and only they do")
        self.declare()

    def declare(self) -> None:
        b, n, op, matrix = self.b, self.n, self.op, self.op.matrix
        self.x = (
            quantized_param(b, "x", n, matrix.columns)
            if op.quantized_input
            else b.param("x", (n, matrix.columns))
        )
        self.weights = self.panels.param(b)
        self.bias = b.param("bias", (matrix.rows,)) if op.bias else None
        self.residual = b.param("residual", (n, matrix.outputs)) if op.residual else None
        self.out = b.param("out", (n, matrix.outputs))

    def build(self) -> tirx.PrimFunc:
        self.multiply_all()
        return self.b.finish()

    def multiply_all(self) -> None:
        blocks = self.blocks(self.n)
        for block, panel in self.tasks(blocks, self.n):
            self.multiply(self.n, blocks, block, panel)

    def tasks(self, blocks: Expr, rows: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Yields each (block of rows, panel) on some thread."""
        b, count = self.b, self.panels.count
        for task in b.parallel(blocks * count):
            yield b.let(task // count), b.let(task % count)

    def input_row(self, row: Expr) -> Expr:
        return row

    def output_row(self, row: Expr) -> Expr:
        return row

    def blocks(self, rows: Expr) -> Expr:
        """How many blocks the rows are cut into. A block stays in cache while the panels pass."""
        schedule, height = self.panels.schedule, self.height
        row_bytes = int(self.x.buffer.shape[1]) * 4
        if self.op.quantized_input and self.panels.codec.plain:  # it reads none of the sums
            row_bytes = self.panels.groups * GROUP_WORDS * 4
        least = _SHARING_TILES if self._unpacks_once else 1
        return self.b.let(
            tirx.ceildiv(rows, height * max(schedule.block_bytes // row_bytes // height, least))
        )

    def multiply(self, rows: Expr, blocks: Expr, block: Expr, panel: Expr) -> None:
        b, height = self.b, self.height
        # Blocks are of equal size: a short last one would stream all the weights for a few rows.
        tiles = b.let(tirx.ceildiv(rows, height))
        row = b.let(block * tiles // blocks * height)
        self.multiply_rows(panel, row, b.let(tirx.min((block + 1) * tiles // blocks * height, rows)))

    def multiply_rows(self, panel: Expr, row: Expr, end: Expr) -> None:
        b, heights = self.b, [*self.panels.schedule.tile_rows, 1]
        for height in heights:
            count = b.let((end - row) // height)
            alone = count
            if height == heights[0] and self._unpacks_once:
                with b.when(count > 1):
                    self._tiles_that_share(panel, row, height, count)
                alone = b.let(tirx.Select(count > 1, b.index(0), count))
            for tile in b.loop(alone, "tile"):
                self._tile(panel, b.let(row + tile * height), height)
            row = b.let(row + count * height)

    @property
    def height(self) -> int:
        """The rows of the tallest tile."""
        return self.panels.schedule.tile_rows[0]

    @property
    def _unpacks_once(self) -> bool:
        panels, matrix = self.panels, self.op.matrix
        if not self.op.quantized_input:
            return False
        if panels.codec.plain and (
            matrix.format.bits == 8 or matrix.rows * matrix.columns < _SHARING_WEIGHTS
        ):
            return False
        return 4 * math.prod(unpacked_shape(panels)) <= panels.schedule.unpacked_bytes

    def _tiles_that_share(self, panel: Expr, row: Expr, height: int, count: Expr) -> None:
        b = self.b
        words = b.alloc("unpacked", unpacked_shape(self.panels), "int32")
        self._tile(panel, row, height, Unpacked(b, words, self.cpu.lanes, filled=False))
        for tile in b.loop(count - 1, "tile"):
            first = b.let(row + (tile + 1) * height)
            self._tile(panel, first, height, Unpacked(b, words, self.cpu.lanes, filled=True))

    def _tile(self, panel: Expr, row: Expr, height: int, shared: Unpacked | None = None) -> None:
        b, lanes, panels = self.b, self.cpu.lanes, self.panels
        # Results pass through memory, so that the epilogue's code is not repeated for each row.
        results, vectors = b.alloc("results", (height, panels.channels)), panels.schedule.vectors
        crowded = self.op.quantized_input and height * vectors > self.cpu.dot.most_float_sums
        zero = splat(0.0, lanes)
        sums = [
            [
                InMemory(b, results[r, v * lanes], zero) if crowded else b.register(zero)
                for v in range(vectors)
            ]
            for r in range(height)
        ]
        stored, rows = self.expert * panels.count + panel, [self.input_row(row + r) for r in range(height)]
        if self.op.matrix.format.quantized:
            self._quantized_products(stored, rows, sums, shared)
        else:
            self._float_products(stored, rows, sums)
        for r, registers in enumerate(() if crowded else sums):
            for v, register in enumerate(registers):
                results[r, run(v * lanes, lanes)] = register.value
        self.write(panel, row, results)

    def write(self, panel: Expr, row: Expr, results: Array, rows: Expr | None = None) -> None:
        """Finishes a tile's sums, which are [row, channel], or only so many `rows` of them."""
        b, panels = self.b, self.panels

        def finish(count: int) -> None:
            for r in b.loop(int(results.buffer.shape[0]) if rows is None else rows, "r"):
                starts = range(0, panels.channels, panels.outputs)
                halves = [results[r, run(start, count)] for start in starts]
                self._epilogue(self.output_row(row + r), panel * panels.outputs, count, halves)

        if last := self.op.matrix.outputs % panels.outputs:
            with b.when(panel < panels.count - 1):
                finish(panels.outputs)
            with b.otherwise():
                finish(last)
        else:
            finish(panels.outputs)

    def _quantized_products(self, panel: Expr, rows: list[Expr], sums: Sums, shared: Unpacked | None) -> None:
        b, panels, unpacked = self.b, self.panels, bool(shared and shared.filled)

        def chunk(group: Expr, held: dict[tuple[Factor, int], Expr]) -> None:
            block = panels.block(panel, b.index(group)) if unpacked else self.block(panel, group)

            @cache
            def factors(column: int, vector: int, factor: Factor) -> Expr:
                return (
                    held[factor, vector] if in_record(factor) else self.factor(block, factor, column, vector)
                )

            if not self.op.quantized_input:
                self._fp8_chunk(block, rows, group, factors, sums)
                return
            for column in range(0, CHUNK, panels.codec.run):
                self._integer_run(block, rows, group, column, factors, sums, shared)

        if unpacked or not panels.period:
            for group in b.loop(panels.groups, "group"):
                chunk(group, {})
            return
        for index in b.loop(panels.records, "record"):
            record, first = b.let(panels.record(panel, index)), b.let(index * panels.period)
            for offset in range(0, panels.factor_words(True), _CACHE_LINE // 4):
                prefetch(b, self.weights[record + (_RECORDS_AHEAD * panels.factor_words(True) + offset)])
            held = {
                (factor, vector): self.factor(record, factor, 0, vector)
                for factor in filter(in_record, panels.codec.factors)
                for vector in range(panels.schedule.vectors)
            }
            for i in b.loop(tirx.min(panels.groups - first, panels.period), "group"):
                chunk(b.let(first + i), held)

    def factor(self, first: Expr, factor: Factor, column: int, vector: int) -> Expr:
        """A vector of a factor's values, from the block or the record that starts at `first`."""
        words = self.cpu.lanes * factor.size // 4
        stored = self.weights[run(first + (self.panels.factor_at(factor, column) + vector * words), words)]
        stored = bitcast(stored, factor.dtype.replace("float16", "uint16"))
        return self.b.let(factor_value(factor, stored, partial(self.panels.widen_f16, self.b)))

    def _integer_run(
        self,
        block: Expr,
        rows: list[Expr],
        group: Expr,
        start: int,
        factors: Factors,
        sums: Sums,
        shared: Unpacked | None,
    ) -> None:
        """Adds the products of the columns of a chunk that share a scale, from `start` on."""
        b, lanes, panels, codec = self.b, self.cpu.lanes, self.panels, self.panels.codec

        def weights(k_step: Expr, column: int) -> Expr:
            part = k_step % panels.word_run(k_step)
            return self.weights[run(panels.word(block, k_step - part, column * lanes) + part * lanes, lanes)]

        def inputs(r: int, word: Expr, count: int) -> Expr:
            return self.x[rows[r], run(group * GROUP_WORDS + word, count)]

        def input_sum(r: int, word: int) -> Expr:
            return self.x[rows[r], group * SUM_WORDS + (panels.groups * GROUP_WORDS + word)]

        @cache
        def scale_and_offset(column: int) -> tuple[Expr, Expr]:
            def product(of: Callable[..., Expr], slot: int) -> Expr:
                unpack = partial(of, codec, partial(factors, start, column))
                return shared.vector(group, "float32", slot, column, unpack) if shared else b.let(unpack())

            slot = QUADS + start // codec.run
            scale = product(scale_of, slot)
            return scale, product(offset_of, slot + CHUNK // codec.run) if codec.offset else None

        quads, shape = (
            range(start // 4, (start + codec.run) // 4),
            (len(sums), panels.schedule.vectors, lanes),
        )
        codes = partial(shared.vector, group, "int32") if shared else None
        tile = Tile(b, codec, quads, *shape, self._unroll, weights, inputs, input_sum, codes)

        @cache
        def row_factor(r: int, word: int) -> Expr:
            return b.let(bitcast(tile.input(r, word), "float32"))

        for r, column, products in self.cpu.dot.products(tile):
            (scale, offset), total = scale_and_offset(column), sums[r][column]
            products = cast(products, "float32")
            if self.cpu.dot.leaves_offset(codec):
                products = fma(products, row_factor(r, SCALE_WORD), row_factor(r, OFFSET_WORD))
            else:
                scale = scale * bitcast(tile.input(r, SCALE_WORD), "float32")
            total.value = fma(products, scale, total.value)
            if codec.offset:
                word = input_sum(r, FLOAT_SUMS + (start // codec.run if codec.run < CHUNK else 2))
                total.value = fma(offset, splat(bitcast(word, "float32"), lanes), total.value)

    def _fp8_chunk(self, block: Expr, rows: list[Expr], group: Expr, factors: Factors, sums: Sums) -> None:
        b, panels, words = self.b, self.panels, self.cpu.lanes // 4
        vectors, left = range(panels.schedule.vectors), self.op.matrix.columns - group * CHUNK
        scales = [b.let(scale_of(panels.codec, partial(factors, 0, vector))) for vector in vectors]
        ragged = self.op.matrix.columns % CHUNK
        for column in b.loop(tirx.min(left, CHUNK)) if ragged else unrolled(b, CHUNK, self._unroll):
            codes = self.weights[run(panels.bytes_of_column(block, column), len(vectors) * words)]
            halves = b.let(e4m3_as_f16(b.let(cast(bitcast(codes, "uint8"), "uint16"))))
            levels = (panels.widen_f16(b, take(halves, v * self.cpu.lanes, self.cpu.lanes)) for v in vectors)
            weights = [b.let(level * scale) for level, scale in zip(levels, scales, strict=True)]
            self._add_column(rows, group * CHUNK + column, weights, sums)

    def _add_column(self, rows: list[Expr], column: Expr, weights: list[Expr], sums: Sums) -> None:
        for row, registers in zip(rows, sums, strict=True):
            x = self.b.let(splat(self.x[row, column], self.cpu.lanes))
            for total, weight in zip(registers, weights, strict=True):
                total.value = fma(weight, x, total.value)

    def _float_products(self, panel: Expr, rows: list[Expr], sums: Sums) -> None:
        b, lanes, panels, form = self.b, self.cpu.lanes, self.panels, self.op.matrix.format
        for start, count in spans(b, self.op.matrix.columns, panels.depth):
            block = self.block(panel, start // panels.depth)
            whole = count == panels.depth
            for column in unrolled(b, count, self._unroll) if whole else b.loop(count):
                places = [panels.in_block(block, column, v) for v in range(0, panels.channels, lanes)]
                stored = [self.weights[run(place, lanes)] for place in places]
                weights = [b.let(widen(b, vector, form.dtype, self.cpu.profile)) for vector in stored]
                self._add_column(rows, start + column, weights, sums)

    @property
    def _unroll(self) -> int:
        roomy = self.op.quantized_input and self.cpu.profile.int8_dot == "avx512vnni"
        return self.panels.schedule.unroll or (8 if roomy else 1)

    def block(self, panel: Expr, group: Expr) -> Expr:
        """Returns the block's offset, and prefetches what follows it in its stream."""
        b, panels = self.b, self.panels
        block = b.let(panels.block(panel, b.index(group)))
        ahead = panels.schedule.prefetch_bytes // panels.schedule.streams // panels.item_bytes
        for offset in range(0, panels.block_size if ahead else 0, _CACHE_LINE // panels.item_bytes):
            prefetch(b, self.weights[block + (ahead + offset)])
        return block

    def _epilogue(self, row: Expr, start: Expr, count: int, halves: list[Expr]) -> None:
        b, op = self.b, self.op
        if self.bias:
            first = self.expert * op.matrix.rows + start
            halves = [x + self.bias[run(first + i * op.matrix.outputs, count)] for i, x in enumerate(halves)]
        result = halves[0]
        if op.activation:
            result = op.activation.evaluate([b.let(x) for x in halves], formula_functions(b, count))
        if self.residual:
            result = b.let(result) + self.residual[row, run(start, count)]
        if op.after:
            result = op.after.evaluate([b.let(result)], formula_functions(b, count))
        self.out[row, run(start, count)] = result
