"""A Vulkan device as a `Queue`: mapped memory and reusable command buffers, through our own runtime."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from tvm_stack.runtime.queue import PlainQueue, Staging, Tensor, without_garbage_collection


def _function(name: str) -> Any:
    return tvm_ffi.get_global_func(f"tvmstack.vulkan.{name}")


class MappedStaging:
    def __init__(self, index: int, size: int) -> None:
        address, self._upload, self._download, self._wait = _function("staging")(index, 4 * size)
        memory = (ctypes.c_int32 * size).from_address(address)
        vars(memory)["owner"] = self._wait  # so the memory lasts as long as any view of it
        self.array: NDArray[np.int32] = np.frombuffer(memoryview(memory), np.int32)

    def upload(self, tensor: Tensor, count: int) -> None:
        self._upload(tensor, 4 * count)

    def download(self, tensor: Tensor, count: int) -> None:
        self._download(tensor, 4 * count)

    def wait(self) -> None:
        self._wait()


class VulkanQueue(PlainQueue):
    """All queues of a device share its one order of work."""

    records = True

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._flush = _function("flush")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Leaving it submits what was launched, and does not wait."""
        yield
        self._flush(self._device.index)

    def staging(self, size: int) -> Staging:
        return MappedStaging(self._device.index, size)

    @without_garbage_collection()
    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return _function("record")(self._device.index, work)

    def finish(self) -> None:
        _function("finish")(self._device.index)
