"""Convolutions as our ops, which want channels last. The ops between two of them then keep that order."""

import numpy as np
from tvm import relax

from tvm_stack.compiler.tensor.matmul import linear
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.ir.calls import OpCall, dtype_of, shape_of
from tvm_stack.ir.formulas import ELEMENTWISE
from tvm_stack.ir.sizes import is_static, product, same_shape
from tvm_stack.ir.tensor_graph import Array, TensorGraph
from tvm_stack.ops import ConvWindow, GroupedConv, Linear, Patches

_LAYOUTS = {"nn.conv1d": ("NCW", "OIW"), "nn.conv2d": ("NCHW", "OIHW")}
POINTWISE = {
    *ELEMENTWISE,
    "clip",
    "nn.leakyrelu",
    "nn.relu6",
    "astype",
    "where",
    "abs",
    "sqrt",
    "rsqrt",
    "less",
}
POINTWISE |= {"greater", "less_equal", "greater_equal"}
_POOLS = {"nn.max_pool2d": relax.op.nn.max_pool2d, "nn.avg_pool2d": relax.op.nn.avg_pool2d}


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def convolution(constants: Constants, graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    if (name := graph.name(var)) not in _LAYOUTS:
        return None
    (x, weight), attrs, rank = graph.args(var), graph.attrs(var), var.ty.ndim
    if (attrs.data_layout, attrs.kernel_layout) != _LAYOUTS[name] or attrs.out_layout != attrs.data_layout:
        return None
    if any(dtype_of(part) != "float32" for part in (var, x, weight)) or not is_static(*shape_of(weight)):
        return None

    def pair(values: list[int], height: int) -> tuple[int, int]:
        """A sequence is an image of one row."""
        return (height, int(values[0])) if rank == 3 else (int(values[0]), int(values[1]))

    (outputs, per_group, *size), (batch, _, *places) = shape_of(weight), shape_of(var)
    window = ConvWindow(
        pair(size, 1), pair(attrs.strides, 1), pair(attrs.dilation, 1), pair(attrs.padding, 0)
    )
    channels, row = per_group * attrs.groups, [1] if rank == 3 else []
    image = graph.reshape(graph.permute(x, _to_last(rank)), [batch, *row, *shape_of(x)[2:], channels])
    pixels = [batch, *row, *places]
    if attrs.groups > 1 or not graph.is_constant(weight):
        taps = graph.reshape(
            graph.permute(weight, [*range(2, rank), 1, 0]), [*window.size, per_group, outputs]
        )
        op = GroupedConv(window, channels, outputs, int(attrs.groups))
        out = graph.call(OpCall(op), [image, taps], [*pixels, outputs])
    else:
        matrix = graph.array(weight).transpose(_to_last(rank)).reshape(outputs, -1)
        if window != ConvWindow((1, 1)) or not same_shape(shape_of(image)[:3], pixels):
            patches = Patches(window, channels, inexact=_has_fractions(matrix))
            image = graph.call(OpCall(patches), [image], [*pixels, product(size) * channels])
        out = linear(graph, constants, image, matrix)
    return graph.permute(graph.reshape(out, [batch, *places, outputs]), _to_first(rank))


def _has_fractions(matrix: Array) -> bool:
    return bool(np.isfinite(matrix).all() and (matrix != matrix.round()).any())


def keep_channels_last(graph: TensorGraph) -> None:
    """Moves the transposition after each convolution down the graph, until another cancels it."""
    moving: set[relax.Var] = set()
    for var in graph.order:
        if (order := graph.order_of(var)) and order == _to_first(len(order)):
            source = graph.args(var)[0]
            if len(order) == 4 or graph.match_op(
                (graph.match(source, "reshape") or [source])[0], (Linear, GroupedConv)
            ):
                moving.add(var)
        if not moving.isdisjoint(graph.operands(var)) and (value := _moved(graph, var)) is not None:
            graph.define(var, value)
            moving.add(var)


def _moved(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    name, args = graph.name(var), graph.args(var)
    if name == "permute_dims":
        return graph.permute(args[0], graph.order_of(var) or [])
    if name == "concat" and isinstance(args[0], relax.Tuple):
        args = list(args[0].fields)
    tensors = [x for x in args if isinstance(x.ty, relax.TensorType)]
    rank = max((x.ty.ndim for x in tensors), default=0)
    if rank not in (3, 4) or not any(graph.order_of(x) == _to_first(rank) for x in tensors):
        return None
    attrs, first = graph.attrs(var), _to_first(rank)

    def last(x: relax.Expr) -> relax.Expr:
        plain = not isinstance(x.ty, relax.TensorType) or x.ty.ndim == 0
        return x if plain else graph.permute(graph.with_rank(x, rank), _to_last(rank))

    if name == "reshape" and var.ty.ndim in (3, 4) and same_shape(shape_of(var)[:2], shape_of(args[0])[:2]):
        shape, order = shape_of(var), _to_last(var.ty.ndim)
        return graph.permute(
            graph.reshape(last(args[0]), [shape[axis] for axis in order]), _to_first(len(order))
        )
    if name in POINTWISE:
        return graph.permute(graph.again(var, [last(x) for x in args]), first)
    if name == "concat" and attrs.axis is not None:
        return graph.permute(graph.emit(relax.op.concat([last(x) for x in args], first[attrs.axis])), first)
    if name in _POOLS and attrs.layout == attrs.out_layout == "NCHW":
        sizes = [list(map(int, x)) for x in (attrs.pool_size, attrs.strides, attrs.padding, attrs.dilation)]
        pooled = _POOLS[name](last(args[0]), *sizes, attrs.ceil_mode, attrs.count_include_pad, "NHWC")
        return graph.permute(graph.emit(pooled), first)
    if name == "mean" and attrs.axis is not None and rank == 4:
        mean = relax.op.mean(last(args[0]), [first[int(axis)] for axis in attrs.axis], keepdims=True)
        return graph.reshape(graph.permute(graph.emit(mean), first), shape_of(var))
    return None
