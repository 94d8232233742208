"""Moving the scale of an input's outlier channels into the matrix, as SmoothQuant does (Xiao et al., 2023).

A group of 32 values shares one scale, so a very large channel leaves few levels to the other 31, in the input
and in the matrix alike. Every factor is a power of two, so the product at f32 does not change by a bit.
"""

import numpy as np

from tvm_stack.artifact.weights import Shifts
from tvm_stack.formats.codec import Floats

_LEAST, _MOST = 2, 20  # exponents


def factors(shifts: Shifts, columns: int) -> Floats:
    """[columns]: what the matrix's columns are multiplied by, and its input divided by."""
    exponents = np.zeros(columns, np.int32)
    exponents[[column for column, _ in shifts]] = [exponent for _, exponent in shifts]
    return np.ldexp(np.float32(1), exponents)


def balancing_shifts(x: Floats, rows: Floats) -> Shifts:
    """The shifts that make each column stand out equally in x [tokens, columns] and in the matrix."""
    inputs, weights = _sizes(x), _sizes(rows)
    # A small column harms no other, and other tokens may use it more. It grows only to offset a large one.
    ratios = np.maximum(inputs, 1 / np.maximum(weights, 1)) / np.maximum(weights, 1 / np.maximum(inputs, 1))
    exponents = np.rint(np.log2(ratios) / 2).clip(-_MOST, _MOST)
    return tuple((int(j), int(exponents[j])) for j in np.flatnonzero(np.abs(exponents) >= _LEAST))


def _sizes(values: Floats) -> Floats:
    """Each column's root mean square, over that of the median column. All rows count alike."""
    squares = np.square(values, dtype=np.float64)
    sizes = np.sqrt((squares / np.maximum(squares.mean(axis=1, keepdims=True), 1e-300)).sum(axis=0))
    return (sizes / np.median(sizes[sizes > 0]) if sizes.any() else sizes).astype(np.float32)
