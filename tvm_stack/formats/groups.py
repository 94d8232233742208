"""The one form of all quantized formats: a weight is level * scale - offset.

A level is an integer code less the zero point, a code's entry in a table, or an FP8 number. A group's scale
and its offset are each a product of factors. Every factor is an array [rows, spans] of its own.

A row is padded to whole chunks of 32 codes. Codes of 3, 5 or 6 bits are split into two planes, each an array.
In a plane of w bits a chunk is 4w bytes, and column c is in byte c % 4w, from bit c // 4w * w. So a shift and
a mask turn a word into four adjacent codes, one to a byte.
"""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tvm_stack.formats import FORMATS, ArrayType, Format, groups_of
from tvm_stack.formats.codec import Array, Codec, Floats, Limits
from tvm_stack.formats.factors import E4M3, LARGEST_E4M3, Factor, to_e4m3

CHUNK = 32
_F16_SCALES = (Factor("scales", "float16", CHUNK),)


class Plane(NamedTuple):
    """Some bits of each code. A chunk of them takes `bits` words."""

    suffix: str
    bits: int
    shift: int  # the place of its lowest bit in the code


class GroupCodec(Codec):
    """As it stands, integer levels with an f16 scale for each chunk."""

    scale: tuple[Factor, ...] = _F16_SCALES  # the one of the longest span comes first, and is named "scales"
    offset: tuple[Factor, ...] = ()
    table: tuple[int, ...] = ()  # the int8 level of each 4-bit code
    float_levels = False  # a code is an FP8 e4m3 number
    row_alignment = 4  # bytes; zeros pad a row of factors, since GPUs copy whole words

    # With a checkpoint's own values, only the activations are rounded, as they are for q8.
    limits = Limits(0.035, divergence=0.05, output_error=0.05, order_error=0.01, unmeasured_error=0.2)
    wider: str | None = "q8"

    def __init__(self, form: Format) -> None:
        super().__init__(form)
        low = 1 << form.bits.bit_length() - 1
        self.planes = [Plane("", low, 0)]
        if form.bits > low:
            self.planes.append(Plane(":high", form.bits - low, low))
        self.run = min(form.group_size, CHUNK)  # the columns of a chunk that share a scale

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys((*self.scale, *self.offset)))

    @property
    def factor_arrays(self) -> dict[str, Factor]:
        """One factor of each array, by the array's name."""
        return {factor.array: factor for factor in self.factors}

    @property
    def column_step(self) -> int:  # type: ignore[override]
        return max(CHUNK, *(factor.span for factor in self.factors))

    @property
    def plain(self) -> bool:
        """Whether it has integer codes in one plane and just f16 scales, which f16 arithmetic can unpack."""
        return (self.scale, self.offset, self.table, len(self.planes)) == (_F16_SCALES, (), (), 1)

    @property
    def level_range(self) -> tuple[int, int]:
        """The lowest and the highest level."""
        form = self.format
        if self.table:
            return min(self.table), max(self.table)
        if form.bits == 8:
            return (-LARGEST_E4M3, LARGEST_E4M3) if self.float_levels else (-128, 127)
        return -form.zero_point, (1 << form.bits) - 1 - form.zero_point

    @property
    def rounded_range(self) -> tuple[int, int]:
        """The levels that rounding gives."""
        return self.level_range

    @property
    def multiples(self) -> tuple[int, int] | None:
        """The range of a weight over its chunk's one f16 scale, if that is always a whole number."""
        return self.level_range if self.scale == _F16_SCALES and not self.offset else None

    def holds(self, other: "GroupCodec") -> bool:
        """Whether every weight of the other format is also one of this."""
        if self.table or self.float_levels:
            return self is other
        alike = (self.scale, self.offset) == (other.scale, other.offset) and not other.float_levels
        needed = other.level_range if alike else other.multiples if self.plain else None
        return needed is not None and self.level_range[0] <= needed[0] and needed[1] <= self.level_range[1]

    def arrays(self, shape: tuple[int, ...]) -> dict[str, ArrayType]:
        rows, columns = shape[0], _whole_chunks(shape[1])
        found = {p.suffix: ArrayType((rows, columns * p.bits // 8), self.format.dtype) for p in self.planes}
        for name, factor in self.factor_arrays.items():
            found[f":{name}"] = ArrayType((rows, self._width(factor, columns)), factor.dtype)
        return found

    def encode(self, values: Floats, importance: Floats | None) -> list[Array]:
        stored = self.choose_factors(values, importance)
        return self.pack(self._levels(values, stored).clip(*self.rounded_range), stored)

    def encode_exactly(self, values: Floats, spread: Mapping[str, Floats]) -> list[Array] | None:
        """Stores values with the factors that they came with, or gives None if that would change one.

        `spread` has each factor by name, repeated for each of the values.
        """
        columns = _whole_chunks(values.shape[1])
        with np.errstate(over="ignore", invalid="ignore"):
            stored = {}
            for factor in self.factors:
                own = spread[factor.name][:, :: factor.span or columns]
                stored[factor] = factor.narrow(_padded(own, factor.count(columns)))
            arrays = self.pack(self._levels(values, stored).clip(*self.level_range), stored)
            return arrays if np.array_equal(self.decode(arrays, values.shape[1]), values) else None

    def decode(self, arrays: list[Array], columns: int) -> Floats:
        rows, named = len(arrays[0]), dict(zip(self.factor_arrays, arrays[len(self.planes) :], strict=True))
        parts = (_unpacked(array, plane) for array, plane in zip(arrays, self.planes, strict=False))
        codes = functools.reduce(operator.or_, parts).reshape(rows, -1, self.run)
        if self.table or self.float_levels:
            values: Floats = (E4M3 if self.float_levels else np.array(self.table, np.float32))[codes]
        else:
            values = (codes.view(np.int8) - self.format.zero_point).astype(np.float32)
        stored = {factor: named[factor.array] for factor in self.factors}
        values *= self._product(self.scale, stored, codes.shape[1])
        if self.offset:
            values -= self._product(self.offset, stored, codes.shape[1])
        return values.reshape(rows, -1)[:, :columns]

    def cut(self, arrays: list[Array], columns: range) -> list[Array]:
        start, count = columns.start, _whole_chunks(len(columns))
        parts = [
            array[:, start * plane.bits // 8 : (start + count) * plane.bits // 8]
            for array, plane in zip(arrays, self.planes, strict=False)
        ]
        for array, factor in zip(arrays[len(parts) :], self.factor_arrays.values(), strict=True):
            own = array[:, start // factor.span if factor.span else 0 :][:, : factor.count(count)]
            parts.append(_padded(own, self._width(factor, count)))
        return parts

    def choose_factors(self, values: Floats, importance: Floats | None) -> dict[Factor, Array]:
        """The stored factors for [rows, columns] values. Raises OverflowError if one is beyond its type."""
        weights = None if importance is None else self._runs(importance[None])
        with np.errstate(over="ignore", invalid="ignore"):
            stored = self.fit(self._runs(values), weights)
        for factor, array in stored.items():
            self.check_finite(factor.widen(array), values)
        return stored

    def fit(self, runs: Floats, importance: Floats | None) -> dict[Factor, Array]:
        """Factors whose levels just reach the extremes of [rows, runs, columns] values.

        This serves FP8, and to test and time kernels. Integer formats that builds round to fit better.
        """
        (lowest, highest), span = self.level_range, self.format.group_size
        low, high = (
            self._spread(self._reduced(extreme, extreme.reduce(runs, axis=2), span), span, runs.shape[1])
            for extreme in (np.minimum, np.maximum)
        )
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        stored: dict[Factor, Array] = {}
        if self.offset:
            scale: Floats = (high - low) / np.float32(highest - lowest)
            self._factorize(scale, self.scale, stored)
            self._factorize((lowest * scale - low).astype(np.float32), self.offset, stored)
        else:
            scale = (np.maximum(high, -low) / min(highest, -lowest)).astype(np.float32)
            self._factorize(scale, self.scale, stored)
        return stored

    def nearest(self, levels: Floats) -> Floats:
        """The levels that rounding gives for these numbers, in a format without a table."""
        if self.float_levels:
            return E4M3[to_e4m3(levels)]
        low, high = self.rounded_range
        return np.minimum(np.maximum(np.rint(levels), low), high)

    def pack(self, levels: Array, stored: Mapping[Factor, Array]) -> list[Array]:
        """The arrays that store the levels nearest to those [rows, ...] numbers, and these factors."""
        levels = levels.reshape(len(levels), -1)
        codes = _padded(self._codes(levels), columns := _whole_chunks(levels.shape[1]))
        arrays = [_packed(codes, plane).view(self.format.dtype) for plane in self.planes]
        for name, factor in self.factor_arrays.items():
            shared = functools.reduce(operator.or_, (stored[f] for f in self.factors if f.array == name))
            arrays.append(_padded(shared, self._width(factor, columns)))
        return arrays

    def _codes(self, levels: Array) -> Array:
        if self.float_levels:
            return to_e4m3(levels)
        whole = (levels if levels.dtype == np.int8 else np.rint(levels)).astype(np.int8, order="C")
        if not self.table:
            return (whole + self.format.zero_point).view(np.uint8)
        every = np.arange(256, dtype=np.uint8).view(np.int8)
        return np.abs(every[:, None] - np.array(self.table)).argmin(axis=1).astype(np.uint8)[whole.view("u1")]

    def _levels(self, values: Floats, stored: Mapping[Factor, Array]) -> Floats:
        """[rows, runs, columns] levels, not yet rounded."""
        runs = self._runs(values)
        if self.offset:
            runs = runs + self._product(self.offset, stored, runs.shape[1])
        return runs * _inverse(self._product(self.scale, stored, runs.shape[1]))

    def _factorize(self, wanted: Floats, factors: tuple[Factor, ...], stored: dict[Factor, Array]) -> None:
        """Adds the factors that `stored` lacks, so that their product is near the [rows, runs] values."""
        for factor in factors:
            if factor not in stored:
                peaks = self._reduced(np.maximum, wanted, factor.span)
                stored[factor] = factor.narrow(
                    peaks if factor is factors[-1] else peaks / factors[-1].largest
                )
            wanted = wanted * _inverse(self._product((factor,), stored, wanted.shape[1])[..., 0])

    def _product(self, factors: tuple[Factor, ...], stored: Mapping[Factor, Array], runs: int) -> Floats:
        """[rows, runs, 1]."""
        each = (self._spread(factor.widen(stored[factor]), factor.span, runs) for factor in factors)
        return functools.reduce(operator.mul, each)[..., None]

    def _spread(self, values: Floats, span: int, runs: int) -> Floats:
        return values.repeat(span // self.run or runs, axis=1)[:, :runs]

    def _reduced(self, extreme: np.ufunc, values: Floats, span: int) -> Floats:
        runs = values.shape[1]
        return extreme.reduceat(values, range(0, runs, span // self.run or runs), axis=1)

    def _runs(self, values: Array) -> Array:
        padded = _padded(values, _whole_chunks(values.shape[1]))
        return np.ascontiguousarray(padded).reshape(len(values), -1, self.run)

    def _width(self, factor: Factor, columns: int) -> int:
        count = factor.count(columns)
        return count + -count % max(self.row_alignment // factor.size, 1)


def narrowest_holding(names: Iterable[str]) -> str | None:
    """The one of these formats, or else q8, that holds the weights of all."""
    codecs = [groups_of(FORMATS[name]) for name in sorted(names)]
    holding = (each for each in [*codecs, groups_of(FORMATS["q8"])] if all(map(each.holds, codecs)))
    return next((each.format.name for each in holding), None)


def _whole_chunks(columns: int) -> int:
    return columns + -columns % CHUNK


def _padded(array: Array, width: int) -> Array:
    return np.pad(array, ((0, 0), (0, width - array.shape[1]))) if width > array.shape[1] else array


def _inverse(scales: Floats) -> Floats:
    inverse: Floats = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-37)
    return inverse


def _packed(codes: Array, plane: Plane) -> Array:
    if plane.bits == 8:
        return codes
    fields = (codes >> plane.shift & (1 << plane.bits) - 1).reshape(
        len(codes), -1, 8 // plane.bits, 4 * plane.bits
    )
    parts = (fields[:, :, slot] << slot * plane.bits for slot in range(8 // plane.bits))
    return functools.reduce(operator.or_, parts).reshape(len(codes), -1)


def _unpacked(array: Array, plane: Plane) -> Array:
    """[rows, chunks, 32] bytes, with the plane's bits at their place in the code."""
    chunks = array.view(np.uint8).reshape(len(array), -1, 4 * plane.bits)
    if plane.bits == 8:
        return chunks
    codes = np.concatenate([chunks >> at for at in range(0, 8, plane.bits)], axis=-1) & (1 << plane.bits) - 1
    return codes << plane.shift if plane.shift else codes
