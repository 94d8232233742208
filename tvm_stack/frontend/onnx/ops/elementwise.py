"""Elementwise ops."""

import dataclasses
import functools

import numpy as np
from tvm import relax

from tvm_stack.frontend.onnx import arrays
from tvm_stack.frontend.onnx.arithmetic import add, apply, cast, divide, multiply, subtract, where
from tvm_stack.frontend.onnx.node import MICROSOFT, Node, converts, numpy_type
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.values import HALVES, Value, emit, forbid, graph, known

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Round Sigmoid Sign Sin"
)
_UNARY = {op: op.lower() for op in f"{_SAME_NAME} Sinh Sqrt Tan Tanh".split()} | {
    "BitwiseNot": "bitwise_not",
    "Neg": "negative",
    "Not": "logical_not",
}
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}


@converts(*_UNARY)
def _unary(node: Node) -> Value:
    x = node[0]
    if node.op == "Erf" and not x.is_float:
        return cast(apply("erf", cast(x, "float32")), x.dtype)
    if node.op == "Sign" and x.is_float and x.array is None:  # Relax's own gives 0 for NaN, as torch's does
        return where(apply("isnan", x), x, apply("sign", x))
    return x if node.op == "Abs" and x.dtype.kind == "u" else apply(_UNARY[node.op], x)


def _operands(node: Node) -> tuple[Value, Value]:
    """Before opset 7, an attribute said which axes the second one spans."""
    a, b = node[0], node[1]
    if node.attribute("broadcast", 0) and (axis := node.attribute("axis", None)) is not None:
        b = arrays.reshape(b, [*b.shape, *[1] * (a.rank - arrays.axis_of(axis, a.rank) - b.rank)])
    return a, b


@converts(*_BINARY)
def _binary(node: Node) -> Value:
    a, b = _operands(node)
    if node.op == "Div":
        _forbid_zero(a, b)
    return apply(_BINARY[node.op], a, b)


def _forbid_zero(dividend: Value, divisor: Value) -> None:
    """Where a size divides a size, the dimensions' own ranges keep it from zero."""
    of_sizes = dividend.array is not None and divisor.array is not None and divisor.constant is None
    if not divisor.is_float and not of_sizes:
        forbid(apply("equal", divisor, 0), "divides an integer by zero")


@converts(*_VARIADIC)
def _variadic(node: Node) -> Value:
    result = functools.reduce(functools.partial(apply, _VARIADIC[node.op]), node.rest())
    return divide(result, len(node.inputs)) if node.op == "Mean" else result


@converts("Mod")
def _remainder(node: Node) -> Value:
    a, b = node[0], node[1]
    _forbid_zero(a, b)
    if node.attribute("fmod", 0):
        return apply("mod", a, b)
    if not a.is_float:
        return apply("floor_mod", a, b)
    rest = apply("mod", a, b)
    wrong_side = where(apply("less", b, 0), apply("greater", rest, 0), apply("less", rest, 0))
    return where(wrong_side, add(rest, b), rest)


@converts("Reciprocal")
def _reciprocal(node: Node) -> Value:
    return divide(1, node[0])


@converts("Pow")
def _power(node: Node) -> Value:
    base, exponent = _operands(node)
    fixed = exponent.constant
    if fixed is not None and fixed.size == 1 and fixed.ndim <= base.rank:
        power = fixed.item()
        if power in (1, 2, 3, 4) or (not base.is_float and power in range(1, 64)):
            return functools.reduce(multiply, [base] * int(power))
    if base.is_float:
        return apply("power", base, cast(exponent, base.dtype))
    if exponent.is_float:
        return cast(apply("power", cast(base, "float64"), cast(exponent, "float64")), base.dtype)
    # By squaring, so that every bit is right. Past 63, only a base of -1, 0 or 1 does not overflow.
    exponent = cast(exponent, "int64")
    result = known(1, base.dtype)
    unit = apply("equal", apply("abs", base), 1)
    for bit in range(6):
        chosen = cast(apply("bitwise_and", exponent, 1 << bit), bool)
        result = where(chosen, multiply(result, base), result)
        base = multiply(base, base)
    outside = cast(apply("bitwise_and", exponent, ~63), bool)
    return where(apply("logical_and", outside, apply("logical_not", unit)), 0, result)


@converts("BitShift")
def _shift(node: Node) -> Value:
    x, count = node[0], node[1]
    bits, left = x.dtype.itemsize * 8, node.attribute("direction") == "LEFT"
    # A processor leaves a shift by the whole width undefined.
    inside = apply("logical_and", apply("greater_equal", count, 0), apply("less", count, bits))
    shifted = apply("left_shift" if left else "right_shift", x, where(inside, count, bits - 1))
    return shifted if x.dtype.kind == "i" and not left else where(inside, shifted, 0)


