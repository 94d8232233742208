"""Rows of the weights that kernels are given, read again from the artifact's files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import BaseManifest, Library
from tvm_stack.artifact.weight_files import WeightFiles
from tvm_stack.formats import dequantize


class StoredWeights:
    def __init__(
        self, files: WeightFiles, manifest: BaseManifest, library: Library, tensors: Sequence[Any]
    ) -> None:
        """`tensors` are the arrays of the library's parameters, on the device."""
        self._files, weights = files, {weight.name: weight for weight in manifest.weights}
        owners = (weights[each.weight] for each in library.parameters for _ in each.arrays)
        self._tensors = list(zip(tensors, owners, strict=True))

    def rows(self, tensor: Any, rows: NDArray[Any]) -> NDArray[np.float32]:
        """`tensor` is one of the weight's arrays on the device."""
        weight = next(weight for own, weight in self._tensors if own.same_as(tensor))
        return dequantize(self._files.read_rows(weight, rows), weight.format, weight.shape[1])
