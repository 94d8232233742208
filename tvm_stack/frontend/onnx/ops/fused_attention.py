"""The attention ops of ONNX Runtime's optimizer and model builder."""

from collections.abc import Sequence

from tvm_stack.frontend.onnx import arrays, sizes
from tvm_stack.frontend.onnx.arithmetic import add, apply, cast, clip, matmul, subtract, where
from tvm_stack.frontend.onnx.arrays import along, arange, reshape, unsqueeze
from tvm_stack.frontend.onnx.node import MICROSOFT, Node, converts
from tvm_stack.frontend.onnx.ops.attention import (
    Attention,
    appended,
    as_bias,
    as_heads,
    distances,
    rotate,
    swap_heads,
)
from tvm_stack.frontend.onnx.ops.indexing import gather, take_along
from tvm_stack.frontend.onnx.ops.shapes import pad
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim
from tvm_stack.frontend.onnx.values import Value, graph, known, require_at_most, require_within, static


def _padding(mask: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys are seen. A mask gives lengths, or lengths and then starts, or a flag for each key."""
    if mask.rank in (2, 3):
        return unsqueeze(apply("greater", mask, 0), *range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise Refused("its mask of 4 axes is not supported")
    places, with_starts = cast(arange(keys), mask.dtype), mask.shape[0] == 2 * batch
    ends, *starts = (along(part, 0, 4) for part in arrays.split(mask, 0, [batch] * (1 + with_starts)))
    seen = apply("less", places, ends)
    return apply("logical_and", seen, apply("greater_equal", places, starts[0])) if starts else seen


def _masked(node: Node, qkv: Sequence[Value], past: Dim, mask: Value | None, bias: Value | None) -> Value:
    q, k, v = qkv
    biases, masked = [bias] if bias else [], node.attribute("mask_filter_value", -10000.0)
    if mask:
        biases.append(as_bias(_padding(mask, q.shape[0], k.shape[1]), q.dtype, masked))
    causal = bool(node.attribute("unidirectional", 0)) and q.shape[1] != 1
    if causal and past != 0:
        biases.append(as_bias(apply("greater_equal", distances(q.shape[1], k.shape[1], past), 0), q.dtype))
    return Attention(q, k, v, node.attribute("scale", None), biases, causal and past == 0).output()


@converts("Attention", domain=MICROSOFT)
def _attention(node: Node) -> list[Value]:
    weights, heads, past = node[1], node.attribute("num_heads"), node.get(4)
    widths = node.attribute("qkv_hidden_sizes", None) or [weights.shape[1] // 3] * 3
    projected = add(matmul(node[0], weights), node.get(2) or 0)
    q, k, v = (as_heads(part, heads) for part in arrays.split(projected, 2, widths))
    if past:
        k, v = (appended(arrays.take(past, known(index), 0), new) for index, new in enumerate((k, v)))
    result = _masked(node, (q, k, v), past.shape[3] if past else 0, node.get(3), node.get(5))
    return [result, *([arrays.stack([swap_heads(k), swap_heads(v)], 0)] if node.wants(1) else [])]


@converts("MultiHeadAttention", domain=MICROSOFT)
def _multi_head(node: Node) -> list[Value]:
    heads, past = node.attribute("num_heads"), node.get(6)
    parts: list[Value] = []
    for x in filter(None, map(node.get, range(3))):
        if x.rank == 5:  # packed as [batch, tokens, heads, 2 or 3, width]
            parts += [arrays.take(x, known(index), 3) for index in range(*static(x.shape[3:4]))]
        else:
            parts.append(as_heads(x, heads) if x.rank == 3 else swap_heads(x))
    if bias := node.get(3):
        biases = arrays.split(bias, 0, [heads * part.shape[3] for part in parts])
        cached = (keys := node.get(1)) and keys.rank == 4  # these have had their bias
        for index in range(1 if cached else 3):
            parts[index] = add(parts[index], reshape(biases[index], [heads, -1]))
    q, k, v = parts[0], appended(past, parts[1]), appended(node.get(7), parts[2])
    result = _masked(node, (q, k, v), past.shape[2] if past else 0, node.get(4), node.get(5))
    return [result, swap_heads(k), swap_heads(v)]


def _cache_length(node: Node, stored: Dim, new: Dim) -> tuple[Dim, Dim]:
    """The length of the present cache, and the most tokens that it may hold."""
    lengths, total = node[5], node[6]
    if total.array is not None:
        most = total.array.item()
        require_at_most(new, most)
        require_at_most(most, stored + new)
    else:
        # That input cannot decide a shape. The cache grows, unless the file says that it keeps its size.
        past, present = map(graph().stated.get, (node.proto.input[3], [*node.proto.output, ""][1]))
        most = stored if past and present and past[2] is not None and past[2] == present[2] else stored + new
        require_at_most(new, most)
    room = most if isinstance(most, int) else sizes.maximum(most, stored)
    require_within(lengths, 0, room - 1, "length less one")
    if total.array is None:
        require_within(total, 1, room, "total length")
    for value, example in ((lengths, most - 1), (total, most)):
        # Where it is not an input, it is the sum of a mask.
        graph().example_values |= (
            {value.view_of: example} if value.view_of else dict.fromkeys(value.sources, 1)
        )
    graph().single.update(variable.name for variable in sizes.variables(node[0].shape[0]))
    return sizes.maximum(most, stored), most


def _written(past: Value | None, new: Value, first: Value, length: Dim) -> Value:
    """A cache of `length`: each sequence's past, its new tokens from `first` on, and then zeros."""
    joined, count = appended(past, new), new.shape[1]
    places, first = along(arange(length), 1, 4), along(first, 0, 4)
    offsets = subtract(places, first)
    sources = where(apply("less", offsets, 0), places, add(offsets, joined.shape[1] - count))
    sources = arrays.broadcast_to(
        clip(sources, 0, joined.shape[1] - 1), arrays.replaced(joined.shape, 1, length)
    )
    return where(apply("less", offsets, count), take_along(joined, sources, 1), 0)


@converts("GroupQueryAttention", domain=MICROSOFT)
def _group_query(node: Node) -> list[Value]:
    heads, kv_heads, past = node.attribute("num_heads"), node.attribute("kv_num_heads"), node.get(3)
    if node.get(1):
        q, k, v = as_heads(node[0], heads), as_heads(node[1], kv_heads), as_heads(node[2], kv_heads)
    else:
        q, k, v = arrays.split(as_heads(node[0], heads + 2 * kv_heads), 2, [heads, kv_heads, kv_heads])
    batch, new = q.shape[:2]
    length, most = _cache_length(node, past.shape[2] if past else 0, new)
    totals = add(reshape(cast(node[5], "int64"), [batch]), 1)
    # A first prompt may be padded on the right, and is then shorter than its tokens.
    first = apply("maximum", subtract(totals, new), 0)
    node.ignore(7, 8, 9, "rotary_interleaved", "qk_norm_epsilon")
    if node.attribute("do_rotary", 0):
        positions = add(unsqueeze(first, 1), arange(new))
        if given := node.get(9):
            given = cast(given, "int64")
            prompt = apply("equal", reshape(cast(node[6], "int64"), []), new)
            start = reshape(arrays.narrow(reshape(given, [-1]), 0, 0, 1), [])
            positions = where(prompt, add(start, arange(new)), given)
        else:
            require_at_most(most, node[7].shape[0])
        cos, sin = (gather(node[place], positions, 0) for place in (7, 8))
        q, k = (rotate(x, cos, sin, bool(node.attribute("rotary_interleaved", 0))) for x in (q, k))
    k, v = _written(past, k, first, length), _written(node.get(4), v, first, length)
    last = along(subtract(totals, 1), 0, 4)
    # A query in the padding sees what the last real one sees.
    behind = subtract(
        apply("minimum", add(along(first, 0, 4), unsqueeze(arange(new), 1)), last), arange(length)
    )
    seen = apply("less_equal", arange(length), last)
    if node.attribute("causal", 1):
        seen = apply("greater_equal", behind, 0)
    if (window := node.attribute("local_window_size", -1)) >= 0:
        seen = apply("logical_and", seen, apply("less", behind, window))
    biases = [as_bias(seen, q.dtype)]
    if bias := node.get(10):
        bias = arrays.narrow(bias, 3, 0, sizes.minimum(bias.shape[3], length))
        biases.append(pad(bias, 3, 0, length - bias.shape[3], known(0, q.dtype)))
    smooth = node.attribute("smooth_softmax", 0) == 1
    sinks = node.get(11) or (arrays.full([heads], 0, q.dtype) if smooth else None)
    scale, softcap = node.attribute("scale", None), node.attribute("softcap", 0.0)
    attention = Attention(q, k, v, scale, biases, softcap=softcap, sinks=sinks, zero_empty_rows=True)
    return [attention.output(), swap_heads(k), swap_heads(v)]
