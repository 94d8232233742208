"""Math functions in f32, from the few that every device has. Each argument is held in a register."""

import math
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, element_type
from tvm_stack.kernels.cpu.vector import bitcast, cast, like
from tvm_stack.kernels.generic.arithmetic import builtin

# These are least-squares fits, from the constant term up.
_TANH_SPLIT, _ERF_SPLIT, _ERF_FLAT = 0.625, 1.0, 4.0  # erf rounds to 1 from _ERF_FLAT on
_TANH_NEAR = (1.0, -0.33333263, 0.1333115, -0.05372268, 0.020595679, -0.005664775)
_ERF_NEAR = (1.1283791, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855, 7.8824974e-05)
_LOG_ERFC = (-0.0005545531, -1.1261977, -0.63967204, -0.10173713, 0.02116051, -0.002772494, 0.00016790442)
_LARGE = 1e9  # adding 1 to the square of this changes nothing


class Composed:
    """`base(name, *arguments)` gives the device's own functions.

    Those are exp and log, for `tan` also sin and cos, and for `pow` the power of a positive number.
    """

    NAMES = (
        *(
            "tanh",
            "erf",
            "sigmoid",
            "exp2",
            "exp10",
            "log10",
            "log1p",
            "tan",
            "atan",
            "atan2",
            "asin",
            "acos",
        ),
        *("sinh", "cosh", "asinh", "acosh", "atanh", "hypot", "copysign", "fmod", "pow"),
    )

    def __init__(self, b: Builder, base: Callable[..., Expr]) -> None:
        self._b, self._base = b, base

    def __call__(self, name: str, *arguments: Expr) -> Expr:
        function = getattr(self, f"_{name}") if name in self.NAMES else lambda *x: self._base(name, *x)
        return self._b.let(function(*map(self._b.let, arguments)))

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        x, total = self._b.let(x), like(coefficients[-1], x)
        for coefficient in reversed(coefficients[:-1]):
            total = total * x + like(coefficient, x)
        return total

    def _odd(self, x: Expr, near: Sequence[float], split: float, far: Expr) -> Expr:
        """x times a polynomial in its square below `split`, and beyond that `far` with the sign of x."""
        total = self._polynomial(x * x, near)
        return tirx.Select(_size(x) < like(split, x), x * total, self("copysign", far, x))

    def _copysign(self, x: Expr, sign: Expr) -> Expr:
        size, top = (bitcast(value, "uint32") for value in (x, sign))
        return bitcast(size & like(0x7FFFFFFF, size) | top & like(0x80000000, top), "float32")

    def _tanh(self, x: Expr) -> Expr:
        one, two = like(1.0, x), like(2.0, x)
        return self._odd(x, _TANH_NEAR, _TANH_SPLIT, one - two / (self("exp", two * _size(x)) + one))

    def _erf(self, x: Expr) -> Expr:
        flat = like(_ERF_FLAT, x)
        total = self._polynomial(tirx.Select(_size(x) > flat, flat, _size(x)), _LOG_ERFC)
        return self._odd(x, _ERF_NEAR, _ERF_SPLIT, like(1.0, x) - self("exp", total))

    def _sigmoid(self, x: Expr) -> Expr:
        return like(1.0, x) / (like(1.0, x) + self("exp", x * like(-1.0, x)))

    def _exp2(self, x: Expr) -> Expr:
        return builtin("pow", [like(2.0, x), x])

    def _exp10(self, x: Expr) -> Expr:
        return builtin("pow", [like(10.0, x), x])

    def _pow(self, x: Expr, y: Expr) -> Expr:
        """Gives C's results for a base that is negative, zero, one or infinite, on which devices vary."""
        zero, one, infinity, nan = (like(value, x) for value in (0.0, 1.0, math.inf, math.nan))
        base, whole, half = self._b.let(_size(x)), self("floor", y), self._b.let(y * 0.5)
        size = tirx.Select(
            tirx.EQ(base, zero), tirx.Select(y > zero, zero, infinity), self._base("pow", base, y)
        )
        size = tirx.Select(tirx.any(tirx.isnan(x), tirx.isnan(y)), nan, size)
        size = self._b.let(tirx.Select(tirx.any(tirx.EQ(y, zero), tirx.EQ(base, one)), one, size))
        signed = tirx.Select(self("floor", half) < half, self("copysign", size, x), size)
        return tirx.Select(
            tirx.EQ(whole, y), signed, tirx.Select(tirx.all(x < zero, base < infinity), nan, size)
        )

    def _log10(self, x: Expr) -> Expr:
        return self("log", x) * (1 / math.log(10))

    def _log1p(self, x: Expr) -> Expr:
        """Near zero, this takes the series of 2 atanh(x / (2 + x))."""
        z = self._b.let(x / (2.0 + x))
        near = x * (self._polynomial(z * z, [2 / order for order in range(1, 15, 2)]) / (2.0 + x))
        return tirx.Select(_size(x) < 0.5, near, self("log", 1.0 + x))

    def _tan(self, x: Expr) -> Expr:
        return self("sin", x) / self("cos", x)

    def _atan(self, x: Expr) -> Expr:
        """Cephes' reduction: to within tan(pi / 8) of zero."""
        size = self._b.let(_size(x))
        far, middle = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
        z = self._b.let(tirx.Select(far, -1.0 / size, tirx.Select(middle, (size - 1.0) / (size + 1.0), size)))
        turn = tirx.Select(far, like(math.pi / 2, x), tirx.Select(middle, like(math.pi / 4, x), like(0.0, x)))
        series = [(-1) ** (order // 2) / order for order in range(1, 19, 2)]
        return self("copysign", turn + z * self._polynomial(z * z, series), x)

    def _atan2(self, y: Expr, x: Expr) -> Expr:
        level = tirx.Select(tirx.EQ(y, like(0.0, y)), like(0.0, y), like(1.0, y))  # 0 / 0, or inf / inf
        angle = self("atan", tirx.Select(tirx.EQ(_size(y), _size(x)), level, _size(y) / _size(x)))
        behind = bitcast(x, "int32") < 0
        return self("copysign", tirx.Select(behind, math.pi - angle, angle), y)

    def _asin(self, x: Expr) -> Expr:
        return self("atan2", x, tirx.sqrt((1.0 - x) * (1.0 + x)))

    def _acos(self, x: Expr) -> Expr:
        return self("atan2", tirx.sqrt((1.0 - x) * (1.0 + x)), x)

    def _sinh(self, x: Expr) -> Expr:
        root = self("exp", _size(x) * 0.5)  # its square may overflow where the result does not
        series = [1 / math.factorial(order) for order in range(1, 13, 2)]
        return self._odd(x, series, 1.0, self._b.let(root * 0.5) * root - 0.5 / root / root)

    def _cosh(self, x: Expr) -> Expr:
        root = self("exp", _size(x) * 0.5)
        return self._b.let(root * 0.5) * root + 0.5 / root / root

    def _asinh(self, x: Expr) -> Expr:
        size = self._b.let(_size(x))
        near = self("log1p", size + size * size / (1.0 + tirx.sqrt(size * size + 1.0)))
        return self("copysign", tirx.Select(size > _LARGE, self("log", size) + math.log(2), near), x)

    def _acosh(self, x: Expr) -> Expr:
        over = self._b.let(x - 1.0)
        near = self("log1p", over + tirx.sqrt(over) * tirx.sqrt(x + 1.0))
        return tirx.Select(x > _LARGE, self("log", x) + math.log(2), near)

    def _atanh(self, x: Expr) -> Expr:
        size = self._b.let(_size(x))
        return self("copysign", 0.5 * self("log1p", 2.0 * size / (1.0 - size)), x)

    def _hypot(self, x: Expr, y: Expr) -> Expr:
        larger = self._b.let(tirx.Select(_size(x) > _size(y), _size(x), _size(y)))
        smaller = self._b.let(tirx.Select(_size(x) > _size(y), _size(y), _size(x)))
        ratio = self._b.let(tirx.Select(tirx.EQ(larger, smaller), like(1.0, x), smaller / larger))
        return larger * tirx.sqrt(1.0 + ratio * ratio)

    def _fmod(self, x: Expr, y: Expr) -> Expr:
        """The result is exact: this is long division, by y times each power of two that fits."""
        b = self._b
        rest, multiple = b.register(_size(x)), b.register(_size(y))
        exponents = [bitcast(_size(value), "int32") >> 23 for value in (x, y)]
        turns = b.let(tirx.max(exponents[0] - exponents[1], 0))
        multiple.value = bitcast(bitcast(multiple.value, "int32") + (turns << 23), "float32")
        for _ in b.loop(turns + 1, "turn"):
            rest.value = tirx.Select(rest.value >= multiple.value, rest.value - multiple.value, rest.value)
            multiple.value = multiple.value * 0.5
        defined = tirx.all(_size(x) < math.inf, _size(y) > 0.0)
        return tirx.Select(defined, self("copysign", rest.value, x), like(math.nan, x))


class _ExpressionBuilder(Builder):
    """Gathers what `let` binds, for use inside an expression, where no statement can go."""

    def __init__(self) -> None:
        super().__init__()
        self.bound: list[tuple[tirx.Var, Expr]] = []

    def let(self, value: Expr, name: str = "v") -> Expr:
        self.bound.append((variable := tirx.Var(name, str(value.ty.dtype)), value))
        return variable


def expand_tanh_and_erf(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A pass for backends that lack the two. Its results are within 4e-7, relatively. Calls in f64 remain."""

    def rewrite(call: tvm.ir.Call) -> Expr:
        name = getattr(call.op, "name", "").removeprefix("tirx.")
        if name not in ("tanh", "erf") or element_type(call) == "float64":
            return call
        b = _ExpressionBuilder()
        result = Composed(b, lambda _, x: tirx.exp(x))(name, cast(call.args[0], "float32"))
        for variable, value in reversed(b.bound):
            result = tirx.Let(variable, value, result)
        return cast(result, element_type(call))

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, rewrite)))


def _size(x: Expr) -> Expr:
    return builtin("fabs", [x])


def small_power(x: Expr, y: Expr) -> Expr | None:
    """x**y as a product, or None unless y is a small whole constant."""
    y = y.value if isinstance(y, tirx.Broadcast) else y
    if isinstance(y, tirx.FloatImm) and y.value in (1, 2, 3, 4):
        return math.prod([x] * (int(y.value) - 1), start=x)
    return None
