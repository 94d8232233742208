"""All that the kit knows of CUDA: what the card is, graphs and events."""

import ctypes
import gc
import re
import shutil
import subprocess
import weakref
from collections.abc import Callable
from typing import Any

from tvm_stack.errors import DeviceError
from tvm_stack.runtime import cuda

_CAPTURE_GLOBAL = 0  # cudaStreamCaptureModeGlobal: a call that a graph cannot hold is an error
_DECODE_TARGET = 0.8  # of the measured bandwidth
_GEMM_TARGETS = {80: 0.8, 86: 0.8, 87: 0.8, 89: 0.8, 90: 0.5}  # of cuBLAS's speed, by chip
_SMI_FIELDS = "index,name,driver_version,power.limit,clocks.max.sm,clocks.max.memory,memory.used,compute_mode"


class Cuda:
    """Work goes to the default stream, as TVM's copies do. Another stream serves only to capture graphs."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._cudart = ctypes.CDLL(f"libcudart.so.{cuda.CUDA_MAJOR}")  # the one that TVM has loaded
        self._cudart.cudaGetErrorString.restype = ctypes.c_char_p
        self._call("cudaSetDevice", ctypes.c_int(device.index))

    def describe(self) -> dict[str, Any]:
        chip = cuda.capability(self._device.index)
        cards, driver = _nvidia_smi(), f"CUDA {cuda.release(cuda.driver_version())}"
        release = re.search(r", (\d{3}\.[\d.]+),", "".join(cards))
        return {
            "name": str(self._device.device_name).rstrip("\0"),
            "chip": f"sm_{chip}",
            "driver": f"{release[1]}, for {driver}" if release else f"for {driver}",
            "decode_target": _DECODE_TARGET,
            "gemm_target": _GEMM_TARGETS.get(chip),
            "nvidia_smi": cards,
        }

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that launches all the kernels of `work` at once. They must have run before."""
        gc.collect()  # freeing a tensor during a capture would spoil it
        stream, graph, executable = self._create("cudaStreamCreate"), ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cudaStreamBeginCapture", stream, ctypes.c_int(_CAPTURE_GLOBAL))
        self._device.set_raw_stream(stream.value)
        try:
            work()
        finally:
            self._device.set_raw_stream(0)
            self._call("cudaStreamEndCapture", stream, ctypes.byref(graph))
        self._call("cudaGraphInstantiate", ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
        self._call("cudaGraphDestroy", graph)
        self._call("cudaStreamDestroy", stream)

        def replay() -> None:
            self._call("cudaGraphLaunch", executable, None)

        weakref.finalize(replay, self._cudart.cudaGraphExecDestroy, executable)
        return replay

    def seconds(self, work: Callable[[], None], repeats: int) -> float:
        """The device's time for one `work`. An untimed one goes first, so that the queue is never empty."""
        start, end = self._create("cudaEventCreate"), self._create("cudaEventCreate")
        work()
        self._call("cudaEventRecord", start, None)
        for _ in range(repeats):
            work()
        self._call("cudaEventRecord", end, None)
        self._call("cudaEventSynchronize", end)
        milliseconds = ctypes.c_float()
        self._call("cudaEventElapsedTime", ctypes.byref(milliseconds), start, end)
        self._call("cudaEventDestroy", start)
        self._call("cudaEventDestroy", end)
        return milliseconds.value / 1000 / repeats

    def _create(self, function: str) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self._call(function, ctypes.byref(handle))
        return handle

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._cudart, function)(*arguments):
            raise DeviceError(f"{function} failed: {self._cudart.cudaGetErrorString(status).decode()}")


def _nvidia_smi() -> list[str]:
    """The driver's release, power limits and clocks, of every card."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={_SMI_FIELDS}", "--format=csv"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=10)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [str(error)]
    return (done.stdout + done.stderr).splitlines()
