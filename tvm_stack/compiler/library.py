"""One profile's shared library, from the stored graph."""

import importlib
import shutil
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import cast

import msgspec
import tvm
from tvm import relax

from tvm_stack.artifact.entry_points import decoder_entry_points, state_groups
from tvm_stack.artifact.files import file_record
from tvm_stack.artifact.manifest import ALL_REDUCE, Library, Parameter, Quantizer, StepFunctions, VariantLevel
from tvm_stack.artifact.profiles import CpuProfile, Profile
from tvm_stack.backends.base import Backend
from tvm_stack.backends.cpu.assembly import assembled
from tvm_stack.backends.cpu.backend import CpuBackend
from tvm_stack.compiler.launches import decode_launches
from tvm_stack.compiler.passes.draft_head import with_shortlist, without_draft_head
from tvm_stack.compiler.passes.kernel_set import KernelSet
from tvm_stack.compiler.passes.lower import Lowering
from tvm_stack.compiler.pipeline import PassRunner, target_passes, vm_passes
from tvm_stack.compiler.probes import add_probes
from tvm_stack.compiler.readers import with_readers
from tvm_stack.compiler.references import References
from tvm_stack.compiler.step import add_step_functions, bound_values, planned_size
from tvm_stack.compiler.tuned.templates import TunedTemplates
from tvm_stack.compiler.variants import VariantSet
from tvm_stack.kernels.gpu.templates import GpuTemplates


def make_backend(profile: Profile) -> Backend:
    if isinstance(profile, CpuProfile):
        return CpuBackend(profile)
    # Each loads its own toolchain, which a build for the others need not have.
    kind = str(profile.__struct_config__.tag)
    module = importlib.import_module(f"tvm_stack.backends.{kind}.backend")
    return cast(Backend, getattr(module, f"{kind.title()}Backend")(profile))


class LoweredLibrary(ABC):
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
        self._references = References()
        with backend.target:
            planned, self._kernels = self._lower(graph, tuned)
            self._module = self._passes.run(planned, vm_passes())
        self._parameters = self._described_parameters(planned)
        movable = () if isinstance(profile, CpuProfile) else {each.kernel or "" for each in self._parameters}
        self._variants = VariantSet(profile, backend, self._kernels, tuned, level, movable)

    def _described_parameters(self, planned: tvm.IRModule) -> tuple[Parameter, ...]:
        return tuple(self._kernels.parameters)

    @abstractmethod
    def _lower(self, graph: tvm.IRModule, templates: TunedTemplates) -> tuple[tvm.IRModule, KernelSet]:
        """Gives the graph scheduled kernels and planned memory."""

    @abstractmethod
    def _described(self, library: Library) -> Library:
        """Fills in the fields that this kind of model has."""

    def compile(self, folder: Path) -> Library:
        profile, backend = self._profile, self._backend
        module = self._variants.with_slots(self._module)
        executable = relax.build(
            module, backend.target, relax_pipeline=None, tir_pipeline=backend.tir_pipeline
        )
        self._references.add_to(executable.mod, backend.target)
        if isinstance(profile, CpuProfile) and ALL_REDUCE in executable.stats():
            executable.mod.import_module(assembled("all_reduce", backend.requirements.machine))
        add_probes(executable.mod, profile, backend)
        path = folder / "lib" / f"{profile.name}.so"
        path.parent.mkdir(exist_ok=True)
        usage = backend.export(executable, path, self._passes.dump)
        # A process that has loaded a path once keeps that code, so other code must have another name.
        path = path.rename(path.with_stem(f"{profile.name}-{file_record(path).sha256[:12]}"))
        specs = {name: msgspec.json.encode(op).decode() for name, op in self._kernels.specs.items()}
        library = Library(
            profile.name,
            path.relative_to(folder).as_posix(),
            backend.requirements,
            profile.max_step_tokens,
            profile.max_head_rows,
            scratch_bytes=0,
            pools=(),
            parameters=self._parameters,
            kernels=usage,
            kernel_specs=tuple(sorted((specs | dict.fromkeys(self._references.functions, "")).items())),
            runtime=store_runtime(backend, folder),
            variants=self._variants.compile(folder),
        )
        return self._described(library)


class LanguageLibrary(LoweredLibrary):
    def _lower(self, graph: tvm.IRModule, templates: TunedTemplates) -> tuple[tvm.IRModule, KernelSet]:
        profile, backend = self._profile, self._backend
        graph = (with_shortlist if isinstance(profile, CpuProfile) else without_draft_head)(graph)
        self._lowering, self._drafts = Lowering(profile, templates), "draft_head" in graph
        planned = self._passes.run(graph, target_passes(backend, self._lowering, self._references))
        self._planned = planned
        self._scratch_bytes = sum(map(planned_size, bound_values(planned)))
        self._step: StepFunctions | None = None
        if isinstance(backend.templates, GpuTemplates):
            planned, self._step = add_step_functions(planned, backend.templates.gpu)
            bounds = profile.max_step_tokens, profile.max_head_rows
            self._scratch_bytes = sum(buffer.size(*bounds) for buffer in self._step.scratch)
            self._passes.record(planned, "AddStepFunctions")
        return planned, self._lowering.kernels

    def _described_parameters(self, planned: tvm.IRModule) -> tuple[Parameter, ...]:
        return with_readers(planned, self._kernels.parameters, self._kernels.specs)

    def _described(self, library: Library) -> Library:
        quantizers = self._variants.quantizers if isinstance(self._profile, CpuProfile) else {}
        inputs = self._lowering.inputs
        return msgspec.structs.replace(
            library,
            scratch_bytes=self._scratch_bytes,
            pools=tuple(self._lowering.pools),
            state=state_groups(self._lowering.pool_windows, self._lowering.recurrent),
            entry_points=decoder_entry_points(
                lengths="lengths" in inputs,
                media="media" in inputs,
                rotary="rotary" in inputs,
                ends="ends" in inputs,
                cross="cross_ends" in inputs,
                slots=bool(self._lowering.recurrent),
                deterministic=self._lowering.switches_order,
                scratch=bool(self._step),
                draft_head=self._drafts,
            ),
            launches=self._step
            and decode_launches(self._planned, self._profile, self._variants.alternatives),
            step=self._step,
            quantizers=tuple(
                Quantizer(matmul, each.symbol, each.params[-1].array_type().shape[1])
                for matmul, each in quantizers.items()
            ),
        )


def store_runtime(backend: Backend, folder: Path) -> str | None:
    """Libraries for one kind of device share the file, and may be compiled at the same time."""
    if (source := backend.runtime()) is None:
        return None
    name = f"lib/runtime-{backend.requirements.device}-{file_record(source).sha256[:12]}.so"
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        Path(shutil.copy(source, staging)).replace(folder / name)
    return name
