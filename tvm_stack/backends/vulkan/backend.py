"""Vulkan libraries, through GLSL and glslang. Building needs no GPU and no driver."""

import math
import zlib
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from msgspec.structs import replace
from tvm import tirx
from tvm_ffi.serialization import from_json_graph_str, to_json_graph_str

from tvm_stack.artifact.manifest import KernelUsage
from tvm_stack.artifact.profiles import VulkanProfile
from tvm_stack.backends.cpu.target import baseline
from tvm_stack.backends.link import linker_for
from tvm_stack.backends.native import oldest_glibc
from tvm_stack.backends.object_files import export_module
from tvm_stack.backends.pipelines import lowering_apart
from tvm_stack.backends.vulkan.glsl.header import header, preserving_f16
from tvm_stack.backends.vulkan.glsl.kernel import Kernel, translate
from tvm_stack.backends.vulkan.glslang import INSTALL, Glslang, Rejected
from tvm_stack.backends.vulkan.module import Shader, device_module, runtime_library
from tvm_stack.backends.vulkan.needs import requirements
from tvm_stack.errors import BuildError, OldToolchainError
from tvm_stack.kernels.generic.functions import expand_tanh_and_erf
from tvm_stack.kernels.gpu import lowering
from tvm_stack.kernels.gpu.default_schedule import default_schedule
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.kernels.templates import Templates

_LONGEST_STEM = 200


class VulkanBackend:
    tir_pipeline = "tvm_stack.vulkan"

    def __init__(self, profile: VulkanProfile) -> None:
        if profile.matrix_unit != "none" and profile.subgroup_size == 1:
            raise BuildError(
                f"The profile {profile.name} has a matrix unit and no subgroups. Set `subgroup_size` to the "
                'width at which the device multiplies matrices, or set `matrix_unit = "none"`.'
            )
        self._profile, self._glslang = profile, Glslang()
        self._probe()
        templates = GpuTemplates(profile)
        self.templates: Templates = templates
        self._gpu = templates.gpu
        self._link, self._runtime = linker_for(profile.machine), runtime_library(profile.machine)
        self.requirements = replace(requirements(profile), glibc=oldest_glibc(self._runtime))
        self.target = tvm.target.Target(
            {
                "kind": "vulkan",
                "thread_warp_size": 1,  # so that TVM's own reductions assume nothing about subgroups
                "max_num_threads": profile.max_threads_per_block,
                "max_threads_per_block": templates.gpu.threads(templates.gpu.schedule.threads),
                "max_shared_memory_per_block": profile.shared_memory_bytes,
            },
            host=baseline(profile.machine),
        )

    def _probe(self) -> None:
        """Compiles an empty shader with every extension that the profile's may use."""
        profile = self._profile
        uses = {
            "subgroups": profile.subgroup_size > 1,
            "dot": profile.int8_dot,
            "matrices": profile.matrix_unit != "none",
        }
        source = header([name for name, used in uses.items() if used]) + "void main() {}\n"
        try:
            self._glslang.compile({profile.name: source})
        except Rejected as error:
            raise OldToolchainError(
                f"glslang {self._glslang.version} ({self._glslang.path}) is too old for {profile.name}: "
                f"{error.reason}. For a newer one, run {INSTALL}."
            ) from error

    def schedule_defaults(self) -> tvm.transform.Pass:
        return default_schedule(self._gpu, has_longs=False)

    def runtime(self) -> Path:
        return self._runtime

    def export(
        self, executable: tvm.runtime.Executable, path: Path, dump: Path | None
    ) -> tuple[KernelUsage, ...]:
        hosts = executable.mod._collect_from_import_tree(lambda module: module.kind == "llvm")
        ((host, held),) = ((host, held) for host in hosts for held in host.imports if held.kind == "c")
        functions = from_json_graph_str(held.inspect_source()).functions_items()
        kernels = [translate(str(name.name_hint), function, self._profile) for name, function in functions]
        if dump:  # this comes first, since the source is wanted most when it fails to compile
            (dump / "shaders").mkdir(exist_ok=True)
            for kernel in kernels:
                (dump / "shaders" / f"{_stem(kernel.name)}.comp").write_text(kernel.glsl, encoding="utf-8")
        code = self._glslang.compile({kernel.name: kernel.glsl for kernel in kernels})
        code |= {k.name: preserving_f16(code[k.name]) for k in kernels if "matrices" in k.needs}
        if dump:
            for name, spirv in code.items():
                (dump / "shaders" / f"{_stem(name)}.spv").write_bytes(spirv)
        host.clear_imports()
        host.import_module(device_module([self._shader(kernel, code[kernel.name]) for kernel in kernels]))
        export_module(executable.mod, path, self._link)
        return tuple(map(_usage, kernels))

    def _shader(self, kernel: Kernel, spirv: bytes) -> Shader:
        by_subgroups = "subgroups" in kernel.needs
        pinned = by_subgroups and self._profile.matrix_unit != "none"
        return Shader(
            kernel.name,
            spirv,
            kernel.arguments,
            kernel.writes,
            kernel.block,
            subgroup_size=self._profile.subgroup_size if pinned else None,
            full_subgroups=by_subgroups,
            thread_work=kernel.thread_work,
        )


def _stem(name: str) -> str:
    """A fused op is named for all its parts, which may be too long for a file."""
    return name if len(name) <= _LONGEST_STEM else f"{name[:_LONGEST_STEM]}_{zlib.crc32(name.encode()):08x}"


def _usage(kernel: Kernel) -> KernelUsage:
    """Registers and spills are the driver's to choose."""
    return KernelUsage(
        kernel.name,
        chip="any",
        threads=math.prod(kernel.block),
        registers=None,
        shared_bytes=kernel.shared_bytes,
        local_bytes=None,
        spill_bytes=None,
        tensor_cores="matrices" in kernel.needs,
        occupancy=None,
    )


def _pipeline() -> tuple[Any, Any, Any]:
    stock, finalize_host, _ = tirx.get_tir_pipeline("s_tir")
    expand = tirx.transform.Apply(expand_tanh_and_erf)

    def plain(mod: tvm.IRModule) -> tvm.IRModule:
        # These two would make vector accesses that may not be aligned, and view one array as several types.
        off = {"tirx.disable_vectorize": True, "tirx.disable_storage_rewrite": True}
        with tvm.transform.PassContext(config=off):
            return stock(mod)

    lower = lowering_apart([expand, lowering.lower()], [expand, plain])
    return lower, finalize_host, lambda: tvm.transform.Sequential([])


def _hold(mod: tvm.IRModule, _: tvm.target.Target) -> tvm.runtime.Module:
    """TVM tells a code generator neither the profile nor where to dump, so this only keeps the TIR."""
    return tvm.get_global_func("runtime.CSourceModuleCreate")(to_json_graph_str(mod), "json", [], [])


tirx.compilation_pipeline.register_tir_pipeline(VulkanBackend.tir_pipeline, _pipeline)
tvm_ffi.register_global_func("target.build.vulkan", _hold, override=True)
