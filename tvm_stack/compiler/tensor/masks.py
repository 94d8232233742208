"""Folding the tests of positions that always hold, so that a padding mask keeps one row for all queries."""

import numpy as np
from msgspec.structs import replace
from tvm import relax

from tvm_stack.ir.calls import OpCall, dtype_of, shape_of
from tvm_stack.ir.sizes import is_one
from tvm_stack.ir.tensor_graph import TensorGraph, constant
from tvm_stack.ir.views import both_orders
from tvm_stack.ops import BiasAxes, DenseAttention

_NEUTRAL = {("add", "int64"): 0, ("multiply", "int64"): 1, ("logical_and", "bool"): 1}
_AGAINST_ZERO = {"greater_equal": True, "less": False}  # the result for a position


def fold_integers(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    name, args = graph.name(var), graph.args(var)
    if len(args) == 2 and isinstance(var.ty, relax.TensorType) and (key := (name, dtype_of(var))) in _NEUTRAL:
        for x, other in both_orders(args):
            if graph.scalar(_unspread(graph, other)) == _NEUTRAL[key] and dtype_of(x) == dtype_of(var):
                return graph.broadcast(_unspread(graph, x), shape_of(var))
    if name in _AGAINST_ZERO and graph.scalar(args[1]) == 0 and _counts_from_zero(graph, args[0]):
        return graph.broadcast(constant(np.bool_(_AGAINST_ZERO[name])), shape_of(var))
    return None


def fold_choices(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    if not (args := graph.match(var, "where")):
        return None
    condition, *choices = _unspread(graph, args[0]), *args[1:]
    if (known := graph.scalar(condition)) is not None:
        return graph.broadcast(choices[0 if known else 1], shape_of(var))
    if not condition.same_as(args[0]) and all(graph.scalar(x) is not None for x in choices):
        return graph.broadcast(graph.again(var, [condition, *choices]), shape_of(var))
    return None


def narrow_bias(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    """Gives an attention its bias without the axes along which that only repeats."""
    if not (match := graph.match_op(var, DenseAttention)) or not match[0].bias:
        return None
    op, _, (*sources, bias) = match
    narrow = graph.with_rank(_unspread(graph, bias), 4)
    *axes, _ = shape_of(narrow)
    op = replace(op, bias=BiasAxes(*(not is_one(size) for size in axes)))
    return graph.call(
        OpCall(op), [*sources, graph.broadcast(narrow, [*axes, shape_of(bias)[3]])], shape_of(var)
    )


def _unspread(graph: TensorGraph, x: relax.Expr) -> relax.Expr:
    """What `x` is a broadcast of, or else `x`."""
    while args := graph.match(x, "broadcast_to"):
        x = args[0]
    return x


def _counts_from_zero(graph: TensorGraph, x: relax.Expr) -> bool:
    while args := graph.match(x, "reshape"):
        x = args[0]
    if not (args := graph.match(x, "arange")) or dtype_of(x) != "int64":
        return False
    return graph.scalar(args[0]) == 0 and graph.scalar(args[2]) == 1
