"""Norms and activation quantization, alone or fused. `dot.py` gives the layout of a quantized row."""

import operator
from functools import reduce

from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, run
from tvm_stack.kernels.cpu.dot import FLOAT_SUMS, GROUP_WORDS, OFFSET_WORD, SCALE_WORD, SUM_WORDS, Dot
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import (
    bitcast,
    cast,
    fma,
    fold,
    like,
    llvm,
    pad,
    round_to_int,
    spans,
    splat,
    take,
)
from tvm_stack.ops import GROUP, Norm, Quantize

_TINY_BITS = 0x0DA24260  # 1e-30, which keeps 127 / peak finite


def quantized_param(b: Builder, name: str, rows: Expr, width: int) -> Array:
    return b.param(name, (rows, -(-width // GROUP) * (GROUP_WORDS + SUM_WORDS)), "int32")


def quantize(cpu: Cpu, op: Quantize) -> tirx.PrimFunc:
    b = Builder()
    n = b.dim("n")
    x, out = b.param("x", (n, op.width)), quantized_param(b, "out", n, op.width)
    for row in cpu.each_row(b, n, op.width):
        for start, count in spans(b, op.width, GROUP):
            store_group(b, out, row, start, x[row, run(start, count)], cpu.dot)
    return b.finish()


def norm(cpu: Cpu, op: Norm) -> tirx.PrimFunc:
    b = Builder()
    n = b.dim("n")
    x = b.param("x", (n, op.width))
    weight = b.param("weight", (op.width,)) if op.weight else None
    bias = b.param("bias", (op.width,)) if op.bias else None
    out = quantized_param(b, "out", n, op.width) if op.quantize else b.param("out", (n, op.width))

    def values(row: Expr, start: Expr, count: int, mean: Expr | None) -> Expr:
        loaded = x[row, run(start, count)]
        return loaded if mean is None else loaded - splat(mean, count)

    def average(row: Expr, mean: Expr | None, squares: bool) -> Expr:
        total = b.register(splat(0.0, GROUP))
        for start, count in spans(b, op.width, GROUP):
            part = b.let(pad(values(row, start, count, mean), GROUP))
            total.value = fma(part, part, total.value) if squares else total.value + part
        return b.let(fold(b, total.value, operator.add) / splat(float(op.width), 1))

    for row in cpu.each_row(b, n, op.width):
        mean = average(row, None, squares=False) if op.centered else None
        root = b.let(llvm("llvm.sqrt", "float32", average(row, mean, squares=True) + splat(op.epsilon, 1)))
        # An overflowed sum of squares would scale the row to zeros; root / root makes it NaN instead.
        factor = b.let(root / root / root)
        for start, count in spans(b, op.width, GROUP):
            result = values(row, start, count, mean) * splat(factor, count)
            if weight:
                result = result * weight[run(start, count)]
            if bias:
                result = result + bias[run(start, count)]
            if op.quantize:
                store_group(b, out, row, start, result, cpu.dot)
            else:
                out[row, run(start, count)] = result
    return b.finish()


def store_group(b: Builder, out: Array, row: Expr, start: Expr, values: Expr, dot: Dot) -> None:
    values = b.let(pad(values, GROUP))
    # As integers, NaN and infinity are the largest magnitudes, so they reach the scale and the product.
    bits = bitcast(values, "int32")
    largest = llvm("llvm.vector.reduce.smax", "int32", bits & like(0x7FFFFFFF, bits))
    peak = b.let(bitcast(tirx.max(largest, _TINY_BITS), "float32"))
    levels = round_to_int(b, values * splat(splat(127.0, 1) / peak, GROUP))
    base = start // GROUP * GROUP_WORDS
    out[row, run(base, SCALE_WORD)] = bitcast(cast(levels, "int8"), "int32")
    scale = b.let(peak / splat(127.0, 1))
    out[row, base + SCALE_WORD] = bitcast(scale, "int32")
    groups = int(out.buffer.shape[1]) // (GROUP_WORDS + SUM_WORDS)
    first, totals = groups * GROUP_WORDS + start // GROUP * SUM_WORDS, []
    for half in range(2):
        # Minus the sum of the levels at each of a word's four bytes
        quad = b.let(
            -reduce(operator.add, (take(levels, half * GROUP // 2 + at, 4) for at in range(0, 16, 4)))
        )
        low, high = (b.let(take(quad, at, 1) + take(quad, at + 1, 1)) for at in (0, 2))
        out[row, first + half] = dot.half_sum(low, high)
        totals.append(b.let(low + high))
    totals.append(b.let(totals[0] + totals[1]))
    for index, total in enumerate(totals):
        out[row, first + (FLOAT_SUMS + index)] = bitcast(cast(total, "float32") * scale, "int32")
    out[row, base + OFFSET_WORD] = dot.offset(totals[2] * 8, scale)
