"""Relax ops to TIR: TVM's own rules, and ours where it has none, or has one that is unsafe or inexact."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx, topi

from tvm_stack.errors import BuildError
from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.generic import serial
from tvm_stack.kernels.generic.arithmetic import is_float
from tvm_stack.kernels.generic.indices import long, static

_COMBINES: dict[str, serial.Combine | None] = {
    "update": None,
    "add": operator.add,
    "mul": operator.mul,
    "min": tirx.min,
    "max": tirx.max,
}


def legalize(skip_ops: Sequence[str] = ()) -> tvm.transform.Pass:
    rules: dict[str, Callable[[relax.BlockBuilder, relax.Call], relax.Expr]] = {
        **{
            name: partial(_arithmetic, getattr(topi, name))
            for name in ("add", "subtract", "multiply", "divide")
        },
        **{f"nn.max_pool{rank}d": _max_pool for rank in (1, 2, 3)},
        "nn.leakyrelu": _leaky_relu,
        "sign": partial(_unless_unsigned, lambda x, number: relax.op.minimum(x, number(1))),
        "negative": partial(_unless_unsigned, lambda x, number: relax.op.subtract(number(0), x)),
        "cumsum": partial(_scan, operator.add, 0),
        "cumprod": partial(_scan, operator.mul, 1),
        "max": partial(_extreme, topi.any),
        "min": partial(_extreme, topi.all),
        "argmax": partial(_arg_extreme, te.max),
        "argmin": partial(_arg_extreme, te.min),
        "take": _take,
        "topk": _top_k,
        "sort": partial(_sort, 0),
        "argsort": partial(_sort, 1),
        "scatter_elements": _scatter_elements,
        "scatter_nd": _scatter_nd,
        "nn.group_norm": _group_norm,
        "nn.instance_norm": _instance_norm,
    }
    named = {f"relax.{name}": rule for name, rule in rules.items()}
    return relax.transform.LegalizeOps(named, skip_ops=list(skip_ops))


def _usual(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return call.op.get_attr("FLegalize")(bb, call)


def _arithmetic(function: Any, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """A zero stays a tensor. As a number, TVM would fold x * 0 and 0 / x to 0, also for NaN and infinity."""
    numbers = [x for x in call.args if isinstance(x, tvm.ir.Constant) and isinstance(x.ty, relax.TensorType)]
    if is_float(str(call.ty.dtype)) and any(not x.ty.ndim and x.value.numpy() == 0 for x in numbers):
        return bb.call_te(function, *call.args)
    return _usual(bb, call)


def _leaky_relu(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    if call.attrs.alpha:
        return _usual(bb, call)
    x, zero = call.args[0], relax.const(0, str(call.ty.dtype))
    return relax.op.where(relax.op.greater(x, zero), x, relax.op.multiply(x, zero))


def _unless_unsigned(ours: Callable[..., relax.Expr], bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Replaces, for unsigned types, a TVM rule that needs a -1. `ours` takes (x, a maker of constants)."""
    if not (dtype := str(call.ty.dtype)).startswith("uint"):
        return _usual(bb, call)
    return ours(call.args[0], partial(relax.const, dtype=dtype))


