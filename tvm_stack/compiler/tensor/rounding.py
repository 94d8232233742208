"""Attention on a matrix unit, for models whose format has already given up f32's accuracy."""

from collections.abc import Callable

import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.ir.calls import call_op, shape_of
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ops import DenseAttention, Linear


def round_attention(wanted: Callable[[DenseAttention], str]) -> tvm.transform.Pass:
    """`wanted` gives the type that the target's quickest kernel multiplies."""

    @graph_pass("RoundAttention")
    def edit(graph: Graph) -> None:
        for var in graph.order:
            if (match := graph.match_op(var, DenseAttention)) and _is_coarse(graph, match[2][:3]):
                op, call, inputs = match
                call = replace(call, op=replace(op, operand_dtype=wanted(op)))
                graph.define(var, call_op(call, inputs, shape_of(var)))

    return edit


def _is_coarse(graph: Graph, sources: list[relax.Expr]) -> bool:
    """Whether matmuls make them, and none of the nearest is at f32. A build may keep a few that wide."""
    earlier = graph.ancestors(relax.Tuple(sources), stop=lambda var: bool(graph.match_op(var, Linear)))
    formats = {match[0].matrix.format.name for var in earlier if (match := graph.match_op(var, Linear))}
    return bool(formats) and "f32" not in formats
