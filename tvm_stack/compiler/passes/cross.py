"""Cutting from a step what an encoder-decoder computes once for each source.

Until here a cross-attention takes Q, K and V, as if the source's rows were the step's tokens.

cross(rows, positions) writes their keys and values, and gives nothing of use
layers takes `cross_ends` in place of the rows
"""

from tvm import relax

from tvm_stack.artifact.entry_points import CROSS
from tvm_stack.ir.calls import OpCall, call_op, shape_of
from tvm_stack.ir.graph import Graph
from tvm_stack.ops import Attention


def split_cross(graph: Graph) -> dict[str, relax.Function]:
    """Gives that function by its name, if there is one, and leaves the graph with the rest."""
    writes = []
    for var in graph.order:
        if (match := graph.match_op(var, Attention)) and match[0].cross:
            op, call, (q, *sides) = match
            write = OpCall(op.for_writing, layer=call.layer)
            writes.append(graph.emit(call_op(write, sides, (shape_of(var)[0], 1))))
            graph.define(var, call_op(call, [q], shape_of(var)))
    if not writes:
        return {}
    positions, rows = graph.params[1], graph.params[-1]
    graph.params[-1], graph.order = relax.Var("cross_ends", positions.ty), graph.ancestors(graph.result)
    return {CROSS: relax.utils.copy_with_new_vars(graph.function([rows, positions], relax.Tuple(writes)))}
