"""Ops that make, read or rearrange shapes."""

import math

import numpy as np

from tvm_stack.frontend.onnx import arrays, sizes
from tvm_stack.frontend.onnx.arithmetic import add, apply, cast, multiply, subtract, where
from tvm_stack.frontend.onnx.arrays import axis_of, replaced
from tvm_stack.frontend.onnx.node import Node, converts, numpy_type
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import LARGEST, Dim, Size, at_most, product
from tvm_stack.frontend.onnx.values import Value, known, require_at_most, require_equal, static


@converts("Constant")
def _constant(node: Node) -> Value:
    (name,) = node.attributes
    return known(node.attribute(name), "float32" if "float" in name else "int64" if "int" in name else None)


@converts("Shape")
def _shape(node: Node) -> Value:
    return known(node[0].shape[node.attribute("start", 0) : node.attribute("end", None)], "int64")


@converts("Size")
def _size(node: Node) -> Value:
    return known(product(node[0].shape), "int64")


def _needed(node: Node, index: int, what: str) -> list[Dim]:
    if (found := node.sizes(index, what)) is None:
        raise Refused(f"it lacks its {what}")
    return found


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Value:
    fill = known(node.attribute("value", np.float32(0)))
    return arrays.broadcast_to(arrays.reshape(fill, []), _needed(node, 0, "shape"))


