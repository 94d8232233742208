"""RMSNorm and LayerNorm, which models spell out in arithmetic, as one op."""

from msgspec.structs import replace
from tvm import relax

from tvm_stack.ir.calls import OpCall, call_op, shape_of, token_axis, token_shape, tokens_first
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.spelled_norms import match_norm
from tvm_stack.ir.views import both_orders, view_of
from tvm_stack.ops import Norm


@graph_pass("FuseNorm")
def fuse_norm(graph: Graph) -> None:
    for var in graph.order:
        if (found := match_norm(graph, var)) and token_axis(found[1]) is not None:
            _fuse(graph, var, *found)
        elif (name := graph.name(var)) in ("multiply", "add"):
            for x, other in both_orders(graph.match(var, name)):
                if token_axis(x) is not None and _fuse_affine(graph, var, x, other, is_bias=name == "add"):
                    break


def _fuse(graph: Graph, var: relax.Var, op: Norm, x: relax.Var) -> None:
    axis, rank = token_axis(x), x.ty.ndim
    assert axis is not None
    order = [axis, *(other for other in range(rank) if other != axis)]
    first = graph.emit(relax.op.permute_dims(x, order))
    rows = graph.emit(relax.op.reshape(first, (-1, op.width)))
    result = graph.emit(call_op(OpCall(op), [rows], shape_of(rows)))
    if tokens_first(x):
        graph.define_reshaped(var, result)
    else:
        back = [order.index(other) for other in range(rank)]
        graph.define(var, relax.op.permute_dims(graph.emit(relax.op.reshape(result, first.ty.shape)), back))


def _fuse_affine(graph: Graph, var: relax.Var, x: relax.Var, vector: relax.Expr, is_bias: bool) -> bool:
    """Moves the vector of `norm * weight`, or of `norm * weight + bias`, into the norm."""
    view = view_of(graph, x)
    match = graph.match_op(view.source, Norm)
    if not match or not view.whole or not graph.only_feeds(view.chain, var):
        return False
    op, _, inputs = match
    if op.weight != is_bias or op.bias or token_axis(vector) is not None:
        return False
    if shape_of(vector) != [op.width] or token_shape(x)[-1] != op.width or token_axis(x) == x.ty.ndim - 1:
        return False
    call = OpCall(replace(op, weight=True, bias=is_bias))
    graph.define(view.source, call_op(call, [*inputs, vector], shape_of(view.source)))
    graph.define_reshaped(var, x)
    return True
