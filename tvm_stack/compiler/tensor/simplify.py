"""Bringing each frontend's graph to one form, with no work left on constants."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from tvm_stack.ir.calls import dtype_of, shape_of
from tvm_stack.ir.sizes import is_one
from tvm_stack.ir.tensor_graph import TensorGraph, constant

_RESHAPES = {"reshape", "expand_dims", "squeeze", "flatten", "nn.batch_flatten"}
_OURS = {
    "matmul",
    "nn.conv1d",
    "nn.conv2d",
    "nn.layer_norm",
    "nn.rms_norm",
    "nn.attention",
    "nn.attention_bias",
}
_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negative": np.negative,
    "sqrt": np.sqrt,
}


def fold(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    name, args = graph.name(var), graph.args(var)
    if name in _RESHAPES:
        return graph.reshape(args[0], shape_of(var))
    if name == "permute_dims":
        return graph.permute(args[0], graph.order_of(var) or [])
    if name == "astype":
        return graph.cast(args[0], dtype_of(var))
    if name in _FLOAT_FUNCTIONS and dtype_of(var) == "float32" and all(map(graph.is_constant, args)):
        with np.errstate(all="ignore"):
            return constant(_FLOAT_FUNCTIONS[name](*map(graph.array, args)))
    if name == "power" and graph.scalar(args[1]) in (2, 3) and args[0].ty.ndim == var.ty.ndim:
        square = graph.emit(relax.op.multiply(args[0], args[0]))
        return square if graph.scalar(args[1]) == 2 else graph.emit(relax.op.multiply(square, args[0]))
    return None


def free_transposes(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    """Turns a transposition that moves only axes of size 1 into a reshape, which costs nothing."""
    if (order := graph.order_of(var)) is None:
        return None
    moved = [axis for axis, size in zip(order, shape_of(var), strict=True) if not is_one(size)]
    return graph.reshape(graph.args(var)[0], shape_of(var)) if moved == sorted(moved) else None


def widen(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    """Our kernels take f32, whatever type the model keeps its activations in."""
    if graph.name(var) not in _OURS or dtype_of(var) != "float16":
        return None
    wide = graph.again(var, [graph.cast(arg, "float32") for arg in graph.args(var)])
    return graph.cast(wide, dtype_of(var)) if dtype_of(wide) == "float32" else None


def batch_norm(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    """Writes a batch norm as a scale and a shift, which a convolution before it can take over."""
    item = graph.value(var)
    if not isinstance(item, relax.TupleGetItem) or item.index != 0:
        return None
    args = graph.match(item.tuple_value, "nn.batch_norm")
    if (
        not args
        or (attrs := graph.attrs(item.tuple_value)).training
        or not all(map(graph.is_constant, args[1:]))
    ):
        return None
    gamma, beta, mean, variance = (graph.array(arg).astype(np.float64) for arg in args[1:])
    scale = (gamma if attrs.scale else 1) / np.sqrt(variance + attrs.epsilon)
    shift = (beta if attrs.center else 0) - mean * scale
    shape = [-1, *[1] * (var.ty.ndim - 1 - attrs.axis % var.ty.ndim)]
    scale, shift = (constant(x.reshape(shape).astype(dtype_of(var))) for x in (scale, shift))
    return graph.emit(relax.op.add(graph.emit(relax.op.multiply(args[0], scale)), shift))
