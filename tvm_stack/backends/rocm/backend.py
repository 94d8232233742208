"""ROCm libraries, through TVM's LLVM and LLD. Building needs no GPU and no ROCm."""

import json
import platform
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.artifact.manifest import KernelUsage, Requirements
from tvm_stack.artifact.profiles import RocmProfile, machine_of
from tvm_stack.backends.card import ask_the_card
from tvm_stack.backends.cpu.target import baseline
from tvm_stack.backends.pipelines import lowering_apart, on_device
from tvm_stack.backends.rocm.chips import TRIPLE, chip_named, chip_of
from tvm_stack.backends.rocm.export import export_with_code_object, held_ir, module_holding
from tvm_stack.backends.rocm.ir import kernels_ir, refuse_library_calls
from tvm_stack.backends.rocm.linker import find_linker
from tvm_stack.backends.rocm.math import expand_math
from tvm_stack.backends.rocm.runtime import runtime_glibc, runtime_library
from tvm_stack.backends.rocm.toolchain import compile_ir, stock_codegen
from tvm_stack.backends.rocm.usage import kernel_usage
from tvm_stack.backends.rocm.warnings import no_gpu_warnings
from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.generic.arithmetic import wrap_in_llvm
from tvm_stack.kernels.gpu import intrinsics, lowering
from tvm_stack.kernels.gpu.default_schedule import default_schedule
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.kernels.templates import Templates
from tvm_stack.kernels.unanalyzed import unanalyzed

_OWN_TARGET = "tvm_stack"  # this key marks our targets


class RocmBackend:
    tir_pipeline = "tvm_stack.rocm"

    def __init__(self, profile: RocmProfile) -> None:
        self._profile, self._chip, self._linker = profile, chip_of(profile), find_linker()
        templates = GpuTemplates(profile)
        self.templates: Templates = templates
        self._gpu = templates.gpu
        self.target = _target(
            profile.machine,
            mtriple=TRIPLE,
            mcpu=profile.chip,
            thread_warp_size=profile.subgroup_size,
            max_num_threads=profile.max_threads_per_block,
            max_threads_per_block=templates.gpu.threads(templates.gpu.schedule.threads),
            max_shared_memory_per_block=profile.shared_memory_bytes,
        )
        host = platform.system(), machine_of(profile)
        self.requirements = Requirements(
            "rocm", *host, chip=profile.chip, glibc=runtime_glibc(profile.machine)
        )

    def schedule_defaults(self) -> tvm.transform.Pass:
        return default_schedule(self._gpu, wrap=wrap_in_llvm)

    def runtime(self) -> Path | None:
        return runtime_library(self._profile.machine)

    def export(
        self, executable: tvm.runtime.Executable, path: Path, dump: Path | None
    ) -> tuple[KernelUsage, ...]:
        ir = held_ir(executable.mod)
        if dump:  # this comes first, since the source is wanted most when it fails to compile
            (dump / "unoptimized.ll").write_text(ir)
        refuse_library_calls(ir, self._chip)
        code = compile_ir(ir, self.target, self._linker)
        if dump:
            (dump / "kernels.ll").write_text(code.ir)
            (dump / "kernels.s").write_text(code.assembly)
            (dump / "kernels.hsaco").write_bytes(code.code_object)
        export_with_code_object(executable.mod, code.code_object, path, self._profile.machine)
        return tuple(kernel_usage(self._chip, code.assembly))


def _target(machine: str, **attributes: str | int) -> tvm.target.Target:
    """Makes the target from fields, since parsing one asks a GPU for ROCm's version, or warns."""
    fields = [["rocm", "gpu", _OWN_TARGET], attributes, tvm.target.Target(baseline(machine)), ""]
    graph = json.loads(tvm.ir.save_json(tvm.runtime.convert(fields)))
    nodes = graph["nodes"]
    indices = dict(zip(("keys", "attrs", "host", "tag"), nodes[graph["root_index"]]["data"], strict=True))
    nodes.append({"type": "target.TargetKind", "data": "rocm"})
    nodes.append({"type": "target.Target", "data": {**indices, "kind": len(nodes) - 1}})
    return tvm.ir.load_json(json.dumps({**graph, "root_index": len(nodes) - 1}))


def _fence_barriers(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def rewrite(call: tvm.ir.Call) -> Expr:
        if getattr(call.op, "name", "") != "tirx.tvm_storage_sync":
            return call
        return intrinsics.call("int32", "wave_barrier" if call.args[0].value == "warp" else "barrier")

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, rewrite)))


def _use_maximum(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes each f32 max one instruction, which drops NaN as CUDA's does. TVM would compare and select."""

    def rewrite(larger: tirx.Max) -> Expr:
        if str(larger.ty.dtype) != "float32":
            return larger
        return intrinsics.call("float32", "maximum", larger.a, larger.b)

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Max, rewrite)))


def _pipeline() -> tuple[Any, Any, Any]:
    stock, finalize_host, _ = tirx.get_tir_pipeline("s_tir")
    passes, sequence = tirx.transform, tvm.transform.Sequential
    # TVM's LLVM generator does not pass on the wish to unroll a loop.
    own = [
        lowering.lower(),
        passes.Apply(ask_the_card),
        on_device(passes.Apply(_use_maximum), passes.UnrollLoop()),
    ]
    others = [stock, on_device(passes.LowerWarpMemory(), passes.StmtSimplify())]

    def finalize_device() -> tvm.transform.Pass:
        return sequence(
            [passes.Apply(_fence_barriers), passes.Apply(expand_math), unanalyzed(passes.LowerIntrin())]
        )

    return lowering_apart(own, others), finalize_host, finalize_device


def _codegen(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Module:
    if _OWN_TARGET not in target.keys:
        return stock_codegen(mod, target)
    with no_gpu_warnings():
        return module_holding(kernels_ir(mod, chip_named(str(target.attrs["mcpu"]))), mod, target)


tirx.compilation_pipeline.register_tir_pipeline(RocmBackend.tir_pipeline, _pipeline)
tvm_ffi.register_global_func("target.build.rocm", _codegen, override=True)
