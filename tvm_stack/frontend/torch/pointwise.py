"""ATen's elementwise ops. Each operand is first cast to the type that torch computes in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from tvm import relax
from tvm.relax import op

from tvm_stack.frontend.torch.context import CONVERTERS, Context, converts, name_of
from tvm_stack.ir.calls import dtype_of

_SAME_NAME = "abs acos acosh asin asinh atan atanh cos cosh erf exp log rsqrt sigmoid sin sinh sqrt tan tanh"
_ARITHMETIC = {
    **{name: getattr(op, name) for name in [*_SAME_NAME.split(), "sign", "atan2"]},
    "neg": op.negative,
    "relu": op.nn.relu,
    "silu": op.nn.silu,
    "mul": op.multiply,
    "maximum": op.maximum,
    "minimum": op.minimum,
    **{f"bitwise_{name}": getattr(op, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{f"logical_{name}": getattr(op, f"logical_{name}") for name in ("and", "or", "xor", "not")},
}
_ON_BOOLS = {
    **dict.fromkeys(("mul", "minimum", "bitwise_and"), op.logical_and),
    **dict.fromkeys(("maximum", "bitwise_or"), op.logical_or),
    "bitwise_xor": op.logical_xor,
    "bitwise_not": op.logical_not,
}
_COMPARISONS = {"eq": op.equal, "ne": op.not_equal, "lt": op.less, "le": op.less_equal}
_COMPARISONS |= {"gt": op.greater, "ge": op.greater_equal}


def _arithmetic(name: str, c: Context, *args: Any) -> relax.Expr:
    function = _ON_BOOLS.get(name, _ARITHMETIC[name]) if c.dtype == "bool" else _ARITHMETIC[name]
    return c.apply(function, *map(c.tensor, args))


def _divisor(c: Context, x: Any) -> relax.Expr:
    x = c.tensor(x)
    if "float" not in c.dtype and not (c.graph.is_constant(x) and c.graph.array(x).all()):
        c.forbid(c.emit(op.equal(x, c.tensor(0))), "divides an integer by zero")
    return x


def _compare(function: Callable[..., Any], c: Context, a: Any, b: Any) -> relax.Expr:
    described = [x.meta["val"] if isinstance(x, fx.Node) else x for x in c.node.args]
    plain = [
        1 if isinstance(x, torch.SymInt) else 1.0 if isinstance(x, torch.SymFloat) else x for x in described
    ]
    dtype = c.dtype_of(torch.result_type(*plain)).replace("bool", "int32")
    return c.apply(function, c.tensor(a, dtype), c.tensor(b, dtype))


def _round(function: Callable[..., Any], c: Context, x: relax.Expr) -> relax.Expr:
    return c.emit(function(x)) if "float" in c.dtype else x


CONVERTERS.update({name: partial(_arithmetic, name) for name in _ARITHMETIC})
CONVERTERS.update({name: partial(_compare, function) for name, function in _COMPARISONS.items()})
CONVERTERS.update(
    {f"{name}.default": partial(_round, getattr(op, name)) for name in ("ceil", "floor", "round", "trunc")}
)


@converts("add", "sub")
def _add(c: Context, a: Any, b: Any, alpha: Any = 1) -> relax.Expr:
    b = (
        c.tensor(b)
        if isinstance(alpha, int | float) and alpha == 1
        else c.apply(op.multiply, c.tensor(b), c.tensor(alpha))
    )
    function = (
        op.logical_or if c.dtype == "bool" else op.add if ".add." in str(c.node.target) else op.subtract
    )
    return c.apply(function, c.tensor(a), b)


@converts("div")
def divide(c: Context, a: Any, b: Any, rounding: str | None = None) -> relax.Expr:
    if rounding == "floor" and "float" in c.dtype:
        return _floor_quotient(c, c.tensor(a), c.tensor(b))
    if rounding == "floor":
        return c.apply(op.floor_divide, c.tensor(a), _divisor(c, b))
    quotient = c.apply(op.divide, c.tensor(a), _divisor(c, b))  # a quotient of integers is truncated
    return c.emit(op.trunc(quotient)) if rounding and "float" in c.dtype else quotient


@converts("fmod")
def _fmod(c: Context, a: Any, b: Any) -> relax.Expr:
    return c.apply(op.mod, c.tensor(a), _divisor(c, b))


@converts("remainder")
def _remainder(c: Context, a: Any, b: Any) -> relax.Expr:
    if "float" not in c.dtype:
        return c.apply(op.floor_mod, c.tensor(a), _divisor(c, b))
    rest, b = _fmod(c, a, b), c.tensor(b)
    return c.apply(op.where, _has_other_sign(c, rest, b), c.apply(op.add, rest, b), rest)


def _has_other_sign(c: Context, rest: relax.Expr, divisor: relax.Expr) -> relax.Expr:
    zero = c.tensor(0)
    tests = (op.less(divisor, zero), op.greater(rest, zero), op.less(rest, zero))
    return c.apply(op.where, *map(c.emit, tests))


def _floor_quotient(c: Context, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    """Divides by way of the exact remainder, since a / b may round up to a whole number: 1 // 0.1 is 9."""
    rest, plain, zero = _fmod(c, a, b), c.apply(op.divide, a, b), c.tensor(0)
    whole = c.emit(op.round(c.apply(op.divide, c.apply(op.subtract, a, rest), b)))
    whole = c.emit(op.subtract(whole, c.tensor(_has_other_sign(c, rest, b))))
    signed = c.emit(op.where(op.equal(whole, zero), op.multiply(plain, zero), whole))
    return c.apply(op.where, c.emit(op.equal(b, zero)), plain, signed)


