"""ATen's ops that move, pick or pad elements."""

import functools
from typing import Any

import torch
from tvm import relax, tirx
from tvm.relax import op

from tvm_stack.frontend.torch.context import Context, converts
from tvm_stack.ir.calls import dtype_of, shape_of
from tvm_stack.ir.sizes import Size, equal, product, simplified
from tvm_stack.ir.tensor_graph import constant

# Ops that torch writes as an indexing, whose indices it keeps in range itself.
_OWN_INDICES = (
    "_unsafe_index",
    "upsample",
    "_upsample",
    "reflection_pad",
    "replication_pad",
    "grid_sampler",
    "max_unpool",
)


@converts("squeeze", "unsqueeze")
def regroup(c: Context, x: relax.Expr, *_: object) -> relax.Expr:
    return c.graph.reshape(x, c.shape)


@converts("view.default", "_unsafe_view")
def _view(c: Context, x: relax.Expr, sizes: list[Any]) -> relax.Expr:
    """Torch's own account of a size that was given as a number can be a formula."""
    given = [size if isinstance(size, int) and size >= 0 else None for size in sizes]
    return c.graph.reshape(
        x, [found if size is None else size for size, found in zip(given, c.shape, strict=True)]
    )


@converts("permute")
def _permute(c: Context, x: relax.Expr, axes: list[int]) -> relax.Expr:
    return c.graph.permute(x, [axis % len(axes) for axis in axes])


@converts("expand")
def _expand(c: Context, x: relax.Expr, *_: object) -> relax.Expr:
    own = shape_of(c.graph.with_rank(x, len(c.shape)))
    return c.graph.broadcast(
        x, [full if equal(size, 1) else size for size, full in zip(own, c.shape, strict=True)]
    )


@converts("repeat")
def _repeat(c: Context, x: relax.Expr, counts: list[Any]) -> relax.Expr:
    own = shape_of(c.graph.with_rank(x, len(counts)))
    spaced = c.graph.reshape(x, [size for old in own for size in (1, old)])
    tiled = c.graph.broadcast(
        spaced, [size for pair in zip(c.sizes(counts), own, strict=True) for size in pair]
    )
    return c.graph.reshape(tiled, c.shape)


def cut(c: Context, x: relax.Expr, axis: int, start: Size, count: Size, step: int = 1) -> relax.Expr:
    """`count` elements, which all lie within the axis."""
    axis, shape = axis % x.ty.ndim, shape_of(x)
    if step == 1 and equal(count, shape[axis]):
        return x
    shape[axis] = count
    if isinstance(start, int) and start >= 0 and (step == 1 or isinstance(count, int)):
        end = simplified(start + (count - 1) * step + 1) if not equal(count, 0) else start
        return c.graph.reshape(c.emit(op.strided_slice(x, [axis], [start], [end], [step], True)), shape)
    places = op.add(op.multiply(c.arange(count), c.integer(step)), c.integer(start))
    return c.emit(op.take(x, places, axis, "clip"))


def _from_start(c: Context, index: Any, size: Size) -> Size:
    """A negative index counts from the end."""
    index = c.dimensions.size(index)
    if isinstance(index, int):
        return index if index >= 0 else simplified(size + index)
    # With size + index clamped at 0, the first term is that for a negative index, and 0 for any other.
    return simplified(tirx.max(tirx.max(size + index, 0) * tirx.min(tirx.max(0 - index, 0), 1), index))


def _slice_start(c: Context, start: Any, size: Size) -> Size:
    first = 0 if start is None else _from_start(c, start, size)
    return max(first, 0) if isinstance(first, int) else simplified(tirx.max(first, tirx.IntImm("int64", 0)))


@converts("slice")
def _slice(c: Context, x: relax.Expr, axis: int, start: Any, _: object, step: int) -> relax.Expr:
    return cut(c, x, axis, _slice_start(c, start, shape_of(x)[axis]), c.shape[axis], int(step))


@converts("select")
def _select(c: Context, x: relax.Expr, axis: int, index: Any) -> relax.Expr:
    return c.graph.reshape(cut(c, x, axis, _from_start(c, index, shape_of(x)[axis]), 1), c.shape)


@converts("split_with_sizes")
def _split(c: Context, x: relax.Expr, sizes: list[Any], axis: int) -> list[relax.Expr]:
    parts, start = [], 0
    for size in c.sizes(sizes):
        parts.append(cut(c, x, axis, start, size))
        start = simplified(start + size)
    return parts


