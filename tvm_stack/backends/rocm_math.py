"""tanh, erf and pow in TIR. TVM would take them from AMD's device library, or compute them coarsely."""

import math
import re
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Expr, element_type, lane_count, vector_type
from tvm_stack.kernels.generic.functions import ERF_FLAT, ERF_NEAR, ERF_SPLIT, LOG_ERFC, TANH_NEAR, TANH_SPLIT

# These become calls that the export refuses by name, where TVM would fail obscurely on some types.
_LIBRARY_ONLY = re.compile("a(sin|cos|tan)h?|sinh|cosh|atan2|log1p|exp10|hypot|fmod|nextafter|copysign")
_MOST_FACTORS = 8  # a whole power up to this is a product


def expand_math(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """tanh and erf are within 4e-7, relatively, and give NaN for NaN. For f64, a library call remains."""
    rules: dict[str, Callable[..., Expr]] = {"tanh": _tanh, "erf": _erf, "pow": _pow}

    def rewrite(call: tvm.ir.Call) -> Expr:
        name = getattr(call.op, "name", "").removeprefix("tirx.")
        rule = rules.get(name)
        if _LIBRARY_ONLY.fullmatch(name) or (rule and element_type(call) == "float64"):
            return tirx.call_pure_extern(str(call.ty.dtype), name, *call.args)
        if not rule:
            return call
        first, *others = (value.astype(vector_type("float32", lane_count(call))) for value in call.args)
        return _let(first, lambda x: rule(x, *others)).astype(str(call.ty.dtype))

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, rewrite)))


def _tanh(x: Expr) -> Expr:
    far = 1.0 - 2.0 / (tirx.exp(2.0 * tirx.abs(x)) + 1.0)
    return _odd(x, TANH_NEAR, TANH_SPLIT, far)


def _erf(x: Expr) -> Expr:
    size = tirx.Select(tirx.abs(x) > ERF_FLAT, _constant(ERF_FLAT, x), tirx.abs(x))
    far = 1.0 - tirx.exp(_let(size, lambda size: _polynomial(size, LOG_ERFC)))
    return _odd(x, ERF_NEAR, ERF_SPLIT, far)


def _pow(x: Expr, y: Expr) -> Expr:
    """LLVM's is exp2(y * log2(x)), which is NaN for every negative x."""
    if isinstance(y, tirx.FloatImm) and y.value in range(1, _MOST_FACTORS + 1):
        return math.prod([x] * (int(y.value) - 1), start=x)

    def general(y: Expr) -> Expr:
        one, whole = _constant(1.0, x), tirx.EQ(tirx.floor(y), y)
        exact = tirx.any(tirx.EQ(y, _constant(0.0, x)), tirx.EQ(tirx.abs(x), one))
        size = tirx.Select(exact, one, tirx.exp2(y * tirx.log2(tirx.abs(x))))
        sign = tirx.Select(tirx.floor(y * 0.5) < y * 0.5, -one, one)
        return size * tirx.Select(x < 0.0, tirx.Select(whole, sign, _constant(math.nan, x)), one)

    return _let(y, general)


def _odd(x: Expr, near: Sequence[float], split: float, far: Expr) -> Expr:
    """x times a polynomial in its square below `split`, and beyond that `far` with the sign of x."""
    signed = _let(far, lambda far: tirx.Select(x < 0.0, 0.0 - far, far))
    return tirx.Select(tirx.abs(x) < split, x * _let(x * x, lambda square: _polynomial(square, near)), signed)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = _constant(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _constant(value: float, like: Expr) -> Expr:
    return tirx.const(value, "float32").astype(str(like.ty.dtype))


def _let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    variable = tirx.Var("x", str(value.ty.dtype))
    return tirx.Let(variable, value, body(variable))
