"""A CUDA stream as a `Queue`, through the cudart that TVM has loaded."""

import ctypes
from typing import Any

from tvm_stack.errors import DeviceError
from tvm_stack.runtime.cuda.driver import CUDA_MAJOR
from tvm_stack.runtime.stream_queue import StreamApi, StreamQueue


class Cudart(StreamApi):
    def __init__(self) -> None:
        self._library = ctypes.CDLL(f"libcudart.so.{CUDA_MAJOR}")  # by name, to get the one that is loaded
        self._library.cudaGetErrorString.restype = ctypes.c_char_p

    def attempt(self, name: str, *args: Any) -> int:
        if status := getattr(self._library, f"cuda{name}")(*args):
            self._library.cudaGetLastError()
        return status

    def call(self, name: str, *args: Any) -> None:
        if status := self.attempt(name, *args):
            reason = self._library.cudaGetErrorString(status).decode()
            raise DeviceError(f"CUDA failed in cuda{name} ({reason}): check the GPU with `nvidia-smi`.")


class CudaQueue(StreamQueue):
    def __init__(self, device: Any) -> None:
        super().__init__(device, Cudart())