@converts("IsInf")
def _is_infinite(node: Node) -> Value:
    signs = [
        sign for sign, name in ((1, "positive"), (-1, "negative")) if node.attribute(f"detect_{name}", 1)
    ]
    tests = [apply("equal", node[0], sign * np.inf) for sign in signs]
    if not tests:
        return arrays.full(node[0].shape, False, bool)
    return functools.reduce(functools.partial(apply, "logical_or"), tests)


def _exp_minus_one(x: Value) -> Value:
    """Kahan's form, which keeps the digits of a small result."""
    power = apply("exp", x)
    rough = subtract(power, 1)
    near = where(apply("equal", rough, 0), x, divide(multiply(rough, x), apply("log", power)))
    return where(apply("less", apply("abs", x), 0.5), near, rough)


@converts("Expm1")
def _expm1(node: Node) -> Value:
    return _exp_minus_one(node[0])


@converts("Log1p")
def _log1p(node: Node) -> Value:
    return log_one_plus(node[0])


def log_one_plus(x: Value) -> Value:
    """TVM would simplify the usual (1 + x) - 1 away, so a small x takes a series in x / (2 + x)."""
    ratio = divide(x, add(x, 2))
    square, series = multiply(ratio, ratio), known(0, x.dtype)
    for term in reversed(range(1, 4 * x.dtype.itemsize, 2)):
        series = add(multiply(series, square), 2 / term)
    return where(apply("less", apply("abs", x), 0.2), multiply(ratio, series), apply("log", add(x, 1)))


@converts("Elu", "Selu")
def _elu(node: Node) -> Value:
    x, scaled = node[0], node.op == "Selu"
    alpha = node.attribute("alpha", 1.6732631921768188 if scaled else 1.0)
    result = where(apply("greater", x, 0), x, multiply(_exp_minus_one(x), alpha))
    return multiply(result, node.attribute("gamma", 1.0507010221481323)) if scaled else result


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Value:
    return where(apply("greater", node[0], node.attribute("alpha", 1.0)), node[0], 0)


@converts("PRelu")
def _prelu(node: Node) -> Value:
    x, slope = node[0], node[1]
    if node.opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = arrays.along(slope, 1, x.rank)
    return where(apply("less", x, 0), multiply(x, slope), x)


@converts("FastGelu", domain=MICROSOFT)
def _fast_gelu(node: Node) -> Value:
    x = add(node[0], bias) if (bias := node.get(1)) else node[0]
    return emit(relax.op.nn.gelu_tanh(x.expr), x.shape)


@converts("QuickGelu", domain=MICROSOFT)
def _quick_gelu(node: Node) -> Value:
    return multiply(node[0], apply("sigmoid", multiply(node[0], node.attribute("alpha", 1.702))))


@converts("Clip")
def _clip(node: Node) -> Value:
    x = node[0]
    for index, attribute, name in ((1, "min", "maximum"), (2, "max", "minimum")):
        if (limit := node.get(index) or node.attribute(attribute, None)) is not None:
            x = apply(name, x, limit)
    return x


@converts("Where")
def _where(node: Node) -> Value:
    return where(node[0], node[1], node[2])


@converts("Cast", "CastLike")
def _cast(node: Node) -> Value:
    node.ignore("saturate", "round_mode")  # of 8-bit floats, which are refused
    x, dtype = node[0], node[1].dtype if node.op == "CastLike" else numpy_type(node.attribute("to"))
    if node.op == "Cast" and dtype.name in HALVES:
        return dataclasses.replace(cast(x, dtype), cast_to=dtype.name)
    if node.op == "Cast" and x.cast_to:  # there and back, whose one effect is to round
        x = _rounded(x, x.cast_to)
    return cast(x, dtype)


def _rounded(x: Value, half: str) -> Value:
    if x.constant is not None:
        with np.errstate(over="ignore"):
            return known(x.constant.astype(half))
    if x.array is not None:  # sizes, which must stay known
        return x
    graph().rounds_to_half = True
    return emit(relax.op.astype(relax.op.astype(x.expr, half), "float32"), x.shape)


@converts("Identity")
def _identity(node: Node) -> Value:
    return node[0]


@converts("Dropout")
def _dropout(node: Node) -> list[Value]:
    node.ignore(1, "ratio", "seed", "is_test")
    if node.get(2) and node.constant(2, "training mode").any():
        if not node.get(1) or node.constant(1, "ratio").any():
            raise Refused("it is random in training mode")
    return [node[0], arrays.full(node[0].shape, 1, bool if node.opset >= 10 else node[0].dtype)]
