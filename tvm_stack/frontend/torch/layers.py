"""ATen's matmuls, attention, convolutions, norms and pools."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from tvm_stack.frontend.torch.context import Context, converts
from tvm_stack.ir.attention import attend
from tvm_stack.ir.calls import dtype_of, shape_of
from tvm_stack.ir.sizes import equal, is_one, is_static, product
from tvm_stack.ir.tensor_graph import constant


@converts("matmul", "mm", "bmm", "mv", "dot")
def _matmul(c: Context, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    shape, depth = shape_of(a), shape_of(b)[-2 if b.ty.ndim > 1 else 0]
    if a.ty.ndim == b.ty.ndim > 2:  # equal sizes get one spelling, or Relax would lose the shape
        pairs = zip(shape[:-2], shape_of(b)[:-2], strict=True)
        shape[:-2] = [x if isinstance(x, int) or isinstance(y, int) else y for x, y in pairs]
    return c.emit(op.matmul(c.graph.reshape(a, [*shape[:-1], depth]), b))


@converts("linear")
def _linear(c: Context, x: relax.Expr, weight: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    out = _matmul(c, x, c.graph.swap_last(weight) if weight.ty.ndim > 1 else weight)
    return out if bias is None else c.apply(op.add, out, bias)


@converts("addmm")
def _addmm(
    c: Context, bias: relax.Expr, a: relax.Expr, b: relax.Expr, beta: float, alpha: float
) -> relax.Expr:
    out = _matmul(c, a, b)
    out = out if alpha == 1 else c.emit(op.multiply(out, c.tensor(alpha)))
    bias = bias if beta == 1 else c.emit(op.multiply(bias, c.tensor(beta)))
    return out if beta == 0 else c.apply(op.add, out, bias)


@converts("scaled_dot_product_attention")
def _attention(
    c: Context,
    q: relax.Expr,
    k: relax.Expr,
    v: relax.Expr,
    mask: relax.Expr | None,
    dropout: float,
    causal: bool,
    scale: Any,
    _: object,
) -> relax.Expr:
    if dropout:
        raise NotImplementedError("dropout, which is random")
    graph, dtype, shape = c.graph, "float64" if c.dtype == "float64" else "float32", c.shape
    q, k, v = (graph.with_rank(c.tensor(x, dtype), max(len(shape), 4)) for x in (q, k, v))
    if mask is not None and dtype_of(mask) == "bool":
        mask = (graph.match(mask, "broadcast_to") or [mask])[0]
        mask = c.emit(op.where(mask, c.tensor(0, dtype), c.tensor(-np.inf, dtype)))
    mask = None if mask is None else c.tensor(mask, dtype)
    width = shape_of(q)[-1]
    if not isinstance(scale, int | float) and (scale is not None or not is_static(width)):
        factor = op.rsqrt(c.tensor(c.integer(width), dtype)) if scale is None else c.tensor(scale, dtype)
        q, scale = c.emit(op.multiply(q, factor)), 1.0
    scale = width**-0.5 if scale is None else float(scale)
    if dtype == "float32" and q.ty.ndim == 4:
        if (out := attend(graph, q, k, v, scale, mask, causal=causal, zero_empty_rows=True)) is not None:
            return graph.reshape(out, shape)
    k, v = (_share_heads(c, x, shape_of(q)[-3]) for x in (k, v))
    scores = c.emit(op.multiply(_matmul(c, q, graph.swap_last(k)), c.tensor(scale, dtype)))
    scores, nothing = scores if mask is None else c.apply(op.add, scores, mask), c.tensor(-np.inf, dtype)
    if causal:
        seen = c.emit(op.greater_equal(c.arange(shape_of(q)[-2], 0, 2), c.arange(shape_of(k)[-2], 1, 2)))
        scores = c.apply(op.where, seen, scores, nothing)
    empty = c.emit(op.equal(op.max(scores, [-1], keepdims=True), nothing))
    weights = c.emit(op.where(empty, c.tensor(0, dtype), op.nn.softmax(scores)))
    return graph.reshape(_matmul(c, weights, v), shape)


def _share_heads(c: Context, x: relax.Expr, heads: Any) -> relax.Expr:
    *batch, count, tokens, width = shape_of(x)
    if is_one(count) or is_one(heads) or equal(count, heads):
        return x
    spread = c.graph.broadcast(
        c.graph.reshape(x, [*batch, count, 1, tokens, width]), [*batch, count, heads // count, tokens, width]
    )
    return c.graph.reshape(spread, [*batch, heads, tokens, width])


def _each(values: Any, count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    if not all(isinstance(value, int) for value in values):
        raise NotImplementedError("a window that depends on a size")
    return values * count if len(values) == 1 else values


def _per_channel(c: Context, values: relax.Expr, rank: int) -> relax.Expr:
    return c.graph.reshape(values, [*shape_of(values), *[1] * (rank - 2)])


@converts("convolution")
def _convolution(
    c: Context,
    x: relax.Expr,
    weight: relax.Expr,
    bias: relax.Expr | None,
    strides: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> relax.Expr:
    count = weight.ty.ndim - 2
    window = [_each(strides, count), _each(padding, count), _each(dilation, count)]
    if transposed:
        window.insert(2, _each(output_padding, count))
    out = c.emit(
        getattr(op.nn, f"conv{count}d_transpose" if transposed else f"conv{count}d")(
            x, weight, *window, groups
        )
    )
    return out if bias is None else c.emit(op.add(out, _per_channel(c, bias, x.ty.ndim)))


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    c: Context,
    x: relax.Expr,
    weight: Any,
    bias: Any,
    mean: relax.Expr,
    variance: relax.Expr,
    _: object,
    epsilon: float,
) -> list[relax.Expr]:
    """Writes it as a scale and a shift, which are constants unless the statistics are inputs."""
    dtype = "float64" if c.dtype == "float64" else "float32"
    deviation = op.sqrt(op.add(c.tensor(variance, dtype), c.tensor(epsilon, dtype)))
    scale = c.emit(op.divide(c.tensor(1 if weight is None else weight, dtype), deviation))
    shift = c.emit(
        op.subtract(c.tensor(0 if bias is None else bias, dtype), op.multiply(c.tensor(mean, dtype), scale))
    )
    scale, shift = (_per_channel(c, part, x.ty.ndim) for part in (scale, shift))
    return [c.emit(op.add(op.multiply(c.tensor(x, dtype), scale), shift))]


def _normalize(c: Context, x: relax.Expr, leading: list[Any], epsilon: float) -> relax.Expr:
    """Normalizes all that follows the leading sizes, spelled out as the compiler's passes find it."""
    shape, dtype = shape_of(x), "float64" if c.dtype == "float64" else "float32"
    rows = c.graph.reshape(c.tensor(x, dtype), leading)
    centered = c.emit(op.subtract(rows, op.mean(rows, [-1], keepdims=True)))
    variance = op.mean(op.multiply(centered, centered), [-1], keepdims=True)
    return c.graph.reshape(
        c.emit(op.multiply(centered, op.rsqrt(op.add(variance, c.tensor(epsilon, dtype))))), shape
    )


