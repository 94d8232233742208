"""Ops that take indices. No index, whatever its value, reaches outside its tensor."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from tvm_stack.frontend.onnx import arrays
from tvm_stack.frontend.onnx.arithmetic import add, apply, cast, clip, multiply, subtract, where
from tvm_stack.frontend.onnx.arrays import arange, axis_of, replaced, reshape, unsqueeze
from tvm_stack.frontend.onnx.node import Node, converts
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim, Size, at_most, product
from tvm_stack.frontend.onnx.values import (
    Array,
    Value,
    emit,
    known,
    require_at_most,
    require_within,
    span_of,
    static,
)

_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def safe_indices(indices: Value, size: Dim) -> Value:
    """Negative ones wrap. Those that follow from sizes limit the sizes; other bad ones fail the run."""
    indices = cast(indices, "int64")
    if 0 in indices.shape:
        return indices
    require_at_most(1, size)
    span = span_of(indices)
    if span and (indices.array is not None or (isinstance(span[1], Size) and at_most(0, span[0]))):
        if at_most(size, span[1]) or at_most(span[0], -size - 1):
            raise Refused(f"its indices run from {span[0]} to {span[1]}, outside an axis of {size}")
        require_at_most(span[1], size - 1)
        require_at_most(-size, span[0])
    else:
        require_within(indices, -size, size - 1, "index")
    if span and at_most(0, span[0]):
        return indices
    return where(apply("less", indices, 0), add(indices, size), indices)


def gather(x: Value, indices: Value, axis: int) -> Value:
    return arrays.take(x, safe_indices(indices, x.shape[axis]), axis)


@converts("Gather")
def _gather(node: Node) -> Value:
    return gather(node[0], node[1], axis_of(node.attribute("axis", 0), node[0].rank))


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """An index outside the axis gives NaN."""
    for other, (wanted, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            require_at_most(wanted, size)
            x = arrays.narrow(x, other, 0, wanted)
    if x.array is not None and indices.constant is not None:
        return known(np.take_along_axis(x.array, indices.constant, axis), x.dtype)
    return emit(relax.op.gather_elements(x.expr, indices.expr, axis), indices.shape)


@converts("GatherElements")
def _gather_elements(node: Node) -> Value:
    x = node[0]
    axis = axis_of(node.attribute("axis", 0), x.rank)
    return take_along(x, safe_indices(node[1], x.shape[axis]), axis)


def _rows(indices: Value, shape: Sequence[Dim], batch_axes: int = 0) -> tuple[Value, int]:
    """The row that each tuple of indices names once the axes that they span are merged, and how many do."""
    (depth,) = static([indices.shape[-1]], "the length of its indices")
    outer = indices.shape[:-1]
    rows = reshape(
        arange(product(shape[:batch_axes])), [*shape[:batch_axes], *[1] * (len(outer) - batch_axes)]
    )
    for place in range(depth):
        size = shape[batch_axes + place]
        index = safe_indices(reshape(arrays.narrow(indices, -1, place, 1), outer), size)
        rows = add(multiply(rows, size), index) if place or batch_axes else index
    return arrays.broadcast_to(rows, outer), batch_axes + depth


@converts("GatherND")
def _gather_nd(node: Node) -> Value:
    x = node[0]
    rows, merged = _rows(node[1], x.shape, node.attribute("batch_dims", 0))
    return arrays.take(reshape(x, [product(x.shape[:merged]), *x.shape[merged:]]), rows, 0)


def _scatter(node: Node, x: Value, indices: Value, updates: Value, axis: int | None = None) -> Value:
    """Along an axis, or else into the rows of a matrix."""
    reduction = node.attribute("reduction", "none")
    if reduction not in ("none", *_COMBINE):
        raise Refused(f"its reduction {reduction} is not supported")
    if 0 in updates.shape:
        return x
    if x.array is not None and updates.array is not None and indices.constant is not None:
        result = x.array.astype(np.result_type(x.array, updates.array))
        places: list[Array] = list(np.indices(updates.array.shape, sparse=True))
        places[axis or 0] = indices.constant
        if reduction == "none":
            result[tuple(places)] = updates.array
        else:
            _COMBINE[reduction].at(result, tuple(places), updates.array)
        return known(result, x.dtype)
    arguments, how = (x.expr, indices.expr, updates.expr), "update" if reduction == "none" else reduction
    if axis is None:
        return emit(relax.op.scatter_nd(*arguments, how), x.shape)
    return emit(relax.op.scatter_elements(*arguments, axis, how), x.shape)


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Value:
    x = node[0]
    axis = axis_of(node.attribute("axis", 0), x.rank)
    indices = safe_indices(node[1], x.shape[axis])
    for other, (used, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            require_at_most(used, size)
    return _scatter(node, x, indices, arrays.conform(node[2], indices.shape), axis)


@converts("ScatterND")
def _scatter_nd(node: Node) -> Value:
    x = node[0]
    rows, merged = _rows(node[1], x.shape)
    count, width = product(rows.shape), product(x.shape[merged:])
    table = reshape(x, [product(x.shape[:merged]), width])
    result = _scatter(node, table, reshape(rows, [count, 1]), reshape(node[2], [count, width]))
    return reshape(result, x.shape)


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Value:
    cache, update = node[0], node[1]
    axis = axis_of(node.attribute("axis", -2), cache.rank)
    size, count = cache.shape[axis], update.shape[axis]
    require_at_most(1, count)
    update = arrays.conform(update, replaced(cache.shape, axis, count))
    starts = arrays.along(given, 0, cache.rank) if (given := node.get(2)) else known(0, "int64")
    offsets = subtract(arrays.along(arange(size), axis, cache.rank), starts)
    if node.attribute("mode", "linear") == "circular":
        offsets = apply("floor_mod", offsets, size)
    else:
        require_within(starts, 0, size - count, "write index")
    inside = clip(offsets, 0, count - 1)
    chosen = take_along(update, arrays.broadcast_to(inside, cache.shape), axis)
    return where(apply("equal", inside, offsets), chosen, cache)


@converts("OneHot")
def _one_hot(node: Node) -> Value:
    indices, values = cast(node[0], "int64"), node[2]
    node.table(1, "depth")
    depth = span_of(cast(node[1], "int64"))
    assert depth
    axis = axis_of(node.attribute("axis", -1), indices.rank + 1)
    if node.opset >= 11:
        indices = where(apply("less", indices, 0), add(indices, depth[0]), indices)
    hits = apply("equal", unsqueeze(indices, axis), arrays.along(arange(depth[0]), axis, indices.rank + 1))
    off, on = (reshape(part, []) for part in arrays.split(values, 0, [1, 1]))
    return where(hits, on, off)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Value:
    x, time = node[0], node.attribute("time_axis", 0)
    require_within(node[1], 0, size := x.shape[time], "length")
    lengths = arrays.along(clip(node[1], 0, size), node.attribute("batch_axis", 1), x.rank)
    steps = arrays.along(arange(size), time, x.rank)
    places = where(apply("less", steps, lengths), subtract(subtract(lengths, 1), steps), steps)
    return take_along(x, arrays.broadcast_to(places, x.shape), time)
