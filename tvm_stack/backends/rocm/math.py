"""tanh, erf and pow in TIR. TVM would take them from AMD's device library, or compute them coarsely."""

import math
import re
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Expr, element_type, lane_count, vector_type
from tvm_stack.kernels.generic.functions import expand_tanh_and_erf

# These become calls that the export refuses by name, where TVM would fail obscurely on some types.
_LIBRARY_ONLY = re.compile("a(sin|cos|tan)h?|sinh|cosh|atan2|log1p|exp10|hypot|fmod|nextafter|copysign")
_MOST_FACTORS = 8  # a whole power up to this is a product


def expand_math(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Expands pow in f32, and turns what only the device library has into calls of it."""

    def rewrite(call: tvm.ir.Call) -> Expr:
        name = getattr(call.op, "name", "").removeprefix("tirx.")
        if _LIBRARY_ONLY.fullmatch(name) or (
            name in ("tanh", "erf", "pow") and element_type(call) == "float64"
        ):
            return tirx.call_pure_extern(str(call.ty.dtype), name, *call.args)
        if name != "pow":
            return call
        base, power = (value.astype(vector_type("float32", lane_count(call))) for value in call.args)
        return _let(base, lambda x: _pow(x, power)).astype(str(call.ty.dtype))

    function = expand_tanh_and_erf(function)
    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, rewrite)))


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


def _constant(value: float, like: Expr) -> Expr:
    return tirx.const(value, "float32").astype(str(like.ty.dtype))


def _let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    variable = tirx.Var("x", str(value.ty.dtype))
    return tirx.Let(variable, value, body(variable))
