"""GEMM and GEMV, with bias, activation and residual in the epilogue.

They are one template: GEMV is the tile of one row. Every output adds its terms in column order, in one
accumulator, so a row's bits depend on neither its tile nor the thread count.
"""

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, Register, run
from tvm_stack.kernels.cpu.dot import group_dot
from tvm_stack.kernels.cpu.layout import Panels
from tvm_stack.kernels.cpu.norm import GROUP_WORDS, SCALE_WORD, quantized_param
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import bitcast, cast, fma, formula_functions, prefetch, splat, widen
from tvm_stack.kernels.ops import Linear

_CACHE_LINE = 64  # bytes


def linear(cpu: Cpu, op: Linear) -> tirx.PrimFunc:
    return Matmul(cpu, op).build()


class Matmul:
    """A grouped GEMM has its own `declare`, `build`, `input_row` and `output_row`, and sets `expert`."""

    def __init__(self, cpu: Cpu, op: Linear) -> None:
        self.cpu, self.op, self.panels = cpu, op, Panels(cpu, op.matrix)
        self.b = Builder()
        self.n = self.b.dim("n")
        self.expert: Expr = 0  # which matrix of a stack, and which part of the bias
        if op.quantized_input != op.matrix.format.quantized:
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
        self.multiply(self.n)
        return self.b.finish()

    def input_row(self, row: Expr) -> Expr:
        return row

    def output_row(self, row: Expr) -> Expr:
        return row

    def multiply(self, rows: Expr) -> None:
        b, schedule = self.b, self.panels.schedule
        heights = [*schedule.tile_rows, 1]
        row_bytes = int(self.x.buffer.shape[1]) * 4
        most_tiles = max(schedule.block_bytes // row_bytes // heights[0], 1)
        # Even blocks: a short last one would stream all the weights for a few rows.
        tiles = b.let(tirx.ceildiv(rows, heights[0]))
        blocks = b.let(tirx.ceildiv(tiles, most_tiles))
        for block in b.loop(blocks, "block"):
            first = b.let(block * tiles // blocks * heights[0])
            end = b.let(tirx.min((block + 1) * tiles // blocks * heights[0], rows))
            for panel in b.parallel(self.panels.count, "panel"):
                row = first
                for height in heights:
                    count = b.let((end - row) // height)
                    for tile in b.loop(count, "tile"):
                        self._tile(panel, b.let(row + tile * height), height)
                    row = b.let(row + count * height)

    def _tile(self, panel: Expr, row: Expr, height: int) -> None:
        b, lanes, panels = self.b, self.cpu.lanes, self.panels
        sums = [
            [b.register(splat(0.0, lanes)) for _ in range(panels.schedule.vectors)] for _ in range(height)
        ]
        products = self._integer_products if self.op.quantized_input else self._float_products
        products(self.expert * panels.count + panel, [self.input_row(row + r) for r in range(height)], sums)
        # Through memory, so that the epilogue's code is not repeated for each row.
        results = b.alloc("results", (height, panels.channels))
        for r, registers in enumerate(sums):
            for v, register in enumerate(registers):
                results[r, run(v * lanes, lanes)] = register.value

        def finish(count: int) -> None:
            for r in b.loop(height, "r"):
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

    def _integer_products(self, panel: Expr, rows: list[Expr], sums: list[list[Register]]) -> None:
        for group in self.b.loop(self.panels.groups, "group"):
            self._integer_group(self.b.let(self.panels.block(panel, group)), rows, group, sums)

    def _integer_group(self, block: Expr, rows: list[Expr], group: Expr, sums: list[list[Register]]) -> None:
        b, lanes, panels, profile = self.b, self.cpu.lanes, self.panels, self.cpu.profile
        columns = range(0, panels.channels, lanes)
        self._prefetch(block, panels.block_words, 4)

        def weights(step: Expr) -> list[Expr]:
            return [self.weights[run(panels.word(block, step, column), lanes)] for column in columns]

        def inputs(r: int, word: Expr) -> Expr:
            return splat(self.x[rows[r], group * GROUP_WORDS + word], lanes)

        dots = group_dot(
            b, profile.int8_dot, self.op.matrix.format.bits, (len(sums), len(columns)), weights, inputs
        )
        halves = [self.weights[run(block + column // 2, lanes // 2)] for column in columns]
        scales = [b.let(widen(b, half, "float16", profile)) for half in halves]
        for r, registers in enumerate(sums):
            input_scale = b.let(bitcast(inputs(r, SCALE_WORD), "float32"))
            for total, dot, scale in zip(registers, dots[r], scales, strict=True):
                total.value = fma(cast(dot, "float32"), scale * input_scale, total.value)

    def _float_products(self, panel: Expr, rows: list[Expr], sums: list[list[Register]]) -> None:
        b, lanes, panels, form = self.b, self.cpu.lanes, self.panels, self.op.matrix.format
        for column in b.loop(self.op.matrix.columns, "column"):
            start = b.let(panels.element(panel, column, 0))
            self._prefetch(start, panels.channels, form.bits // 8)
            stored = [self.weights[run(start + v, lanes)] for v in range(0, panels.channels, lanes)]
            weights = [b.let(widen(b, vector, form.dtype, self.cpu.profile)) for vector in stored]
            for r, registers in enumerate(sums):
                x = b.let(splat(self.x[rows[r], column], lanes))
                for total, weight in zip(registers, weights, strict=True):
                    total.value = fma(weight, x, total.value)

    def _prefetch(self, start: Expr, count: int, item_bytes: int) -> None:
        if not self.panels.schedule.prefetch_bytes:
            return
        for offset in range(0, count * item_bytes, _CACHE_LINE):
            prefetch(
                self.b, self.weights[start + (self.panels.schedule.prefetch_bytes + offset) // item_bytes]
            )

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
        self.out[row, run(start, count)] = result
