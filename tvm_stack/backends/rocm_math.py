"""tanh and erf in TIR. TVM would take them from AMD's device library, or compute them coarsely."""

from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Expr, element_type, lane_count, vector_type

# Least-squares fits, from the constant term up.
_TANH_SPLIT, _ERF_SPLIT, _ERF_FLAT = 0.625, 1.0, 4.0  # from the last on, erf rounds to 1
_TANH_NEAR = (1.0, -0.33333263, 0.1333115, -0.05372268, 0.020595679, -0.005664775)
_ERF_NEAR = (1.1283791, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855, 7.8824974e-05)
_LOG_ERFC = (-0.0005545531, -1.1261977, -0.63967204, -0.10173713, 0.02116051, -0.002772494, 0.00016790442)


def expand_math(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Both are within 4e-7, relatively, and give NaN for NaN. For f64, a library call remains."""
    rules = {"tirx.tanh": _tanh, "tirx.erf": _erf}

    def rewrite(call: tvm.ir.Call) -> Expr:
        rule = rules.get(getattr(call.op, "name", ""))
        if not rule:
            return call
        if element_type(call) == "float64":
            return tirx.call_pure_extern(str(call.ty.dtype), call.op.name.removeprefix("tirx."), *call.args)
        wide = call.args[0].astype(vector_type("float32", lane_count(call)))
        return _let(wide, rule).astype(str(call.ty.dtype))

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, rewrite)))


def _tanh(x: Expr) -> Expr:
    far = 1.0 - 2.0 / (tirx.exp(2.0 * tirx.abs(x)) + 1.0)
    return _odd(x, _TANH_NEAR, _TANH_SPLIT, far)


def _erf(x: Expr) -> Expr:
    size = tirx.Select(tirx.abs(x) > _ERF_FLAT, _constant(_ERF_FLAT, x), tirx.abs(x))
    far = 1.0 - tirx.exp(_let(size, lambda size: _polynomial(size, _LOG_ERFC)))
    return _odd(x, _ERF_NEAR, _ERF_SPLIT, far)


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
