"""A matrix for each attention head, as a GroupedLinear in which every token chooses all experts in order."""

from typing import Any

import numpy as np
from tvm import relax

from tvm_stack.ir.calls import OpCall
from tvm_stack.ir.graph import Graph
from tvm_stack.ops import GroupedLinear


def every_head(heads: int, tokens: Any) -> relax.Call:
    """The `chosen` of such an op."""
    return relax.op.broadcast_to(relax.const(np.arange(heads)[None], "int32"), (tokens, heads))


def match_head_linear(graph: Graph, var: relax.Var) -> tuple[GroupedLinear, OpCall, list[relax.Expr]] | None:
    match = graph.match_op(var, GroupedLinear)
    if not match or match[0].shared_input or match[0].linear.bias:
        return None
    args = graph.match(match[2][1], "broadcast_to")
    in_order = args and graph.is_constant(args[0]) and graph.array(args[0]).ravel().tolist()
    return match if in_order == list(range(match[0].experts)) else None
