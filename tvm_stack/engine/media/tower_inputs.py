"""What a tower takes, made from a recipe's values. Its signature says which of them it needs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.tensors import TensorInfo, TensorSpec

VALUES = "values"  # pixels or features, padded with zeros along any fixed axis that they do not fill
GRID = "grid"  # zeros, whose shape is the rows and columns of the cells that the decoder reads
POSITIONS = "positions"  # [patches, 2]: each patch's column and row, or -1 for padding
MASK = "mask"  # [pieces, frames]: whether each frame of a sound is real
DTYPES = {VALUES: "float32", GRID: "uint8", POSITIONS: "int64", MASK: "int32"}


def tower_inputs(
    info: TensorInfo, values: NDArray[Any], grid: tuple[int, int], frames: int = 0
) -> list[NDArray[Any]]:
    """A sound's grid is one row of cells, and `frames` counts its real frames."""
    (spec,) = (spec for spec in info.inputs if spec.name == VALUES)
    sizes = dict(zip(spec.shape, values.shape, strict=True))
    return [tower_input(_sized(spec, sizes), values, grid, frames) for spec in info.inputs]


def _sized(spec: TensorSpec, sizes: dict[int | str, int]) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else sizes.get(size, size) for size in spec.shape)
    return TensorSpec(spec.name, spec.dtype, shape)


def tower_input(spec: TensorSpec, values: NDArray[Any], grid: tuple[int, int], frames: int) -> NDArray[Any]:
    if spec.name == GRID:
        return np.zeros(grid, spec.dtype)
    shape = tuple(map(int, spec.shape))
    if spec.name == MASK:
        return (np.arange(math.prod(shape)) < frames).reshape(shape).astype(spec.dtype)
    if spec.name == POSITIONS:
        columns = grid[1] * math.isqrt(len(values) // math.prod(grid))
        return _padded(np.stack(np.divmod(np.arange(len(values)), columns)[::-1], axis=1), shape, -1, spec)
    return _padded(values, shape, 0, spec)


def _padded(array: NDArray[Any], shape: tuple[int, ...], fill: int, spec: TensorSpec) -> NDArray[Any]:
    missing = [(0, size - held) for size, held in zip(shape, array.shape, strict=True)]
    array = array if array.shape == shape else np.pad(array, missing, constant_values=fill)
    return np.ascontiguousarray(array, spec.dtype)
