"""Finding RMSNorm and LayerNorm where a model spells them out in arithmetic."""

from tvm import relax

from tvm_stack.ir.calls import dtype_of, shape_of
from tvm_stack.ir.graph import Graph
from tvm_stack.ir.views import both_orders
from tvm_stack.ops import Norm


def match_norm(graph: Graph, var: relax.Var) -> tuple[Norm, relax.Expr] | None:
    """The op and its input, if `var` is x / sqrt(mean(x * x) + epsilon) over the last axis.

    Where x is y - mean(y), the norm is centered and its input is y.
    """
    quotient = graph.match(var, "divide")
    forms = [(quotient[0], graph.match(quotient[1], "sqrt"))] if quotient else []
    forms += [(x, _inverse_root(graph, factor)) for x, factor in both_orders(graph.match(var, "multiply"))]
    for x, root in forms:
        for mean, epsilon in both_orders(root and graph.match(root[0], "add")):
            squares, value = _averaged(graph, mean), graph.scalar(epsilon)
            if squares is None or value is None or dtype_of(x) != "float32" or x.ty.ndim != var.ty.ndim:
                continue
            factors = graph.match(squares, "multiply") or graph.match(squares, "square")
            if not factors or not isinstance(width := shape_of(x)[-1], int) or not width:
                continue
            # A model may subtract the mean anew for each use.
            y = _centered(graph, x)
            if y is not None and all(y.same_as(_centered(graph, factor)) for factor in factors):
                return Norm(width, value, centered=True), y
            if all(factor.same_as(x) for factor in factors):
                return Norm(width, value), x
    return None


def _centered(graph: Graph, x: relax.Expr) -> relax.Expr | None:
    """Gives y, if x is y - mean(y)."""
    args = graph.match(x, "subtract")
    return args[0] if args and args[0].same_as(_averaged(graph, args[1])) else None


def _averaged(graph: Graph, x: relax.Expr) -> relax.Expr | None:
    """Gives y, if x is the mean of y over the last axis alone, and keeps that axis."""
    if not (args := graph.match(x, "mean")) or not (attrs := graph.attrs(x)).keepdims or attrs.axis is None:
        return None
    return args[0] if [int(axis) % x.ty.ndim for axis in attrs.axis] == [x.ty.ndim - 1] else None


def _inverse_root(graph: Graph, x: relax.Expr) -> list[relax.Expr] | None:
    """A list that starts with y, if x is 1 / sqrt(y)."""
    if (quotient := graph.match(x, "divide")) and graph.scalar(quotient[0]) == 1:
        return graph.match(quotient[1], "sqrt")
    if (power := graph.match(x, "power")) and graph.scalar(power[1]) == -0.5:
        return power
    return graph.match(x, "rsqrt")
