"""Attention, which models spell out as matmul, softmax and matmul, as one op."""

import math
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from tvm import relax

from tvm_stack.compiler.tensor.producers import can_stack, producer, stacked
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.ir.attention import HEADS_FIRST, attend
from tvm_stack.ir.calls import OpCall, dtype_of, shape_of
from tvm_stack.ir.sizes import is_static, same_shape
from tvm_stack.ir.tensor_graph import TensorGraph, constant
from tvm_stack.ir.views import both_orders
from tvm_stack.ops import DenseAttention

_MASKED = -1e30  # adding a value this low to a score gives that value


@dataclass
class _Scores:
    """q @ k * scale + the biases."""

    q: relax.Expr
    k: relax.Expr  # [..., head_dim, keys]
    chain: list[relax.Var]
    scale: float = 1.0
    biases: list[relax.Expr] = field(default_factory=list)


def fuse_attention(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    if not (args := graph.match(var, "matmul")) or dtype_of(var) != "float32" or var.ty.ndim not in (3, 4):
        return None
    weights, v = args
    inner, zero_empty_rows = [weights], False
    if (choice := graph.match(weights, "where")) and graph.scalar(choice[1]) == 0:
        if not (tested := graph.match(choice[0], "isnan")) or not tested[0].same_as(choice[2]):
            return None
        weights, inner, zero_empty_rows = choice[2], [weights, choice[0], choice[2]], True
    softmax = graph.match(weights, "nn.softmax")
    if not softmax or (graph.attrs(weights).axis + 1) % weights.ty.ndim:
        return None
    scores = _read_scores(graph, softmax[0])
    if not scores or not graph.only_feeds([*inner, *scores.chain], var):
        return None
    if any(x.ty.ndim != var.ty.ndim for x in (scores.q, scores.k, v)):
        return None
    (q, q_scale), (k, k_scale) = _unscaled(graph, scores.q), _unscaled(graph, scores.k)
    tensors = [q, graph.swap_last(k), v, *(graph.with_rank(x, var.ty.ndim) for x in scores.biases)]
    if var.ty.ndim == 3:  # one head
        tensors = [graph.reshape(x, [shape_of(x)[0], 1, *shape_of(x)[1:]]) for x in tensors]
    q, k, v, *biases = tensors
    while len(biases) > 1:
        biases = [graph.emit(relax.op.add(*biases[:2])), *biases[2:]]
    out = attend(graph, q, k, v, scores.scale * q_scale * k_scale, *biases, zero_empty_rows=zero_empty_rows)
    return None if out is None else graph.reshape(out, shape_of(var))


def relax_attention(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    """Relax's own op, whose tensors are [batch, tokens, heads, width]."""
    if graph.name(var) not in ("nn.attention", "nn.attention_bias") or dtype_of(var) != "float32":
        return None
    attrs, args = graph.attrs(var), graph.args(var)
    if attrs.window_size is not None or attrs.causal_mask not in (None, "TopLeft"):
        return None
    q, k, v = (graph.permute(x, HEADS_FIRST) for x in args[:3])
    if not is_static(width := shape_of(q)[-1]):
        return None
    scale = width**-0.5 if attrs.scale is None else float(attrs.scale.value)
    out = attend(graph, q, k, v, scale, *args[3:], causal=attrs.causal_mask is not None)
    return None if out is None else graph.permute(out, HEADS_FIRST)


def fuse_qkv(constants: Constants, graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    """Stacks the projections of one input that go straight into an attention, which then reads the stack."""
    if not (match := graph.match_op(var, DenseAttention)):
        return None
    op, _, inputs = match
    found = {index: producer(graph, x, x) for index, x in enumerate(inputs[:3])}
    own = {index: each for index, each in found.items() if each and graph.only_feeds(each.chain, var)}
    # In self-attention all three share V's input, and in cross-attention K does.
    parts = {index: each for index, each in own.items() if 2 in own and can_stack(graph, each, own[2])}
    if len(parts) < 2 or len({each.chain[-1] for each in parts.values()}) < len(parts):
        return None
    stack, heads, offset = stacked(constants, graph, list(parts.values())), [op.q, op.k, op.v], 0
    width = shape_of(stack)[1]
    for index in parts:
        inputs[index] = graph.reshape(stack, [*shape_of(inputs[index])[:2], width])
        heads[index], offset = replace(heads[index], width=width, offset=offset), offset + heads[index].width
    return graph.call(OpCall(replace(op, q=heads[0], k=heads[1], v=heads[2])), inputs, shape_of(var))


def _read_scores(graph: TensorGraph, x: relax.Expr, depth: int = 6) -> _Scores | None:
    if args := graph.match(x, "matmul"):
        return _Scores(args[0], args[1], [x])

    def inner(operand: relax.Expr) -> _Scores | None:
        whole = depth and same_shape(shape_of(operand), shape_of(x))
        if found := _read_scores(graph, operand, depth - 1) if whole else None:
            found.chain.append(x)
        return found

    if (scaled := _scaled(graph, x)) and (scores := inner(scaled[0])):
        scores.scale *= scaled[1]
        factor = constant(np.float32(scaled[1]))
        scores.biases = [graph.emit(relax.op.multiply(bias, factor)) for bias in scores.biases]
        return scores
    for operand, bias in both_orders(graph.match(x, "add")):
        if scores := inner(operand):
            scores.biases.append(bias)
            return scores
    if choice := graph.match(x, "where"):
        for kept, low in ((1, 2), (2, 1)):
            value = graph.scalar(choice[low])
            if (
                value is not None
                and value <= _MASKED
                and (scores := inner(choice[kept]))
                and not scores.biases
            ):
                choice[kept] = constant(np.float32(0))
                scores.biases.append(graph.emit(relax.op.where(*choice)))
                return scores
    return None


def _scaled(graph: TensorGraph, x: relax.Expr) -> tuple[relax.Expr, float] | None:
    """(y, factor), if it is y times an ordinary number."""
    quotient = graph.match(x, "divide")
    for operand, number in [tuple(quotient)] if quotient else both_orders(graph.match(x, "multiply")):
        value = graph.scalar(number)
        if value and math.isfinite(value) and operand.ty.ndim == x.ty.ndim:
            return operand, 1 / value if quotient else value
    return None


def _unscaled(graph: TensorGraph, x: relax.Expr) -> tuple[relax.Expr, float]:
    return _scaled(graph, x) or (x, 1.0)
