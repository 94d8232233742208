"""Timing a tensor model."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.tensor.inputs import Array
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.errors import RequestError


@dataclass(frozen=True)
class Timing:
    shapes: dict[str, tuple[int, ...]]
    milliseconds: float  # the median
    runs: list[float]


def resized(info: TensorInfo, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
    """The same values, repeated or cut so that the named dimensions have those sizes."""
    names = [dimension.name for dimension in info.dimensions]
    if unknown := [name for name in sizes if name not in names]:
        raise RequestError(f"The model has no dimension {unknown[0]!r}; it has {', '.join(names) or 'none'}.")
    return {
        spec.name: np.resize(
            inputs[spec.name],
            [
                sizes.get(str(name), size)
                for name, size in zip(spec.shape, inputs[spec.name].shape, strict=True)
            ],
        )
        for spec in info.inputs
    }


def measure_run(model: TensorModel, inputs: Mapping[str, Array], repeat: int) -> Timing:
    """Times `repeat` runs, after one warm-up."""
    runs = []
    for _ in range(repeat + 1):
        start = time.perf_counter()
        model.run(inputs)
        runs.append((time.perf_counter() - start) * 1000)
    return Timing({name: x.shape for name, x in inputs.items()}, statistics.median(runs[1:]), runs[1:])
