"""Arithmetic on values. Each function folds constants and sizes, and otherwise emits Relax."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from tvm import relax

from tvm_stack.frontend.onnx import arrays, sizes
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim, Size
from tvm_stack.frontend.onnx.values import (
    Array,
    Span,
    Value,
    emit,
    known,
    require_at_most,
    run_time_type,
    span_of,
    widened,
)

Operand: TypeAlias = Value | Size | int | float

_SIZES_AT_MOST = 64  # elements, in a tensor whose arithmetic is done on sizes
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf")


def _truncated(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# Relax's ops that NumPy names otherwise.
_NUMPY: dict[str, Callable[..., Any]] = {
    "divide": _truncated,
    "mod": np.fmod,
    "floor_mod": np.mod,
    "bitwise_not": np.invert,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def _decide(yes: bool, no: bool) -> bool | None:
    return True if yes else False if no else None


def _less(a: Dim, b: Dim) -> bool | None:
    scale = sizes.denominator(b - a)
    return _decide(sizes.at_most(1, (b - a) * scale), sizes.at_most(b, a))


def _negated(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


def _equal(a: Dim, b: Dim) -> bool | None:
    return _decide(a == b, bool(_less(a, b) or _less(b, a)))


def _size_quotient(a: Dim, b: Dim) -> Dim | None:
    """Rounds toward zero."""
    if sizes.at_most(b, -1):
        a, b = -a, -b
    require_at_most(1, b)
    if sizes.at_most(a, 0):
        return -(-a // b)
    require_at_most(1 - b, a)
    return sizes.maximum(a, 0) // b


def _size_remainder(a: Dim, b: Dim) -> Dim | None:
    return a - a // b * b if sizes.at_most(1, b) else None


def _whole(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: function(a, b) if sizes.denominator(a) == sizes.denominator(b) == 1 else None


# None means that the answer is left to run time.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": _whole(sizes.minimum),
    "maximum": _whole(sizes.maximum),
    "abs": lambda a: _whole(sizes.maximum)(a, -a),
    "floor": sizes.floor,
    "ceil": lambda a: -sizes.floor(-a),
    "equal": _equal,
    "not_equal": lambda a, b: _negated(_equal(a, b)),
    "less": _less,
    "greater": lambda a, b: _less(b, a),
    "less_equal": lambda a, b: _negated(_less(b, a)),
    "greater_equal": lambda a, b: _negated(_less(a, b)),
}
_ON_INTEGER_SIZES: dict[str, Callable[..., Any]] = {
    "divide": _size_quotient,
    "floor_mod": _size_remainder,
    "mod": lambda a, b: _size_remainder(a, b) if sizes.at_most(0, a) else None,
}
_ON_FLOAT_SIZES: dict[str, Callable[..., Any]] = {
    "divide": lambda a, b: None if isinstance(b, Size) or not b else a * (1 / Fraction(b))
}


def _on_sizes(function: Callable[..., Any], operands: Sequence[Value], dtype: DTypeLike) -> Value | None:
    tables = [x.array for x in operands if x.array is not None and x.array.size <= _SIZES_AT_MOST]
    if len(tables) < len(operands):
        return None
    together, results = np.broadcast(*(table.astype(object) for table in tables)), []
    for items in together:
        # Fractions follow a float's rounding only while it has none to do.
        if any(isinstance(item, float) and not (item * 1024).is_integer() for item in items):
            return None
        exact = [Fraction(item) if isinstance(item, float) else item for item in items]
        results.append(
            function(*(int(x) if isinstance(x, Fraction) and x.denominator == 1 else x for x in exact))
        )
    return None if None in results else known(np.array(results, object).reshape(together.shape), dtype)


def _alike(operands: Sequence[Operand]) -> list[Value]:
    types = {x.dtype for x in operands if isinstance(x, Value)}
    if len(types) != 1:
        raise Refused(
            f"its operands have the types {' and '.join(sorted(map(str, types)))}, which must agree"
        )
    dtype = types.pop()
    return [x if isinstance(x, Value) else known(x, dtype) for x in operands]


def _broadcast(function: Any, operands: Sequence[Value]) -> Value:
    shape = arrays.broadcast_shapes(*(x.shape for x in operands))
    rank = max(x.rank for x in operands if x.constant is None)
    single = [x.constant is not None and x.constant.size == 1 and x.rank <= rank for x in operands]
    operands = [
        arrays.reshape(x, []) if scalar else arrays.fitted(x, shape)
        for x, scalar in zip(operands, single, strict=True)
    ]
    return emit(function(*(x.expr for x in operands)), shape)


def apply(name: str, *given: Operand) -> Value:
    """Relax's elementwise op of that name."""
    operands = _alike(given)
    first = operands[0]
    dtype = np.dtype(bool) if name in _COMPARISONS else first.dtype
    if all(x.constant is not None for x in operands):
        with np.errstate(all="ignore"):
            return known((_NUMPY.get(name) or getattr(np, name))(*(x.constant for x in operands)), dtype)
    symbolic = _ON_SIZES.get(name) or (_ON_FLOAT_SIZES if first.is_float else _ON_INTEGER_SIZES).get(name)
    if symbolic and (folded := _on_sizes(symbolic, operands, dtype)):
        return folded
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(name)
    last = operands[-1].constant
    if neutral is not None and last is not None and last.shape == () and last == neutral:
        if name != "add" or not first.is_float or not isinstance(given[-1], Value):  # -0 + 0 is 0
            return first
    result = _broadcast(getattr(relax.op, name), operands)
    spans = [span for x in operands if dtype.kind == "i" and dtype.itemsize >= 4 and (span := span_of(x))]
    result.span = _joined_span(name, *spans) if len(spans) == len(operands) == 2 else None
    return result