@converts("cat")
def _concatenate(c: Context, parts: list[relax.Expr], axis: int) -> relax.Expr:
    shape = c.shape
    axis %= len(shape)
    kept = [c.tensor(x) for x in parts if x.ty.ndim == len(shape) and not equal(shape_of(x)[axis], 0)]
    kept = [c.graph.reshape(x, [*shape[:axis], shape_of(x)[axis], *shape[axis + 1 :]]) for x in kept]
    return c.emit(op.concat(kept, axis)) if len(kept) > 1 else kept[0]


@converts("flip")
def _flip(c: Context, x: relax.Expr, axes: list[int]) -> relax.Expr:
    return functools.reduce(lambda y, axis: c.emit(op.flip(y, axis % x.ty.ndim)), axes, x)


@converts("constant_pad_nd")
def _pad(c: Context, x: relax.Expr, pads: list[Any], value: Any) -> relax.Expr:
    """Negative padding crops."""
    sizes = c.sizes(pads)
    for axis, before, after in zip(range(x.ty.ndim - 1, -1, -1), sizes[::2], sizes[1::2], strict=False):
        if not (equal(before, 0) and equal(after, 0)):
            x = _place(c, x, axis, before, 1, c.shape[axis], c.tensor(value))
    return x


def _place(
    c: Context, x: relax.Expr, axis: int, start: Size, step: int, size: Size, rest: relax.Expr
) -> relax.Expr:
    """An axis of `size`, with x's elements from `start` on, `step` apart, and `rest` everywhere else."""
    offset = c.emit(op.subtract(c.arange(size), c.integer(start)))
    places = c.emit(op.floor_divide(offset, c.integer(step))) if step > 1 else offset
    inside = op.logical_and(
        op.greater_equal(offset, c.integer(0)), op.less(places, c.integer(shape_of(x)[axis]))
    )
    if step > 1:
        inside = op.logical_and(inside, op.equal(op.multiply(places, c.integer(step)), offset))
    inside = c.graph.reshape(c.emit(inside), [size, *[1] * (x.ty.ndim - 1 - axis)])
    return c.apply(op.where, inside, c.emit(op.take(x, places, axis, "clip")), rest)


@converts("slice_scatter")
def _slice_scatter(
    c: Context, x: relax.Expr, part: relax.Expr, axis: int, start: Any, _: object, step: int
) -> relax.Expr:
    size = shape_of(x)[axis]
    return _place(c, c.tensor(part), axis % x.ty.ndim, _slice_start(c, start, size), int(step), size, x)


@converts("select_scatter")
def _select_scatter(c: Context, x: relax.Expr, part: relax.Expr, axis: int, index: Any) -> relax.Expr:
    axis, shape = axis % x.ty.ndim, shape_of(x)
    part = c.graph.reshape(c.tensor(part), [*shape[:axis], 1, *shape[axis + 1 :]])
    places, index = c.arange(shape[axis], axis, len(shape)), _from_start(c, index, shape[axis])
    if c.graph.is_constant(places) and isinstance(index, int):
        return c.apply(op.where, constant(c.graph.array(places) == index), part, x)
    return c.apply(op.where, c.emit(op.equal(places, c.integer(index))), part, x)


@converts("embedding")
def _embedding(c: Context, table: relax.Expr, indices: relax.Expr, *_: object) -> relax.Expr:
    return c.emit(op.take(table, c.checked_indices(indices, shape_of(table)[0]), 0))


@converts("index_select")
def _index_select(c: Context, x: relax.Expr, axis: int, indices: relax.Expr) -> relax.Expr:
    if c.origin != "roll":
        indices = c.checked_indices(indices, shape_of(x)[axis])
    return c.emit(op.take(x, indices, axis % x.ty.ndim))


@converts("gather")
def gather(c: Context, x: relax.Expr, axis: int, indices: relax.Expr, *_: object) -> relax.Expr:
    indices = c.checked_indices(indices, shape_of(x)[axis])
    return c.emit(op.gather_elements(x, indices, axis % x.ty.ndim))


@converts("scatter.src", "scatter.value", "scatter_add")
def _scatter(c: Context, x: relax.Expr, axis: int, indices: relax.Expr, values: Any) -> relax.Expr:
    indices = c.checked_indices(indices, shape_of(x)[axis])
    values = c.tensor(values)
    for other, size in enumerate(shape_of(indices) if values.ty.ndim else []):
        values = cut(c, values, other, 0, size)
    values, how = (
        c.graph.broadcast(values, shape_of(indices)),
        "add" if "_add" in str(c.node.target) else "update",
    )
    return c.emit(op.scatter_elements(x, indices, values, axis % x.ty.ndim, how))


