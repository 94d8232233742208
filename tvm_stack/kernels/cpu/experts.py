"""Mixtures of experts: TopK, and a grouped GEMM on Linear's tiles.

The choices are sorted by expert, so that each chosen expert's panels stream past all its rows. A row's sums
are those of a Linear, whatever rows share its tile.
"""

from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, run
from tvm_stack.kernels.cpu.layout import Panels
from tvm_stack.kernels.cpu.matmul import Matmul
from tvm_stack.kernels.cpu.norm import quantized_param, store_group
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import spans, splat
from tvm_stack.kernels.moe import Parts, rank_key
from tvm_stack.ops import GROUP, GroupedLinear, Quantize, TopK

_SORTED = 16384  # the most choices that are sorted at once, on the stack


def top_k(cpu: Cpu, op: TopK) -> tirx.PrimFunc:
    b = Builder()
    n = b.dim("n")
    scores, out = b.param("scores", (n, op.width)), b.param("out", (n, op.k), "int32")
    for row in cpu.each_row(b, n, op.width * op.k):
        best = b.alloc("best", (op.k,), "int64")  # descending: a key, then its column counted from the end
        for i in b.loop(op.k):
            best[i] = b.index(-(2**63 - 1))
        for column in b.loop(op.width, "column"):
            key = rank_key(b, scores[row, column]).astype("int64")
            entry = b.register(key * b.index(2**32) + (op.width - 1 - column))
            with b.when(entry.value > best[op.k - 1]):
                for i in b.loop(op.k):
                    held = b.register(best[i]).value
                    best[i] = tirx.max(held, entry.value)
                    entry.value = tirx.min(held, entry.value)
        for i in b.loop(op.k):
            out[row, i] = (op.width - 1 - (best[i] & b.index(2**32 - 1))).astype("int32")
    return b.finish()


def quantize_parts(cpu: Cpu, op: Quantize) -> tirx.PrimFunc:
    b = Builder()
    n = b.dim("n")
    x = Parts(b, b.param("x", (n, op.parts * op.width)), op.parts)
    out = _quantized_parts(b, "out", n, op.parts, op.width)
    for row in cpu.each_row(b, n * op.parts, op.width):
        for start, count in spans(b, op.width, GROUP):
            store_group(b, out, row, start, x[row, run(start, count)], cpu.dot)
    return b.finish()


def _quantized_parts(b: Builder, name: str, rows: Expr, parts: int, width: int) -> Array:
    return Parts(b, quantized_param(b, name, rows, parts * -(-width // GROUP) * GROUP), parts)


def grouped_linear(cpu: Cpu, op: GroupedLinear) -> tirx.PrimFunc:
    return _GroupedMatmul(cpu, op).build()


class _GroupedMatmul(Matmul):
    """A matmul whose rows are the sorted choices of one expert."""

    def __init__(self, cpu: Cpu, op: GroupedLinear) -> None:
        self._grouped = op
        super().__init__(cpu, op.linear)

    def declare(self) -> None:
        b, n, op, matrix = self.b, self.n, self._grouped, self.op.matrix
        if self.op.quantized_input:
            self.x = _quantized_parts(b, "x", n, op.inputs, matrix.columns)
        else:
            self.x = Parts(b, b.param("x", (n, op.inputs * matrix.columns)), op.inputs)
        self.panels = Panels(self.cpu, matrix, op.experts)
        self.weights = self.panels.param(b)
        self._chosen = b.param("chosen", (n, op.k), "int32")
        self.bias = b.param("bias", (op.matrix.rows,)) if self.op.bias else None
        self.residual = None
        self.out = Parts(b, b.param("out", (n, op.k * matrix.outputs)), op.k)

    def build(self) -> tirx.PrimFunc:
        b, op, panels = self.b, self._grouped, self.panels.count
        self._order = b.alloc("order", (_SORTED,), "int32")
        starts = b.alloc("starts", (op.experts + 3,), "int32")
        work = b.alloc("work", (_SORTED,), "int32")  # each block of each expert that has rows

        def rows(expert: Expr) -> Expr:
            return b.let(b.index(starts[expert + 1] - starts[expert]))

        for batch in b.loop(tirx.ceildiv(self.n * op.k, _SORTED), "batch"):
            self._first = b.let(batch * _SORTED)
            count = b.let(tirx.min(self.n * op.k - self._first, _SORTED))
            self._sort(count, starts)
            for row in b.loop(count - b.index(starts[op.experts]), "stray"):
                choice = self._choice(b.index(starts[op.experts]) + row)
                for column in b.loop(self.op.matrix.outputs, "column"):
                    self.out[choice, column] = splat(float("nan"), 1)
            listed = b.register(b.index(0))
            for expert in b.loop(op.experts, "expert"):
                for block in b.loop(self.blocks(rows(expert)), "block"):
                    work[listed.value] = (block * op.experts + expert).astype("int32")
                    listed.value = listed.value + 1
            for task in b.parallel(listed.value * panels):
                entry = b.let(b.index(work[task // panels]))
                self.expert = b.let(entry % op.experts)
                self._start, own = b.let(b.index(starts[self.expert])), rows(self.expert)
                self.multiply(own, self.blocks(own), b.let(entry // op.experts), b.let(task % panels))
        return b.finish()

    def _sort(self, count: Expr, starts: Array) -> None:
        """A counting sort. Expert e gets places starts[e] to starts[e + 1]; invalid choices follow."""
        b, k, experts = self.b, self._grouped.k, self._grouped.experts

        def bucket(index: Expr) -> Expr:
            expert = b.let(b.index(self._chosen[(self._first + index) // k, (self._first + index) % k]))
            return b.let(tirx.Select(tirx.all(expert >= 0, expert < experts), expert, b.index(experts)))

        for i in b.loop(experts + 3):
            starts[i] = tirx.const(0, "int32")
        for index in b.loop(count, "index"):
            at = bucket(index) + 2
            starts[at] = starts[at] + 1
        for i in b.loop(experts + 2):
            starts[i + 1] = starts[i + 1] + starts[i]
        for index in b.loop(count, "index"):
            at = bucket(index) + 1
            self._order[starts[at]] = index.astype("int32")
            starts[at] = starts[at] + 1

    def _choice(self, place: Expr) -> Expr:
        return self.b.let(self._first + self.b.index(self._order[place]), "choice")

    def input_row(self, row: Expr) -> Expr:
        return self.b.let(self.output_row(row) // (self._grouped.k // self._grouped.inputs))

    def output_row(self, row: Expr) -> Expr:
        return self._choice(self._start + row)
