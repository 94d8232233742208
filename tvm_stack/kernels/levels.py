"""Unpacking a quantized format, as far as it is alike on CPUs and GPUs. `formats/groups.py` has the layout.

A quad is four adjacent weights of a chunk. These functions take scalars and vectors alike.
"""

import functools
import operator
from collections.abc import Callable, Iterable

from tvm import tirx

from tvm_stack.formats.factors import E4M3_OVER_F16, Factor
from tvm_stack.formats.groups import CHUNK, GroupCodec, Plane
from tvm_stack.kernels.builder import Expr, element_type, lane_count, reinterpreted, vector_type

QUADS = CHUNK // 4
EACH_BYTE = 0x01010101


def quad_codes(codec: GroupCodec, quad: Expr, word: Callable[[Plane, Expr], Expr]) -> Expr:
    """A uint32 with a code in each byte. `word` gives a word of the chunk's plane, as a uint32."""
    parts = []
    for plane in codec.planes:
        held, at = word(plane, quad % plane.bits), quad // plane.bits * plane.bits
        if plane.bits == 8:
            return held
        if not isinstance(at, int):
            held, at = held >> at.astype("uint32"), 0
        moved = held >> at - plane.shift if at >= plane.shift else held << plane.shift - at
        parts.append(moved & _like(((1 << plane.bits) - 1 << plane.shift) * EACH_BYTE, held))
    return functools.reduce(operator.or_, parts)


def e4m3_as_f16(codes: Expr, mask: int = 0x80) -> Expr:
    """The bits of f16 numbers that are 256 times smaller. `mask` has the sign bit of each code."""
    return codes + (codes & _like(mask, codes)) << 7


def factor_value(factor: Factor, stored: Expr, widen_f16: Callable[[Expr], Expr]) -> Expr:
    """An element of the factor's array as f32; e4m3 comes out 256 times smaller.

    `widen_f16` takes an f16, or its bits as a uint16.
    """
    match factor.kind:
        case "float32":
            return stored
        case "float16":
            return widen_f16(stored)
        case "e4m3":
            return widen_f16(_cast(e4m3_as_f16(_cast(stored, "uint32")), "uint16"))
        case "e8m0":
            return reinterpreted(_cast(stored, "uint32") << 23, "float32")
    whole = _cast(reinterpreted(stored, "int8") if factor.kind == "int8" else stored, "int32")
    whole = whole >> 4 if factor.kind == "high4" else whole
    return _cast(whole & _like(15, whole) if factor.kind == "low4" else whole, "float32")


def scale_of(codec: GroupCodec, value: Callable[[Factor], Expr]) -> Expr:
    """The product of `factor_value`s, which also makes up for e4m3 factors and levels being too small."""
    first, *rest = map(value, codec.scale)
    if small := codec.float_levels + sum(factor.kind == "e4m3" for factor in codec.scale):
        first = first * _like(E4M3_OVER_F16**small, first)
    return _product([first, *rest])


def offset_of(codec: GroupCodec, value: Callable[[Factor], Expr]) -> Expr | None:
    return _product(map(value, codec.offset)) if codec.offset else None


def _product(values: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.mul, values)


def _like(number: int, model: Expr) -> Expr:
    scalar = tirx.const(number, element_type(model))
    return scalar if lane_count(model) == 1 else tirx.Broadcast(scalar, lane_count(model))


def _cast(value: Expr, dtype: str) -> Expr:
    return tirx.Cast(vector_type(dtype, lane_count(value)), value)
