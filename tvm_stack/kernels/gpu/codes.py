"""From a quantized format's codes and factors in registers to f32, for all the GPU kernels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import GroupCodec
from tvm_stack.kernels.builder import Builder, Expr, element_type, reinterpreted
from tvm_stack.kernels.gpu.intrinsics import look_up, word
from tvm_stack.kernels.gpu.numbers import f32, level
from tvm_stack.kernels.levels import EACH_BYTE, e4m3_as_f16, factor_value, offset_of, scale_of
from tvm_stack.kernels.paged import e4m3_code


class Scaling(NamedTuple):
    """The f32 scale and offset of a run of columns."""

    scale: Expr
    offset: Expr | None = None

    @classmethod
    def of(cls, b: Builder, codec: GroupCodec, stored: Callable[[Factor], Expr]) -> "Scaling":
        """`stored` gives the run's element of a factor's array."""
        values = {factor: factor_value(factor, stored(factor), _widen_f16) for factor in codec.factors}
        scale, offset = (each(codec, values.__getitem__) for each in (scale_of, offset_of))
        return cls(b.let(scale), None if offset is None else b.let(offset))

    def weight(self, value: Expr) -> Expr:
        """The weight that a level stands for."""
        return value * self.scale if self.offset is None else value * self.scale - self.offset


def element_of(held: Expr, byte: Expr, factor: Factor) -> Expr:
    """The element of a factor's array that starts at that byte of a word."""
    if factor.size == 4:
        return reinterpreted(held, "float32")
    shift = word(8 * byte) if isinstance(byte, int) else (8 * byte).astype("uint32")
    return (held >> shift).astype(f"uint{8 * factor.size}")


def float_levels(b: Builder, codec: GroupCodec, codes: Expr, places: Sequence[int] = range(4)) -> list[Expr]:
    """The f32 levels of the codes in those bytes of a word."""
    codes, form = b.let(codes), codec.format
    if codec.float_levels:
        return _e4m3_levels(b, codes, places)
    if codec.table:
        looked_up = b.let(look_up(codec.table, codes))
        return [level(looked_up, 8 * place, 8, 0) for place in places]
    return [level(codes, 8 * place, form.bits, form.zero_point) for place in places]


def page_levels(b: Builder, kv_dtype: str, codes: Expr) -> list[Expr]:
    """The f32 levels of a word from a quantized KV page."""
    if kv_dtype == "e4m3":
        return _e4m3_levels(b, codes, range(4))
    return [level(codes, 8 * place, 8, 0) for place in range(4)]


def page_level(b: Builder, kv_dtype: str, element: Expr) -> Expr:
    """The f32 level of one byte of such a page."""
    if kv_dtype == "e4m3":
        return _e4m3_levels(b, element.astype("int32").astype("uint32"), [0])[0]
    return element.astype("float32")


def page_code(b: Builder, kv_dtype: str, value: Expr) -> Expr:
    """The byte of a quantized KV page whose level is nearest."""
    if kv_dtype == "e4m3":
        return e4m3_code(b, value).astype("int8")
    return tirx.max(tirx.min(tirx.nearbyint(value), f32(127)), f32(-127)).astype("int32").astype("int8")


def int8_levels(b: Builder, codec: GroupCodec, codes: Expr) -> Expr:
    """A word of four codes as a word of four int8 levels."""
    if codec.table:
        return look_up(codec.table, b.let(codes))
    if not (zero_point := codec.format.zero_point):
        return codes
    # Each byte is raised so that its zero point is 128, with no carry, and then its top bit is flipped.
    return codes + word((128 - zero_point) * EACH_BYTE) ^ word(0x80808080)


def _e4m3_levels(b: Builder, codes: Expr, places: Sequence[int]) -> list[Expr]:
    pairs = {
        first: b.let(e4m3_as_f16(codes >> word(8 * first) & word(0x00FF00FF), 0x00800080))
        for first in sorted({place % 2 for place in places})
    }
    return [_widen_f16((pairs[at % 2] >> word(at // 2 * 16)).astype("uint16")) for at in places]


def _widen_f16(value: Expr) -> Expr:
    half = value if element_type(value) == "float16" else tirx.reinterpret("float16", value)
    return half.astype("float32")
