"""Sine and cosine in f32, within 2e-7 for every finite angle, from registers and 32-bit arithmetic alone.

CUDA's own keep a table in local memory for large angles, and other GPU APIs' are coarse there.
"""

import math

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr
from tvm_stack.kernels.gpu.numbers import f32

QUARTER_TURNS = {"sin": 0, "cos": 1}  # cos x = sin(x + pi / 2)
# 1 / (2 pi) in binary: a word before the point, and six after it.
_TURNS_PER_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
_HALF, _NOT_FINITE = 126, 255  # biased exponents
_UNIT = 150  # the biased exponent at which a mantissa's last bit is worth 1


def _u32(value: int) -> Expr:
    return tirx.const(value, "uint32")


def sine(b: Builder, x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2). `let` keeps each step in a register, out of the analyzer's sight."""
    bits = b.let(tirx.reinterpret("uint32", x))
    exponent = b.let(bits >> _u32(23) & _u32(0xFF))
    turn = b.let(_turn(b, exponent, bits & _u32(0x7FFFFF) | _u32(0x800000)))
    turn = b.let(tirx.Select(x < f32(0), ~turn, turn))
    # The nearest quarter turn, and an angle within pi / 4 of it. A small angle keeps all its digits.
    small = exponent < _u32(_HALF)
    quadrant = b.let(tirx.Select(small, _u32(0), (turn + _u32(1 << 29)) >> _u32(30)) + _u32(quarter_turns))
    rest = tirx.reinterpret("int32", turn << _u32(2)).astype("float32") * f32(math.pi / 2 / 2**32)
    angle = b.let(tirx.Select(small, x, rest))
    square = b.let(angle * angle)
    sine, cosine = angle + angle * _taylor(square, range(3, 11, 2)), f32(1) + _taylor(square, range(2, 12, 2))
    result = b.let(tirx.Select(tirx.EQ(quadrant & _u32(1), _u32(0)), sine, cosine))
    result = tirx.Select(tirx.EQ(quadrant & _u32(2), _u32(0)), result, -result)
    return b.let(tirx.Select(exponent < _u32(_NOT_FINITE), result, f32(math.nan)))


def _turn(b: Builder, exponent: Expr, mantissa: Expr) -> Expr:
    """Payne and Hanek's reduction: the angle's fraction of a turn, in units of 2**-32, to within 4 of them.

    The bits of 1 / (2 pi) before a window of 64 give only whole turns, and those after it next to nothing.
    """
    start = b.let(tirx.max(exponent, _u32(_HALF)) - _u32(_UNIT - 32))
    index, shift = b.let(start >> _u32(5)), b.let(start & _u32(31))
    words = []
    for offset in range(3):
        word = _u32(_TURNS_PER_RADIAN[offset])
        for choice in range(1, len(_TURNS_PER_RADIAN) - 2):
            word = tirx.Select(tirx.EQ(index, _u32(choice)), _u32(_TURNS_PER_RADIAN[choice + offset]), word)
        words.append(b.let(word))
    # Two shifts to the right, since one of 32 is undefined.
    high, low = (
        b.let(words[i] << shift | b.let(words[i + 1] >> _u32(1)) >> _u32(31) - shift) for i in (0, 1)
    )
    # mantissa * high wraps, which drops whole turns. The top word of mantissa * low comes from its halves.
    mantissa = b.let(mantissa)
    m1, m0, l1, l0 = mantissa >> _u32(8), mantissa & _u32(0xFF), low >> _u32(16), low & _u32(0xFFFF)
    return mantissa * high + (m1 * l1 >> _u32(8)) + (m1 * l0 >> _u32(24)) + (m0 * l1 >> _u32(16))


def _taylor(square: Expr, orders: range) -> Expr:
    """The terms of these orders, after the first term of the series and divided by it."""
    total = None
    for order in reversed(orders):
        coefficient = f32((-1) ** (order // 2) / math.factorial(order))
        total = (coefficient if total is None else total + coefficient) * square
    return total
