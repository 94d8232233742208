"""Which of our formats holds each GGUF type exactly, and where the type's blocks keep that format's factors.

The gguf package decodes the values. Their levels follow from the values and the factors.
"""

from collections.abc import Callable

import numpy as np

from tvm_stack.formats.codec import Array
from tvm_stack.formats.factors import E4M3

Read = Callable[[Array], Array]  # from [blocks, bytes] to [blocks, a factor's count in a block]


def _f16(at: int, sign: int = 1) -> Read:
    return lambda blocks: sign * blocks[:, at : at + 2].copy().view(np.float16)


def _fields(data: Array, bits: int) -> Array:
    """[blocks, fields of a byte, bytes], lowest bits first."""
    return np.stack([data >> at & (1 << bits) - 1 for at in range(0, 8, bits)], axis=1)


def _six_bits(side: int) -> Read:
    """Q4_K's and Q5_K's steps: of the scales for side 0, and of the offsets for side 1."""

    def read(blocks: Array) -> Array:
        own, low = blocks[:, 4 + 4 * side :][:, :4], blocks[:, 12:16] >> 4 * side & 15
        return np.concatenate([own & 63, own >> 6 << 4 | low], axis=1)

    return read


def _q3_k_steps(blocks: Array) -> Array:
    low, high = (
        _fields(blocks[:, part], bits).reshape(-1, 16)
        for part, bits in ((slice(96, 104), 4), (slice(104, 108), 2))
    )
    return (high << 4 | low).view(np.int8) - 32


def _iq4_xs_steps(blocks: Array) -> Array:
    high, low = (
        _fields(blocks[:, part], bits).swapaxes(1, 2).reshape(-1, 8)
        for part, bits in ((slice(2, 4), 2), (slice(4, 8), 4))
    )
    return (high << 4 | low).view(np.int8) - 32


_SCALES = {"scales": _f16(0)}
_WITH_MINIMUM = _SCALES | {"offsets": _f16(2, sign=-1)}
_WITH_STEPS = _SCALES | {"scale_steps": _six_bits(0), "offsets": _f16(2), "offset_steps": _six_bits(1)}

EXACT: dict[str, tuple[str, dict[str, Read]]] = {
    "Q4_0": ("q4", _SCALES),
    "Q5_0": ("q5", _SCALES),
    "Q8_0": ("q8", _SCALES),
    "Q4_1": ("q4_1", _WITH_MINIMUM),
    "Q5_1": ("q5_1", _WITH_MINIMUM),
    "Q2_K": (
        "q2_k",
        {
            "scales": _f16(80),
            "scale_steps": lambda blocks: blocks[:, :16] & 15,
            "offsets": _f16(82),
            "offset_steps": lambda blocks: blocks[:, :16] >> 4,
        },
    ),
    "Q3_K": ("q3_k", {"scales": _f16(108), "scale_steps": _q3_k_steps}),
    "Q4_K": ("q4_k", _WITH_STEPS),
    "Q5_K": ("q5_k", _WITH_STEPS),
    "Q6_K": ("q6_k", {"scales": _f16(208), "scale_steps": lambda blocks: blocks[:, 192:208].view(np.int8)}),
    "IQ4_NL": ("iq4_nl", _SCALES),
    "IQ4_XS": ("iq4_xs", _SCALES | {"scale_steps": _iq4_xs_steps}),
    "MXFP4": (
        "mxfp4",
        {"scales": lambda blocks: np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)},
    ),
    "NVFP4": (
        "nvfp4",
        {
            "scales": lambda blocks: np.full((len(blocks), 1), 0.5),
            "scale_steps": lambda blocks: np.nan_to_num(E4M3)[blocks[:, :4] & 0x7F],
        },
    ),
}
