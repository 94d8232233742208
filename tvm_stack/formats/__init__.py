"""The formats that weights are stored in. Their layouts belong to no device."""

from __future__ import annotations

import functools
import pkgutil
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tvm_stack.formats.codec import Codec, Floats

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class ArrayType(msgspec.Struct, frozen=True):
    shape: tuple[Count, ...]
    dtype: str


class Format(msgspec.Struct, frozen=True):
    """What a manifest says of a format. Kernels are generated from it.

    It is a float type, or integers that share one f16 scale in each group of a row. An integer stands for
    (stored - zero_point) * scale.
    """

    name: str
    bits: int
    group_size: int = 0  # 0 for float types
    zero_point: int = 0

    @property
    def quantized(self) -> bool:
        return self.group_size > 0

    @property
    def dtype(self) -> str:
        """The element type of the data array."""
        if self.quantized:
            return "uint8" if self.zero_point else "int8"
        return {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}[self.name]


# Each format's file and class. They are imported on first use, so the command line starts without NumPy.
_CODECS = {
    Format("q8", 8, group_size=32): "q8:Q8",
    Format("q4", 4, group_size=32, zero_point=8): "q4:Q4",
    Format("f16", 16): "floats:FloatCodec",
    Format("bf16", 16): "floats:FloatCodec",
    Format("f32", 32): "floats:FloatCodec",
}
FORMATS = {form.name: form for form in _CODECS}


@functools.cache
def codec_of(form: Format) -> Codec:
    kind: type[Codec] = pkgutil.resolve_name(f"{__name__}.{_CODECS[form]}")
    return kind(form)


def array_types(shape: tuple[int, ...], form: Format) -> list[ArrayType]:
    return list(codec_of(form).arrays(shape).values())


def quantize(values: Floats, form: Format, importance: Floats | None = None) -> list[NDArray[Any]]:
    return codec_of(form).encode(values, importance)


def dequantize(arrays: list[NDArray[Any]], form: Format, columns: int) -> Floats:
    return codec_of(form).decode(arrays, columns)
