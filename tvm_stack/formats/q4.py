"""q4: levels from -8 to 7, and an f16 scale for every 32."""

import numpy as np

from tvm_stack.formats.codec import Array, Floats, Limits
from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import GroupCodec

# Where a group's value of largest magnitude is put. Levels end at -8 and 7, so some of these clip it.
_PEAK_LEVELS = (-8, -7, -7.5, -8.5, -9, 7, 7.5, 6.5)
_BLOCK = 1 << 16  # elements; the temporaries of so many stay in the cache
_LARGEST = float(np.finfo(np.float16).max)


class Q4(GroupCodec):
    limits = Limits(0.35, divergence=0.8, output_error=0.3, order_error=0.01, unmeasured_error=0.6)
    row_alignment = 2

    def fit(self, runs: Floats, importance: Floats | None) -> dict[Factor, Array]:
        """Searches for the scales with the least squared error, weighted by a positive `importance`.

        Without that, large values count for more: the plain squared error clips them, and loses more
        perplexity than no search at all.
        """
        rows, count, size = runs.shape
        run, scales = max(_BLOCK // (count * size), 1), np.empty((rows, count), np.float16)
        tiled = None if importance is None else np.tile((importance[0] / importance.max()).T, min(run, rows))
        for start in range(0, rows, run):
            block = np.ascontiguousarray(runs[start : start + run].reshape(-1, size).T)
            found = _search(block, None if tiled is None else tiled[:, : block.shape[1]])
            scales[start : start + run] = found.reshape(-1, count)
        return {self.scale[0]: scales}


def _search(values: Floats, importance: Floats | None) -> Floats:
    """Each column is a group, so that sums run along whole rows, in an order that no machine changes."""
    high, low = values.max(axis=0), values.min(axis=0)
    peak = np.where(high > -low, high, low)
    unit = values / np.where(peak == 0, np.float32(1), peak)
    weights = unit * unit if importance is None else importance
    best, factors = np.zeros_like(peak), np.full_like(peak, -1 / 8)
    levels, weighted = np.empty_like(unit), np.empty_like(unit)
    for level in _PEAK_LEVELS:
        np.rint(np.multiply(unit, np.float32(level), out=levels), out=levels).clip(-8, 7, out=levels)
        np.multiply(weights, levels, out=weighted)
        norm = np.multiply(weighted, levels, out=levels).sum(axis=0)
        dot = np.multiply(weighted, unit, out=weighted).sum(axis=0)
        fitted = dot / np.maximum(norm, np.float32(1e-30))  # the least-squares scale for these levels
        gain = fitted * dot  # what it takes off the squared error
        better = (gain > best * np.float32(1 + 1e-6)) & (np.abs(fitted * peak) <= _LARGEST)
        best, factors = np.where(better, gain, best), np.where(better, fitted, factors)
    return factors * peak
