"""Integer dot products on float activations, for devices whose larger batches take a matrix unit.

A piece of x becomes integers of 15 bits under one power of two, each as a high and a low int8 limb. That
costs a second dot product, and keeps the error below what f16 has already made in the piece's largest value.
So the layer has the same input and the same tolerance whichever kernel runs.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from tvm_stack.kernels.builder import Expr, reinterpreted
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.codes import Scaling
from tvm_stack.kernels.gpu.intrinsics import dot4, word
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.levels import EACH_BYTE

_MANTISSA, _BIAS, _INFINITE = 23, 127, 255  # of f32
_PEAK_BIT = 13  # the largest value's first bit goes here, which leaves room for a sign and a carry
_LEAST_EXPONENT = 32  # biased; the scale of a piece of zeros must still be a normal number
# Adding this leaves an integer in the last bits. The 128 carries into the high limb if the low is negative.
_ROUNDER = 1.5 * 2**_MANTISSA + 128
_EVEN_BYTES = 0x00FF00FF


class Limbs:
    """If a value is not finite, all products are NaN."""

    def __init__(self, b: GpuBuilder, values: Sequence[Expr]) -> None:
        values, peak = [b.let(value) for value in values], b.index(_LEAST_EXPONENT << _MANTISSA)
        for value in values:
            peak = tirx.max(peak, reinterpreted(value, "int32") & 0x7FFFFFFF)
        exponent = b.let(peak >> _MANTISSA, "exponent")
        factor = b.let(reinterpreted(2 * _BIAS + _PEAK_BIT - exponent << _MANTISSA, "float32"))
        scale = reinterpreted(exponent - _PEAK_BIT << _MANTISSA, "float32")
        self._scale = b.let(tirx.Select(exponent < _INFINITE, scale, f32(math.nan)))
        self._high, self._low = [], []
        for first in range(0, len(values), 4):
            whole = [reinterpreted(x * factor + f32(_ROUNDER), "uint32") for x in values[first : first + 4]]
            even, odd = (b.let(whole[i] & word(0xFFFF) | whole[i + 2] << word(16)) for i in range(2))
            mask, other = word(_EVEN_BYTES), word(_EVEN_BYTES << 8)
            self._high.append(b.let(even >> word(8) & mask | odd & other))
            self._low.append(b.let((even & mask | odd << word(8) & other) ^ word(0x80808080)))

    def _dot(self, first: int, words: Sequence[Expr]) -> Expr:
        total = tirx.const(0, "int32")
        for limb in (self._high, self._low):
            total = total * 256
            for own, other in zip(limb[first:], words, strict=False):
                total = dot4(own, other, total)
        return total.astype("float32")

    def product(self, levels: Sequence[Expr], scalings: Sequence[Scaling]) -> Expr:
        """With words of int8 levels. Each scaling has an equal run of them."""
        count, total = len(levels) // len(scalings), None
        for first, (scale, offset) in zip(range(0, len(levels), count), scalings, strict=True):
            term = self._dot(first, levels[first : first + count]) * scale
            if offset is not None:
                term = term - self._dot(first, [word(EACH_BYTE)] * count) * offset
            total = term if total is None else total + term
        return total * self._scale
