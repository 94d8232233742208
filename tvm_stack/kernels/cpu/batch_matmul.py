"""Products of two activations. Every output adds its terms in order, in one accumulator.

A task takes some rows and one panel of columns, which it copies a block of the depth at a time.
"""

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, run
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.transpose import copy_transposed
from tvm_stack.kernels.cpu.vector import fma, splat
from tvm_stack.kernels.dense_params import MatmulParams
from tvm_stack.ops import BatchMatmul

_TASK_ROWS = 144
_BLOCK_DEPTH = 256


def batch_matmul(cpu: Cpu, op: BatchMatmul) -> tirx.PrimFunc:
    return _Matmul(cpu, op).build()


class _Matmul:
    def __init__(self, cpu: Cpu, op: BatchMatmul) -> None:
        self.op, self.lanes, self.schedule = op, cpu.lanes, cpu.schedule.floats
        self.b = Builder()
        self.p = MatmulParams(self.b, op)
        self.width = self.schedule.vectors * cpu.lanes
        self.parts = [run(start, cpu.lanes) for start in range(0, self.width, cpu.lanes)]

    def build(self) -> tirx.PrimFunc:
        b, p = self.b, self.p
        panels, groups = b.let(tirx.ceildiv(p.columns, self.width)), b.let(tirx.ceildiv(p.rows, _TASK_ROWS))
        for task in b.parallel(p.batch * groups * panels):
            self.item = b.let(task // panels // groups)
            self.row, self.column = (
                b.let(task // panels % groups * _TASK_ROWS),
                b.let(task % panels * self.width),
            )
            self._task(b.let(tirx.min(p.rows - self.row, _TASK_ROWS)))
        return b.finish()

    def _task(self, rows: Expr) -> None:
        b, p, whole = self.b, self.p, run(0, self.width)
        self.panel = b.alloc("panel", (_BLOCK_DEPTH, self.width))
        self.sums = b.alloc("sums", (_TASK_ROWS, self.width))
        columns = b.let(tirx.min(p.columns - self.column, self.width))
        for row in b.loop(rows, "row"):
            self.sums[row, whole] = splat(0.0, self.width)
        for block in b.loop(tirx.ceildiv(p.depth, _BLOCK_DEPTH), "block"):
            start = b.let(block * _BLOCK_DEPTH)
            depth = b.let(tirx.min(p.depth - start, _BLOCK_DEPTH))
            if self.op.transposed:
                for vector in b.loop(len(self.parts), "vector"):
                    self._copy_transposed(run(vector * self.lanes, self.lanes), start, depth)
            else:
                self._copy(start, depth, columns)
            row = b.index(0)
            for height in (*self.schedule.tile_rows, 1):
                count = b.let((rows - row) // height)
                for tile in b.loop(count, "tile"):
                    self._tile(b.let(row + tile * height), height, start, depth)
                row = b.let(row + count * height)
        for row in b.loop(rows, "row"):
            with b.when(columns == self.width):
                p.out[self.item, self.row + row, run(self.column, self.width)] = self.sums[row, whole]
            with b.otherwise():
                for i in b.loop(columns):
                    p.out[self.item, self.row + row, self.column + i] = self.sums[row, i]

    def _copy(self, start: Expr, depth: Expr, columns: Expr) -> None:
        b, source, whole = self.b, self.p.b, run(0, self.width)
        for k in b.loop(depth, "k"):
            with b.when(columns == self.width):
                self.panel[k, whole] = source[self.item, start + k, run(self.column, self.width)]
            with b.otherwise():
                self.panel[k, whole] = splat(0.0, self.width)
                for i in b.loop(columns):
                    self.panel[k, i] = source[self.item, start + k, self.column + i]

    def _copy_transposed(self, part: run, start: Expr, depth: Expr) -> None:
        def read(row: Expr, at: run) -> Expr:
            column = tirx.min(self.column + part[0] + row, self.p.columns - 1)
            return self.p.b[self.item, column, run(start + at[0], at[1])]

        def write(k: Expr, vector: Expr) -> None:
            self.panel[k, part] = vector

        copy_transposed(self.b, self.lanes, depth, read, write)

    def _tile(self, row: Expr, height: int, start: Expr, depth: Expr) -> None:
        b = self.b
        sums = [[b.register(self.sums[row + r, part]) for part in self.parts] for r in range(height)]
        for k in b.loop(depth, "k"):
            vectors = [b.let(self.panel[k, part]) for part in self.parts]
            for r, registers in enumerate(sums):
                x = b.let(splat(self.p.a[self.item, self.row + row + r, start + k], self.lanes))
                for total, vector in zip(registers, vectors, strict=True):
                    total.value = fma(x, vector, total.value)
        for r, registers in enumerate(sums):
            for part, total in zip(self.parts, registers, strict=True):
                self.sums[row + r, part] = total.value
