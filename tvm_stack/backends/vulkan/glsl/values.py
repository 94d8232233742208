"""TIR's values in GLSL's 32-bit types, the only ones that every device computes with.

A value is a list of scalar expressions, one for each lane. A float16 is a float that f16 holds exactly, a
narrow integer is widened, and an int64 is a size or an offset, which keeps only its low word. Memory holds
words. Data in int64 is read, computed and written as pairs of words: see `kernels/gpu/longs.py`.
"""

import functools
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tvm_stack.backends.vulkan.glsl.source import Unsupported

Lanes = Sequence[str]
WORD_BITS = 32


class Field(str):
    """A lane that was unpacked from a word, and so can be packed again at no cost."""

    word: str
    place: int | str  # its index among the word's fields

    def __new__(cls, text: str, word: str, place: int | str) -> Self:
        field = super().__new__(cls, text)
        field.word, field.place = word, place
        return field


class Long(str):
    """The low word of an int64 that was unpacked from two, and so can be packed again whole."""

    words: Lanes

    def __new__(cls, text: str, words: Lanes) -> Self:
        long = super().__new__(cls, text)
        long.words = words
        return long


@dataclass(frozen=True)
class Type:
    kind: str  # bool, int, uint or float: the GLSL type of a lane
    bits: int  # a lane's width in memory
    lanes: int

    @property
    def is_half(self) -> bool:
        return self.kind == "float" and self.bits == 16

    def constant(self, value: float) -> str:
        if self.kind == "bool":
            return "true" if value else "false"
        if self.kind == "float":
            bits = struct.unpack("<I", struct.pack("<f", value))[0]
            return self.rounded(f"({value!r})") if math.isfinite(value) else f"uintBitsToFloat({bits:#x}u)"
        if abs(value) >= 2**63 - 1:  # stands for no limit, as in a slice or a reduction's first value
            value = 2**31 - 1 if value > 0 else -(2**31)
        if not -(2**31) <= value < (2**31 if self.kind == "int" else 2**32):
            raise Unsupported(f"the 64-bit integer {value}")
        return f"{value}u" if self.kind == "uint" else str(value) if value >= 0 else f"({value})"

    def rounded(self, lane: str) -> str:
        """The result of 32-bit arithmetic, as this type would hold it."""
        if self.bits >= WORD_BITS or self.kind == "bool":
            return lane
        return f"round_f16({lane})" if self.is_half else f"bitfieldExtract({lane}, 0, {self.bits})"

    def field(self, word: str, place: int | str = 0) -> str:
        """Unpacks one of the lanes in a word."""
        offset = place * self.bits if isinstance(place, int) else f"{place} * {self.bits}"
        if self.bits >= WORD_BITS:
            text = {"float": f"uintBitsToFloat({word})", "int": f"int({word})", "uint": word}[self.kind]
        elif self.is_half:
            text = f"unpackHalf2x16({word})[{place}]"
        elif self.kind == "bool":
            text = f"(bitfieldExtract({word}, {offset}, 8) != 0u)"
        else:
            text = f"bitfieldExtract({self.kind}({word}), {offset}, {self.bits})"
        return Field(text, word, place)

    def unpack(self, words: Lanes) -> Lanes:
        if self.bits > WORD_BITS:
            return [Long(self.field(words[i]), words[i : i + 2]) for i in range(0, 2 * self.lanes, 2)]
        places = (divmod(lane * self.bits, WORD_BITS) for lane in range(self.lanes))
        return [self.field(words[word], offset // self.bits) for word, offset in places]

    def pack(self, lanes: Lanes) -> Lanes:
        """Packs lanes into words, with zeros past the last."""
        if self.bits > WORD_BITS:
            return [word for lane in lanes for word in self._two_words(lane)]
        count = WORD_BITS // self.bits
        return [self._word(lanes[first : first + count]) for first in range(0, len(lanes), count)]

    def _two_words(self, lane: str) -> Lanes:
        if isinstance(lane, Long):
            return lane.words
        return f"uint({lane})", f"uint({lane} >> 31)" if self.kind == "int" else "0u"

    def _word(self, lanes: Lanes) -> str:
        first = lanes[0]
        if isinstance(first, Field) and len(lanes) * self.bits == WORD_BITS:
            whole = [self.field(first.word, place) for place in range(len(lanes))]
            if list(lanes) == whole:
                return first.word
        bits = [self._bits(lane) for lane in lanes]
        return "(" + " | ".join(f"{x} << {i * self.bits}" if i else x for i, x in enumerate(bits)) + ")"

    def _bits(self, lane: str) -> str:
        if self.bits == WORD_BITS:
            return f"floatBitsToUint({lane})" if self.kind == "float" else f"uint({lane})"
        if not self.is_half:
            return f"(uint({lane}) & {(1 << self.bits) - 1:#x}u)"
        if isinstance(lane, Field):
            return f"bitfieldExtract({lane.word}, {lane.place} * 16, 16)"
        return f"packHalf2x16(vec2({lane}, 0.0))"  # exact, however the device rounds


@functools.cache
def parse(dtype: str) -> Type:
    found = re.fullmatch(r"(bool|u?int|float(?=16|32))(8|16|32|64|)(?:x(\d+))?", dtype)
    if not found:
        raise Unsupported(f"the type {dtype}")
    return Type(found[1], int(found[2] or 8), int(found[3] or 1))
