"""One profile's shared library, from the stored graph."""

import importlib
import shutil
import tempfile
from pathlib import Path
from typing import cast

import msgspec
import tvm
from tvm import relax

from tvm_stack.artifact.files import file_record
from tvm_stack.artifact.manifest import KernelUsage, Library, StepFunctions, VariantLevel
from tvm_stack.backends.base import Backend
from tvm_stack.backends.cpu import CpuBackend
from tvm_stack.compiler.launches import decode_launches
from tvm_stack.compiler.passes.lower import Lowering
from tvm_stack.compiler.pipeline import PassRunner, target_passes, vm_passes
from tvm_stack.compiler.probes import add_probes
from tvm_stack.compiler.references import References
from tvm_stack.compiler.step import add_step_functions, bound_values, planned_size
from tvm_stack.compiler.variants import VariantSet
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.profiles import CpuProfile, Profile
from tvm_stack.tuning.templates import TunedTemplates


def make_backend(profile: Profile) -> Backend:
    if isinstance(profile, CpuProfile):
        return CpuBackend(profile)
    # Each loads its own toolchain, which a build for the others need not have.
    kind = str(profile.__struct_config__.tag)
    module = importlib.import_module(f"tvm_stack.backends.{kind}")
    return cast(Backend, getattr(module, f"{kind.title()}Backend")(profile))


class LoweredLibrary:
    """Lowering runs Python passes. `compile` is all native code, so several can run on threads."""

    def __init__(
        self,
        graph: tvm.IRModule,
        profile: Profile,
        backend: Backend,
        dump: Path | None,
        tuned: TunedTemplates,
        level: VariantLevel,
    ) -> None:
        self._profile, self._backend = profile, backend
        self._passes = PassRunner(dump and dump / profile.name)
        self._lowering = Lowering(profile, tuned.templates)
        self._references = References()
        with backend.target:
            planned = self._passes.run(graph, target_passes(backend, self._lowering, self._references))
            self._launches = None if isinstance(profile, CpuProfile) else decode_launches(planned, profile)
            self._scratch_bytes = sum(map(planned_size, bound_values(planned)))
            self._step: StepFunctions | None = None
            if isinstance(backend.templates, GpuTemplates):
                planned, self._step = add_step_functions(planned, backend.templates.gpu)
                bounds = profile.max_step_tokens, profile.max_head_rows
                self._scratch_bytes = sum(buffer.size(*bounds) for buffer in self._step.scratch)
                self._passes.record(planned, "AddStepFunctions")
            self._module = self._passes.run(planned, vm_passes())
        self._variants = VariantSet(profile, backend, self._lowering.kernels, tuned, level)

    def compile(self, folder: Path) -> Library:
        profile, backend = self._profile, self._backend
        module = self._variants.with_slots(self._module)
        executable = relax.build(
            module, backend.target, relax_pipeline=None, tir_pipeline=backend.tir_pipeline
        )
        self._references.add_to(executable.mod, backend.target)
        specs = {name: msgspec.json.encode(op).decode() for name, op in self._lowering.kernels.specs.items()}
        file, kernels = export_library(executable, profile, backend, folder, self._passes.dump)
        return Library(
            profile.name,
            file,
            backend.requirements,
            profile.max_step_tokens,
            profile.max_head_rows,
            self._scratch_bytes,
            tuple(self._lowering.pools),
            tuple(self._lowering.parameters),
            kernels,
            launches=self._launches,
            step=self._step,
            kernel_specs=tuple(sorted((specs | dict.fromkeys(self._references.functions, "")).items())),
            runtime=store_runtime(backend, folder),
            switches_order=self._lowering.switches_order,
            pool_windows=tuple(self._lowering.pool_windows),
            variants=self._variants.compile(folder),
        )


def export_library(
    executable: tvm.runtime.Executable, profile: Profile, backend: Backend, folder: Path, dump: Path | None
) -> tuple[str, tuple[KernelUsage, ...]]:
    """The file's name within the artifact, and what its kernels use."""
    add_probes(executable.mod, profile, backend)
    path = folder / "lib" / f"{profile.name}.so"
    path.parent.mkdir(exist_ok=True)
    kernels = backend.export(executable, path, dump)
    # A process that has loaded a path once keeps that code, so other code must have another name.
    path = path.rename(path.with_stem(f"{profile.name}-{file_record(path).sha256[:12]}"))
    return path.relative_to(folder).as_posix(), kernels


def store_runtime(backend: Backend, folder: Path) -> str | None:
    """Libraries for one kind of device share the file, and may be compiled at the same time."""
    if (source := backend.runtime()) is None:
        return None
    name = f"lib/runtime-{backend.requirements.device}-{file_record(source).sha256[:12]}.so"
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        Path(shutil.copy(source, staging)).replace(folder / name)
    return name
