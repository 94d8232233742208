"""Operations that TIR lacks. Each backend defines the functions that these calls name.

A word is a uint32. A pair is a word of two 16-bit floats, with the first in its low half.
"""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr

PREFIX = "tvmstack_"
_F16_MANTISSA, _F16_BIAS = 10, 15


def word(value: int) -> Expr:
    return tirx.const(value, "uint32")


def call(dtype: str, name: str, *arguments: Any) -> Expr:
    return tirx.call_extern(dtype, PREFIX + name, *arguments)


def address(array: Array, index: Any) -> Expr:
    return tirx.address_of(array[index])


def shuffle_xor(value: Expr, mask: int) -> Expr:
    """A 32-bit value of the lane `lane ^ mask`. The whole subgroup must get here."""
    dtype = str(value.ty.dtype)
    return tirx.reinterpret(dtype, call("uint32", "shuffle_xor", tirx.reinterpret("uint32", value), mask))


def exp2(value: Expr) -> Expr:
    """The device's quick one: within 1e-6, relatively, and exact at 0 and at minus infinity."""
    return call("float32", "exp2", value)


def pack_f16(first: Expr, second: Expr) -> Expr:
    """Two f32 values, rounded to nearest, as a pair."""
    return call("uint32", "pack_f16", first, second)


def subtract_f16(pair: Expr, other: Expr) -> Expr:
    return call("uint32", "subtract_f16", pair, other)


def multiply_f16(pair: Expr, other: Expr) -> Expr:
    return call("uint32", "multiply_f16", pair, other)


def pick_bytes(source: Expr, selector: Expr) -> Expr:
    """Byte i of the result is the byte of `source` that nibble i of `selector` names; 4 names a zero."""
    return call("uint32", "pick_bytes", source, selector)


def permute(first: Expr, second: Expr, selector: Expr) -> Expr:
    """Each byte of `selector` names a byte for the result: 0 to 3 of `first`, or 4 to 7 of `second`."""
    return call("uint32", "permute", first, second, selector)


def look_up(table: Sequence[int], codes: Expr) -> Expr:
    """Replaces each byte of a word by its entry in a table of 16 int8 values."""
    entries = bytes(entry & 0xFF for entry in table)
    words = [word(int.from_bytes(entries[at : at + 4], "little")) for at in range(0, 16, 4)]
    low, high = (permute(words[at], words[at + 1], codes & word(0x07070707)) for at in (0, 2))
    return permute(low, high, codes >> word(1) & word(0x04040404) | word(0x03020100))


def mask_and_flip(source: Expr, mask: int, flip: int) -> Expr:
    """source & mask ^ flip, which is one instruction on some devices."""
    return call("uint32", "mask_and_flip", source, word(mask), word(flip))


def scaled_pair(source: Expr, at: int, bits: int, zero: int, scale: Expr, signed: bool = False) -> Expr:
    """The pair (integer - zero) * scale, for the integers at bit `at` of each half of a word.

    Each integer is set under an exponent that makes its last bit worth 1, and then freed by a subtraction.
    """
    if at + bits > _F16_MANTISSA:
        source, at = source >> word(8), at - 8
    sign, exponent = 1 << bits - 1 if signed else 0, _F16_BIAS + _F16_MANTISSA - at << _F16_MANTISSA
    biased = mask_and_flip(source, _twice((1 << bits) - 1 << at), _twice(exponent | sign << at))
    return multiply_f16(subtract_f16(biased, word(_twice(exponent | zero + sign << at))), scale)


def _twice(bits: int) -> int:
    return bits << 16 | bits


def dot4(first: Expr, second: Expr, total: Expr) -> Expr:
    """Adds to an int32 the dot product of two words of four int8 values."""
    return call("int32", "dot4", first, second, total)


def multiply_fragments(dtype: str, a: Expr, b: Expr, c: Expr) -> Expr:
    """A @ B + C by AMD's 16x16x16 instruction on "f16" or "bf16". A and B are vectors of words."""
    return call(str(c.ty.dtype), f"multiply_fragments_{dtype}", a, b, c)


def subgroup_barrier() -> Expr:
    """Orders the accesses of one subgroup to shared memory."""
    return call("void", "subgroup_barrier")


# Cooperative matrices have the profile's shape, and are elements of arrays in these scopes. The first two
# are f16, and the last f32. Each of the calls below is made by a whole subgroup, with equal arguments.
LEFT_MATRIX, RIGHT_MATRIX, SUMS_MATRIX = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"


def matrix_zero(matrix: Expr) -> Expr:
    """Like the functions below, this takes the `address` of a matrix."""
    return call("void", "matrix_zero", matrix)


def matrix_load(matrix: Expr, first: Expr, stride: int, column_major: bool) -> Expr:
    """Reads shared memory. `first` is an element's address; it and `stride` are multiples of 16 bytes."""
    return call("void", "matrix_load", matrix, first, stride, int(column_major))


def matrix_store(matrix: Expr, first: Expr, stride: int) -> Expr:
    """Writes shared memory, by rows. `stride` counts elements, as for a load."""
    return call("void", "matrix_store", matrix, first, stride)


def matrix_scale(sums: Expr, factors: Expr) -> Expr:
    """sums *= factors, element by element. Both are matrices of sums."""
    return call("void", "matrix_scale", sums, factors)


def matrix_multiply(sums: Expr, left: Expr, right: Expr) -> Expr:
    """sums += left @ right"""
    return call("void", "matrix_multiply", sums, left, right)
