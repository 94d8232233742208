"""Compiling single kernels, many to a library."""

from collections.abc import Mapping
from pathlib import Path

import tvm
from tvm import tirx

from benchmarks.gpu_kit.contents import Kernel, KernelSet, Param
from tvm_stack.artifact.manifest import Library
from tvm_stack.compiler.library import make_backend
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.profiles import Profile

_PER_LIBRARY = 12  # a driver that compiles PTX takes a whole library at once, within one test's time
_READS, _READS_IN_FLIGHT = 32, 8  # vectors, of each thread


def signature(function: tirx.PrimFunc) -> tuple[Param, ...]:
    def describe(param: tirx.Var) -> Param:
        if (shape := getattr(param.ty, "shape", None)) is None:
            return Param(str(param.name), "int64", None)
        sizes = tuple(int(size) if isinstance(size, tirx.IntImm) else str(size.name) for size in shape)
        return Param(str(param.name), str(param.ty.dtype.dtype), sizes)

    return tuple(map(describe, function.params))


def compile_kernels(
    profile: Profile, functions: Mapping[str, tirx.PrimFunc], folder: Path, stem: str
) -> KernelSet:
    backend, keys = make_backend(profile), list(functions)
    kernels: dict[str, Kernel] = {}
    for start in range(0, len(keys), _PER_LIBRARY):
        file = f"{stem}-{start // _PER_LIBRARY}.so"
        symbols = {key: f"kernel{index}" for index, key in enumerate(keys[start : start + _PER_LIBRARY])}
        module = {
            symbol: functions[key].with_attr("global_symbol", symbol) for key, symbol in symbols.items()
        }
        built = tvm.tirx.build(tvm.IRModule(module), backend.target, pipeline=backend.tir_pipeline)
        backend.export(tvm.runtime.Executable(built), folder / file, None)
        kernels |= {key: Kernel(file, symbol, signature(functions[key])) for key, symbol in symbols.items()}
    limits = profile.max_step_tokens, profile.max_head_rows
    return KernelSet(Library(profile.name, f"{stem}-0.so", backend.requirements, *limits, 0, (), ()), kernels)


def read_kernel(gpu: Gpu) -> tirx.PrimFunc:
    """(x [n, width], out [n, threads]): only reads memory and sums it, as fast as the card can."""
    b, threads = GpuBuilder(gpu), gpu.threads(256)
    n = b.dim("n")
    x, out = b.param("x", (n, threads * _READS * QUAD)), b.param("out", (n, threads))
    for (row,) in b.launch([n.astype("int32")], threads):
        total = b.register(tirx.const(0, "float32"))
        for vector in b.strided(threads * _READS, b.thread, threads, _READS_IN_FLIGHT):
            values = b.load(x, row, vector, QUAD)
            total.value = total.value + ((values[0] + values[1]) + (values[2] + values[3]))
        out[row, b.thread] = total.value
    return b.finish()
