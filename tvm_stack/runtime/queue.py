"""All that a GPU step needs of a device, beyond TVM's tensors and kernels. Work runs in the order given."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Tensor = Any  # TVM's


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A collection might free some other model's tensors, and freeing memory spoils a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Staging(Protocol):
    """Host memory that the device copies to and from. From a copy until `wait`, `array` is the device's."""

    array: NDArray[np.int32]

    def upload(self, tensor: Tensor, count: int) -> None:
        """The first `count` elements."""

    def download(self, tensor: Tensor, count: int) -> None: ...

    def wait(self) -> None:
        """Waits for this memory's last copy, and not for work queued since."""


class Queue(Protocol):
    records: bool  # whether `record` saves anything

    def current(self) -> AbstractContextManager[Any]:
        """Sends this thread's kernels to this queue. All the other methods are called within this context."""

    def staging(self, size: int) -> Staging: ...

    def read(self, tensor: Tensor, first: int, count: int) -> NDArray[np.float32]:
        """Waits for all work, and gives these rows of a matrix."""

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats the launches of `work`, which must allocate and copy nothing."""

    def finish(self) -> None:
        """Waits for all work."""


class PlainStaging:
    def __init__(self, size: int) -> None:
        self.array = np.zeros(size, np.int32)

    def upload(self, tensor: Tensor, count: int) -> None:
        tensor._create_view((count,)).copyfrom(self.array[:count])

    def download(self, tensor: Tensor, count: int) -> None:
        self.array[:count] = tensor._create_view((count,)).numpy()

    def wait(self) -> None:
        pass


class PlainQueue:
    """A queue for any device, through TVM alone. Every copy waits, so steps do not overlap."""

    records = False

    def __init__(self, device: Any) -> None:
        self._device = device

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def staging(self, size: int) -> Staging:
        return PlainStaging(size)

    def read(self, tensor: Tensor, first: int, count: int) -> NDArray[np.float32]:
        width = tensor.shape[1]
        return tensor._create_view((count, width), relative_byte_offset=4 * first * width).numpy()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def finish(self) -> None:
        self._device.sync()
