"""A CUDA or HIP stream as a `Queue`: pinned memory, events and graphs. HIP's calls mirror CUDA's."""

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from tvm_stack.runtime.queue import Staging, Tensor, without_garbage_collection

# The same in driver_types.h and hip_runtime_api.h.
_NON_BLOCKING = 1  # the stream does not wait for the default one
_NO_TIMING = 2
_TO_DEVICE, _TO_HOST = 1, 2
_THREAD_LOCAL = 1  # a capture does not restrict other threads, which may be running another model


class StreamApi(ABC):
    """A vendor's library. Calls go by their names in CUDA, less the prefix."""

    @abstractmethod
    def attempt(self, name: str, *args: Any) -> int:
        """Returns the status, which no later call is blamed for."""

    @abstractmethod
    def call(self, name: str, *args: Any) -> None:
        """Raises a DeviceError."""

    def create(self, owner: object, name: str, destroy: str, *args: Any) -> c_void_p:
        """A handle that lasts as long as its owner."""
        handle = c_void_p()
        self.call(name, byref(handle), *args)
        weakref.finalize(owner, self.attempt, destroy, handle).atexit = False
        return handle


class PinnedStaging:
    def __init__(self, api: StreamApi, stream: c_void_p, size: int) -> None:
        self._api, self._stream = api, stream
        self._memory = api.create(self, "HostAlloc", "FreeHost", c_size_t(4 * size), 0)
        self._copied = api.create(self, "EventCreateWithFlags", "EventDestroy", _NO_TIMING)
        pointer = ctypes.cast(self._memory, ctypes.POINTER(ctypes.c_int32))
        self.array: NDArray[np.int32] = np.ctypeslib.as_array(pointer, (size,))

    def upload(self, tensor: Tensor, count: int) -> None:
        self._copy(c_void_p(tensor.data_ptr()), self._memory, count, _TO_DEVICE)

    def download(self, tensor: Tensor, count: int) -> None:
        self._copy(self._memory, c_void_p(tensor.data_ptr()), count, _TO_HOST)

    def wait(self) -> None:
        self._api.call("EventSynchronize", self._copied)

    def _copy(self, target: c_void_p, source: c_void_p, count: int, kind: int) -> None:
        self._api.call("MemcpyAsync", target, source, c_size_t(4 * count), kind, self._stream)
        self._api.call("EventRecord", self._copied, self._stream)


class StreamQueue:
    records = True

    def __init__(self, device: Any, api: StreamApi) -> None:
        self._device, self._api = device, api
        self._api.call("SetDevice", device.index)
        self._stream = self._api.create(self, "StreamCreateWithFlags", "StreamDestroy", _NON_BLOCKING)
        self._recorded: list[Callable[[], None]] | None = None  # the finished pieces of a recording

    @contextmanager
    def current(self) -> Iterator[None]:
        self._api.call("SetDevice", self._device.index)
        with tvm_ffi.use_raw_stream(self._device, self._stream.value):
            yield

    def staging(self, size: int) -> Staging:
        return PinnedStaging(self._api, self._stream, size)

    def read(self, tensor: Tensor, first: int, count: int) -> NDArray[np.float32]:
        rows = np.empty((count, tensor.shape[1]), np.float32)
        target, source = c_void_p(rows.ctypes.data), c_void_p(tensor.data_ptr() + first * rows[0].nbytes)
        self._api.call("MemcpyAsync", target, source, c_size_t(rows.nbytes), _TO_HOST, self._stream)
        self.finish()
        return rows

    @without_garbage_collection()
    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        api, stream, graph = self._api, self._stream, c_void_p()
        api.call("StreamBeginCapture", stream, _THREAD_LOCAL)
        pieces = self._recorded = []
        try:
            work()
        except BaseException:
            if not api.attempt("StreamEndCapture", stream, byref(graph)):
                api.attempt("GraphDestroy", graph)
            raise
        finally:
            self._recorded = None
        pieces.append(self._end_capture())

        def replay() -> None:
            for piece in pieces:
                piece()

        return replay

    def between_graphs(self, action: Callable[[], None]) -> None:
        """Does what no graph can hold. Within `record` it ends the graph instead, and each replay does it."""
        if self._recorded is None:
            action()
        else:
            self._recorded += [self._end_capture(), action]
            self._api.call("StreamBeginCapture", self._stream, _THREAD_LOCAL)

    def finish(self) -> None:
        self._api.call("StreamSynchronize", self._stream)

    def _end_capture(self) -> Callable[[], None]:
        api, stream, graph = self._api, self._stream, c_void_p()
        api.call("StreamEndCapture", stream, byref(graph))
        try:
            ready = api.create(self, "GraphInstantiateWithFlags", "GraphExecDestroy", graph, c_uint64(0))
        finally:
            api.attempt("GraphDestroy", graph)
        api.call("GraphUpload", ready, stream)  # or its first launch would pay for that
        return lambda: api.call("GraphLaunch", ready, stream)
