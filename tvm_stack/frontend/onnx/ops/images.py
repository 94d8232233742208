"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax

from tvm_stack.frontend.onnx import arrays, sizes
from tvm_stack.frontend.onnx.arithmetic import add, apply, cast, divide, lowest, multiply, reduce
from tvm_stack.frontend.onnx.node import Node, converts
from tvm_stack.frontend.onnx.ops.shapes import pad
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim
from tvm_stack.frontend.onnx.values import Value, emit, known, require_at_most, require_equal, static


@dataclass
class _Window:
    """A convolution's or a pool's window. Each list has one entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Dim]
    after: list[Dim]

    @property
    def extents(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def output(self, shape: Sequence[Dim]) -> list[Dim]:
        counts = []
        for size, *pads, extent, stride in zip(
            shape, self.before, self.after, self.extents, self.strides, strict=True
        ):
            require_at_most(extent, size + sum(pads))
            counts.append((size + sum(pads) - extent) // stride + 1)
        return counts

    def fit(self, x: Value, fill: float) -> tuple[Value, dict[str, list[int]]]:
        """The input and arguments for Relax's op, which has 2 or 3 spatial axes and takes fixed padding."""
        pads = [self.before, self.after]
        if not arrays.is_static([*self.before, *self.after]):
            for axis, (before, after) in enumerate(zip(*pads, strict=True), 2):
                x = pad(x, axis, before, after, known(fill, x.dtype))
            pads = [[0] * len(self.kernel)] * 2
        arguments = {
            "strides": _two_or_three(self.strides, 1),
            "dilation": _two_or_three(self.dilations, 1),
            "padding": [size for side in pads for size in _two_or_three(static(side), 0)],
        }
        return _flat_image(x), arguments


def _two_or_three(values: Sequence[Any], row: int) -> list[Any]:
    """Gives a value for each spatial axis. A sequence becomes an image of one row, which gets `row`."""
    return [row, *values] if len(values) == 1 else [*values]


def _flat_image(x: Value) -> Value:
    return arrays.unsqueeze(x, 2) if x.rank == 3 else x


