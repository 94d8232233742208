"""Float rows to stored arrays, and back."""

from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.weights import Format
from tvm_stack.quant.search import Floats, search_scales


def quantize(values: Floats, form: Format, importance: Floats | None = None) -> list[NDArray[Any]]:
    """The arrays of `array_types`. Raises OverflowError if the format cannot hold the values.

    `importance` is what a squared error costs in each column. It guides the choice of 4-bit scales.
    """
    if form.quantized:
        scales = choose_scales(values, form, importance)
        levels = _levels(_groups(values, form), scales.reshape(-1, 1), *level_range(form))
        return pack(levels.reshape(len(values), -1), scales, form)
    with np.errstate(over="ignore", invalid="ignore"):
        return [
            values.astype(form.dtype) if form.bits == 32 else _held(values.astype(form.dtype), values, form)
        ]


def choose_scales(values: Floats, form: Format, importance: Floats | None) -> NDArray[np.float16]:
    """[rows, groups]. Raises OverflowError if f16 cannot hold one."""
    groups = _groups(values, form).reshape(len(values), -1, form.group_size)
    with np.errstate(over="ignore", invalid="ignore"):
        if form.bits == 4:
            scales = search_scales(groups, None if importance is None else _groups(importance[None], form))
        else:
            exact = np.abs(groups).max(axis=2) / 127
            scales = exact.astype(np.float16)
            # Small scales are coarse in f16: one that was rounded down would clip the group's largest value.
            larger = np.nextafter(scales, np.float16(np.inf))
            scales = np.where(scales * np.float32(1.002) < exact, larger, scales)
    return _held(scales, values, form)


def level_range(form: Format) -> tuple[int, int]:
    return (-8, 7) if form.bits == 4 else (-127, 127)


def pack(levels: NDArray[Any], scales: NDArray[Any], form: Format) -> list[NDArray[Any]]:
    """[rows, columns] signed levels and their scales, as the arrays of `array_types`."""
    groups = _groups(levels.astype(np.int8, order="C"), form)
    if form.bits == 4:
        stored, half = (groups + 8).view(np.uint8), form.group_size // 2
        groups = stored[:, :half] | stored[:, half:] << 4
    return [groups.reshape(len(levels), -1), scales.reshape(len(levels), -1)]


def quantize_exactly(values: Floats, steps: Floats, form: Format) -> list[NDArray[Any]] | None:
    """For values that are whole multiples of their `steps`. None unless the format holds them as they are."""
    groups, scales = _groups(values, form), steps[:, :: form.group_size].reshape(-1, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        scales, limit = scales.astype(np.float16), 1 << form.bits - 1
        levels = _levels(groups, scales, -limit, limit - 1)
        if not np.array_equal(levels * scales, groups):
            return None
    return pack(levels.reshape(len(values), -1), scales, form)


def dequantize(arrays: list[NDArray[Any]], form: Format, columns: int) -> Floats:
    if not form.quantized:
        return arrays[0].astype(np.float32)
    data, scales = arrays
    levels = data.reshape(*scales.shape, -1)
    if form.bits == 4:
        levels = np.concatenate([levels & 15, levels >> 4], axis=-1)
    values = (levels.astype(np.float32) - form.zero_point) * scales.astype(np.float32)[..., None]
    return values.reshape(len(data), -1)[:, :columns]


def _groups(values: NDArray[Any], form: Format) -> NDArray[Any]:
    if padding := -values.shape[1] % form.group_size:
        values = np.pad(values, ((0, 0), (0, padding)))
    return values.reshape(-1, form.group_size)


def _levels(groups: Floats, scales: NDArray[Any], low: int, high: int) -> Floats:
    wide = scales.astype(np.float32)
    levels: Floats = groups * np.divide(1, wide, out=np.zeros_like(wide), where=np.abs(wide) > 1e-30)
    return np.clip(np.rint(levels, out=levels), low, high, out=levels)


def _held(array: NDArray[Any], values: Floats, form: Format) -> NDArray[Any]:
    if not np.isfinite(array).all():
        raise OverflowError(f"values up to {np.abs(values).max():.3g} do not fit {form.name}")
    return array
