"""A HIP stream as a `Queue`."""

from typing import Any

from tvm_stack.runtime.rocm.api import open_hip
from tvm_stack.runtime.stream_queue import StreamApi, StreamQueue

_RENAMED = {"HostAlloc": "HostMalloc", "FreeHost": "HostFree"}


class _HipStreams(StreamApi):
    def __init__(self) -> None:
        self._hip = open_hip()

    def attempt(self, name: str, *args: Any) -> int:
        return self._hip.attempt(f"hip{_RENAMED.get(name, name)}", *args)

    def call(self, name: str, *args: Any) -> None:
        self._hip.call(f"hip{_RENAMED.get(name, name)}", *args)


class RocmQueue(StreamQueue):
    def __init__(self, device: Any) -> None:
        super().__init__(device, _HipStreams())
