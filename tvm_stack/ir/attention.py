"""A call of our attention op, for the frontends and the passes that find one."""

from tvm import relax

from tvm_stack.ir.calls import OpCall, shape_of
from tvm_stack.ir.sizes import equal, is_one, is_static, same_shape
from tvm_stack.ir.tensor_graph import TensorGraph
from tvm_stack.ops import BiasAxes, DenseAttention, Heads

HEADS_FIRST = [0, 2, 1, 3]  # this permutation is its own inverse


def attend(
    graph: TensorGraph,
    q: relax.Expr,
    k: relax.Expr,
    v: relax.Expr,
    scale: float,
    bias: relax.Expr | None = None,
    *,
    causal: bool = False,
    zero_empty_rows: bool = False,
) -> relax.Expr | None:
    """Tensors are [batch, heads, tokens, width]. Gives None where the op cannot take these shapes."""
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = shape_of(q), shape_of(k)
    value_dim = shape_of(v)[3]
    if not is_static(heads, kv_heads, head_dim, value_dim) or heads % kv_heads:
        return None
    if not equal(shape_of(k)[0], batch) or not same_shape(shape_of(k)[:3], shape_of(v)[:3]):
        return None
    inputs, layouts = [], []
    for x in (q, k, v):
        _, count, tokens, width = shape_of(x)
        inputs.append(graph.reshape(graph.permute(x, HEADS_FIRST), [batch, tokens, count * width]))
        layouts.append(Heads(count, count * width, 0, width))
    axes = None
    if bias is not None:
        bias = graph.with_rank(bias, 4)
        spans = [not is_one(size) for size in shape_of(bias)[:3]]
        shape = [size if spanned else 1 for size, spanned in zip((batch, heads, queries), spans, strict=True)]
        inputs.append(graph.broadcast(bias, [*shape, keys]))
        axes = BiasAxes(*spans)
    op = DenseAttention(
        layouts[0], layouts[1], layouts[2], head_dim, value_dim, scale, axes, causal, zero_empty_rows
    )
    out = graph.call(OpCall(op), inputs, [batch, queries, heads * value_dim])
    return graph.permute(graph.reshape(out, [batch, queries, heads, value_dim]), HEADS_FIRST)
