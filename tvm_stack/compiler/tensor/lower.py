"""Our ops become calls of a target's kernels: main(*inputs, weights, deterministic) -> outputs."""

import tvm
from tvm import tirx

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
        kernels, graph = self.kernels, Graph(mod["main"])
        kernels.add_parameters(mod)
        weights, deterministic = kernels.weights_parameter(), tirx.Var(DETERMINISTIC, "int64")
        kernels.lower_calls(graph, weights, deterministic)
        main = graph.function([*graph.params, weights, deterministic])
        kernels.builder.add_func(
            main.with_attr({"global_symbol": "main", "num_input": len(graph.params)}), "main"
        )
        return kernels.builder.get()