def _flatten_indexed(
    c: Context, x: relax.Expr, indices: list[Any]
) -> tuple[relax.Expr, relax.Expr, list[int], int]:
    """x with its indexed axes joined as one, the index into that, x's axes in their new order, and its place.

    Adjacent indexed axes stay where they are, and others go first, as in NumPy.
    """
    axes, shape = [axis for axis, index in enumerate(indices) if index is not None], shape_of(x)
    if any(dtype_of(indices[axis]) in ("bool", "uint8") for axis in axes):
        raise NotImplementedError("indexing by a mask")
    place = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    others = [axis for axis in range(len(shape)) if axis not in axes]
    flat, zero = None, c.integer(0)
    for axis in axes:
        index, size = c.tensor(indices[axis], c.index_dtype), c.integer(shape[axis])
        if not c.origin.startswith(_OWN_INDICES):
            index = c.checked_indices(index, shape[axis], wraps=c.origin not in ("index_add", "index_copy"))
        index = c.emit(op.where(op.less(index, zero), op.add(index, size), index))
        flat = index if flat is None else c.apply(op.add, c.emit(op.multiply(flat, size)), index)
    order = [*others[:place], *axes, *others[place:]]
    sizes = [shape[axis] for axis in others]
    sizes.insert(place, product(shape[axis] for axis in axes))
    return c.graph.reshape(c.graph.permute(x, order), sizes), flat, order, place


@converts("index.Tensor", "_unsafe_index")
def _index(c: Context, x: relax.Expr, indices: list[Any]) -> relax.Expr:
    joined, flat, _, place = _flatten_indexed(c, x, indices)
    return c.emit(op.take(joined, flat, place))


@converts("index_put")
def _index_put(
    c: Context, x: relax.Expr, indices: list[Any], values: relax.Expr, accumulate: bool
) -> relax.Expr:
    values, first = c.tensor(values), indices[0]
    if len(indices) == 1 and dtype_of(first) == "bool" and equal(product(shape_of(values)), 1):
        mask = c.graph.reshape(first, [*shape_of(first), *[1] * (x.ty.ndim - first.ty.ndim)])
        value = c.graph.reshape(values, [])
        return c.apply(op.where, mask, c.emit(op.add(x, value)) if accumulate else value, x)
    joined, flat, order, place = _flatten_indexed(c, x, indices)
    before, after, count = shape_of(joined)[:place], shape_of(joined)[place + 1 :], product(shape_of(flat))
    values = c.graph.broadcast(values, [*before, *shape_of(flat), *after])
    shape = [*before, count, *after]
    places = c.graph.broadcast(c.graph.reshape(flat, [count, *[1] * len(after)]), shape)
    out = c.emit(
        op.scatter_elements(
            joined, places, c.graph.reshape(values, shape), place, "add" if accumulate else "update"
        )
    )
    out = c.graph.reshape(out, [shape_of(x)[axis] for axis in order])
    return c.graph.permute(out, [order.index(axis) for axis in range(len(order))])


@converts("diagonal")
def _diagonal(c: Context, x: relax.Expr, offset: int, first: int, second: int) -> relax.Expr:
    pair, shape = [first % x.ty.ndim, second % x.ty.ndim], shape_of(x)
    others = [axis for axis in range(len(shape)) if axis not in pair]
    joined = c.graph.reshape(
        c.graph.permute(x, [*others, *pair]), [*c.shape[:-1], product(shape[a] for a in pair)]
    )
    start = c.integer(offset if offset >= 0 else simplified(shape[second] * -offset))
    places = op.add(op.multiply(c.arange(c.shape[-1]), c.integer(simplified(shape[second] + 1))), start)
    return c.emit(op.take(joined, places, len(others)))


@converts("as_strided")
def _as_strided(c: Context, x: relax.Expr, sizes: list[Any], strides: list[Any], offset: Any) -> relax.Expr:
    """The strides name places in memory, so the source must have its own, in some order of its axes."""
    source: torch.Tensor = c.node.all_input_nodes[0].meta["val"]
    order, spacing = list(source.dim_order()), c.sizes(source.stride())
    shape = [shape_of(x)[axis] for axis in order]
    dense = (
        equal(size, 1) or equal(spacing[axis], product(shape[i + 1 :]))
        for i, (axis, size) in enumerate(zip(order, shape, strict=True))
    )
    if not all(dense) or not equal(c.dimensions.size(source.storage_offset()), 0):
        raise NotImplementedError("a source that is not contiguous")
    places = c.integer(c.dimensions.size(offset or 0))
    for axis, (size, stride) in enumerate(zip(c.sizes(sizes), c.sizes(strides), strict=True)):
        places = c.emit(op.add(places, op.multiply(c.arange(size, axis, len(sizes)), c.integer(stride))))
    return c.emit(op.take(c.graph.reshape(c.graph.permute(x, order), [product(shape)]), places, 0))
