"""One profile's shared library, from a tensor model's stored graph."""

import msgspec
import tvm

from tvm_stack.artifact.entry_points import PACKED, PACKING_ENTRY_POINTS
from tvm_stack.artifact.manifest import Library
from tvm_stack.artifact.profiles import CpuProfile
from tvm_stack.compiler.library import LoweredLibrary
from tvm_stack.compiler.passes.kernel_set import KernelSet
from tvm_stack.compiler.tensor.buffers import run_buffers
from tvm_stack.compiler.tensor.lower import TensorLowering
from tvm_stack.compiler.tensor.pipeline import cpu_passes, target_passes
from tvm_stack.compiler.tuned.templates import TunedTemplates


class PlainLibrary(LoweredLibrary):
    """Has a kernel for each op of the stored graph, so that a trace shows every matmul as a Linear."""

    def _lower(self, graph: tvm.IRModule, templates: TunedTemplates) -> tuple[tvm.IRModule, KernelSet]:
        lowering = TensorLowering(templates)
        planned = self._passes.run(graph, target_passes(self._backend, lowering))
        self._buffers = {name: run_buffers(planned[name]) for name in PACKING_ENTRY_POINTS if name in planned}
        return planned, lowering.kernels

    def _described(self, library: Library) -> Library:
        return msgspec.structs.replace(
            library,
            entry_points={name: PACKING_ENTRY_POINTS[name] for name in self._buffers},
            buffers=self._buffers["main"],
            packed_buffers=self._buffers.get(PACKED, ()),
        )


class TensorLibrary(PlainLibrary):
    def _lower(self, graph: tvm.IRModule, templates: TunedTemplates) -> tuple[tvm.IRModule, KernelSet]:
        passes = cpu_passes(self._profile) if isinstance(self._profile, CpuProfile) else []
        return super()._lower(self._passes.run(graph, passes), templates)
