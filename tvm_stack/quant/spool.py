"""Rounded weights, kept on disk from their first use until they are stored, so that each is rounded once."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from io import BufferedRandom
from pathlib import Path

import numpy as np

from tvm_stack.artifact.weights import Weight
from tvm_stack.formats import dequantize
from tvm_stack.formats.codec import Floats
from tvm_stack.quant.interpreter import Array
from tvm_stack.quant.store import Encoder, held_by_format

_FILE_BYTES = 1 << 30  # a file is closed once all its weights are taken, so the disk holds no model twice


class Spool:
    """The files are on the disk of `folder` but have no names, so even a killed build leaves none."""

    def __init__(self, folder: Path, encode: Encoder) -> None:
        self._folder, self._encode = folder, encode
        self._files: list[BufferedRandom] = []
        self._places: dict[Weight, tuple[BufferedRandom, list[tuple[int, int]]]] = {}  # offsets and rows

    def add(self, weight: Weight, runs: Iterable[list[Array]]) -> None:
        """Stores a quantized matrix, and replaces any earlier copy."""
        if not self._files or self._files[-1].seek(0, 2) >= _FILE_BYTES:
            self._files.append(tempfile.TemporaryFile(dir=self._folder))
        file, places = self._files[-1], []
        with held_by_format(weight):
            for arrays in runs:
                places.append((file.seek(0, 2), len(arrays[0])))
                file.writelines(array.tobytes() for array in arrays)
        file.flush()
        self._places[weight] = file, places

    def runs(self, weight: Weight) -> Iterator[list[Array]]:
        """The weight's arrays, in runs of rows."""
        if not weight.format.quantized:  # converting floats again is as quick as reading them
            with held_by_format(weight):
                yield from self._encode(weight)
            return
        if weight not in self._places:
            self.add(weight, self._encode(weight))
        file, places = self._places[weight]
        for offset, rows in places:
            arrays = [np.empty((rows, kind.shape[1]), kind.dtype) for kind in weight.arrays.values()]
            file.seek(offset)
            for array in arrays:
                file.readinto(array.data)
            yield arrays

    def slices(self, weight: Weight) -> Iterator[Floats]:
        """The values that the weight's arrays stand for."""
        return (dequantize(arrays, weight.format, (1, *weight.shape)[-1]) for arrays in self.runs(weight))

    def keep_only(self, weights: Iterable[Weight] = ()) -> None:
        self._places = {weight: self._places[weight] for weight in weights if weight in self._places}
        used = [file for file, _ in self._places.values()]
        for file in [file for file in self._files if file not in used]:
            self._files.remove(file)
            with contextlib.suppress(OSError):  # on a full disk it fails again, on what it could not write
                file.close()
