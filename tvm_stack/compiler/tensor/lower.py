"""Our ops become calls of a target's kernels: main(*inputs, weights, deterministic) -> outputs."""

import tvm
from tvm import relax, tirx

from tvm_stack.compiler.calls import OpCall
from tvm_stack.compiler.graph import Graph
from tvm_stack.compiler.passes.kernel_set import KernelSet
from tvm_stack.kernels.dense_ops import DenseOp
from tvm_stack.kernels.dense_templates import dense_templates
from tvm_stack.kernels.ops import DETERMINISTIC
from tvm_stack.kernels.templates import Templates


class TensorLowering:
    """Once its pass has run, `kernels.parameters` says what the runtime must supply."""

    def __init__(self, templates: Templates, tuned: Templates) -> None:
        self._templates, self.kernels = templates, KernelSet(tuned)

    def as_pass(self) -> tvm.transform.Pass:
        return tvm.transform.module_pass(lambda mod, _: self._run(mod), opt_level=0, name="LowerOps")

    def _run(self, mod: tvm.IRModule) -> tvm.IRModule:
        kernels, graph = self.kernels, Graph(mod["main"])
        kernels.add_parameters(mod)
        weights, deterministic = kernels.weights_parameter(), tirx.Var(DETERMINISTIC, "int64")

        def dense(var: relax.Var, call: OpCall, inputs: list[relax.Expr], _: object) -> relax.Expr | None:
            if not isinstance(call.op, DenseOp):
                return None
            kernel, _ = kernels.kernel(call.op, templates=dense_templates(self._templates))
            return relax.call_tir(kernel, inputs, var.ty)

        kernels.lower_calls(graph, weights, deterministic, dense)
        main = graph.function([*graph.params, weights, deterministic])
        kernels.builder.add_func(
            main.with_attr({"global_symbol": "main", "num_input": len(graph.params)}), "main"
        )
        return kernels.builder.get()
