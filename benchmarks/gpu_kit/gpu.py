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
from benchmarks.gpu_kit.queue_timer import QueueTimer
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.weights import ArrayType
from tvm_stack.runtime.devices import Search, choose_device, obstacle
from tvm_stack.runtime.memory import byte_size, format_bytes
from tvm_stack.runtime.tvm_import import import_tvm


class TooLarge(Exception):
    """The card cannot hold what a task needs."""


class Gpu:
    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.contents = folder, read_contents(folder)
        model = folder / next(iter(self.contents.models.values()))
        self._manifest, self._asked = read_manifest(model), device
        self.choice = choice = choose_device(self._manifest, device)
        assert choice.card
        self.card, self.place = choice.card, f"{choice.kind}:{choice.index}"
        import_tvm()
        import tvm

        from tvm_stack.runtime.gpu_runner import QUEUES

        choice.load_runtime(model)
        self._runtime = tvm.runtime
        self.device = tvm.device(choice.kind, choice.index)
        self.driver: Cuda | QueueTimer = (
            Cuda(self.device)
            if choice.kind == "cuda"
            else QueueTimer(self.device, QUEUES[choice.kind](self.device))
        )
        sets = {each.library.target: each.kernels for each in self.contents.timed}
        self.timed_kernels = sets[self.choice.library.target]
        self._modules: dict[str, Any] = {}

    def libraries(self) -> dict[str, str]:
        return library_obstacles(self._manifest, self._asked)

    def require_buffer(self, size: int) -> None:
        if (most := self.card.largest_buffer) and size > most:
            raise TooLarge(
                f"It needs a buffer of {format_bytes(size)}, and the card's largest has {format_bytes(most)}."
            )

    def function(self, kernel: Kernel) -> Any:
        if kernel.file not in self._modules:
            self._modules[kernel.file] = self._runtime.load_module(str(self.folder / kernel.file))
        return self._modules[kernel.file].get_function(kernel.symbol, query_imports=True)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        self.require_buffer(byte_size(ArrayType(shape, str(dtype))))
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


def library_obstacles(manifest: Manifest, device: str) -> dict[str, str]:
    """Why each is not tested here, or "" if it is. Those that are come first, from the chosen one on."""
    chosen, *others = Search(manifest, device)
    place = chosen.kind, chosen.index
    reasons = {each.library.target: "" for each in (chosen, *others) if (each.kind, each.index) == place}
    for library in (library for library in manifest.libraries if library.target not in reasons):
        if (kind := library.requires.device) != chosen.kind:
            reason = f"The library is for {kind}, and this run is on {chosen.kind}:{chosen.index}."
        else:
            reason = obstacle(library, chosen.index) or f"--device {device} names another library."
        reasons[library.target] = reason
    return reasons


def view(tensor: Any, start: int, shape: tuple[int, ...]) -> Any:
    """The elements from `start` on. Copies can take a view, but kernels cannot."""
    return tensor._create_view(shape, None, start * tensor.dtype.itemsize)


@functools.cache
def this_gpu() -> Gpu:
    return Gpu(Path(os.environ[FOLDER_VARIABLE]), os.environ[DEVICE_VARIABLE])