def _halves(total: Dim, mode: str) -> tuple[Dim, Dim]:
    return (total // 2, total - total // 2) if mode == "SAME_UPPER" else (total - total // 2, total // 2)


def _window(node: Node, x: Value, kernel: Sequence[Dim]) -> _Window:
    count = x.rank - 2
    if count not in (1, 2, 3):
        raise Refused(f"it has {count} spatial axes, where 1 to 3 are supported")
    strides, dilations = (list(node.attribute(name, [1] * count)) for name in ("strides", "dilations"))
    pads, mode = node.attribute("pads", [0] * 2 * count), node.attribute("auto_pad", "NOTSET")
    if (
        min(*strides, *dilations) < 1
        or min(pads) < 0
        or mode not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    ):
        raise Refused("its strides, dilations or padding are not valid")
    pads = [0] * 2 * count if mode == "VALID" else pads
    window = _Window(
        static(kernel, "its kernel's size"), strides, dilations, [*pads[:count]], [*pads[count:]]
    )
    if mode.startswith("SAME") and node.op != "ConvTranspose":
        for axis, (size, extent, stride) in enumerate(zip(x.shape[2:], window.extents, strides, strict=True)):
            total = sizes.maximum((size - 1) // stride * stride + extent - size, 0)
            window.before[axis], window.after[axis] = _halves(total, mode)
    return window


def convolve(node: Node, x: Value, weight: Value) -> Value:
    node.ignore("kernel_shape")
    return _convolve(x, weight, _window(node, x, weight.shape[2:]), node.attribute("group", 1))


def _convolve(x: Value, weight: Value, window: _Window, groups: int) -> Value:
    require_equal(x.shape[1], weight.shape[1] * groups)
    shape = [x.shape[0], weight.shape[0], *window.output(x.shape[2:])]
    image, arguments = window.fit(x, 0)
    op = relax.op.nn.conv3d if x.rank == 5 else relax.op.nn.conv2d
    call = op(image.expr, _flat_image(weight).expr, groups=groups, **arguments)
    return arrays.reshape(emit(call, [*shape[:2], *_two_or_three(shape[2:], 1)]), shape)


def _with_bias(x: Value, bias: Value | None) -> Value:
    return add(x, arrays.along(bias, 1, x.rank)) if bias else x


@converts("Conv", folds=False)
def _conv(node: Node) -> Value:
    return _with_bias(convolve(node, node[0], node[1]), node.get(2))


@converts("ConvTranspose", folds=False)
def _conv_transpose(node: Node) -> Value:
    """Computes it as a convolution of the input, spread out with zeros, by the mirrored kernel."""
    node.ignore("kernel_shape")
    x, weight, groups = node[0], node[1], node.attribute("group", 1)
    window, mode = _window(node, x, weight.shape[2:]), node.attribute("auto_pad", "NOTSET")
    count, zero = x.rank - 2, known(0, x.dtype)
    extras, wanted = node.attribute("output_padding", [0] * count), node.attribute("output_shape", None)
    require_equal(x.shape[1], weight.shape[0])
    weight = arrays.reshape(weight, [groups, -1, *weight.shape[1:]])
    weight = arrays.reshape(arrays.move_axis(weight, 2, 1), [-1, weight.shape[1], *window.kernel])
    for index, (extent, stride) in enumerate(zip(window.extents, window.strides, strict=True)):
        axis, size = index + 2, x.shape[index + 2]
        whole = (size - 1) * stride + extent + extras[index]
        before, after = window.before[index], window.after[index]
        if wanted or mode.startswith("SAME"):
            total = whole - (wanted[index - count] if wanted else size * stride)
            before, after = _halves(sizes.maximum(total, 0), mode)
            after += sizes.minimum(total, 0) if wanted else 0
        weight = arrays.narrow(weight, axis, window.kernel[index] - 1, window.kernel[index], -1)
        x = pad(arrays.unsqueeze(x, axis + 1), axis + 1, 0, stride - 1, zero)
        x = arrays.reshape(x, [*x.shape[:axis], size * stride, *x.shape[axis + 2 :]])
        before, after = extent - 1 - before, extent - stride + extras[index] - after
        cuts = [sizes.maximum(-side, 0) for side in (before, after)]
        x = arrays.narrow(x, axis, cuts[0], size * stride - sum(cuts))
        window.before[index], window.after[index] = sizes.maximum(before, 0), sizes.maximum(after, 0)
    window.strides = [1] * count
    return _with_bias(_convolve(x, weight, window, groups), node.get(2))


def _pool(name: str, x: Value, window: _Window) -> Value:
    """An average counts the padding."""
    shape = [*x.shape[:2], *window.output(x.shape[2:])]
    image, arguments = window.fit(x, lowest(x.dtype) if name == "max" else 0)
    op = getattr(relax.op.nn, f"{name}_pool{image.rank - 2}d")
    call = op(image.expr, _two_or_three(window.kernel, 1), count_include_pad=name == "avg", **arguments)
    return arrays.reshape(emit(call, [*shape[:2], *_two_or_three(shape[2:], 1)]), shape)


def _covered(window: _Window, axis: int, count: Dim, start: Dim, end: Dim) -> Value:
    """How many taps of each of `count` windows fall from `start` to before `end`."""
    firsts = arrays.arange(count, -window.before[axis], window.strides[axis])
    taps = add(arrays.unsqueeze(firsts, 1), arrays.arange(window.kernel[axis], 0, window.dilations[axis]))
    inside = apply("logical_and", apply("greater_equal", taps, start), apply("less", taps, end))
    return reduce("sum", cast(inside, "int32"), [1])


@converts("MaxPool", "AveragePool", "LpPool", folds=False)
def _pooling(node: Node) -> Value:
    x = node[0]
    node.ignore("storage_order")  # of the indices, which are not made
    window = _window(node, x, node.attribute("kernel_shape"))
    stated, dilated = list(window.after), max(window.dilations) > 1
    if dilated and node.attribute("auto_pad", "").startswith("SAME"):
        raise Refused("ONNX and ONNX Runtime pad a dilated window differently under auto_pad")
    if node.attribute("ceil_mode", 0) and node.attribute("auto_pad", "NOTSET") in ("", "NOTSET"):
        # More padding admits a last, partial window, so long as it starts before the input ends.
        for axis, (after, extent, stride) in enumerate(
            zip(stated, window.extents, window.strides, strict=True)
        ):
            window.after[axis] = sizes.minimum(after + stride - 1, extent - 1)
    if node.op == "MaxPool":
        return _pool("max", x, window)
    taps = sizes.product(window.kernel)
    if node.op == "LpPool":
        p = node.attribute("p", 2)
        return apply("power", multiply(_pool("avg", apply("power", apply("abs", x), p), window), taps), 1 / p)
    result, padded = _pool("avg", x, window), node.attribute("count_include_pad", 0)
    for axis, size in enumerate(x.shape[2:]):
        start, end = (-window.before[axis], size + stated[axis]) if padded else (0, size)
        if (start, end) != (-window.before[axis], size + window.after[axis]):
            counts = cast(_covered(window, axis, result.shape[axis + 2], start, end), x.dtype)
            if counts.constant is not None and (counts.constant == window.kernel[axis]).all():
                continue
            # ONNX's evaluator counts taps past the padding, and ONNX Runtime does not. PyTorch settles it,
            # but has no dilated average.
            if padded and dilated:
                raise Refused("ONNX and ONNX Runtime average a dilated window past the padding differently")
            result = multiply(result, arrays.along(divide(window.kernel[axis], counts), axis + 2, x.rank))
    return result


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pooling(node: Node) -> Value:
    x, axes = node[0], range(2, node[0].rank)
    if node.op != "GlobalLpPool":
        return reduce("max" if node.op == "GlobalMaxPool" else "mean", x, axes, keep=True)
    p = node.attribute("p", 2)
    return apply("power", reduce("sum", apply("power", apply("abs", x), p), axes, keep=True), 1 / p)
