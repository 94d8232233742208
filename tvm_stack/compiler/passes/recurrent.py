"""Recurrent ops read their heads where a projection or a convolution left them, so nothing is sliced out."""

from msgspec.structs import replace

from tvm_stack.compiler.passes.rope import locate_heads
from tvm_stack.ir.calls import as_rows, call_op, shape_of
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.views import view_of
from tvm_stack.ops import Heads, Recurrent


@graph_pass("LocateHeads")
def locate_recurrent_heads(graph: Graph) -> None:
    for var in graph.order:
        if not (match := graph.match_op(var, Recurrent)):
            continue
        op, call, inputs = match
        for index, name in enumerate(op.sources):
            if isinstance(heads := getattr(op, name, None), Heads):
                view = view_of(graph, inputs[index])
                if found := locate_heads(view.source, view.indices.reshape(heads.count, -1)):
                    op, inputs[index] = replace(op, **{name: found}), as_rows(graph.emit, view.source)
        graph.define(var, call_op(replace(call, op=op), inputs, shape_of(var)))