def _joined_span(name: str, a: Span, b: Span) -> Span | None:
    if name == "add":
        span = a[0] + b[0], a[1] + b[1]
    elif name == "subtract":
        span = a[0] - b[1], a[1] - b[0]
    elif name == "multiply" and sizes.at_most(0, a[0]) and sizes.at_most(0, b[0]):
        span = a[0] * b[0], a[1] * b[1]
    else:
        return None
    return None if any(isinstance(end, int) and abs(end) > sizes.LARGEST for end in span) else span


def add(a: Operand, b: Operand) -> Value:
    return apply("add", a, b)


def subtract(a: Operand, b: Operand) -> Value:
    return apply("subtract", a, b)


def multiply(a: Operand, b: Operand) -> Value:
    return apply("multiply", a, b)


def divide(a: Operand, b: Operand) -> Value:
    return apply("divide", a, b)


def clip(x: Value, least: Operand, most: Operand) -> Value:
    return apply("minimum", apply("maximum", x, least), most)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = _alike((a, b))
    if (mask := condition.constant) is not None:
        if a.array is not None and b.array is not None:
            return known(np.where(mask, a.array, b.array), a.dtype)
        if mask.all() or not mask.any():
            shape = arrays.broadcast_shapes(condition.shape, a.shape, b.shape)
            return arrays.broadcast_to(a if mask.all() else b, shape)
    return _broadcast(relax.op.where, (condition, a, b))


def cast(x: Value, to: DTypeLike) -> Value:
    dtype = widened(to)
    if dtype == x.dtype:
        return x
    name = run_time_type(dtype)
    if x.constant is not None:
        with np.errstate(all="ignore"):
            return known(x.constant.astype(dtype))
    if dtype.kind == "b":
        return apply("not_equal", x, 0)
    roomy = dtype.kind in "if" and dtype.itemsize >= 4
    if x.array is not None and roomy:
        if dtype.kind == "f" or not x.is_float:
            return known(x.array, dtype)
        if all(sizes.at_most(0, size) for size in x.array.flat if isinstance(size, Size)):
            whole = [sizes.floor(size) if isinstance(size, Size) else int(size) for size in x.array.flat]
            return known(np.array(whole, object).reshape(x.array.shape), dtype)
    result = emit(relax.op.astype(x.expr, name), x.shape)
    if roomy and dtype.kind == "i" and not x.is_float:
        result.span, result.view_of = span_of(x), x.view_of
    return result


def lowest(dtype: np.dtype[Any]) -> Any:
    return -np.inf if dtype.kind == "f" else False if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: np.dtype[Any]) -> Any:
    return np.inf if dtype.kind == "f" else True if dtype.kind == "b" else np.iinfo(dtype).max


def reduce(name: str, x: Value, axes: Sequence[int], keep: bool = False) -> Value:
    """`name` is sum, mean, prod, max or min."""
    axes = sorted({arrays.axis_of(axis, x.rank) for axis in axes})
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
    count = sizes.product(x.shape[axis] for axis in axes)
    if count == 0:
        empty = {"sum": 0, "mean": 0, "prod": 1, "max": lowest(x.dtype), "min": highest(x.dtype)}
        return arrays.full(shape, empty[name], x.dtype)
    if count == 1:
        return arrays.reshape(x, shape)
    if name == "mean" and not x.is_float:
        wide = x if x.dtype.itemsize == 8 else cast(x, "int64")  # the sum may not fit where the mean does
        return cast(divide(reduce("sum", wide, axes, keep), count), x.dtype)
    if x.constant is not None or (x.array is not None and name in ("sum", "prod")):
        return known(getattr(np, name)(x.array, tuple(axes), keepdims=keep), x.dtype)
    if x.dtype.kind == "b":
        return cast(reduce(name, cast(x, "int32"), axes, keep), bool)
    return emit(getattr(relax.op, name)(x.expr, axes, keep), shape)


def matmul(a: Value, b: Value) -> Value:
    a, b = _alike((a, b))
    if a.constant is not None and b.constant is not None:
        return known(np.matmul(a.constant, b.constant), a.dtype)
    if a.rank == 1 or b.rank == 1:
        left, right = (
            arrays.unsqueeze(a, 0) if a.rank == 1 else a,
            arrays.unsqueeze(b, 1) if b.rank == 1 else b,
        )
        result = matmul(left, right)
        return arrays.reshape(result, [*result.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]])
    batch = arrays.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = arrays.conform(a, [*a.shape[:-1], b.shape[-2]])
    a, b = (arrays.fitted(x, [*batch, *x.shape[-2:]]) for x in (a, b))
    shape = [*batch, a.shape[-2], b.shape[-1]]
    if b.shape[-2] == 0:
        return arrays.full(shape, 0, a.dtype)
    return emit(relax.op.matmul(a.expr, b.expr), shape)


def softmax(x: Value, axis: int) -> Value:
    if x.constant is None:
        return emit(relax.op.nn.softmax(x.expr, axis), x.shape)
    powers = apply("exp", subtract(x, reduce("max", x, [axis], keep=True)))
    return divide(powers, reduce("sum", powers, [axis], keep=True))
