"""CUDA libraries, through TVM's CUDA source and NVRTC. Building needs no GPU, driver or toolkit."""

import os
import re
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.artifact.manifest import KernelUsage
from tvm_stack.artifact.profiles import CudaProfile
from tvm_stack.backends.card import ask_the_card
from tvm_stack.backends.cpu.target import baseline
from tvm_stack.backends.cuda import wgmma
from tvm_stack.backends.cuda.export import cuda_source, export_with_fatbin
from tvm_stack.backends.cuda.nvrtc import Toolchain, cuda_requirements
from tvm_stack.backends.cuda.usage import kernel_usage
from tvm_stack.backends.link import linker_for
from tvm_stack.backends.pipelines import lowering_apart, on_device
from tvm_stack.errors import BuildError
from tvm_stack.kernels.gpu import intrinsics, lowering
from tvm_stack.kernels.gpu.block import DEPENDENT_LAUNCH
from tvm_stack.kernels.gpu.default_schedule import default_schedule
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.kernels.templates import Templates
from tvm_stack.kernels.unanalyzed import unanalyzed

_STATIC_SHARED_BYTES = 48 * 1024  # all that a CUDA kernel may declare, whatever the chip has
_FIRST_WITH_MMA, _HOPPER, _WARP = 80, 90, 32
_INTRINSICS = Path(__file__).with_name("intrinsics.cuh")
# TVM includes this in all its sources. No kernel uses it, and it takes NVRTC most of a second.
_TYPE_TRAITS = re.compile(r"#include <cuda/std/type_traits>\s*namespace std \{.*?\}", re.DOTALL)
_OWN_TARGET = "tvm_stack"  # this key marks our targets


class CudaBackend:
    tir_pipeline = "tvm_stack.cuda"

    def __init__(self, profile: CudaProfile) -> None:
        self._toolchain = Toolchain()
        chips, known = {*profile.cubins, profile.ptx}, self._toolchain.architectures
        if unknown := sorted(chips - set(known)):
            raise BuildError(
                f"The profile {profile.name} asks for sm_{unknown[0]}, which this NVRTC cannot compile. "
                f"Choose `cubins` and `ptx` from {', '.join(map(str, known))}."
            )
        if profile.matrix_unit == "mma" and min(chips) < _FIRST_WITH_MMA:
            raise BuildError(
                f"The profile {profile.name} asks for tensor-core kernels on sm_{min(chips)}, and they need "
                f'sm_{_FIRST_WITH_MMA}. Set `matrix_unit = "none"`, or give that chip a profile of its own.'
            )
        if profile.matrix_unit == "wgmma" and (chips != {_HOPPER} or profile.int8_dot):
            raise BuildError(
                f"The profile {profile.name} asks for `wgmma`, which only sm_{_HOPPER} has, and which takes "
                f"no int8 activations. Set `cubins` and `ptx` to {_HOPPER} without `int8_dot`, or set "
                '`matrix_unit = "mma"`.'
            )
        if profile.subgroup_size != _WARP:
            raise BuildError(
                f"The profile {profile.name} has a `subgroup_size` of {profile.subgroup_size}, "
                f"and every CUDA chip's is {_WARP}. Set it to that."
            )
        linker_for(profile.machine)  # a missing linker stops the build before any long work
        self._profile = profile
        templates = GpuTemplates(profile, _STATIC_SHARED_BYTES)
        self.templates: Templates = templates
        self._gpu = templates.gpu
        self.target = tvm.target.Target(
            {
                "kind": "cuda",
                "keys": ["cuda", "gpu", _OWN_TARGET],
                "arch": f"sm_{min(chips)}",
                "thread_warp_size": profile.subgroup_size,
                "max_num_threads": profile.max_threads_per_block,
                "max_threads_per_block": templates.gpu.threads(templates.gpu.schedule.threads),
                "max_shared_memory_per_block": templates.gpu.static_bytes,
            },
            host=baseline(profile.machine),
        )
        self.requirements = cuda_requirements(profile, self._toolchain.version)

    def schedule_defaults(self) -> tvm.transform.Pass:
        return default_schedule(self._gpu)

    def runtime(self) -> None:
        return None

    def export(
        self, executable: tvm.runtime.Executable, path: Path, dump: Path | None
    ) -> tuple[KernelUsage, ...]:
        source, suffix = _TYPE_TRAITS.sub("", cuda_source(executable.mod), count=1), ""
        if self._gpu.has_warpgroups:
            source, suffix = wgmma.with_intrinsics(source), "a"
        source = _INTRINSICS.read_text() + source
        if dump:  # this comes first, since the source is wanted most when it fails to compile
            (dump / "kernels.cu").write_text(source)
        code = self._toolchain.compile(source, sorted(set(self._profile.cubins)), self._profile.ptx, suffix)
        if dump:
            (dump / "kernels.ptx").write_text(code.ptx)
            for chip, log in code.logs.items():
                (dump / f"ptxas-sm_{chip}.log").write_text(log)
        export_with_fatbin(executable.mod, code.fatbin, path, self._profile.machine)
        return tuple(
            kernel
            for chip, log in code.logs.items()
            for kernel in kernel_usage(chip, log, code.chip_ptx[chip])
        )


