"""CPU libraries, through LLVM."""

import math
import platform
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.artifact.manifest import KernelUsage, Requirements
from tvm_stack.artifact.profiles import CpuProfile, machine_of
from tvm_stack.backends.cpu.intrinsics import finalize_host
from tvm_stack.backends.cpu.target import llvm_target
from tvm_stack.backends.cpu.threads import thread_pool
from tvm_stack.backends.link import linker_for
from tvm_stack.backends.object_files import export_module
from tvm_stack.backends.pipelines import lowering_apart
from tvm_stack.kernels.cpu.default_schedule import default_schedule
from tvm_stack.kernels.cpu.templates import CpuTemplates
from tvm_stack.kernels.templates import Templates

_LEAST_ALIGNED = 256  # bytes; a smaller array is as a rule kept in registers


class CpuBackend:
    tir_pipeline = "tvm_stack.cpu"

    def __init__(self, profile: CpuProfile) -> None:
        self._lanes = profile.vector_bits // 32
        self.templates: Templates = CpuTemplates(profile)
        self.target = llvm_target(profile)
        self.link = linker_for(machine_of(profile))
        self.requirements = Requirements(
            "cpu", platform.system(), machine_of(profile), cpu_flags=profile.requires
        )

    def schedule_defaults(self) -> tvm.transform.Pass:
        return default_schedule(self._lanes)

    def runtime(self) -> None:
        return None

    def export(
        self, executable: tvm.runtime.Executable, path: Path, dump: Path | None
    ) -> tuple[KernelUsage, ...]:
        export_module(executable.mod, path, self.link, beside=[thread_pool(self.requirements.machine)])
        if dump:
            code = executable.mod.imports[0]
            (dump / "kernels.ll").write_text(code.inspect_source("ll"))
            (dump / "kernels.s").write_text(code.inspect_source("s"))
        return ()


def _tidy_indices(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Flattening leaves `broadcast + ramp`, which would load lane by lane: make it one ramp.

    Our kernels divide no negative index, so they also need none of the code that rounds one down.
    """
    analyzer = tvm.sym.Analyzer()
    ramps = (tirx.Add, lambda e: analyzer.simplify(e) if isinstance(e.b, tirx.Ramp) else e)
    divisions = [(tirx.FloorDiv, lambda e: tirx.Div(e.a, e.b)), (tirx.FloorMod, lambda e: tirx.Mod(e.a, e.b))]
    return function.with_body(tvm_ffi.structural_map(tvm_ffi.structural_map(function.body, ramps), divisions))


def _align_arrays(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM aligns an array on the stack to 16 bytes, so that wider vectors would straddle cache lines.

    LLVM aligns an array of vectors to their size. So each array becomes a view of one.
    """

    def aligned(statement: tirx.AllocBuffer) -> tirx.Stmt:
        array = statement.buffer
        if not all(isinstance(size, tirx.IntImm) for size in array.shape):  # it is not on the stack
            return statement
        size = math.prod(map(int, array.shape)) * tvm.DataType(str(array.dtype)).itemsize
        if size < _LEAST_ALIGNED:
            return statement
        lines = tirx.decl_buffer([-(-size // 64)], "int32x16", f"{array.name}_lines", layout=None)
        first = tirx.reinterpret(array.data.ty, lines.data)
        allocation = tirx.AllocBuffer(lines, annotations=statement.annotations)
        return tirx.SeqStmt([allocation, tirx.DeclBuffer(array, data=first)])

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AllocBuffer, aligned)))


def _pipeline() -> tuple[Any, Any, Any]:
    """Our kernels are final as written: TVM's simplifier would only cost time, and may reorder sums."""
    stock, _, finalize_device = tirx.get_tir_pipeline("s_tir")
    passes = tirx.transform
    own = [passes.FlattenBuffer(), *map(passes.Apply, (_tidy_indices, _align_arrays)), passes.MakePackedAPI()]
    return lowering_apart(own, [stock]), finalize_host, finalize_device


tirx.compilation_pipeline.register_tir_pipeline(CpuBackend.tir_pipeline, _pipeline)
