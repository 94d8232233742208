"""One profile's shared library, from a tensor model's stored graph."""

import msgspec
import tvm

from tvm_stack.artifact.entry_points import TENSOR_ENTRY_POINTS
from tvm_stack.artifact.manifest import Library
from tvm_stack.compiler.library import LoweredLibrary
from tvm_stack.compiler.passes.kernel_set import KernelSet
from tvm_stack.compiler.tensor.buffers import run_buffers
from tvm_stack.compiler.tensor.lower import TensorLowering
from tvm_stack.compiler.tensor.pipeline import target_passes
from tvm_stack.compiler.tuned.templates import TunedTemplates


class TensorLibrary(LoweredLibrary):
    def _lower(self, graph: tvm.IRModule, templates: TunedTemplates) -> tuple[tvm.IRModule, KernelSet]:
        lowering = TensorLowering(templates)
        planned = self._passes.run(graph, target_passes(self._backend, lowering))
        self._buffers = run_buffers(planned)
        return planned, lowering.kernels

    def _described(self, library: Library) -> Library:
        return msgspec.structs.replace(library, entry_points=TENSOR_ENTRY_POINTS, buffers=self._buffers)
