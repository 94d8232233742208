"""How a weight is stored: one layout that belongs to no device. Kernels are generated from these records."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Shifts = tuple[tuple[int, int], ...]  # each a column and an exponent


class Format(msgspec.Struct, frozen=True):
    """A float type, or integers that share one f16 scale in each group of a row.

    An integer stands for (stored - zero_point) * scale. Rows are padded with zeros to whole groups.
    A 4-bit group is 16 bytes: byte j holds element j in its low half and element j + 16 in its high half.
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


FORMATS = {
    form.name: form
    for form in (
        Format("q8", 8, group_size=32),
        Format("q4", 4, group_size=32, zero_point=8),
        Format("f16", 16),
        Format("bf16", 16),
        Format("f32", 32),
    )
}
KV_DTYPES = {"f16": "float16", "q8": "int8"}


class ArrayType(msgspec.Struct, frozen=True):
    shape: tuple[Count, ...]
    dtype: str


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor of the checkpoint. A fused weight stacks its parts along the first axis."""

    source: str
    rows: int
    transposed: bool = False  # the checkpoint holds it as [columns, rows]


class Weight(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    shape: tuple[Count, ...]  # a matrix is [outputs, inputs]
    format: Format
    parts: tuple[Part, ...]
    shifts: Shifts = ()  # columns that are stored times a power of two, which the graph takes out again

    @property
    def arrays(self) -> dict[str, ArrayType]:
        """Its entries in the safetensors files."""
        return dict(
            zip((self.name, self.name + ":scales"), array_types(self.shape, self.format), strict=False)
        )


def array_types(shape: tuple[int, ...], form: Format) -> list[ArrayType]:
    """The data array, and for an integer format the scales."""
    if not form.quantized:
        return [ArrayType(shape, form.dtype)]
    rows, columns = shape
    groups = -(-columns // form.group_size)
    row_bytes = groups * form.group_size * form.bits // 8
    return [ArrayType((rows, row_bytes), form.dtype), ArrayType((rows, groups), "float16")]
