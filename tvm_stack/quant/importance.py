"""Which columns of a matrix matter most, from the inputs that it gets in a build's check.

A model's large channels are much the same for any input, so the check's few random tokens find them.
"""

import numpy as np

from tvm_stack.artifact.weights import Part, Shifts, Weight
from tvm_stack.formats.codec import Floats
from tvm_stack.quant.shifts import factors

_FLOOR = 0.3  # a share of the median column's, since a column that was idle here may still be used


class Importance:
    def __init__(self) -> None:
        self._sums: dict[Part, Floats] = {}

    def observe(self, weight: Weight, x: Floats) -> None:
        """Each row counts alike, since a sequence's first token may be thousands of times the others."""
        squares = np.square(x, dtype=np.float64)
        means = squares.mean(axis=1, keepdims=True)
        usable = (np.isfinite(means) & (means > 0))[:, 0]
        shares = (squares[usable] / means[usable]).sum(axis=0).astype(np.float32)
        for part in weight.parts:
            self._sums[part] = self._sums.get(part, 0) + shares

    def of(self, part: Part, shifts: Shifts = ()) -> Floats | None:
        """Each column's importance, or None for a matrix that got no input."""
        if (sums := self._sums.get(part)) is None or not sums.any():
            return None
        sums = np.divide(sums, np.square(factors(shifts, len(sums))), dtype=np.float32)
        # Rounding to half an octave keeps the last bits of a matmul from changing most stored values.
        half_octaves = np.rint(2 * np.log2(sums / np.median(sums[sums > 0]) + _FLOOR))
        return np.exp2(half_octaves.astype(np.float64) / 2).astype(np.float32)
