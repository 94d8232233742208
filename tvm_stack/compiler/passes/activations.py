"""Matmuls' activations in the type that a target wants: int8 or 16-bit floats."""

from collections.abc import Callable
from typing import Any

import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.ir.calls import OpCall, call_op, dtype_of, shape_of
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ops import Attention, GroupedLinear, Linear, Matrix, Narrow, Norm, Quantize


def match_matmul(graph: Graph, var: relax.Expr) -> tuple[Any, OpCall, list[relax.Expr]] | None:
    return graph.match_op(var, Linear) or graph.match_op(var, GroupedLinear)


def changed(op: Any, **fields: Any) -> Any:
    """A GroupedLinear keeps those fields in its `linear`."""
    if isinstance(op, GroupedLinear):
        return replace(op, linear=replace(op.linear, **fields))
    return replace(op, **fields)


@graph_pass("QuantizeActivations")
def quantize_activations(graph: Graph) -> None:
    """The result's width is the target's own matter; lowering takes it from the kernel."""
    quantized: dict[tuple[relax.Var, Quantize], relax.Var] = {}
    for var in graph.order:
        match = match_matmul(graph, var)
        if match and match[0].matrix.format.integer:
            op, call, (x, *extras) = match
            step = Quantize(op.matrix.columns, op.inputs if isinstance(op, GroupedLinear) else 1)
            if (x, step) not in quantized:
                quantized[x, step] = graph.emit(call_op(OpCall(step), [x], shape_of(x), "int8"))
            call = replace(call, op=changed(op, quantized_input=True))
            graph.define(var, call_op(call, [quantized[x, step], *extras], shape_of(var)))


@graph_pass("FuseNormQuantize")
def fuse_norm_quantize(graph: Graph) -> None:
    for var in graph.order:
        match = graph.match_op(var, Quantize)
        if match and match[0].parts == 1 and (norm := graph.match_op(match[2][0], Norm)):
            op, _, inputs = norm
            graph.define(var, call_op(OpCall(replace(op, quantize=True)), inputs, shape_of(var), "int8"))


def narrow_activations(wanted: Callable[[Matrix], str]) -> tvm.transform.Pass:
    """`wanted` gives the type that a matrix's kernels take. Where it can, the op before writes that type."""

    @graph_pass("NarrowActivations")
    def edit(graph: Graph) -> None:
        narrowed: dict[tuple[relax.Var, str], relax.Var] = {}
        for var in graph.order:
            match = match_matmul(graph, var)
            if not match or (dtype := wanted(match[0].matrix)) == "float32":
                continue
            op, call, (x, *extras) = match
            if (x, dtype) not in narrowed:
                narrowed[x, dtype] = graph.emit(
                    call_op(*_narrowing(graph, x, var, dtype), shape_of(x), dtype)
                )
            call = replace(call, op=changed(op, x_dtype=dtype))
            graph.define(var, call_op(call, [narrowed[x, dtype], *extras], shape_of(var)))

    return edit


def allow_rounding(rounds_to: Callable[[Matrix], str]) -> tvm.transform.Pass:
    """Notes in each matmul with a narrowed input the type that `rounds_to` gives for its matrix."""

    @graph_pass("AllowRounding")
    def edit(graph: Graph) -> None:
        for var in graph.order:
            if (match := match_matmul(graph, var)) and (kind := rounds_to(match[0].matrix)):
                op, call, inputs = match
                if (op.linear if isinstance(op, GroupedLinear) else op).x_dtype != "float32":
                    call = replace(call, op=changed(op, rounds_to=kind))
                    graph.define(var, call_op(call, inputs, shape_of(var), dtype_of(var)))

    return edit


def _narrowing(graph: Graph, x: relax.Var, user: relax.Var, dtype: str) -> tuple[OpCall, list[relax.Expr]]:
    match = graph.match_op(x, Norm) or match_matmul(graph, x) or graph.match_op(x, Attention)
    if match and graph.only_feeds([x], user) and graph.operands(user).count(x) == 1:
        op, call, inputs = match
        return replace(call, op=changed(op, out_dtype=dtype)), inputs
    return OpCall(Narrow(shape_of(x)[1], dtype)), [x]
