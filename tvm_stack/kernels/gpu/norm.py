"""Kernels that work on whole rows: RMSNorm, LayerNorm, narrowing and quantizing."""

import math
import operator
from collections.abc import Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.choices import Parts
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div, f32
from tvm_stack.kernels.gpu.quantized import Quantized
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.ops import GROUP, Narrow, Norm, Quantize

_LOADS_IN_FLIGHT = 4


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

    def values(row: Expr, vector: Expr, mean: Expr | None) -> list[Expr]:
        loaded = b.load(x, row, vector, count)
        return [loaded[i] if mean is None else loaded[i] - mean for i in range(count)]

    def average(row: Expr, mean: Expr | None, squares: bool) -> Expr:
        total = b.register(f32(0))
        for vector in b.strided(vectors, b.thread % lanes, lanes, _LOADS_IN_FLIGHT):
            for value in values(row, vector, mean):
                total.value = total.value + (value * value if squares else value)
        return b.let(b.sum_across(total.value, lanes) / f32(op.width))

    for (block,) in b.launch([ceil_div(rows, threads // lanes)], threads):
        own = b.let(block * (threads // lanes) + b.thread // lanes, "own")
        row = b.clamped(own, rows)
        mean = average(row, None, squares=False) if op.centered else None
        root = b.let(tirx.sqrt(average(row, mean, squares=True) + f32(op.epsilon)))
        # An overflowed sum of squares would scale the row to zeros; root / root makes it NaN instead.
        factor = b.let(root / root / root)
        with b.when(own < rows):
            size = GROUP if quantized else count
            ragged, unroll = op.width % size > 0, 1 if quantized else _LOADS_IN_FLIGHT
            for index in b.strided(ceil_div(op.width, size), b.thread % lanes, lanes, unroll):
                loaded = b.load(x, row, index, size, ragged)
                result = [(loaded[i] if mean is None else loaded[i] - mean) * factor for i in range(size)]
                for array, combine in ((weight, operator.mul), (bias, operator.add)):
                    if array:
                        terms = b.load(array, None, index, size, ragged)
                        result = [combine(value, terms[i]) for i, value in enumerate(result)]
                if ragged:
                    result = [
                        tirx.Select(index * size + i < op.width, v, f32(0)) for i, v in enumerate(result)
                    ]
                if quantized:
                    quantized.store(b, row, index, result)
                else:
                    b.store(out, row, index, result)
    return b.finish()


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
    """A thread for each group."""
    b = GpuBuilder(gpu)
    n = b.dim("n")
    x = Parts(b, b.param("x", (n, op.parts * op.width)), op.parts)
    out = Quantized.param(b, "out", n, op.width, op.parts)
    for row, group in row_pieces(b, n.astype("int32") * op.parts, out.groups):
        values = b.load(x, row, group, GROUP, op.width % GROUP > 0)
        out.store(b, row, group, [values[i] for i in range(GROUP)])
    return b.finish()
