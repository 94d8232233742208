"""Our ops become calls of a target's kernels: main(*inputs, weights, deterministic) -> outputs."""

import tvm
from tvm import relax, tirx

from tvm_stack.compiler.calls import parse_call, shape_of
from tvm_stack.compiler.graph import Graph
from tvm_stack.compiler.passes.kernel_set import KernelSet, call_kernel
from tvm_stack.kernels.dense_ops import DenseOp
from tvm_stack.kernels.dense_templates import dense_templates
from tvm_stack.kernels.ops import DETERMINISTIC, Load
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
        retyped: dict[relax.Var, relax.Var] = {}
        for var in graph.order:
            if not (parsed := parse_call(graph.value(var))):
                continue
            call, inputs = (
                parsed[0],
                [retyped.get(x, x) if isinstance(x, relax.Var) else x for x in parsed[1]],
            )
            arrays = kernels.weight_arrays(graph, weights, call)
            if isinstance(call.op, Load):
                value = arrays[0]
            elif isinstance(call.op, DenseOp):
                kernel, _ = kernels.kernel(call.op, templates=dense_templates(self._templates))
                value = relax.call_tir(kernel, inputs, var.ty)
            else:
                args = [inputs[0], *arrays, *inputs[1:]]
                value = call_kernel(graph, kernels.kernel(call.op), args, shape_of(var)[0], deterministic)
            if var.ty.dtype.dtype == "float32":
                graph.define(var, value)
            else:  # quantized or narrowed activations, which only our ops read
                retyped[var] = graph.emit(value)
        main = graph.function([*graph.params, weights, deterministic])
        kernels.builder.add_func(
            main.with_attr({"global_symbol": "main", "num_input": len(graph.params)}), "main"
        )
        return kernels.builder.get()
