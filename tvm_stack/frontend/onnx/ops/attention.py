"""ONNX's own Attention and RotaryEmbedding, and what ONNX Runtime's forms of them share."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_stack.frontend.onnx import arrays, sizes
from tvm_stack.frontend.onnx.arithmetic import (
    add,
    apply,
    cast,
    divide,
    matmul,
    multiply,
    reduce,
    softmax,
    subtract,
    where,
)
from tvm_stack.frontend.onnx.arrays import arange, conform, reshape, transpose, unsqueeze
from tvm_stack.frontend.onnx.node import MICROSOFT, Node, converts
from tvm_stack.frontend.onnx.ops.indexing import gather
from tvm_stack.frontend.onnx.ops.shapes import pad
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim
from tvm_stack.frontend.onnx.values import Value, emit, known, require_at_most, static
from tvm_stack.ir.calls import OpCall, call_op
from tvm_stack.ops import BiasAxes, DenseAttention, Heads


def as_heads(x: Value, heads: Dim) -> Value:
    """[batch, tokens, heads * width] as [batch, tokens, heads, width], the layout of every function here."""
    return reshape(x, [*x.shape[:2], heads, -1])


def swap_heads(x: Value) -> Value:
    """Transposes to or from [batch, heads, tokens, width], the layout of a cache."""
    return transpose(x, [0, 2, 1, 3])


def as_bias(allowed: Value, dtype: np.dtype[np.generic], masked: float = -np.inf) -> Value:
    return where(allowed, known(0, dtype), masked)


def distances(queries: Dim, keys: Dim, first: Value | Dim) -> Value:
    """How far back each key lies from each query, the first of which is at `first` (for each sequence)."""
    start = arrays.along(cast(first, "int64"), 0, 4) if isinstance(first, Value) else first
    return subtract(add(unsqueeze(arange(queries), 1), start), arange(keys))


@dataclass
class Attention:
    q: Value
    k: Value
    v: Value
    scale: float | None  # by default, the inverse root of a head's width
    biases: Sequence[Value]  # each broadcasts to [batch, heads, queries, keys]
    causal: bool = False  # query i sees keys 0 to i
    softcap: float = 0.0
    sinks: Value | None = None  # [heads]: the score of one more key, whose value is zero
    zero_empty_rows: bool = False

    def __post_init__(self) -> None:
        batch, _, heads, width = self.q.shape
        self.k = conform(self.k, [batch, *self.k.shape[1:3], width])
        self.v = conform(self.v, [*self.k.shape[:3], self.v.shape[3]])
        self._heads, self._kv_heads = static([heads, self.k.shape[2]], "its number of heads")
        if self._heads % self._kv_heads:
            raise Refused(f"its {self._heads} query heads do not divide among {self._kv_heads} key heads")
        require_at_most(1, self.k.shape[1])
        self._scale = self.scale or 1 / math.sqrt(*static([width], "the width of a head"))

    def output(self) -> Value:
        """[batch, queries, heads * width]"""
        q, k, v = self.q, self.k, self.v
        shape = [*q.shape[:2], self._heads * v.shape[3]]
        fixed = arrays.is_static([q.shape[3], v.shape[3]]) and all(x.constant is None for x in (q, k, v))
        if self.softcap or self.sinks or q.dtype != "float32" or not fixed:
            return reshape(swap_heads(matmul(self.weights(), self._for_each_head(v))), shape)
        bias, axes = self._bias(self.biases), None
        if bias:
            bias = arrays.broadcast_to(bias, [*bias.shape[:3], k.shape[1]])
            axes = BiasAxes(*(size != 1 for size in bias.shape[:3]))
        q_heads, k_heads, v_heads = (
            Heads(count, count * width, 0, width) for count, width in (static(x.shape[2:]) for x in (q, k, v))
        )
        op = DenseAttention(
            q_heads,
            k_heads,
            v_heads,
            q_heads.stride,
            v_heads.stride,
            self._scale,
            axes,
            self.causal,
            self.zero_empty_rows,
        )
        inputs = [reshape(x, [*x.shape[:2], -1]).expr for x in (q, k, v)] + ([bias.expr] if bias else [])
        return emit(call_op(OpCall(op), inputs, [*map(sizes.as_tir, shape)]), shape)

    def products(self) -> Value:
        keys = transpose(self._for_each_head(self.k), [0, 1, 3, 2])
        return multiply(matmul(swap_heads(self.q), keys), self._scale)

    def capped(self) -> Value:
        if not self.softcap:
            return self.products()
        return multiply(apply("tanh", divide(self.products(), self.softcap)), self.softcap)

    def scores(self) -> Value:
        return add(self.capped(), self._whole_bias() or 0)

    def weights(self) -> Value:
        scores = self.scores()
        if self.sinks:
            sinks = arrays.broadcast_to(arrays.along(self.sinks, 1, 4), [*scores.shape[:3], 1])
            return arrays.narrow(softmax(arrays.concat([scores, sinks], 3), 3), 3, 0, scores.shape[3])
        if self.zero_empty_rows and (bias := self._whole_bias()):
            return where(
                reduce("max", apply("not_equal", bias, -np.inf), [3], keep=True), softmax(scores, 3), 0
            )
        return softmax(scores, 3)

    def _for_each_head(self, x: Value) -> Value:
        return arrays.repeat(swap_heads(x), 1, self._heads // self._kv_heads, each=True)

    def _whole_bias(self) -> Value | None:
        if not self.causal:
            return self._bias(self.biases)
        earlier = apply("greater_equal", distances(self.q.shape[1], self.k.shape[1], 0), 0)
        return self._bias([*self.biases, as_bias(earlier, self.q.dtype)])

    def _bias(self, biases: Sequence[Value]) -> Value | None:
        if not biases:
            return None
        total, shape = (
            functools.reduce(add, biases),
            [self.q.shape[0], self._heads, self.q.shape[1], self.k.shape[1]],
        )
        return arrays.fitted(reshape(total, [*[1] * (4 - total.rank), *total.shape]), shape)


def appended(past: Value | None, new: Value) -> Value:
    return arrays.concat([swap_heads(past), new], 1) if past else new


@converts("Attention")
def _attention(node: Node) -> list[Value | None]:
    node.ignore("softmax_precision", "q_num_heads", "kv_num_heads")
    flat, mask, past, lengths = node[0].rank == 3, node.get(3), node.get(4), node.get(6)
    q, k, v = (
        as_heads(node[index], node.attribute(f"{name}_num_heads")) if flat else swap_heads(node[index])
        for index, name in enumerate(("q", "kv", "kv"))
    )
    k, v = appended(past, k), appended(node.get(5), v)
    queries, keys, biases = q.shape[1], k.shape[1], []
    if mask:
        mask = as_bias(mask, q.dtype) if mask.dtype == bool else cast(mask, q.dtype)
        if arrays.is_static([mask.shape[-1], keys]):  # a short mask hides the rest
            mask = pad(mask, mask.rank - 1, 0, keys - mask.shape[-1], known(-np.inf, q.dtype))
        biases.append(mask)
    first = past.shape[2] if past else subtract(lengths, queries) if lengths else 0
    causal = bool(node.attribute("is_causal", 0))
    left, right = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if causal and first != 0 else right
    for test, limit in (("less_equal", left), ("greater_equal", -right)):
        if (left if test == "less_equal" else right) >= 0:
            biases.append(as_bias(apply(test, distances(queries, keys, first), limit), q.dtype))
    if lengths:
        biases.append(as_bias(apply("less", arange(keys), arrays.along(lengths, 0, 4)), q.dtype))
    scale, softcap = node.attribute("scale", None), node.attribute("softcap", 0.0)
    attention = Attention(
        q, k, v, scale, biases, causal and first == 0, max(softcap, 0), zero_empty_rows=True
    )
    result = attention.output()
    stages = attention.products, attention.capped, attention.scores, attention.weights
    stage = stages[node.attribute("qk_matmul_output_mode", 0)]
    if node.wants(3) and causal and stage == attention.scores:
        raise Refused("ONNX and ONNX Runtime give different scores for the keys that a causal mask hides")
    result = result if flat else swap_heads(as_heads(result, q.shape[2]))
    return [result, swap_heads(k), swap_heads(v), stage() if node.wants(3) else None]


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """`cos` and `sin` are [batch or 1, tokens, pairs]. What lies past the pairs is left as it is."""
    (pairs,), width = static(cos.shape[-1:]), x.shape[3]
    require_at_most(2 * pairs, width)
    cos, sin, step = unsqueeze(cos, -2), unsqueeze(sin, -2), 2 if interleaved else 1
    a, b = (arrays.narrow(x, 3, start, pairs, step) for start in (0, 1 if interleaved else pairs))
    parts = [subtract(multiply(a, cos), multiply(b, sin)), add(multiply(a, sin), multiply(b, cos))]
    if interleaved:
        parts = [reshape(arrays.stack(parts, 4), [*x.shape[:3], 2 * pairs])]
    return arrays.concat([*parts, arrays.narrow(x, 3, 2 * pairs, width - 2 * pairs)], 3)


@converts("RotaryEmbedding")
@converts("RotaryEmbedding", domain=MICROSOFT)
def _rotary(node: Node) -> Value:
    x, standard = node[0], node.proto.domain != MICROSOFT
    cos, sin, positions = (node[1], node[2], node.get(3)) if standard else (node[2], node[3], node[1])
    heads, rotated = node.attribute("num_heads", 0), node.attribute("rotary_embedding_dim", 0)
    if node.attribute("scale", 1.0) != 1:
        raise Refused("its attribute scale is not supported")
    if x.rank == 3 and not standard and not rotated:
        heads = x.shape[2] // (2 * cos.shape[-1])
    split = as_heads(x, heads) if x.rank == 3 else swap_heads(x)
    if positions and positions.rank < 2 and not standard:  # it gives only the first token's position
        positions = add(reshape(positions, []), cast(arange(split.shape[1]), positions.dtype))
    pairs = (rotated or split.shape[3]) // 2
    require_at_most(pairs, cos.shape[-1])
    cos, sin = (arrays.narrow(table, -1, 0, pairs) for table in (cos, sin))
    cos, sin = (gather(table, positions, 0) if positions else table for table in (cos, sin))
    result = rotate(split, cos, sin, bool(node.attribute("interleaved", 0)))
    return reshape(result, x.shape) if x.rank == 3 else swap_heads(result)
