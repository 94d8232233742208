"""int8 activations, for devices with integer dot products.

A row is words: the levels of whole groups, four to a word, and then each group's f32 scale.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.kernels.builder import Array, Expr, reinterpreted
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.codes import Scaling
from tvm_stack.kernels.gpu.intrinsics import dot4, word
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.levels import EACH_BYTE
from tvm_stack.kernels.moe import Parts
from tvm_stack.ops import GROUP

GROUP_WORDS = GROUP // 4
_TINY_BITS, _INFINITY_BITS = 0x0DA24260, 0x7F800000  # the first is 1e-30


def add_dot_products(
    total: Expr, x: Array, x_scale: Expr, levels: Sequence[Expr], scalings: Sequence[Scaling]
) -> Expr:
    """Adds the products of words of int8 activations and of levels. Each scaling has an equal run of them."""
    count = len(levels) // len(scalings)

    def dot(first: int, words: Sequence[Expr]) -> Expr:
        whole = tirx.const(0, "int32")
        for i, factor in enumerate(words):
            whole = dot4(x[first + i], factor, whole)
        return whole.astype("float32")

    for first, (scale, offset) in zip(range(0, len(levels), count), scalings, strict=True):
        total = total + dot(first, levels[first : first + count]) * (x_scale * scale)
        if offset is not None:
            total = total - dot(first, [word(EACH_BYTE)] * count) * x_scale * offset
    return total


@dataclass(frozen=True)
class Quantized:
    array: Array
    width: int  # values in a row

    @classmethod
    def param(cls, b: GpuBuilder, name: str, rows: Expr, width: int, parts: int = 1) -> Self:
        """Each of a row's `parts` is indexed as a row of its own."""
        if not b.gpu.profile.int8_dot:
            raise BuildError(
                f"An op uses quantized activations, and the kernels of {b.gpu.profile.name} take floats. "
                "Quantize them only for templates whose `quantizes_activations` is true."
            )
        words = ceil_div(ceil_div(width, GROUP) * (GROUP_WORDS + 1), QUAD) * QUAD
        return cls(Parts(b, b.param(name, (rows, parts * words), "uint32"), parts), width)

    @property
    def groups(self) -> int:
        return int(ceil_div(self.width, GROUP))

    def words(self, b: GpuBuilder, row: Expr, index: Expr, count: int) -> Array:
        return b.load(self.array, row, index, count)

    def scale(self, row: Expr, group: Expr) -> Expr:
        return reinterpreted(self.array[row, self.groups * GROUP_WORDS + group], "float32")

    def store(self, b: GpuBuilder, row: Expr, group: Expr, values: Sequence[Expr]) -> None:
        """Stores a whole group, with zeros past the row's end. If a value is not finite, the scale is NaN."""
        values, peak_bits = [b.let(value) for value in values], b.register(b.index(_TINY_BITS))
        for value in values:
            peak_bits.value = tirx.max(peak_bits.value, reinterpreted(value, "int32") & 0x7FFFFFFF)
        peak, finite = reinterpreted(peak_bits.value, "float32"), peak_bits.value < _INFINITY_BITS
        factor, words = b.let(f32(127) / peak), []
        for first in range(0, GROUP, 4):
            packed = word(0)
            for i, value in enumerate(values[first : first + 4]):
                level = tirx.Select(finite, tirx.nearbyint(value * factor), f32(0)).astype("int32")
                packed = packed | (level & 0xFF).astype("uint32") << word(8 * i)
            words.append(packed)
        b.store(self.array, row, group, words)
        scale = tirx.Select(finite, peak / f32(127), f32(math.nan))
        self.array[row, self.groups * GROUP_WORDS + group] = reinterpreted(scale, "uint32")
        with b.when(tirx.EQ(group, b.index(0))):
            for padding in range(self.groups * (GROUP_WORDS + 1), int(self.array.buffer.shape[1])):
                self.array[row, padding] = word(0)
