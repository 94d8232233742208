"""Float rows to stored arrays, and back."""

from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.weights import Format

Floats = NDArray[np.float32]


def quantize(values: Floats, form: Format) -> list[NDArray[Any]]:
    """The arrays of `array_types`. Raises OverflowError if the format cannot hold the values."""
    with np.errstate(over="ignore", invalid="ignore"):
        arrays = _integers(values, form) if form.quantized else [values.astype(form.dtype)]
    if form.bits < 32 and not np.isfinite(arrays[-1]).all():
        raise OverflowError(f"values up to {np.abs(values).max():.3g} do not fit {form.name}")
    return arrays


def quantize_exactly(values: Floats, steps: Floats, form: Format) -> list[NDArray[Any]] | None:
    """For values that are whole multiples of their `steps`. None unless the format holds them as they are."""
    groups, scales = _groups(values, form), steps[:, :: form.group_size].reshape(-1, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        scales, limit = scales.astype(np.float16), 1 << form.bits - 1
        levels = _levels(groups, scales, -limit, limit - 1)
        if not np.array_equal(levels * scales, groups):
            return None
    data = _nibbles(levels) if form.bits == 4 else levels.astype(np.int8)
    return [data.reshape(len(values), -1), scales.reshape(len(values), -1)]


def dequantize(arrays: list[NDArray[Any]], form: Format, columns: int) -> Floats:
    if not form.quantized:
        return arrays[0].astype(np.float32)
    data, scales = arrays
    levels = data.reshape(*scales.shape, -1)
    if form.bits == 4:
        levels = np.concatenate([levels & 15, levels >> 4], axis=-1)
    values = (levels.astype(np.float32) - form.zero_point) * scales.astype(np.float32)[..., None]
    return values.reshape(len(data), -1)[:, :columns]


def _groups(values: Floats, form: Format) -> Floats:
    if padding := -values.shape[1] % form.group_size:
        values = np.pad(values, ((0, 0), (0, padding)))
    return values.reshape(-1, form.group_size)


def _integers(values: Floats, form: Format) -> list[NDArray[Any]]:
    rows, groups = len(values), _groups(values, form)
    peak = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    data, scales = _four_bits(groups, peak) if form.bits == 4 else _eight_bits(groups, peak)
    return [data.reshape(rows, -1), scales.reshape(rows, -1)]


def _levels(groups: Floats, scales: NDArray[Any], low: int, high: int) -> Floats:
    wide = scales.astype(np.float32)
    levels: Floats = groups * np.divide(1, wide, out=np.zeros_like(wide), where=np.abs(wide) > 1e-30)
    return np.clip(np.rint(levels, out=levels), low, high, out=levels)


def _eight_bits(groups: Floats, peak: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
    exact = np.abs(peak) / 127
    scales = exact.astype(np.float16)
    # Small scales are coarse in f16: one that was rounded down would clip the group's largest value.
    scales = np.where(scales * np.float32(1.002) < exact, np.nextafter(scales, np.float16(np.inf)), scales)
    return _levels(groups, scales, -127, 127).astype(np.int8), scales


def _four_bits(groups: Floats, peak: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
    # The scale takes the peak's opposite sign, so that the peak lands on -8 and all 16 levels are used.
    scales = (peak / -8).astype(np.float16)
    return _nibbles(_levels(groups, scales, -8, 7)), scales


def _nibbles(levels: Floats) -> NDArray[Any]:
    stored, half = (levels + 8).astype(np.uint8), levels.shape[1] // 2
    return stored[:, :half] | stored[:, half:] << 4