@converts("Range")
def _range(node: Node) -> Value:
    node.ignore("stash_type")
    start, dtype = node[0], node[0].dtype
    (first,), (limit,), (step,) = (_needed(node, *pair) for pair in enumerate(("start", "limit", "step")))
    if start.is_float and not any(isinstance(size, Size) for size in (first, limit, step)):
        limits = np.array([first, limit, step], np.float64)
        count: Dim = max(math.ceil((limits[1] - limits[0]) / limits[2]), 0)
    else:
        if any(not isinstance(size, Size) and size % 1 for size in (first, limit, step)):
            raise Refused("a range of a dynamic length needs a whole start and step")
        first, limit = (size if isinstance(size, Size) else int(size) for size in (first, limit))
        (step,) = map(int, static([step], "its step"))
        count = sizes.maximum(-(sizes.floor((first - limit) * (1 if step > 0 else -1)) // abs(step)), 0)
        if not start.is_float:
            return cast(arrays.arange(count, first, step), dtype)
    return add(multiply(cast(arrays.arange(count), dtype), step), arrays.reshape(start, []))


@converts("EyeLike")
def _eye(node: Node) -> Value:
    dtype = numpy_type(node.attribute("dtype")) if "dtype" in node.attributes else node[0].dtype
    return cast(apply("equal", _diagonals(*node[0].shape), node.attribute("k", 0)), dtype)


def _diagonals(rows: Dim, columns: Dim) -> Value:
    return subtract(arrays.arange(columns), arrays.unsqueeze(arrays.arange(rows), 1))


@converts("Trilu")
def _triangle(node: Node) -> Value:
    x, k = node[0], node.get(1)
    test = "greater_equal" if node.attribute("upper", 1) else "less_equal"
    return where(apply(test, _diagonals(*x.shape[-2:]), arrays.reshape(k, []) if k else 0), x, 0)


@converts("Reshape")
def _reshape(node: Node) -> Value:
    x, copies = node[0], not node.attribute("allowzero", 0)
    shape = [
        x.shape[axis] if size == 0 and copies else size for axis, size in enumerate(_needed(node, 1, "shape"))
    ]
    return arrays.reshape(x, shape)


@converts("Flatten")
def _flatten(node: Node) -> Value:
    x, axis = node[0], node.attribute("axis", 1)
    return arrays.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(node: Node) -> Value:
    x, axes = node[0], node.integers(1, "axes")
    if not axes:
        for size in x.shape:
            if isinstance(size, Size):  # at 1, the result would have another rank
                require_at_most(2, size)
        return arrays.reshape(x, [size for size in x.shape if size != 1])
    axes = [axis_of(axis, x.rank) for axis in axes]
    for axis in axes:
        require_equal(x.shape[axis], 1)
    return arrays.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Value:
    return arrays.unsqueeze(node[0], *static(_needed(node, 1, "axes"), "its axes"))


@converts("Transpose")
def _transpose(node: Node) -> Value:
    return arrays.transpose(node[0], node.attribute("perm", range(node[0].rank)[::-1]))


@converts("Expand")
def _expand(node: Node) -> Value:
    return arrays.broadcast_to(node[0], arrays.broadcast_shapes(node[0].shape, _needed(node, 1, "shape")))


@converts("Tile")
def _tile(node: Node) -> Value:
    x = node[0]
    for axis, times in zip(range(x.rank), _needed(node, 1, "repeats"), strict=True):
        x = arrays.repeat(x, axis, times, each=False)
    return x


@converts("Concat")
def _concat(node: Node) -> Value:
    return arrays.concat(node.rest(), node.attribute("axis", 1))


@converts("Split")
def _split(node: Node) -> list[Value]:
    x, parts = node[0], len(node.wanted)
    axis = axis_of(node.attribute("axis", 0), x.rank)
    size, counts = x.shape[axis], node.sizes(1, "split")
    if not counts and node.attribute("num_outputs", 0):
        each = (size + parts - 1) // parts
        counts = [*[each] * (parts - 1), size - each * (parts - 1)]
    return arrays.split(x, axis, counts or [size // parts] * parts)


def _slice_end(index: Dim, size: Dim, least: int, most: Dim) -> Dim:
    """Where a slice starts or stops, counted from the front and clamped."""
    if isinstance(index, int) and abs(index) >= LARGEST:
        return most if index > 0 else least
    if at_most(index, 0) and index != 0:
        require_at_most(index, -1)
        index += size
    else:
        require_at_most(0, index)
    if isinstance(index, Size) and isinstance(size, int):
        # A table that is cut to a dynamic length, as positions are, limits that length.
        require_at_most(least, index)
        require_at_most(index, most)
        return index
    return sizes.minimum(sizes.maximum(index, least), most)


@converts("Slice")
def _slice(node: Node) -> Value:
    x, starts, ends = node[0], _needed(node, 1, "starts"), _needed(node, 2, "ends")
    axes = node.integers(3, "axes") or range(len(starts))
    steps = node.integers(4, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis_of(axis, x.rank)]
        step = max(-LARGEST, min(step, LARGEST))
        if step > 0:
            start, end = _slice_end(start, size, 0, size), _slice_end(end, size, 0, size)
            count = (end - start + step - 1) // step
        else:
            start, end = _slice_end(start, size, 0, size - 1), _slice_end(end, size, -1, size - 1)
            count = (start - end - step - 1) // -step
        x = arrays.narrow(x, axis, start, sizes.maximum(count, 0), step)
    return x


def pad(x: Value, axis: int, before: Dim, after: Dim, fill: Value) -> Value:
    blocks = [arrays.broadcast_to(fill, replaced(x.shape, axis, count)) for count in (before, after)]
    return arrays.concat([blocks[0], x, blocks[1]], axis)


@converts("Pad")
def _pad(node: Node) -> Value:
    x, mode = node[0], node.attribute("mode", "constant")
    pads = _needed(node, 1, "paddings" if node.opset < 2 else "pads")
    axes = [axis_of(axis, x.rank) for axis in node.integers(3, "axes") or range(x.rank)]
    fill = arrays.reshape(node.get(2) or known(node.attribute("value", 0), x.dtype), [])
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        cuts = [sizes.maximum(-count, 0) for count in (before, after)]
        before, after, size = sizes.maximum(before, 0), sizes.maximum(after, 0), x.shape[axis] - sum(cuts)
        if mode == "constant":  # a cut may reach into the padding at the other end
            require_at_most(0, before + size + after)
            x = arrays.narrow(pad(x, axis, before, after, fill), axis, cuts[0], before + size + after)
            continue
        require_at_most(0, size)
        x = arrays.narrow(x, axis, cuts[0], size)
        if before != 0 or after != 0:
            require_at_most(1, size)
            x = arrays.take(x, _folded(arrays.arange(before + size + after, -before), size, mode), axis)
    return x


def _folded(places: Value, size: Dim, mode: str) -> Value:
    """The element that stands in for each place, in or outside an axis."""
    if mode == "edge":
        return apply("minimum", apply("maximum", places, 0), size - 1)
    if mode == "wrap":
        return apply("floor_mod", places, size)
    if mode != "reflect":
        raise Refused(f"its mode {mode} is not supported")
    period = sizes.maximum(2 * (size - 1), 1)
    places = apply("floor_mod", places, period)
    return apply("minimum", places, subtract(period, places))


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Value:
    (batch, channels, height, width), block = node[0].shape, node.attribute("blocksize")
    x = arrays.reshape(node[0], [batch, channels, height // block, block, width // block, block])
    order = {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}[node.attribute("mode", "DCR")]
    return arrays.reshape(arrays.transpose(x, order), [batch, channels * block**2, *x.shape[2::2]])
