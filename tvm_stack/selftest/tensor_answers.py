"""What a tensor model's self-test needs: made-up inputs, and what its source gave for them at its build."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors read bf16)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from tvm_stack.artifact.manifest import TENSOR_ANSWERS_FILE

Array = NDArray[Any]

ANSWERS_FILE = TENSOR_ANSWERS_FILE
_MOST_BYTES = 32 << 20


def difference(ours: Array, expected: Array, largest: bool = True) -> float:
    """The largest or the RMS error, over the values' size. For integers, the share of those that differ."""
    if ours.shape != expected.shape:
        return np.inf
    if not ours.size or expected.dtype.kind in "biu":
        return float(np.mean(ours != expected)) * (1e6 if largest else 1) if ours.size else 0.0
    ours, expected = ours.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    finite = np.isfinite(expected)
    if (
        not np.array_equal(ours[~finite], expected[~finite], equal_nan=True)
        or not np.isfinite(ours[finite]).all()
    ):
        return np.inf
    ours, sizes = ours[finite] - expected[finite], np.abs(expected[finite])
    if not sizes.any():
        return float(np.abs(ours).max(initial=0))
    # A few huge values, such as those of a mask, must not hide errors in the others.
    typical = np.sqrt(np.square(np.minimum(sizes, 100 * np.median(sizes[sizes > 0]))).mean())
    errors = np.abs(ours) / np.maximum(sizes, typical)
    return float(errors.max() if largest else np.sqrt(np.square(errors).mean()))


def write_answers(
    folder: Path, inputs: Mapping[str, Array], outputs: Mapping[str, Array], losses: Mapping[str, float]
) -> bool:
    """`losses` are the RMS errors that rounding should give the outputs. False if it is too much to keep."""
    rounded = {name: np.float32(f"{loss:.1e}") for name, loss in losses.items()}
    sides: dict[str, Mapping[str, Any]] = {"input": inputs, "output": outputs, "loss": rounded}
    arrays = {
        f"{side}:{name}": np.asarray(array, order="C")
        for side, tensors in sides.items()
        for name, array in tensors.items()
    }
    if fits := sum(array.nbytes for array in arrays.values()) <= _MOST_BYTES:
        (folder / ANSWERS_FILE).write_bytes(save(arrays))
    return fits


def read_answers(folder: Path, side: str) -> dict[str, Array] | None:
    """`side` is input, output or loss. None if the artifact has no self-test."""
    if not (folder / ANSWERS_FILE).is_file():
        return None
    arrays = load_file(folder / ANSWERS_FILE)  # `load` does not know bf16
    return {name.partition(":")[2]: x for name, x in arrays.items() if name.startswith(f"{side}:")}
