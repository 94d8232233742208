"""Quantizing the graph's weights into safetensors files, one tensor at a time."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from tvm_stack.artifact.weights import Weight
from tvm_stack.errors import BuildError
from tvm_stack.quant.quantize import quantize

_SHARD_BYTES = 256 << 20  # a shard is held in memory until it is written

Encoder = Callable[[Weight], Iterator[list[NDArray[Any]]]]  # its arrays, in runs of rows


class WeightSource(Protocol):
    def slices(self, weight: Weight) -> Iterator[NDArray[np.float32]]:
        """The weight's values, in runs of its first axis."""


def store_weights(
    source: WeightSource,
    weights: list[Weight],
    folder: Path,
    advance: Callable[[int], None],
    encode: Encoder | None = None,
) -> None:
    """`advance` is told how many elements each slice had. `encode` replaces the rounding of the slices."""

    def rounded(weight: Weight) -> Iterator[list[NDArray[Any]]]:
        return (quantize(rows, weight.format) for rows in source.slices(weight))

    shard: dict[str, NDArray[Any]] = {}
    count = 0
    for weight in weights:
        shard.update(_convert(weight, encode or rounded, advance))
        if weight is weights[-1] or sum(array.nbytes for array in shard.values()) >= _SHARD_BYTES:
            path = folder / f"weights-{count:03}.safetensors"
            try:
                save_file(shard, path)
            except SafetensorError as error:
                raise OSError(str(error)) from error
            path.chmod(folder.stat().st_mode & 0o666)  # the library writes it for its owner alone
            shard, count = {}, count + 1


def _convert(weight: Weight, encode: Encoder, advance: Callable[[int], None]) -> dict[str, NDArray[Any]]:
    arrays = {name: np.empty(kind.shape, kind.dtype) for name, kind in weight.arrays.items()}
    start = 0
    try:
        for pieces in encode(weight):
            for array, piece in zip(arrays.values(), pieces, strict=True):
                np.atleast_1d(array)[start : start + len(piece)] = piece
            start += len(pieces[0])
            advance(len(pieces[0]) * math.prod(weight.shape[1:]))
    except OverflowError as error:
        raise BuildError(f"In {weight.name}, {error}. Use `--quant bf16` or `--quant f32`.") from error
    return arrays
