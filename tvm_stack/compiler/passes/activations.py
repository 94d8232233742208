"""Matmuls' activations in the type that a target wants: int8 or 16-bit floats."""

from collections.abc import Callable

import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.compiler.calls import OpCall, call_op, shape_of
from tvm_stack.compiler.graph import Graph, graph_pass
from tvm_stack.kernels.ops import Attention, Linear, Matrix, Narrow, Norm, Quantize


@graph_pass("QuantizeActivations")
def quantize_activations(graph: Graph) -> None:
    """The result's width is the target's own matter; lowering takes it from the kernel."""
    quantized: dict[relax.Var, relax.Var] = {}
    for var in graph.order:
        match = graph.match_op(var, Linear)
        if match and match[0].matrix.format.quantized:
            op, call, (x, *extras) = match
            if x not in quantized:
                quantized[x] = graph.emit(
                    call_op(OpCall(Quantize(op.matrix.columns)), [x], shape_of(x), "int8")
                )
            call = replace(call, op=replace(op, quantized_input=True))
            graph.define(var, call_op(call, [quantized[x], *extras], shape_of(var)))


@graph_pass("FuseNormQuantize")
def fuse_norm_quantize(graph: Graph) -> None:
    for var in graph.order:
        if (match := graph.match_op(var, Quantize)) and (norm := graph.match_op(match[2][0], Norm)):
            op, _, inputs = norm
            graph.define(var, call_op(OpCall(replace(op, quantize=True)), inputs, shape_of(var), "int8"))


def narrow_activations(wanted: Callable[[Matrix], str]) -> tvm.transform.Pass:
    """`wanted` gives the type that a matrix's kernels take. Where it can, the op before writes that type."""

    @graph_pass("NarrowActivations")
    def edit(graph: Graph) -> None:
        narrowed: dict[tuple[relax.Var, str], relax.Var] = {}
        for var in graph.order:
            match = graph.match_op(var, Linear)
            if not match or (dtype := wanted(match[0].matrix)) == "float32":
                continue
            op, call, (x, *extras) = match
            if (x, dtype) not in narrowed:
                narrowed[x, dtype] = graph.emit(
                    call_op(*_narrowing(graph, x, var, dtype), shape_of(x), dtype)
                )
            call = replace(call, op=replace(op, x_dtype=dtype))
            graph.define(var, call_op(call, [narrowed[x, dtype], *extras], shape_of(var)))

    return edit


def _narrowing(graph: Graph, x: relax.Var, user: relax.Var, dtype: str) -> tuple[OpCall, list[relax.Expr]]:
    match = graph.match_op(x, Norm) or graph.match_op(x, Linear) or graph.match_op(x, Attention)
    if match and graph.only_feeds([x], user) and graph.operands(user).count(x) == 1:
        op, call, inputs = match
        return replace(call, op=replace(op, out_dtype=dtype)), inputs
    return OpCall(Narrow(shape_of(x)[1], dtype)), [x]
