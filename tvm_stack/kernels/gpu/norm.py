"""Kernels that work on whole rows: RMSNorm, LayerNorm, narrowing and quantizing."""

import math
import operator
from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.quantized import Quantized
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.moe import Parts
from tvm_stack.ops import GROUP, Narrow, Norm, Quantize

_LOADS_IN_FLIGHT = 4
_HELD_VECTORS = 5  # the most that a thread holds; a longer row is read again for each pass


def norm(gpu: Gpu, op: Norm) -> tirx.PrimFunc:
    """A row is shared by as many threads as it can use, so short rows share a block."""
    b = GpuBuilder(gpu)
    n = b.dim("n")
    x = b.param("x", (n, op.width))
    weight = b.param("weight", (op.width,)) if op.weight else None
    bias = b.param("bias", (op.width,)) if op.bias else None
    quantized = Quantized.param(b, "out", n, op.width) if op.quantize else None
    out = quantized.array if quantized else b.param("out", (n, op.width), op.out_dtype)

    rows, count = n.astype("int32"), math.gcd(op.width, QUAD)
    threads, vectors = gpu.threads(gpu.schedule.threads), op.width // count
    lanes = min(threads, power_above(vectors))
    size = GROUP if quantized else count  # elements in each piece that is written
    terms = [(array, combine) for array, combine in ((weight, operator.mul), (bias, operator.add)) if array]
    held = not quantized and vectors <= _HELD_VECTORS * lanes

    for (block,) in b.launch([ceil_div(rows, threads // lanes)], threads):
        own = b.let(block * (threads // lanes) + b.thread // lanes, "own")
        row = b.clamped(own, rows)
        pieces = _Pieces(b, [(x, row), *((array, None) for array, _ in terms)], lanes, count if held else 0)
        mean = pieces.average(count, lambda value: value) if op.centered else None

        def centered(value: Expr, mean: Expr | None = mean) -> Expr:
            return value if mean is None else value - mean

        variance = pieces.average(count, lambda value: centered(value) * centered(value))
        root = b.let(tirx.sqrt(variance + f32(op.epsilon)))
        # An overflowed sum of squares would scale the row to zeros; root / root makes it NaN instead.
        factor = b.let(root / root / root)
        with b.when(own < rows):
            for index, (loaded, *others) in pieces.each(size, 1 + len(terms)):
                result = [centered(loaded[i]) * factor for i in range(size)]
                for (_, combine), term in zip(terms, others, strict=True):
                    result = [combine(value, term[i]) for i, value in enumerate(result)]
                if op.width % size:
                    result = [
                        tirx.Select(index * size + i < op.width, v, f32(0)) for i, v in enumerate(result)
                    ]
                if quantized:
                    quantized.store(b, row, index, result)
                else:
                    b.store(out, row, index, result)
    return b.finish()


class _Pieces:
    """A thread's pieces of some rows. With a `held` size above 0, all are loaded once, and together."""

    def __init__(self, b: GpuBuilder, rows: list[tuple[Array, Expr | None]], lanes: int, held: int) -> None:
        self._b, self._rows, self._lanes, self._width = b, rows, lanes, int(rows[0][0].buffer.shape[1])
        self._held = []
        for first in range(0, self._width // held, lanes) if held else ():
            index, last = b.let(first + b.thread % lanes, "index"), (first + lanes) * held > self._width
            source = b.clamped(index, b.index(self._width // held), last)
            self._held.append((index, last, [b.load(array, row, source, held) for array, row in rows]))

    def each(self, size: int, rows: int) -> Iterator[tuple[Expr, list[Array]]]:
        """Yields an index, and that piece of each of the first `rows` rows."""
        b, count = self._b, ceil_div(self._width, size)
        for index, last, loaded in self._held:
            with b.guard(last, index < count):
                yield index, loaded[:rows]
        if not self._held:
            for index in b.strided(
                count, b.thread % self._lanes, self._lanes, _LOADS_IN_FLIGHT if size <= QUAD else 1
            ):
                ragged = self._width % size > 0
                yield index, [b.load(array, row, index, size, ragged) for array, row in self._rows[:rows]]

    def average(self, size: int, term: Callable[[Expr], Expr]) -> Expr:
        """The mean of `term` over the whole first row."""
        total = self._b.register(f32(0))
        for _, (loaded,) in self.each(size, 1):
            for i in range(size):
                total.value = total.value + term(loaded[i])
        return self._b.let(self._b.sum_across(total.value, self._lanes) / f32(self._width))


def row_pieces(b: GpuBuilder, rows: Expr, count: int) -> Iterator[tuple[Expr, Expr]]:
    """Gives each thread a row, and one of its `count` pieces. Short rows share a block."""
    threads = b.gpu.threads(b.gpu.schedule.threads)
    lanes = min(threads, power_above(count))
    for block, part in b.launch([ceil_div(rows, threads // lanes), ceil_div(count, lanes)], threads):
        row = b.let(block * (threads // lanes) + b.thread // lanes, "row")
        piece = b.let(part * lanes + b.thread % lanes, "piece")
        with b.when(tirx.all(row < rows, piece < count)):
            yield row, piece


def narrow(gpu: Gpu, op: Narrow) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    n = b.dim("n")
    x, out = b.param("x", (n, op.width)), b.param("out", (n, op.width), op.out_dtype)
    count = math.gcd(op.width, QUAD)
    for row, vector in row_pieces(b, n.astype("int32"), op.width // count):
        values = b.load(x, row, vector, count)
        b.store(out, row, vector, [values[i] for i in range(count)])
    return b.finish()


def quantize(gpu: Gpu, op: Quantize) -> tirx.PrimFunc:
    """Each thread quantizes one group."""
    b = GpuBuilder(gpu)
    n = b.dim("n")
    x = Parts(b, b.param("x", (n, op.parts * op.width)), op.parts)
    out = Quantized.param(b, "out", n, op.width, op.parts)
    for row, group in row_pieces(b, n.astype("int32") * op.parts, out.groups):
        values = b.load(x, row, group, GROUP, op.width % GROUP > 0)
        out.store(b, row, group, [values[i] for i in range(GROUP)])
    return b.finish()
