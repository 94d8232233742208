"""The formats that weights are stored in. Their layouts belong to no device."""

from __future__ import annotations

import functools
import pkgutil
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tvm_stack.formats.codec import Codec, Floats
    from tvm_stack.formats.groups import GroupCodec

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class ArrayType(msgspec.Struct, frozen=True):
    shape: tuple[Count, ...]
    dtype: str


class Format(msgspec.Struct, frozen=True):
    """What a manifest says of a format. Its codec has the rest, and kernels are generated from the two.

    It is a float type, or codes of some bits whose groups along a row each have a scale.
    """

    name: str
    bits: int
    group_size: int = 0  # 0 for float types
    zero_point: int = 0  # what an integer code has above its level

    @property
    def quantized(self) -> bool:
        return self.group_size > 0

    @property
    def integer(self) -> bool:
        """Whether its levels fit int8, so that kernels with integer dot products can take it."""
        return self.quantized and not groups_of(self).float_levels

    @property
    def multiplies_e4m3(self) -> bool:
        """Whether a matrix unit may round its activations to FP8, and multiply them with its codes."""
        return self.name == "fp8"

    @property
    def dtype(self) -> str:
        """The element type of the data array."""
        if self.quantized:
            return "int8" if self.bits == 8 else "uint8"
        return {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}[self.name]


# Each format's file and class. They are imported on first use, so the command line starts without NumPy.
# A build can round floats to these.
_CHOICES = {
    Format("q8", 8, group_size=32): "q8:Q8",
    Format("q4", 4, group_size=32, zero_point=8): "q4:Q4",
    Format("fp8", 8, group_size=128): "fp8:Fp8",
    Format("f16", 16): "floats:F16",
    Format("bf16", 16): "floats:Bf16",
    Format("f32", 32): "floats:F32",
}
# These others only keep the values of a checkpoint that came quantized.
_CODECS = _CHOICES | {
    Format("q5", 5, group_size=32, zero_point=16): "groups:GroupCodec",
    Format("q4_1", 4, group_size=32): "offsets:FloatOffsets",
    Format("q5_1", 5, group_size=32): "offsets:FloatOffsets",
    Format("q4z16", 4, group_size=16): "offsets:ZeroPoints",
    Format("q4z", 4, group_size=32): "offsets:ZeroPoints",
    Format("q4z128", 4, group_size=128): "offsets:ZeroPoints",
    Format("q8z", 8, group_size=32): "offsets:ZeroPoints",
    Format("q2_k", 2, group_size=16): "k_quants:WithSmallOffsets",
    Format("q3_k", 3, group_size=16, zero_point=4): "k_quants:Symmetric",
    Format("q4_k", 4, group_size=32): "k_quants:WithOffsets",
    Format("q5_k", 5, group_size=32): "k_quants:WithOffsets",
    Format("q6_k", 6, group_size=16, zero_point=32): "k_quants:Symmetric",
    Format("iq4_nl", 4, group_size=32): "iq4:Iq4Nl",
    Format("iq4_xs", 4, group_size=32): "iq4:Iq4Xs",
    Format("mxfp4", 4, group_size=32): "fp4:Mxfp4",
    Format("nvfp4", 4, group_size=16): "fp4:Nvfp4",
    Format("fp8_32", 8, group_size=32): "fp8:Fp8",
}
FORMATS = {form.name: form for form in _CODECS}
CHOICES = {form.name: form for form in _CHOICES}


@functools.cache
def codec_of(form: Format) -> Codec:
    kind: type[Codec] = pkgutil.resolve_name(f"{__name__}.{_CODECS[form]}")
    return kind(form)


def groups_of(form: Format) -> GroupCodec:
    """The codec of a quantized format."""
    from tvm_stack.formats.groups import GroupCodec

    codec = codec_of(form)
    assert isinstance(codec, GroupCodec)
    return codec


def array_types(shape: tuple[int, ...], form: Format) -> list[ArrayType]:
    return list(codec_of(form).arrays(shape).values())


def quantize(values: Floats, form: Format, importance: Floats | None = None) -> list[NDArray[Any]]:
    return codec_of(form).encode(values, importance)


def dequantize(arrays: list[NDArray[Any]], form: Format, columns: int) -> Floats:
    return codec_of(form).decode(arrays, columns)
