"""GGUF's K-quants. A scale or an offset is an f16 for 256 columns, times a small integer for the group."""

from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import GroupCodec

_SCALES, _OFFSETS = Factor("scales", "float16", 256), Factor("offsets", "float16", 256)


class Symmetric(GroupCodec):
    """Q3_K and Q6_K."""

    scale = (_SCALES, Factor("scale_steps", "int8", 16))


class WithOffsets(GroupCodec):
    """Q4_K and Q5_K."""

    scale = (_SCALES, Factor("scale_steps", "uint8", 32))
    offset = (_OFFSETS, Factor("offset_steps", "uint8", 32))


class WithSmallOffsets(GroupCodec):
    """Q2_K."""

    scale = (_SCALES, Factor("scale_steps", "low4", 16))
    offset = (_OFFSETS, Factor("offset_steps", "high4", 16))
