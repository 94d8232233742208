"""Attention in 16 bits, for models whose format has already given up f32's accuracy."""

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
            if not (match := graph.match_op(var, DenseAttention)):
                continue
            op, call, inputs = match
            if _is_coarse(graph, inputs[:3], dtype := wanted(op)):
                call = replace(call, op=replace(op, operand_dtype=dtype))
                graph.define(var, call_op(call, inputs, shape_of(var)))

    return edit


def _is_coarse(graph: Graph, sources: list[relax.Expr], dtype: str) -> bool:
    """Whether matmuls make them, and none of the nearest is at f32. A build may keep a few that wide.

    For integers, those must be on integers too: 16-bit floats hold a small element better beside a large one.
    """
    earlier = graph.ancestors(relax.Tuple(sources), stop=lambda var: bool(graph.match_op(var, Linear)))
    formats = {match[0].matrix.format for var in earlier if (match := graph.match_op(var, Linear))}
    return bool(formats) and all(each.integer if dtype == "int16" else each.name != "f32" for each in formats)
