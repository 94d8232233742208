"""Moving elements about. Each function folds what is known, and otherwise emits Relax."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from tvm import relax

from tvm_stack.frontend.onnx import sizes
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim, Size
from tvm_stack.frontend.onnx.values import (
    Value,
    emit,
    known,
    require_at_most,
    require_equal,
    shape_expr,
    span_of,
    static,
)


def is_static(shape: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Refused(f"its axis {axis} is outside a tensor of {rank} axes")
    return axis % rank


def replaced(shape: Sequence[Dim], axis: int, *new: Dim) -> list[Dim]:
    return [*shape[:axis], *new, *shape[axis + 1 :]]


def _view(x: Value, call: relax.Expr, shape: Sequence[Dim]) -> Value:
    result = emit(call, shape)
    result.span, result.view_of = span_of(x), x.view_of
    return result


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1."""
    shape, count = list(shape), sizes.product(x.shape)
    if -1 in shape:
        rest = sizes.product(size for size in shape if size != -1)
        if sizes.bounds(rest)[0] < 1 and (count == 0 or count // rest * rest != count):
            require_at_most(1, rest)
        shape[shape.index(-1)] = count // rest
    if tuple(shape) == x.shape:
        return x
    for size in shape:
        require_at_most(0, size)
    ours, theirs = list(x.shape), list(shape)
    for size in shape:  # what both share would only obscure a condition
        if size in ours and size != 0:
            ours.remove(size)
            theirs.remove(size)
    require_equal(sizes.product(ours), sizes.product(theirs))
    if x.array is not None and is_static(shape):
        return known(x.array.reshape(static(shape)), x.dtype)
    return _view(x, relax.op.reshape(x.expr, shape_expr(shape)), shape)


def conform(x: Value, shape: Sequence[Dim]) -> Value:
    """`x`, which must have this shape."""
    if x.rank != len(shape):
        raise Refused(f"it needs the shape {list(shape)}, not {list(x.shape)}")
    for ours, theirs in zip(x.shape, shape, strict=True):
        require_equal(ours, theirs)
    return x if x.shape == tuple(shape) else _view(x, relax.op.reshape(x.expr, shape_expr(shape)), shape)


def unsqueeze(x: Value, *axes: int) -> Value:
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of `rank` axes."""
    return reshape(x, [-1] + [1] * (rank - axis - 1))


def transpose(x: Value, order: Sequence[int]) -> Value:
    order = [axis_of(axis, x.rank) for axis in order]
    if order == list(range(x.rank)):
        return x
    if x.array is not None:
        return known(x.array.transpose(order), x.dtype)
    return _view(x, relax.op.permute_dims(x.expr, order), [x.shape[axis] for axis in order])


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source)
    return transpose(x, order)


def broadcast_shapes(*shapes: Sequence[Dim]) -> list[Dim]:
    """Two dynamic sizes that meet must be equal: neither is taken to be 1."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                require_equal(result[axis], size)
                result[axis] = min(result[axis], size, key=lambda s: (isinstance(s, Size), len(repr(s))))
    return result


def fitted(x: Value, shape: Sequence[Dim]) -> Value:
    """`x`, spelled so that Relax sees it broadcast to `shape`."""
    tail = shape[len(shape) - x.rank :]
    return conform(x, [1 if ours == 1 else size for ours, size in zip(x.shape, tail, strict=True)])


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    x = fitted(x, shape)
    if x.shape == tuple(shape):
        return x
    for size in shape:
        require_at_most(0, size)
    if x.array is not None and is_static(shape):
        return known(np.broadcast_to(x.array, static(shape)), x.dtype)
    return _view(x, relax.op.broadcast_to(x.expr, shape_expr(shape)), shape)


def full(shape: Sequence[Dim], fill: Any, dtype: DTypeLike) -> Value:
    return broadcast_to(known(fill, dtype), shape)


def arange(count: Dim, start: Dim = 0, step: int = 1) -> Value:
    if isinstance(count, int) and (isinstance(start, int) or count <= 8):
        steps = np.arange(count) * step
        return known(steps + start if isinstance(start, int) else [start + int(i) for i in steps], "int64")
    if step == 1 and isinstance(start, int):
        result = emit(relax.op.arange(*map(sizes.as_tir, (start, start + count, 1)), "int64"), [count])
    else:
        scaled = relax.op.multiply(arange(count).expr, known(step, "int64").expr)
        result = emit(relax.op.add(scaled, known(start, "int64").expr), [count])
    last = start + (count - 1) * step
    result.span = (start, last) if step > 0 else (last, start)
    return result


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """`count` elements along an axis, all of which lie inside it."""
    axis = axis_of(axis, x.rank)
    if start == 0 and count == x.shape[axis] and step == 1:
        return x
    if isinstance(start, Size) or step < 0 or count == 0:
        return take(x, arange(count, start, step), axis)
    end = start + (count - 1) * step + 1
    if x.array is not None and isinstance(end, int):
        return known(x.array[(slice(None),) * axis + (slice(start, end, step),)], x.dtype)
    if x.constant is not None and x.dtype.kind == "i" and x.constant.size == x.shape[axis]:
        first = int(x.constant.flat[0])  # position ids are often a stored range
        if np.array_equal(x.constant.ravel(), np.arange(x.constant.size) + first) and x.dtype == "int64":
            return reshape(arange(count, first + start, step), replaced(x.shape, axis, count))
    limits = ([sizes.as_tir(size)] for size in (start, end, step))
    call = relax.op.strided_slice(x.expr, [axis], *limits, assume_inbound=True)
    return _picked(x, call, replaced(x.shape, axis, count))


def split(x: Value, axis: int, counts: Sequence[Dim]) -> list[Value]:
    require_equal(sum(counts), x.shape[axis])
    return [narrow(x, axis, sum(counts[:index]), count) for index, count in enumerate(counts)]


def take(x: Value, indices: Value, axis: int) -> Value:
    """An index outside the axis gives NaN."""
    if x.array is not None and indices.constant is not None:
        return known(np.take(x.array, indices.constant, axis), x.dtype)
    shape = replaced(x.shape, axis, *indices.shape)
    if 0 in shape:
        return full(shape, 0, x.dtype)
    return _picked(x, relax.op.take(x.expr, indices.expr, axis), shape)


def _picked(x: Value, call: relax.Expr, shape: Sequence[Dim]) -> Value:
    result, span = emit(call, shape), span_of(x)
    result.span = span if span and is_static(span) else None  # a loose dynamic bound would limit the model
    return result


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]  # as PyTorch exports an empty cache
    axis = axis_of(axis, parts[0].rank)
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len({part.dtype for part in parts}) > 1:
        raise Refused("its inputs differ in type")
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].shape
    parts = [conform(part, replaced(shape, axis, part.shape[axis])) for part in parts]
    arrays = [part.array for part in parts if part.array is not None]
    if len(arrays) == len(parts):
        return known(np.concatenate(arrays, axis), parts[0].dtype)
    total = sum(part.shape[axis] for part in parts)
    require_at_most(1, total)
    return emit(relax.op.concat([part.expr for part in parts], axis), replaced(shape, axis, total))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def repeat(x: Value, axis: int, times: Dim, *, each: bool) -> Value:
    """Repeats `each` element in turn, or else the whole axis."""
    if times == 1:
        return x
    pair = (x.shape[axis], times) if each else (times, x.shape[axis])
    spread = broadcast_to(unsqueeze(x, axis + each), replaced(x.shape, axis, *pair))
    return reshape(spread, replaced(x.shape, axis, x.shape[axis] * times))
