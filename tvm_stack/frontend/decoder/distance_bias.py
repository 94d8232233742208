"""A learned bias of attention's scores by the distance of a key, as T5's, read off the tensor that holds it.

That tensor must be a table's rows, one column for each head. Which row a pair of tokens gets is not read but
run, for queries throughout the context.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from tvm_stack.frontend.decoder.evaluation import Evaluation, VariesError
from tvm_stack.frontend.decoder.interfaces import AttentionCall
from tvm_stack.frontend.decoder.masks import CAUSAL, edge_queries
from tvm_stack.frontend.decoder.token_axis import COPIES, fill_value, op_name, token_axes

_MOVES = {*COPIES, "permute", "transpose", "unsqueeze", "squeeze"}
_ELEMENTWISE = {*COPIES, "where", "min", "max", "zeros_like", "ones_like", "full_like"}  # beside torch's tag
_IRREGULAR = "its position bias is not a stored number for each head and distance"


def read_distance_biases(program: Any, calls: list[AttentionCall], context: int) -> None:
    """Gives each biased call its buckets, and its op the table in place of the bias."""
    read = functools.cache(lambda bias: _table_and_buckets(bias, program, context))
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.tvm_stack.attention.default):
        bias, index = node.args[3], node.args[5]
        if (call := calls[index]).biased:
            node.update_arg(3, None)
            if fill_value(bias) is not None:  # a softmax ignores it
                continue
            if not call.cross and (found := read(bias)) and found[0].meta["val"].shape[1] == call.heads:
                node.update_arg(3, found[0])
                calls[index] = replace(call, buckets=found[1])
            else:
                calls[index] = replace(call, problems=(*call.problems, _IRREGULAR))


def _table_and_buckets(bias: fx.Node, program: Any, context: int) -> tuple[fx.Node, tuple[int, ...]] | None:
    """The parameter [rows, heads], and its row for each distance. The last serves all greater ones."""
    moves, lookup = list[fx.Node](), bias
    while op_name(lookup) in _MOVES:
        moves, lookup = [lookup, *moves], lookup.args[0]
    if op_name(lookup) != "embedding" or token_axes(lookup.meta["val"]) != [0, 1]:
        return None
    table, indices = lookup.args[:2]
    moved = numbered = torch.arange(3 * 3 * 2, dtype=torch.float32).view(3, 3, 2)
    for move in moves:
        moved = move.target(moved, *move.args[1:], **move.kwargs)
    stored = table.name in program.graph_signature.inputs_to_parameters
    if not stored or not torch.equal(moved, numbered.permute(2, 0, 1)[None]):
        return None
    buckets = torch.empty(0)
    for length in (context, 3):
        queries = torch.tensor(edge_queries(CAUSAL, length))
        try:
            rows = _rows_at(indices, Evaluation(program, length), queries)
        except VariesError:
            return None
        buckets = buckets if len(buckets) else rows[-1].flip(0)
        distances = queries[:, None] - torch.arange(length)
        if not ((rows == buckets[distances.clamp(min=0)]) | (distances < 0)).all():
            return None
    changes = (buckets != buckets[-1]).nonzero()
    return table, tuple(buckets[: int(changes.max()) + 2 if len(changes) else 1].tolist())


def _rows_at(square: fx.Node, evaluation: Evaluation, queries: torch.Tensor) -> torch.Tensor:
    """Those rows of a [tokens, tokens] value, which could be too large to make whole."""

    @functools.cache
    def part(node: fx.Node) -> Any:
        traced = node.meta["val"]
        if len(axes := token_axes(traced) if torch.is_tensor(traced) else []) < 2:
            value = evaluation.value(node)
            return value.index_select(-2, queries) if axes and axes[0] == traced.dim() - 2 else value
        if op_name(node) not in _ELEMENTWISE and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            raise VariesError(node.name)
        args, options = fx.map_arg((node.args, node.kwargs), part)
        return node.target(*args, **options)

    return part(square)
