"""Compiling single kernels into a shared library, with no graph around them."""

from collections.abc import Mapping
from pathlib import Path

import tvm
from tvm import tirx

from tvm_stack.artifact.manifest import KernelUsage
from tvm_stack.backends.base import Backend
from tvm_stack.measure.catalog import Param


def compile_functions(
    backend: Backend, functions: Mapping[str, tirx.PrimFunc], path: Path, dump: Path | None = None
) -> tuple[KernelUsage, ...]:
    """Exports each under its name, and any generated code into `dump`. Returns what their GPU kernels use."""
    named = tvm.IRModule({name: each.with_attr("global_symbol", name) for name, each in functions.items()})
    built = tirx.build(named, backend.target, pipeline=backend.tir_pipeline)
    return backend.export(tvm.runtime.Executable(built), path, dump)


def signature(function: tirx.PrimFunc) -> tuple[Param, ...]:
    def describe(param: tirx.Var) -> Param:
        if (shape := getattr(param.ty, "shape", None)) is None:
            return Param(str(param.name), "int64", None)
        sizes = tuple(int(size) if isinstance(size, tirx.IntImm) else None for size in shape)
        return Param(str(param.name), str(param.ty.dtype.dtype), sizes)

    return tuple(map(describe, function.params))