def _set_launch_bounds(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Left to choose, ptxas spills a few registers whenever that fits one more block on a multiprocessor."""
    blocks = [1]

    def note(statement: tirx.Evaluate) -> None:
        name, *count = getattr(statement.value, "args", None) or [None]
        if getattr(name, "value", None) == intrinsics.PREFIX + "note_resident_blocks":
            blocks.append(int(count[0]))

    tvm_ffi.structural_walk(function.body, [(tirx.Evaluate, note)])
    return function.with_attr("tirx.launch_bounds_min_blocks_per_sm", max(blocks))


def _unrestrict(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Given a restricted pointer, the compiler may move a load above the wait for the last launch."""
    overlaps = DEPENDENT_LAUNCH in function.attrs.get("tirx.kernel_launch_params", ())
    return function.without_attr("tirx.noalias") if overlaps else function


def _keep_stores_whole(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """NVRTC splits a float4 that was filled by element, and often fails to join the four stores again."""

    def rewrite(store: tirx.BufferStore) -> tirx.Stmt:
        if str(store.value.ty.dtype) != "float32x4" or store.buffer.scope() != "global":
            return store
        place = tirx.address_of(tirx.BufferLoad(store.buffer, [store.indices[0].base]))
        return tirx.Evaluate(intrinsics.call("void", "store_quad", place, store.value))

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.BufferStore, rewrite)))


def _pipeline() -> tuple[Any, Any, Any]:
    stock, finalize_host, _ = tirx.get_tir_pipeline("s_tir")
    passes = tirx.transform
    own = [lowering.lower(), passes.Apply(ask_the_card), on_device(passes.Apply(_set_launch_bounds))]
    own += [passes.Apply(_unrestrict), passes.Apply(_keep_stores_whole)]
    # Stock TVM runs these on all device code. Our own kernels need only the LowerIntrin that follows.
    others = [stock, on_device(passes.LowerWarpMemory(), passes.StmtSimplify())]
    return lowering_apart(own, others), finalize_host, lambda: unanalyzed(passes.LowerIntrin())


_stock_codegen = tvm.get_global_func("target.build.cuda")


def _codegen(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Module:
    """Where its CUDA runtime has loaded, TVM compiles the source itself, for one chip, unless told not to."""
    switch = "TVM_COMPILE_FORCE_FALLBACK"
    before = os.environ.get(switch)
    if _OWN_TARGET in target.keys:
        os.environ[switch] = "1"
    try:
        return _stock_codegen(mod, target)
    finally:
        if before is None:
            os.environ.pop(switch, None)
        else:
            os.environ[switch] = before


tirx.compilation_pipeline.register_tir_pipeline(CudaBackend.tir_pipeline, _pipeline)
tvm_ffi.register_global_func("target.build.cuda", _codegen, override=True)
