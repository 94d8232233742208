"""Formats of integer levels with one f16 scale for each group of a row. Zeros pad a row to whole groups."""

from abc import abstractmethod

import numpy as np

from tvm_stack.formats import ArrayType
from tvm_stack.formats.codec import Array, Codec, Floats


class GroupCodec(Codec):
    level_range: tuple[int, int]  # the lowest and highest level that rounding gives

    @abstractmethod
    def fit_scales(self, groups: Floats, importance: Floats | None) -> Array:
        """f16 [rows, groups] scales for [rows, groups, size] values. `importance` is [1, groups, size]."""

    @abstractmethod
    def to_bytes(self, levels: Array) -> Array:
        """The stored bytes of each group of int8 levels. Groups lie along the last axis."""

    @abstractmethod
    def to_levels(self, stored: Array) -> Array:
        """Undoes `to_bytes`."""

    def arrays(self, shape: tuple[int, ...]) -> dict[str, ArrayType]:
        (rows, columns), form = shape, self.format
        groups = -(-columns // form.group_size)
        data = ArrayType((rows, groups * form.group_size * form.bits // 8), form.dtype)
        return {"": data, ":scales": ArrayType((rows, groups), "float16")}

    def encode(self, values: Floats, importance: Floats | None) -> list[Array]:
        scales = self.choose_scales(values, importance)
        levels = _rounded(self._groups(values), scales, *self.level_range)
        return self.pack(levels.reshape(len(values), -1), scales)

    def encode_exactly(self, values: Floats, value_scales: Floats) -> list[Array] | None:
        groups, limit = self._groups(values), 1 << self.format.bits - 1
        with np.errstate(over="ignore", invalid="ignore"):
            scales = value_scales[:, :: self.format.group_size].astype(np.float16, order="C")
            levels = _rounded(groups, scales, -limit, limit - 1)
            if not np.array_equal(levels * scales[..., None], groups):
                return None
        return self.pack(levels.reshape(len(values), -1), scales)

    def decode(self, arrays: list[Array], columns: int) -> Floats:
        data, scales = arrays
        levels = self.to_levels(data.reshape(*scales.shape, -1))
        values = levels.astype(np.float32) * scales.astype(np.float32)[..., None]
        return values.reshape(len(data), -1)[:, :columns]

    def choose_scales(self, values: Floats, importance: Floats | None) -> Array:
        """The [rows, groups] scales of [rows, columns] values. Raises OverflowError if one is beyond f16."""
        grouped = None if importance is None else self._groups(importance[None])
        with np.errstate(over="ignore", invalid="ignore"):
            scales = self.fit_scales(self._groups(values), grouped)
        self.check_finite(scales, values)
        return scales

    def pack(self, levels: Array, scales: Array) -> list[Array]:
        """The arrays that store [rows, columns] signed levels and their scales."""
        data = self.to_bytes(self._groups(levels.astype(np.int8, order="C")))
        return [data.reshape(len(levels), -1), scales]

    def _groups(self, values: Array) -> Array:
        if padding := -values.shape[1] % self.format.group_size:
            values = np.pad(values, ((0, 0), (0, padding)))
        return np.ascontiguousarray(values).reshape(len(values), -1, self.format.group_size)


def _rounded(groups: Floats, scales: Array, low: int, high: int) -> Floats:
    wide = scales.astype(np.float32)[..., None]
    levels: Floats = groups * np.divide(1, wide, out=np.zeros_like(wide), where=np.abs(wide) > 1e-30)
    return np.clip(np.rint(levels, out=levels), low, high, out=levels)
