"""Conversions between f32 and the types that weights and activations are kept in."""

import math

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr
from tvm_stack.kernels.gpu.intrinsics import mask_and_flip, word
from tvm_stack.kernels.paged import LARGEST_F16

BF16_BITS = "uint16"
_LARGEST_BF16, _BF16_NAN = 3.3895313892515355e38, 0x7FC0
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def f32(value: float) -> Expr:
    return tirx.const(value, "float32")


def widened(value: Expr) -> Expr:
    if str(value.ty.dtype) == BF16_BITS:
        return tirx.reinterpret("float32", value.astype("uint32") << word(16))
    return value.astype("float32")


def within_f16(value: Expr) -> Expr:
    """NaN for a value that f16 cannot hold. A softmax or a clamp could hide an infinity, but not that."""
    return tirx.Select(tirx.abs(value) > f32(LARGEST_F16), f32(math.nan), value)


def narrowed(b: Builder, value: Expr, dtype: str) -> Expr:
    """Rounds to nearest. A value that is too large becomes NaN."""
    if dtype == str(value.ty.dtype):
        return value
    value = b.let(value)
    if dtype != BF16_BITS:
        return within_f16(value).astype(dtype)
    bits = tirx.reinterpret("uint32", value)
    rounded = (bits + word(0x7FFF) + (bits >> word(16) & word(1))) >> word(16)
    return tirx.Select(tirx.abs(value) <= f32(_LARGEST_BF16), rounded, word(_BF16_NAN)).astype(dtype)


def level(packed: Expr, at: int, bits: int, zero_point: int) -> Expr:
    """The integer at bit `at` of a word, less its zero point, as f32. One of 8 bits is signed.

    Converting is slow on GPUs. So the field stays where it is, under an exponent that makes its last bit 1.
    """
    if at + bits > _MANTISSA_BITS:
        packed, at = packed >> word(16), at - 16
    sign = 0x80 if bits == 8 else 0
    exponent = _MANTISSA_BITS - at
    biased = mask_and_flip(
        packed, (1 << bits) - 1 << at, exponent + _EXPONENT_BIAS << _MANTISSA_BITS | sign << at
    )
    return tirx.reinterpret("float32", biased) - f32(2**exponent + zero_point + sign)
