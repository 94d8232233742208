"""Kernels that do nothing but read, or multiply and add. `profiling/ceilings.py` times them.

Each row of `out` is a task. Its first element gets the bytes or operations of one iteration, and
the rest gets a result, so that the work cannot be dropped.
"""

from collections.abc import Callable
from functools import reduce
from operator import add, xor

from tvm import tirx

from tvm_stack.artifact.probes import FLOAT_PROBE, INT8_PROBE, PROBE_ROW, READ_PROBE, READ_WORDS
from tvm_stack.artifact.profiles import CpuProfile
from tvm_stack.kernels.builder import Array, Builder, Expr, lane_count, reinterpreted, run
from tvm_stack.kernels.cpu.vector import fma, llvm, prefetch, splat

_LINE_WORDS = 16
_CHAINS = 12  # independent sums: enough to hide an instruction's latency, in 16 registers

MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]  # (sum, x, y), as vectors of int32, to the next sum


def cpu_probes(profile: CpuProfile) -> dict[str, tirx.PrimFunc]:
    lanes = profile.vector_bits // 32
    probes = {READ_PROBE: _read(lanes), FLOAT_PROBE: _arithmetic(lanes, "float32", fma, 1)}
    if profile.int8_dot in _INT8_MULTIPLY_ADDS:
        multiply_add, products = _INT8_MULTIPLY_ADDS[profile.int8_dot]
        probes[INT8_PROBE] = _arithmetic(lanes, "int32", multiply_add, products)
    return probes


def _read(lanes: int) -> tirx.PrimFunc:
    """(data int32 [tasks, streams, words], ahead, out): a task reads its streams side by side.

    It prefetches `ahead` words ahead, unless that is 0.
    """
    b = Builder()
    tasks, streams, words = (b.dim(name) for name in ("tasks", "streams", "words"))
    data, ahead = b.param("data", (tasks, streams, words), "int32"), b.scalar("ahead")
    out = b.param("out", (tasks, PROBE_ROW), "int32")
    for task in b.parallel(tasks):
        total = b.register(splat(0, lanes, "int32"))
        for turn in b.loop(words // READ_WORDS):
            for stream in b.loop(streams):
                start = turn * READ_WORDS
                with b.when(ahead > 0):
                    for line in range(0, READ_WORDS, _LINE_WORDS):
                        prefetch(b, data[task, stream, start + line + ahead])
                loads = (data[task, stream, run(start + i, lanes)] for i in range(0, READ_WORDS, lanes))
                total.value = total.value ^ reduce(xor, loads)
        _report(out, task, 4 * READ_WORDS, total.value)
    return b.finish()


def _arithmetic(lanes: int, dtype: str, multiply_add: MultiplyAdd, products: int) -> tirx.PrimFunc:
    """(start int32 [at least _CHAINS + 2, 16], iterations, out). `products` counts those of one lane."""
    b = Builder()
    tasks = b.dim("tasks")
    start, iterations = b.param("start", (b.dim("rows"), 16), "int32"), b.scalar("iterations")
    out = b.param("out", (tasks, PROBE_ROW), "int32")
    for task in b.parallel(tasks):
        x, y, *sums = (b.register(reinterpreted(start[i, run(0, lanes)], dtype)) for i in range(_CHAINS + 2))
        for _ in b.loop(iterations):
            for total in sums:
                total.value = multiply_add(total.value, x.value, y.value)
        _report(out, task, 2 * products * lanes * _CHAINS, reduce(add, (total.value for total in sums)))
    return b.finish()


def _report(out: Array, task: Expr, work: int, result: Expr) -> None:
    out[task, 0] = tirx.const(work, "int32")
    out[task, run(1, lane_count(result))] = reinterpreted(result, "int32")


def _halves(total: Expr, x: Expr, y: Expr) -> Expr:
    """With no dot product, bytes are multiplied as int16."""
    total, x, y = (reinterpreted(value, "uint16") for value in (total, x, y))
    return reinterpreted(total * x + y, "int32")


def _pairs(total: Expr, x: Expr, y: Expr) -> Expr:
    """Sums stay in int16, which only narrow weights allow: no kernel can do with fewer instructions."""
    pairs = llvm("llvm.x86.avx2.pmadd.ub.sw", "int16x16", *(reinterpreted(v, "int8") for v in (total, x)))
    return reinterpreted(pairs + reinterpreted(y, "int16"), "int32")


def _dot(intrinsic: str) -> MultiplyAdd:
    def multiply_add(total: Expr, x: Expr, y: Expr) -> Expr:
        return llvm(intrinsic, str(total.ty.dtype), total, reinterpreted(x, "int8"), reinterpreted(y, "int8"))

    return multiply_add


# For each `int8_dot`: the multiply-add, and its products in each 32-bit lane.
_INT8_MULTIPLY_ADDS: dict[str, tuple[MultiplyAdd, int]] = {
    "portable": (_halves, 2),
    "avx2": (_pairs, 4),
    "avxvnni": (_dot("llvm.x86.avx512.vpdpbusd.256"), 4),
    "avx512vnni": (_dot("llvm.x86.avx512.vpdpbusd.512"), 4),
    "neon-dot": (_dot("llvm.aarch64.neon.sdot"), 4),
    "neon-i8mm": (_dot("llvm.aarch64.neon.smmla"), 8),
}
