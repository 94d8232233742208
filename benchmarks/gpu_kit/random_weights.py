"""Random tensors of any size: a small block from the host, repeated on the device.

Zeros would draw less power, and so run at a higher clock, than a real model does.
"""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu_kit.gpu import Gpu
from tvm_stack.artifact.weights import ArrayType, Format

_BLOCK = 4_194_301  # elements; a prime, so that rows do not repeat


class RandomTensors:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._random = np.random.default_rng(0)
        self._blocks: dict[tuple[str, float, int], Any] = {}

    def normal(self, kind: ArrayType, deviation: float = 1.0) -> Any:
        """uint16 stands for bf16. Bytes are uniform, whatever the deviation."""
        dtype = "uint16" if kind.dtype == "bfloat16" else kind.dtype
        key = dtype, deviation, min(math.prod(kind.shape), _BLOCK)
        if key not in self._blocks:
            self._blocks[key] = self.gpu.upload(self._draw(*key))
        return self.gpu.tiled(self._blocks[key], kind.shape)

    def matrix(self, arrays: Sequence[ArrayType], form: Format, columns: int) -> list[Any]:
        """Its products have the deviation of its inputs, so activations stay finite through any depth."""
        deviation = columns**-0.5
        if not form.quantized:
            return [self.normal(kind, deviation) for kind in arrays]
        data, scales = arrays
        return [self.normal(data), self.normal(scales, deviation * 12**0.5 / 2**form.bits)]

    def pool(self, kind: ArrayType) -> Any:
        """KV pages that are all written."""
        if kind.dtype != "int8":
            return self.normal(kind)
        # Any two of these bytes make a small, finite bf16, wherever the layout puts its scales.
        block = self._random.integers(48, 61, min(math.prod(kind.shape), _BLOCK), np.int8)
        return self.gpu.tiled(self.gpu.upload(block), kind.shape)

    def _draw(self, dtype: str, deviation: float, size: int) -> NDArray[Any]:
        if dtype in ("int8", "uint8"):
            return self._random.integers(0, 256, size, np.uint8).view(dtype)
        values = self._random.standard_normal(size, np.float32) * np.float32(deviation)
        return values.astype(ml_dtypes.bfloat16 if dtype == "uint16" else dtype)