def _affine(
    c: Context, x: relax.Expr, weight: relax.Expr | None, bias: relax.Expr | None
) -> list[relax.Expr]:
    x = x if weight is None else c.apply(op.multiply, x, c.tensor(weight, dtype_of(x)))
    return [x if bias is None else c.apply(op.add, x, c.tensor(bias, dtype_of(x)))]


@converts("native_layer_norm")
def layer_norm(
    c: Context, x: relax.Expr, sizes: list[Any], weight: Any, bias: Any, epsilon: float
) -> list[relax.Expr]:
    shape = shape_of(x)
    return _affine(
        c, _normalize(c, x, [*shape[: -len(sizes)], product(shape[-len(sizes) :])], epsilon), weight, bias
    )


@converts("_native_batch_norm_legit.no_stats")
def _norm_by_channel(c: Context, x: relax.Expr, weight: Any, bias: Any, *rest: Any) -> list[relax.Expr]:
    """Normalizes with the input's own statistics, which is how an instance norm is written."""
    swap = [1, 0, *range(2, x.ty.ndim)]
    channels, *others = shape_of(x := c.graph.permute(x, swap))
    out = c.graph.permute(_normalize(c, x, [channels, product(others)], rest[-1]), swap)
    return _affine(
        c, out, *(None if part is None else _per_channel(c, part, x.ty.ndim) for part in (weight, bias))
    )


@converts("native_group_norm")
def _group_norm(c: Context, x: relax.Expr, weight: Any, bias: Any, *rest: Any) -> list[relax.Expr]:
    (batch, channels, *places), (groups, epsilon) = shape_of(x), rest[-2:]
    out = _normalize(c, x, [batch, groups, product([channels // groups, *places])], epsilon)
    return _affine(
        c, out, *(None if part is None else _per_channel(c, part, x.ty.ndim) for part in (weight, bias))
    )


def _pool(c: Context, kind: str, x: relax.Expr, window: list[Any], ceil: bool, count_pad: bool) -> relax.Expr:
    """`window` is the size, strides, padding and dilation."""
    count = 3 if "3d" in str(c.node.target) else 2
    window[1] = window[1] or window[0]
    function = getattr(op.nn, f"{kind}_pool{count}d")
    batched = c.graph.with_rank(x, count + 2)
    return c.graph.reshape(
        c.emit(function(batched, *(_each(part, count) for part in window), ceil, count_pad)), c.shape
    )


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(c: Context, x: relax.Expr, *rest: Any) -> list[relax.Expr]:
    return [_pool(c, "max", x, list(rest[:4]), rest[4], False)]


@converts("avg_pool2d", "avg_pool3d")
def _average_pool(c: Context, x: relax.Expr, *rest: Any) -> relax.Expr:
    if rest[5] is not None:
        raise NotImplementedError("divisor_override")
    return _pool(c, "avg", x, [*rest[:3], 1], rest[3], rest[4])


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_pool(c: Context, x: relax.Expr, sizes: list[Any]) -> relax.Expr:
    """Pools one axis after another, each as a sum over the places that an output covers."""
    for axis, count in zip(range(x.ty.ndim - len(sizes), x.ty.ndim), c.sizes(sizes), strict=True):
        shape = shape_of(x)
        if equal(size := shape[axis], count):
            continue
        if not is_static(count):
            raise NotImplementedError("an output size that is not static")
        place, rank = c.arange(size, axis + 1, len(shape) + 1), len(shape) + 1
        edges = [
            op.multiply(
                c.graph.reshape(constant(np.arange(count) + i), shape_of(c.arange(count, axis, rank))),
                c.integer(size),
            )
            for i in (0, 1)
        ]
        first = c.emit(op.floor_divide(edges[0], c.integer(count)))
        end = c.emit(op.floor_divide(op.add(edges[1], c.integer(count - 1)), c.integer(count)))
        inside = op.logical_and(op.greater_equal(place, first), op.less(place, end))
        values = op.where(inside, c.graph.reshape(x, [*shape[:axis], 1, *shape[axis:]]), c.tensor(0))
        total = op.sum(values, [axis + 1], keepdims=True)
        mean = c.emit(op.divide(total, c.tensor(c.emit(op.subtract(end, first)))))
        x = c.graph.reshape(mean, [*shape[:axis], count, *shape[axis + 1 :]])
    return x
