"""Operations that TIR lacks. Each backend defines the functions that these calls name.

A word is a uint32. A pair is a word of two 16-bit floats, with the first in its low half.
"""

from typing import Any

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr

PREFIX = "tvmstack_"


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


def mask_and_flip(source: Expr, mask: int, flip: int) -> Expr:
    """source & mask ^ flip, which is one instruction on some devices."""
    return call("uint32", "mask_and_flip", source, word(mask), word(flip))