@converts("reciprocal")
def _reciprocal(c: Context, x: relax.Expr) -> relax.Expr:
    return divide(c, 1, x)


@converts("pow")
def _power(c: Context, base: Any, exponent: Any) -> relax.Expr:
    base = c.tensor(base)
    if isinstance(exponent, int | float) and exponent in (0.5, -0.5):
        return c.emit(op.sqrt(base) if exponent > 0 else op.rsqrt(base))
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        result = base
        for _ in range(int(exponent) - 1):
            result = c.emit(op.multiply(result, base))
        return result
    if "float" not in c.dtype:
        raise NotImplementedError("an integer power other than 1 to 4")
    return c.apply(op.power, base, c.tensor(exponent))


@converts("log2", "log10")
def _logarithm(c: Context, x: relax.Expr) -> relax.Expr:
    base = 2 if ".log2." in str(c.node.target) else 10
    return c.emit(op.divide(op.log(c.tensor(x)), op.log(c.tensor(base))))


@converts("log1p")
def _log1p(c: Context, x: relax.Expr) -> relax.Expr:
    """log(u) * x / (u - 1) makes up for the rounding of u = 1 + x."""
    x, one = c.tensor(x), c.tensor(1)
    u = c.emit(op.add(x, one))
    near = op.where(op.equal(u, one), x, op.multiply(op.log(u), op.divide(x, op.subtract(u, one))))
    return c.emit(op.where(op.less(op.abs(x), c.tensor(0.5)), near, op.log(u)))


@converts("expm1")
def _expm1(c: Context, x: relax.Expr) -> relax.Expr:
    x, one = c.tensor(x), c.tensor(1)
    series = one
    for order in range(7, 1, -1):
        series = c.emit(op.add(one, op.multiply(op.divide(x, c.tensor(order)), series)))
    small = op.less(op.abs(x), c.tensor(0.02 if c.dtype == "float64" else 0.3))
    return c.emit(op.where(small, op.multiply(x, series), op.subtract(op.exp(x), one)))


@converts("isnan", "isinf")
def _classify(c: Context, x: relax.Expr) -> relax.Expr:
    x = x if "float" in dtype_of(x) else c.tensor(x, "float32")
    return c.emit(op.isnan(x) if ".isnan." in str(c.node.target) else op.isinf(x))


@converts("where")
def where(c: Context, condition: relax.Expr, a: Any, b: Any) -> relax.Expr:
    return c.apply(op.where, c.tensor(condition, "bool"), c.tensor(a), c.tensor(b))


@converts("clamp", "hardtanh")
def _clamp(c: Context, x: relax.Expr, low: Any, high: Any) -> relax.Expr:
    x = c.tensor(x) if low is None else c.apply(op.maximum, c.tensor(x), c.tensor(low))
    return x if high is None else c.apply(op.minimum, x, c.tensor(high))


@converts("gelu")
def _gelu(c: Context, x: relax.Expr, approximate: str) -> relax.Expr:
    return c.emit(op.nn.gelu_tanh(x) if approximate == "tanh" else op.nn.gelu(x))


@converts("leaky_relu")
def _leaky_relu(c: Context, x: relax.Expr, slope: float) -> relax.Expr:
    return c.emit(op.nn.leakyrelu(x, float(slope)))


@converts("_to_copy", "clone", "alias", "detach", "lift_fresh_copy", "contiguous")
def _copy(c: Context, x: relax.Expr, *_: object) -> relax.Expr:
    """f32 stands in for bf16, and rounds only in a cast to bf16 and back, which has no other effect."""
    before = c.node.all_input_nodes[0]
    if (
        name_of(before).startswith("_to_copy")
        and before.meta["val"].dtype == torch.bfloat16 != c.result.dtype
    ):
        x = c.graph.cast(c.graph.cast(x, "bfloat16"), "float32")
    return c.tensor(x)


@converts("copy", "fill")
def _overwrite(c: Context, _: object, values: Any, *rest: object) -> relax.Expr:
    return c.graph.broadcast(c.tensor(values), c.shape)


@converts("full", "full_like")
def _full(c: Context, _: object, value: Any, *rest: object) -> relax.Expr:
    return c.graph.broadcast(c.tensor(value), c.shape)


@converts("empty", "empty_strided", "empty_like", "empty_permuted")
def _empty(c: Context, *_: object) -> relax.Expr:
    return c.graph.broadcast(c.tensor(0), c.shape)


@converts("scalar_tensor")
def _scalar(c: Context, value: Any, *_: object) -> relax.Expr:
    return c.tensor(value)


@converts("arange.start_step")
def _arange(c: Context, start: Any, _: object, step: Any, *rest: object) -> relax.Expr:
    steps = c.tensor(c.arange(c.shape[0]))
    return c.emit(op.add(op.multiply(steps, c.tensor(step)), c.tensor(start)))
