"""Keeping a quantized source's values where its groups are not runs of a matrix's columns.

Act-order GPTQ scatters each group over the columns, and so does a model that reorders a GGUF tensor's. Such a
matrix is stored with its columns in the groups' order, and its input is gathered into that order.
"""

import numpy as np
import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.compiler.passes.activations import changed
from tvm_stack.ir.calls import OpCall, call_op, parse_call, shape_of
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.views import view_of
from tvm_stack.ops import Embed, GroupedLinear, Linear
from tvm_stack.quant.interpreter import Array
from tvm_stack.quant.passthrough import KeptValues


def regroup(kept: KeptValues) -> tvm.transform.Pass:
    """A pass for the graph as it is imported, where each matrix is one tensor of the source."""

    @graph_pass("Regroup")
    def edit(graph: Graph) -> None:
        calls = {var: parsed for var in graph.order if (parsed := parse_call(graph.value(var)))}
        tables = {call.weight for call, _ in calls.values() if isinstance(call.op, Embed)}
        gathered: dict[tuple[relax.Expr, bytes, bytes], relax.Var] = {}  # so that Q, K and V still fuse
        for var, (call, inputs) in calls.items():
            op = call.op
            if not isinstance(op, Embed | Linear | GroupedLinear) or not call.weight:
                continue
            weight, orders = kept.arranged(call.weight, may_regroup=call.weight not in tables)
            if weight == call.weight:
                continue
            if orders is not None and isinstance(op, GroupedLinear):
                inputs[0], op = (
                    _for_each_choice(graph, op, inputs[0], inputs[1], orders),
                    replace(op, shared_input=False),
                )
            elif orders is not None:
                view = view_of(graph, inputs[0])
                if (key := (view.source, view.indices.tobytes(), orders.tobytes())) not in gathered:
                    order = relax.const(orders[0], "int32")
                    gathered[key] = graph.emit(relax.op.take(inputs[0], order, axis=1, mode="clip"))
                inputs[0] = gathered[key]
            matrix = replace(
                (op.linear if isinstance(op, GroupedLinear) else op).matrix, format=weight.format
            )
            graph.define(var, call_op(OpCall(changed(op, matrix=matrix), weight), inputs, shape_of(var)))

    return edit


def _for_each_choice(
    graph: Graph, op: GroupedLinear, x: relax.Expr, chosen: relax.Expr, orders: Array
) -> relax.Var:
    """[tokens, k * columns]: each choice's input in its own expert's order."""
    tokens, columns = shape_of(x)[0], orders.shape[1]
    places = graph.emit(relax.op.take(relax.const(orders, "int32"), chosen, axis=0, mode="clip"))
    if not op.shared_input:
        places = graph.emit(relax.op.add(places, relax.const(np.arange(op.k)[:, None] * columns, "int32")))
    places = graph.emit(relax.op.reshape(places, (tokens, op.k * columns)))
    return graph.emit(relax.op.gather_elements(x, places, axis=1))
