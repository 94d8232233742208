"""Our ops become calls of a target's kernels: main(*inputs, weights, deterministic) -> outputs."""

import tvm
from tvm import tirx

from tvm_stack.artifact.entry_points import PACKING_ENTRY_POINTS
from tvm_stack.compiler.passes.kernel_set import KernelSet
from tvm_stack.compiler.tuned.templates import TunedTemplates
from tvm_stack.ir.graph import Graph
from tvm_stack.ops import DETERMINISTIC


class TensorLowering:
    """Once its pass has run, `kernels.parameters` says what the runtime must supply."""

    def __init__(self, templates: TunedTemplates) -> None:
        self.kernels = KernelSet(templates)

    def as_pass(self) -> tvm.transform.Pass:
        return tvm.transform.module_pass(lambda mod, _: self._run(mod), opt_level=0, name="LowerOps")

    def _run(self, mod: tvm.IRModule) -> tvm.IRModule:
        kernels = self.kernels
        kernels.add_parameters(mod)
        for name in (name for name in PACKING_ENTRY_POINTS if name in mod):
            graph = Graph(mod[name])
            weights, deterministic = kernels.weights_parameter(), tirx.Var(DETERMINISTIC, "int64")
            kernels.lower_calls(graph, weights, deterministic)
            function = graph.function([*graph.params, weights, deterministic])
            attributes = {"global_symbol": name, "num_input": len(graph.params)}
            kernels.builder.add_func(function.with_attr(attributes), name)
        return kernels.builder.get()