def _max_pool(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM pads with the lowest finite float, which would win over -inf."""
    result, dtype = _usual(bb, call), str(call.ty.dtype)
    if dtype.startswith("float"):

        def unbounded(x: Expr) -> Expr:
            return tirx.const(-math.inf, dtype) if x.value <= float(np.finfo(dtype).min) else x

        function = bb.get()[result.args[0]]
        body = tvm_ffi.structural_map(function.body, (tirx.FloatImm, unbounded))
        bb.update_func(result.args[0], function.with_body(body))
    return result


def _along(x: te.Tensor, axis: Any) -> tuple[te.Tensor, int]:
    """Returns x and a non-negative axis. With no axis, x is flattened."""
    if axis is None or not x.shape:
        return topi.reshape(x, [math.prod(x.shape, start=long(1))]), 0
    return x, int(axis) % len(x.shape)


def _scan(combine: serial.Combine, first: int, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def scan(x: te.Tensor) -> te.Tensor:
        x, axis = _along(x, call.attrs.axis)
        return serial.scan(x, axis, str(call.ty.dtype), bool(call.attrs.exclusive), combine, first)

    return bb.call_te(scan, call.args[0])


def _extreme(reduce: Any, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM has no max or min for bools, where they are `any` and `all`."""
    if str(call.ty.dtype) != "bool":
        return _usual(bb, call)

    def any_or_all(x: te.Tensor) -> te.Tensor:
        axes = None if call.attrs.axis is None else list(call.attrs.axis)
        return reduce(x, axes, call.attrs.keepdims)

    return bb.call_te(any_or_all, call.args[0])


def _arg_extreme(extreme: Any, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Two reductions that lanes can share: the extreme, and its first place. NaN counts as the extreme."""

    def arg_extreme(x: te.Tensor) -> te.Tensor:
        x, axis = _along(x.astype("int32") if x.dtype == "bool" else x, call.attrs.axis)
        rows = [size for i, size in enumerate(x.shape) if i != axis]
        k, j = (te.reduce_axis((0, x.shape[axis]), name) for name in "kj")
        best = te.compute(rows, lambda *i: extreme(x[(*i[:axis], k, *i[axis:])], k), "best")

        def place(*i: Expr) -> Expr:
            value = x[(*i[:axis], j, *i[axis:])]
            hit = tirx.EQ(value, best[i])
            hit = tirx.Or(hit, tirx.isnan(value)) if is_float(str(x.dtype)) else hit
            return te.min(tirx.Select(hit, j.var.astype("int32"), tirx.max_value("int32")), j)

        result = te.compute(rows, place, "place").astype(str(call.ty.dtype))
        shape = list(call.ty.shape.values)
        if len(shape) == len(rows):
            return result
        return topi.expand_dims(result, axis, len(shape) - len(rows))

    return bb.call_te(arg_extreme, call.args[0])


def _take(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's own rule warns of reads out of bounds, which the default schedules do not make."""
    if call.attrs.mode != "fast" or not isinstance(call.args[1].ty, relax.TensorType):
        return _usual(bb, call)

    def take(x: te.Tensor, indices: te.Tensor) -> te.Tensor:
        x, axis = _along(x, call.attrs.axis)
        shape, end = list(x.shape), axis + indices.ndim
        shape[axis : axis + 1] = indices.shape
        return te.compute(shape, lambda *i: x[(*i[:axis], indices(*i[axis:end]), *i[end:])], "take")

    return bb.call_te(take, *call.args)


def _top_k(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs = call.attrs

    def top_k(x: te.Tensor) -> list[te.Tensor]:
        x, axis = _along(x, attrs.axis)
        if attrs.k > (length := static(x.shape[axis]) or math.inf):
            raise BuildError(f"The model takes the top {attrs.k} of {length} values. Lower its k.")
        count = long(attrs.k) if attrs.k > 0 else x.shape[axis]
        return serial.ranked(x, axis, count, bool(attrs.largest), str(attrs.dtype))

    both = bb.call_te(top_k, call.args[0])
    return both if attrs.ret_type == "both" else bb.emit(both)[int(attrs.ret_type == "indices")]


def _sort(part: int, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def sort(x: te.Tensor) -> list[te.Tensor]:
        x, axis = _along(x, call.attrs.axis)
        dtype = str(call.ty.dtype) if part else "int32"
        return serial.ranked(x, axis, x.shape[axis], bool(call.attrs.descending), dtype)

    return bb.emit_te(sort, call.args[0])[part]


def _combine(call: relax.Call) -> serial.Combine | None:
    if (name := str(call.attrs.reduction)) not in _COMBINES:
        raise BuildError(f"The model scatters with {name!r}. Only {', '.join(_COMBINES)} are supported.")
    return _COMBINES[name]


def _scatter_elements(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def scatter_elements(*arrays: te.Tensor) -> te.Tensor:
        data, indices, updates = arrays
        return serial.scatter_elements(data, indices, updates, call.attrs.axis % data.ndim, _combine(call))

    return bb.call_te(scatter_elements, *call.args)


def _scatter_nd(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def scatter_nd(data: te.Tensor, indices: te.Tensor, updates: te.Tensor) -> te.Tensor:
        return serial.scatter_nd(data, indices, updates, _combine(call))

    return bb.call_te(scatter_nd, *call.args)


def _normalized(
    x: te.Tensor, axes: list[int], attrs: Any, affine: Callable[..., tuple[Expr, Expr]]
) -> te.Tensor:
    """Takes two passes: TVM subtracts the squared mean from the mean square, and loses a small variance."""
    kept = [i for i in range(x.ndim) if i not in axes]
    dtype = "float32" if x.dtype == "float16" else str(x.dtype)
    count = math.prod((x.shape[i] for i in axes), start=long(1)).astype(dtype)

    def total(term: Callable[[Expr, tuple[Expr, ...]], Expr]) -> te.Tensor:
        reduced = [te.reduce_axis((0, x.shape[i]), "k") for i in axes]

        def row(*place: Expr) -> Expr:
            index = dict(zip(kept + axes, [*place, *reduced], strict=True))
            return te.sum(term(x[tuple(index[i] for i in range(x.ndim))].astype(dtype), place), reduced)

        return te.compute([x.shape[i] for i in kept], row, "total")

    sums = total(lambda value, _: value)
    squares = total(lambda value, row: (value - sums[row] / count) * (value - sums[row] / count))

    def element(*index: Expr) -> Expr:
        row, (weight, bias) = tuple(index[i] for i in kept), affine(*index)
        spread = tirx.rsqrt(squares[row] / count + tirx.const(attrs.epsilon, dtype))
        result = (x[index].astype(dtype) - sums[row] / count) * spread
        result = result * weight.astype(dtype) if attrs.scale else result
        return (result + bias.astype(dtype) if attrs.center else result).astype(x.dtype)

    return te.compute(x.shape, element, "normalized")


def _group_norm(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs, shape = call.attrs, list(call.args[0].ty.shape.values)
    channel = attrs.channel_axis % len(shape)
    size = shape[channel] // attrs.num_groups
    others = [axis + (axis > channel) for axis in (int(axis) % len(shape) for axis in attrs.axes)]

    def group_norm(x: te.Tensor, weight: te.Tensor, bias: te.Tensor) -> te.Tensor:
        def affine(*index: Expr) -> tuple[Expr, Expr]:
            own = index[channel] * x.shape[channel + 1] + index[channel + 1]
            return weight[own], bias[own]

        return _normalized(x, sorted({channel + 1, *others} - {channel}), attrs, affine)

    grouped = relax.op.reshape(
        call.args[0], [*shape[:channel], attrs.num_groups, size, *shape[channel + 1 :]]
    )
    return relax.op.reshape(bb.emit_te(group_norm, bb.emit(grouped), *call.args[1:]), shape)


def _instance_norm(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def instance_norm(x: te.Tensor, weight: te.Tensor, bias: te.Tensor) -> te.Tensor:
        channel, axes = call.attrs.channel_axis, sorted(int(axis) % x.ndim for axis in call.attrs.axes)
        return _normalized(x, axes, call.attrs, lambda *i: (weight[i[channel]], bias[i[channel]]))

    return bb.call_te(instance_norm, *call.args)
