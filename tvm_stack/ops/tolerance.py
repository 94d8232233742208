"""How far rounding may take a kernel's result from its reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Shares of an element's size plus its row's. Rounding costs a small part of these, and a fault far more.
TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "int16": 1e-2, "int8": 1e-2, "e4m3": 3e-2, "bfloat16": 3e-2}


def coarsest(*dtypes: str) -> str:
    return max(dtypes, key=TOLERANCE.__getitem__)


def rounding_error(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The error that is allowed in each of [rows, columns] values that passed through that type."""
    sizes = np.where(np.isfinite(values), np.abs(values), 0).astype(np.float64)
    typical = np.sqrt(np.square(sizes).mean(axis=1, keepdims=True))
    smallest = 2.0**-23 if dtype == "float16" else 1e-30  # f16 has fixed steps near zero
    allowed: NDArray[Any] = TOLERANCE[dtype] * (sizes + typical) + smallest
    return allowed
