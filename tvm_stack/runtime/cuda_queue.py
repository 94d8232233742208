"""A CUDA stream as a `Queue`: pinned memory, events and graphs, through the cudart that TVM has loaded."""

import ctypes
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from tvm_stack.errors import DeviceError
from tvm_stack.runtime.cuda import CUDA_MAJOR
from tvm_stack.runtime.queue import Staging, Tensor

# From driver_types.h.
_NON_BLOCKING = 1  # the stream does not wait for the default one
_NO_TIMING = 2
_TO_DEVICE, _TO_HOST = 1, 2
_THREAD_LOCAL = 1  # a capture does not restrict other threads, which may be running another model


class Cudart:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(f"libcudart.so.{CUDA_MAJOR}")  # by name, to get the one that is loaded
        self._library.cudaGetErrorString.restype = ctypes.c_char_p

    def attempt(self, name: str, *args: Any) -> int:
        if status := getattr(self._library, name)(*args):
            self._library.cudaGetLastError()  # or a later call would be blamed for it
        return status

    def call(self, name: str, *args: Any) -> None:
        if status := self.attempt(name, *args):
            reason = self._library.cudaGetErrorString(status).decode()
            raise DeviceError(f"CUDA failed in {name} ({reason}): check the GPU with `nvidia-smi`.")

    def create(self, owner: object, name: str, destroy: str, *args: Any) -> c_void_p:
        """A handle that lasts as long as its owner."""
        handle = c_void_p()
        self.call(name, byref(handle), *args)
        weakref.finalize(owner, self.attempt, destroy, handle).atexit = False
        return handle


class PinnedStaging:
    def __init__(self, cudart: Cudart, stream: c_void_p, size: int) -> None:
        self._cudart, self._stream = cudart, stream
        self._memory = cudart.create(self, "cudaMallocHost", "cudaFreeHost", c_size_t(4 * size))
        self._copied = cudart.create(self, "cudaEventCreateWithFlags", "cudaEventDestroy", _NO_TIMING)
        pointer = ctypes.cast(self._memory, ctypes.POINTER(ctypes.c_int32))
        self.array: NDArray[np.int32] = np.ctypeslib.as_array(pointer, (size,))

    def upload(self, tensor: Tensor, count: int) -> None:
        self._copy(c_void_p(tensor.data_ptr()), self._memory, count, _TO_DEVICE)

    def download(self, tensor: Tensor, count: int) -> None:
        self._copy(self._memory, c_void_p(tensor.data_ptr()), count, _TO_HOST)

    def wait(self) -> None:
        self._cudart.call("cudaEventSynchronize", self._copied)

    def _copy(self, target: c_void_p, source: c_void_p, count: int, kind: int) -> None:
        self._cudart.call("cudaMemcpyAsync", target, source, c_size_t(4 * count), kind, self._stream)
        self._cudart.call("cudaEventRecord", self._copied, self._stream)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """It might free some other model's tensors, and a call of cudaFree spoils a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CudaQueue:
    records = True

    def __init__(self, device: Any) -> None:
        self._device, self._cudart = device, Cudart()
        self._cudart.call("cudaSetDevice", device.index)
        self._stream = self._cudart.create(
            self, "cudaStreamCreateWithFlags", "cudaStreamDestroy", _NON_BLOCKING
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        self._cudart.call("cudaSetDevice", self._device.index)
        with tvm_ffi.use_raw_stream(self._device, self._stream.value):
            yield

    def staging(self, size: int) -> Staging:
        return PinnedStaging(self._cudart, self._stream, size)

    def read(self, tensor: Tensor, first: int, count: int) -> NDArray[np.float32]:
        rows = np.empty((count, tensor.shape[1]), np.float32)
        target, source = c_void_p(rows.ctypes.data), c_void_p(tensor.data_ptr() + first * rows[0].nbytes)
        self._cudart.call("cudaMemcpyAsync", target, source, c_size_t(rows.nbytes), _TO_HOST, self._stream)
        self.finish()
        return rows

    @_without_garbage_collection()
    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        cudart, stream, graph = self._cudart, self._stream, c_void_p()
        cudart.call("cudaStreamBeginCapture", stream, _THREAD_LOCAL)
        try:
            work()
        except BaseException:
            if not cudart.attempt("cudaStreamEndCapture", stream, byref(graph)):
                cudart.attempt("cudaGraphDestroy", graph)
            raise
        cudart.call("cudaStreamEndCapture", stream, byref(graph))
        try:
            ready = cudart.create(self, "cudaGraphInstantiate", "cudaGraphExecDestroy", graph, c_uint64(0))
        finally:
            cudart.attempt("cudaGraphDestroy", graph)
        cudart.call("cudaGraphUpload", ready, stream)  # or its first launch would pay for that
        return lambda: cudart.call("cudaGraphLaunch", ready, stream)

    def finish(self) -> None:
        self._cudart.call("cudaStreamSynchronize", self._stream)
