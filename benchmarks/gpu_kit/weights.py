"""Seeded weights, which are made where they are needed, since a kit has no room for them.

Each row of a matrix is a window, at a random place, on one long run of random values. So a model is made at
the speed of a copy. The run is rounded to the weights' format first, so Transformers gets the same values.
"""

import functools
import shutil
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file

from benchmarks.gpu_kit.outcomes import Skipped
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.artifact.writer import write_manifest
from tvm_stack.formats import Format, dequantize, quantize
from tvm_stack.measure.compare import Array
from tvm_stack.measure.worker import doing
from tvm_stack.runtime.memory import byte_size, format_bytes
from tvm_stack.support.host import usable_cores

_GROUP = 32  # values; a window starts where a group does
_PLACES = 2**16  # at which a window can start


def with_weights(folder: Path) -> Manifest:
    """Makes a carried model a whole artifact, unless it is one already."""
    if (manifest := read_manifest(folder)).weight_files:
        return manifest
    needed = sum(byte_size(kind) for weight in manifest.weights for kind in weight.arrays.values())
    if needed > (free := shutil.disk_usage(folder).free):
        raise Skipped(
            f"The weights take {format_bytes(needed)}, and {folder} has {format_bytes(free)} free. "
            "Set TMPDIR to a folder with more room."
        )

    def write(index: int, weight: Weight) -> None:
        partial = folder.with_name(f".{folder.name}-{index}")  # a killed worker leaves no half of a file
        save_file(dict(zip(weight.arrays, _stored(weight), strict=True)), partial)
        partial.replace(folder / f"weights-{index:03}.safetensors")

    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for _ in pool.map(write, range(len(manifest.weights)), manifest.weights):
            doing("writing weights")
    write_manifest(folder, manifest)
    return read_manifest(folder)


def save_recipe(weights: Iterable[Weight], path: Path) -> None:
    """The same weights for `torch_side.py`, by the checkpoint's names.

    Row i of a matrix is `NAME/values` from `NAME/starts`[i] on. A vector is just its values.
    """
    arrays: dict[str, Any] = {}
    for weight in weights:
        for part in weight.parts:
            if len(weight.shape) == 1:
                arrays[f"{part.source}/values"] = _vector(part)
                continue
            run = dequantize(_run(weight.format, weight.shape[1]), weight.format, _GROUP)
            arrays |= {f"{part.source}/values": run.ravel(), f"{part.source}/starts": _places(part) * _GROUP}
    np.savez(path, **arrays)


def _stored(weight: Weight) -> list[Array]:
    if len(weight.shape) == 1:
        return [np.concatenate(list(map(_vector, weight.parts))).astype(weight.format.dtype)]
    columns, places = weight.shape[1], np.concatenate(list(map(_places, weight.parts)))
    return [
        sliding_window_view(run.ravel(), run.shape[1] * columns // _GROUP)[places * run.shape[1]]
        for run in _run(weight.format, columns)
    ]


@functools.cache
def _run(form: Format, columns: int) -> list[Array]:
    """As stored, with a row for each group. A product keeps its input's deviation, through any depth."""
    values = np.random.default_rng(columns).standard_normal((_PLACES + columns // _GROUP, _GROUP), np.float32)
    return quantize(values * np.float32(columns**-0.5), form)


def _places(part: Part) -> Array:
    return _random(part).integers(_PLACES, size=part.rows)


def _vector(part: Part) -> Array:
    """A norm's weight."""
    return _random(part).uniform(0.5, 1.5, part.rows).astype(np.float32)


def _random(part: Part) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(part.source.encode()))
