"""ATen's ops that reduce, scan or sort an axis."""

import math
from functools import partial
from typing import Any

from tvm import relax
from tvm.relax import op

from tvm_stack.frontend.torch.context import CONVERTERS, Context, converts
from tvm_stack.ir.calls import dtype_of, shape_of
from tvm_stack.ir.sizes import product

_REDUCTIONS = {"sum": op.sum, "mean": op.mean, "prod": op.prod, "amax": op.max, "amin": op.min}
_REDUCTIONS |= {"max.default": op.max, "min.default": op.min}


def _axes(x: relax.Expr, axes: Any) -> list[int]:
    """Sorts the axes, counted from the front. None or an empty list means every axis."""
    axes = [axes] if isinstance(axes, int) else axes if isinstance(axes, list | tuple) else None
    return sorted(axis % x.ty.ndim for axis in axes) if axes and x.ty.ndim else list(range(x.ty.ndim))


def _summing_type(dtype: str) -> str:
    return {"bool": "int32", "float16": "float32"}.get(dtype, dtype)


def _reduce(function: Any, c: Context, x: relax.Expr, axes: Any = None, *_: object) -> relax.Expr:
    x = c.tensor(c.tensor(x), _summing_type(c.dtype))
    return c.graph.reshape(c.emit(function(x, _axes(x, axes), keepdims=True)), c.shape) if x.ty.ndim else x


CONVERTERS.update({name: partial(_reduce, function) for name, function in _REDUCTIONS.items()})


@converts("any")
def _any(c: Context, x: relax.Expr, *rest: Any) -> relax.Expr:
    """For a uint8 input the result is uint8 too, but still 0 or 1."""
    return _reduce(op.max, c, c.tensor(x, "bool"), *rest)


@converts("argmax", "argmin")
def _position(c: Context, x: relax.Expr, axis: int | None, _: object = None) -> relax.Expr:
    x = c.tensor(x, _summing_type(dtype_of(x)))
    if axis is None or not x.ty.ndim:
        x, axis = c.graph.reshape(x, [product(shape_of(x))]), 0
    function = op.argmax if "max" in str(c.node.target) else op.argmin
    return c.graph.reshape(c.emit(function(x, axis % x.ty.ndim)), c.shape)


@converts("max.dim", "min.dim")
def _extreme(c: Context, x: relax.Expr, axis: int, _: object) -> list[relax.Expr]:
    return [_reduce(op.max if "max" in str(c.node.target) else op.min, c, x, axis), _position(c, x, axis)]


@converts("var.correction")
def _variance(c: Context, x: relax.Expr, axes: Any, correction: float | None, _: object) -> relax.Expr:
    dtype, axes = _summing_type(c.dtype), _axes(x, axes)
    x = c.tensor(x, dtype)
    centered = c.emit(op.subtract(x, op.mean(x, axes, keepdims=True)))
    variance = c.emit(op.mean(op.multiply(centered, centered), axes, keepdims=True))
    if correction != 0:
        count = c.tensor(c.integer(product(shape_of(x)[axis] for axis in axes)), dtype)
        freedom = op.maximum(op.subtract(count, c.tensor(correction or 1, dtype)), c.tensor(0, dtype))
        variance = c.emit(op.divide(op.multiply(variance, count), freedom))
    return c.graph.reshape(variance, c.shape)


@converts("var_mean.correction")
def _moments(c: Context, x: relax.Expr, axes: Any, *rest: Any) -> list[relax.Expr]:
    return [_variance(c, x, axes, *rest), _reduce(op.mean, c, x, axes)]


@converts("linalg_vector_norm")
def _vector_norm(c: Context, x: relax.Expr, order: float, axes: Any, *_: object) -> relax.Expr:
    dtype, axes = _summing_type(c.dtype), _axes(x, axes)
    sizes, power = c.emit(op.abs(c.tensor(x, dtype))), c.tensor(order, dtype)
    if math.isinf(order):
        norm = (op.max if order > 0 else op.min)(sizes, axes)
    elif order in (0, 1):
        norm = op.sum(sizes if order else op.astype(op.not_equal(sizes, c.tensor(0, dtype)), dtype), axes)
    elif order == 2:
        norm = op.sqrt(op.sum(op.multiply(sizes, sizes), axes))
    else:
        norm = op.power(op.sum(op.power(sizes, power), axes), c.tensor(1 / order, dtype))
    return c.graph.reshape(c.emit(norm), c.shape)


@converts("_softmax", "_log_softmax")
def _softmax(c: Context, x: relax.Expr, axis: int, _: object) -> relax.Expr:
    function = op.nn.log_softmax if "log" in str(c.node.target) else op.nn.softmax
    x = c.graph.with_rank(c.tensor(x, _summing_type(c.dtype)), max(x.ty.ndim, 1))
    return c.graph.reshape(c.emit(function(x, axis % x.ty.ndim)), c.shape)


@converts("cumsum", "cumprod")
def _scan(c: Context, x: relax.Expr, axis: int, _: object) -> relax.Expr:
    function = op.cumsum if "sum" in str(c.node.target) else op.cumprod
    return c.emit(function(c.tensor(c.tensor(x), _summing_type(c.dtype)), axis % x.ty.ndim))


@converts("topk")
def _top_k(c: Context, x: relax.Expr, k: int, axis: int, largest: bool, _: object) -> list[relax.Expr]:
    if not isinstance(k, int):
        raise NotImplementedError("a k that depends on a size")
    both = c.emit(op.topk(x, k, axis % x.ty.ndim, "both", largest, "int64"))
    return [c.emit(relax.TupleGetItem(both, index)) for index in (0, 1)]


@converts("sort.default")
def _sort(c: Context, x: relax.Expr, axis: int, descending: bool) -> list[relax.Expr]:
    order = c.emit(op.argsort(x, axis % x.ty.ndim, descending, "int64"))
    return [c.emit(op.gather_elements(x, order, axis % x.ty.ndim)), order]


@converts("sort.stable")
def _stable_sort(c: Context, x: relax.Expr, _: object, axis: int, descending: bool) -> list[relax.Expr]:
    return _sort(c, x, axis, descending)
