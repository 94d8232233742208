"""Quantizing the graph's weights into safetensors files, one tensor at a time."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from tvm_stack.artifact.weights import Weight
from tvm_stack.compiler.passes.tables import Pieces
from tvm_stack.errors import BuildError
from tvm_stack.quant.shifts import factors

SHARD_BYTES = 256 << 20  # a shard is held in memory until it is written

Run = list[NDArray[Any]]  # some rows of each of a weight's arrays
Encoder = Callable[[Weight], Iterator[Run]]


class WeightSource(Protocol):
    def slices(self, weight: Weight) -> Iterator[NDArray[np.float32]]:
        """The weight's values, in runs of its first axis."""


class Shifted:
    """A source's weights as the graph takes them, with their `shifts`."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source

    def slices(self, weight: Weight) -> Iterator[NDArray[np.float32]]:
        slices = self._source.slices(weight)
        if not weight.shifts:
            return slices
        scale = factors(weight.shifts, weight.shape[-1])
        return (rows * scale for rows in (slices if len(weight.shape) > 1 else [np.concatenate([*slices])]))


class Shards:
    """The files of weights. `advance` is told how many elements each run of rows had.

    A weight that has `pieces` is stored as those.
    """

    def __init__(self, folder: Path, advance: Callable[[int], None], pieces: Pieces) -> None:
        self._folder, self._advance, self._pieces = folder, advance, pieces
        self._shard: dict[str, NDArray[Any]] = {}
        self._count = 0

    def add(self, weight: Weight, runs: Iterable[Run]) -> None:
        if not (pieces := self._pieces.get(weight)):
            self._add(weight, runs)
            return
        for index, own in itertools.groupby(_cut(runs, pieces[0].shape[0]), key=lambda each: each[0]):
            self._add(pieces[index], (run for _, run in own))

    def _add(self, weight: Weight, runs: Iterable[Run]) -> None:
        arrays = {name: np.empty(kind.shape, kind.dtype) for name, kind in weight.arrays.items()}
        start = 0
        with held_by_format(weight):
            for pieces in runs:
                for array, piece in zip(arrays.values(), pieces, strict=True):
                    np.atleast_1d(array)[start : start + len(piece)] = piece
                start += len(pieces[0])
                self._advance(len(pieces[0]) * math.prod(weight.shape[1:]))
        self._shard |= arrays
        if sum(array.nbytes for array in self._shard.values()) >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._shard:
            return
        path = self._folder / f"weights-{self._count:03}.safetensors"
        try:
            save_file(self._shard, path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        path.chmod(self._folder.stat().st_mode & 0o666)  # the library writes it for its owner alone
        self._shard, self._count = {}, self._count + 1


def _cut(runs: Iterable[Run], height: int) -> Iterator[tuple[int, Run]]:
    """The same rows, in runs that each lie within one piece of that height, with the piece's index."""
    row = 0
    for run in runs:
        while count := min(len(run[0]), height - row % height):
            yield row // height, [array[:count] for array in run]
            run, row = [array[count:] for array in run], row + count


def store_weights(
    weights: list[Weight], encode: Encoder, folder: Path, advance: Callable[[int], None], pieces: Pieces
) -> None:
    """Writes the arrays that `encode` gives. `advance` is told how many elements each slice had."""
    shards = Shards(folder, advance, pieces)
    for weight in weights:
        shards.add(weight, encode(weight))
    shards.flush()


@contextlib.contextmanager
def held_by_format(weight: Weight) -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        raise BuildError(f"In {weight.name}, {error}. Use `--quant bf16` or `--quant f32`.") from error
