"""Rows of the weights that kernels are given, read again from the artifact's files."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.quant.quantize import dequantize
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.runtime.tensors import weight_files


class StoredWeights:
    def __init__(self, folder: Path, manifest: Manifest, runner: VmRunner) -> None:
        self._files, weights = (
            weight_files(folder, manifest),
            {weight.name: weight for weight in manifest.weights},
        )
        owners = (weights[each.weight] for each in runner.choice.library.parameters for _ in each.arrays)
        self._tensors = list(zip(runner.weights, owners, strict=True))

    def rows(self, tensor: Any, rows: NDArray[Any]) -> NDArray[np.float32]:
        """`tensor` is one of the weight's arrays on the device."""
        weight = next(weight for own, weight in self._tensors if own.same_as(tensor))
        arrays = []
        for name in weight.arrays:
            with safe_open(self._files[name], "np") as shard:
                stored = shard.get_slice(name)
                arrays.append(np.concatenate([stored[row : row + 1] for row in rows.tolist()]))
        return dequantize(arrays, weight.format, weight.shape[1])
