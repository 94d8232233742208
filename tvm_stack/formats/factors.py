"""The stored numbers whose product is a group's scale, or its offset."""

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from tvm_stack.formats.codec import Array, Floats

# low4 and high4 are the unsigned halves of a byte. e4m3 is FP8, and e8m0 the exponent byte of an f32.
Kind = Literal["float32", "float16", "int8", "uint8", "low4", "high4", "e4m3", "e8m0"]

LARGEST_E4M3 = 448
E4M3_OVER_F16 = 256  # the same bits as an f16 are this many times smaller, as the exponents' biases differ
_RANGES = {"int8": (-128, 127), "uint8": (0, 255), "low4": (0, 15), "high4": (0, 15)}
E4M3: Floats = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)  # by byte


@dataclass(frozen=True)
class Factor:
    """One number for every `span` columns of a row, or with a span of 0 for the whole row."""

    name: str
    kind: Kind
    span: int

    @property
    def array(self) -> str:
        """The name of the array that stores it. Two halves of a byte share one."""
        return "steps" if self.kind in ("low4", "high4") else self.name

    @property
    def dtype(self) -> str:
        return self.kind if self.kind.startswith("float") else "uint8"

    @property
    def size(self) -> int:
        """The bytes of one element of its array."""
        return np.dtype(self.dtype).itemsize

    @property
    def largest(self) -> float:
        """For a small type, which multiplies a wider factor."""
        return LARGEST_E4M3 if self.kind == "e4m3" else _RANGES[self.kind][1]

    def count(self, columns: int) -> int:
        return -(-columns // self.span) if self.span else 1

    def narrow(self, values: Floats) -> Array:
        """The stored elements that come nearest to those values. A power of two is rounded up."""
        if self.kind in _RANGES:
            whole = np.rint(values).clip(*_RANGES[self.kind]).astype(np.int16)
            return (whole << (4 if self.kind == "high4" else 0)).astype(np.uint8, order="C")
        if self.kind == "e4m3":
            return to_e4m3(values)
        if self.kind == "e8m0":
            return (np.abs(values).view(np.uint32) + 0x7FFFFF >> 23).astype(np.uint8, order="C")
        return values.astype(self.kind, order="C")

    def widen(self, stored: Array) -> Floats:
        match self.kind:
            case "e4m3":
                return E4M3[stored]
            case "e8m0":
                return (stored.astype(np.uint32) << 23).view(np.float32)
            case "low4" | "high4":
                return (stored & 15 if self.kind == "low4" else stored >> 4).astype(np.float32)
        return stored.view(self.kind).astype(np.float32)


def to_e4m3(values: Floats) -> Array:
    """The bytes of the nearest FP8 values."""
    clipped = values.clip(-LARGEST_E4M3, LARGEST_E4M3)
    return clipped.astype(ml_dtypes.float8_e4m3fn, order="C").view(np.uint8)
