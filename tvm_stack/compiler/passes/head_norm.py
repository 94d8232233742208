"""The RMSNorm of each Q, K or V head, and the slices and copies around it, fused into attention's page write.

As with RoPE, indices are compared. A norm of anything but exactly one head stays in the graph.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from tvm import relax

from tvm_stack.compiler.passes.folding import split_offset, writes_own_pages
from tvm_stack.compiler.passes.rope import locate_heads
from tvm_stack.ir.calls import as_rows, call_op, shape_of
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.views import view_of
from tvm_stack.ops import Attention, HeadNorm, Heads, Norm


@dataclass(frozen=True)
class _Input:
    source: relax.Expr
    heads: Heads
    norm: HeadNorm | None = None
    weights: tuple[relax.Expr, ...] = ()


@graph_pass("FuseHeadNorm")
def fuse_head_norm(graph: Graph) -> None:
    for var in graph.order:
        if not (match := graph.match_op(var, Attention)) or not writes_own_pages(match[0]):
            continue
        op, call, inputs = match
        q, k = (
            _before_norm(graph, x, heads, op.head_dim) or _Input(x, heads)
            for x, heads in zip(inputs, (op.q, op.k), strict=False)
        )
        op = replace(op, q=q.heads, k=k.heads, q_norm=q.norm, k_norm=k.norm)
        inputs = [q.source, k.source, *inputs[2:], *q.weights, *k.weights]
        if op.v and (v := _before_norm(graph, inputs[2], op.v, op.head_dim)) and not v.weights:
            op, inputs[2] = replace(op, v=v.heads, v_norm=v.norm), v.source
        graph.define(var, call_op(replace(call, op=op), inputs, shape_of(var)))


def _before_norm(graph: Graph, var: relax.Expr, heads: Heads, dim: int) -> _Input | None:
    after = view_of(graph, var)
    if not (match := graph.match_op(after.source, Norm)):
        return None
    op, _, (x, *weights) = match
    if op != Norm(dim, op.epsilon, weight=op.weight):
        return None
    elements = np.arange(dim)
    columns = after.indices.ravel()[heads.offset + np.arange(heads.count)[:, None] * heads.stride + elements]
    if not (columns == columns[:, :1] // dim * dim + elements).all():  # each head is one row of the norm
        return None
    before = view_of(graph, x)
    if not (located := locate_heads(before.source, before.indices.ravel()[columns])):
        return None
    offset = 0.0
    if weights:
        weights[0], offset = split_offset(graph, weights[0])
    norm = HeadNorm(op.epsilon, op.weight, offset)
    return _Input(as_rows(graph.emit, before.source), located, norm, tuple(weights))
