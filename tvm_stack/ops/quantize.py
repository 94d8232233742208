"""Quantize: rounding activations to int8, for a matmul with integer weights."""

import numpy as np

from tvm_stack.formats import Format
from tvm_stack.ops.base import Array, Op
from tvm_stack.ops.narrow import narrowed, round_to_e4m3

GROUP = 32  # int8 activations that share a scale


class Quantize(Op, frozen=True):
    """(x [n, parts * width], out): int8 with one scale for each group of 32, in the target's own layout."""

    name = "quantize"

    width: int
    parts: int = 1  # these lie side by side in a row, and each is quantized as if it were a row


def round_activations(x: Array) -> Array:
    """The values that the result of Quantize stands for."""
    groups = _groups(x)
    peak = np.maximum(np.abs(groups).max(axis=-1, keepdims=True), np.float32(1e-30))
    rounded = np.rint(groups * (np.float32(127) / peak)) * (peak / np.float32(127))
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


def rounded_input(x: Array, form: Format) -> Array:
    """What a matrix of that format reads. It meets f16 or 8 bits, by target, so both roundings apply."""
    if form.quantized:
        x = narrowed(x, "float16")
        return round_activations(x) if form.integer else round_to_e4m3(x) if form.multiplies_e4m3 else x
    return narrowed(x, form.dtype) if form.bits < 32 else x


def rounding_slack(x: Array) -> Array:
    """One level's worth for each value so near halfway between two levels that it may round either way."""
    groups = _groups(np.abs(x))
    scale = np.maximum(groups.max(axis=-1, keepdims=True), 1e-30) / 127
    doubtful: Array = scale * (np.abs(groups / scale % 1 - 0.5) < 2e-3)
    return doubtful.reshape(len(x), -1)[:, : x.shape[1]]


def _groups(x: Array) -> Array:
    return np.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))).reshape(len(x), -1, GROUP)
