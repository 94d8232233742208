"""One profile's shared library, from a tensor model's stored graph."""

from pathlib import Path

import msgspec
import tvm
from tvm import relax

from tvm_stack.artifact.manifest import Library, VariantLevel
from tvm_stack.backends.base import Backend
from tvm_stack.compiler.library import export_library, store_runtime
from tvm_stack.compiler.pipeline import PassRunner, vm_passes
from tvm_stack.compiler.tensor.buffers import run_buffers
from tvm_stack.compiler.tensor.lower import TensorLowering
from tvm_stack.compiler.tensor.pipeline import target_passes
from tvm_stack.compiler.variants import VariantSet
from tvm_stack.profiles import Profile
from tvm_stack.tuning.templates import TunedTemplates


class TensorLibrary:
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
        self._lowering = TensorLowering(backend.templates, tuned.templates)
        with backend.target:
            planned = self._passes.run(graph, target_passes(backend, self._lowering))
            self._module = self._passes.run(planned, vm_passes())
        self._buffers = run_buffers(planned)
        self._variants = VariantSet(profile, backend, self._lowering.kernels, tuned, level)

    def compile(self, folder: Path) -> Library:
        profile, backend = self._profile, self._backend
        module = self._variants.with_slots(self._module)
        executable = relax.build(
            module, backend.target, relax_pipeline=None, tir_pipeline=backend.tir_pipeline
        )
        specs = {name: msgspec.json.encode(op).decode() for name, op in self._lowering.kernels.specs.items()}
        file, kernels = export_library(executable, profile, backend, folder, self._passes.dump)
        return Library(
            profile.name,
            file,
            backend.requirements,
            profile.max_step_tokens,
            profile.max_head_rows,
            scratch_bytes=0,  # it depends on each run's shapes
            pools=(),
            parameters=tuple(self._lowering.kernels.parameters),
            kernels=kernels,
            kernel_specs=tuple(sorted(specs.items())),
            runtime=store_runtime(backend, folder),
            switches_order=True,
            variants=self._variants.compile(folder),
            buffers=self._buffers,
        )
