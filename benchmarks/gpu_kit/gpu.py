"""The GPU under test, as a worker sees it."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu_kit.contents import DEVICE_VARIABLE, FOLDER_VARIABLE, Kernel, read_contents
from benchmarks.gpu_kit.cuda import Cuda
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.runtime.devices import choose_device
from tvm_stack.runtime.loader import import_tvm

_DRIVERS = {"cuda": Cuda}


class Gpu:
    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.contents = folder, read_contents(folder)
        self.choice = choose_device(read_manifest(folder / next(iter(self.contents.models.values()))), device)
        import_tvm()
        import tvm

        self._runtime = tvm.runtime
        self.device = tvm.device(self.choice.kind, self.choice.index)
        self.driver = _DRIVERS[self.choice.kind](self.device)
        sets = {each.library.target: each.kernels for each in self.contents.timed}
        self.timed_kernels = sets[self.choice.library.target]
        self._modules: dict[str, Any] = {}

    def function(self, kernel: Kernel) -> Any:
        if kernel.file not in self._modules:
            self._modules[kernel.file] = self._runtime.load_module(str(self.folder / kernel.file))
        return self._modules[kernel.file].get_function(kernel.symbol, query_imports=True)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._runtime.empty(shape, dtype, self.device)

    def upload(self, array: NDArray[Any]) -> Any:
        bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
        return self._runtime.tensor(bits, self.device)

    def tiled(self, block: Any, shape: tuple[int, ...]) -> Any:
        """A tensor that repeats a flat one. It is filled on the device, and so at the device's speed."""
        tensor, count, (size,) = self.empty(shape, block.dtype), math.prod(shape), block.shape
        for start in range(0, count, size):
            length = min(size, count - start)
            view(block, 0, (length,)).copyto(view(tensor, start, (length,)))
        return tensor


def view(tensor: Any, start: int, shape: tuple[int, ...]) -> Any:
    """The elements from `start` on. Copies can take a view, but kernels cannot."""
    return tensor._create_view(shape, None, start * tensor.dtype.itemsize)


@functools.cache
def this_gpu() -> Gpu:
    return Gpu(Path(os.environ[FOLDER_VARIABLE]), os.environ[DEVICE_VARIABLE])
