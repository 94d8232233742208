"""Finding libamdhip64, and the part of it that Python calls.

tests/backends/rocm/headers.py compares that part with AMD's headers.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from tvm_stack.errors import DeviceError

MAJORS = (7, 6)  # the releases whose interface this is
NO_DEVICE = 100  # hipErrorNoDevice
SYSTEM_FOLDER = Path("/opt/rocm")
_NAME = "libamdhip64.so"
_PIP_FOLDER = "_rocm_sdk_core/lib"  # in the wheels of AMD's own index
_REMEDY = "install the HIP runtime of ROCm 6 or 7, set ROCM_PATH to its folder, or use Vulkan"

_HANDLE, _NEW_HANDLE = c_void_p, POINTER(c_void_p)
# Each returns a status, except the first.
SIGNATURES: dict[str, list[Any]] = {
    "hipGetErrorString": [c_int],
    "hipGetLastError": [],
    "hipRuntimeGetVersion": [POINTER(c_int)],
    "hipGetDeviceCount": [POINTER(c_int)],
    "hipGetDevicePropertiesR0600": [c_void_p, c_int],
    "hipDeviceGetPCIBusId": [POINTER(c_char), c_int, c_int],
    "hipSetDevice": [c_int],
    "hipMemGetInfo": [POINTER(c_size_t), POINTER(c_size_t)],
    "hipHostMalloc": [_NEW_HANDLE, c_size_t, c_uint],
    "hipHostFree": [c_void_p],
    "hipMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_int, _HANDLE],
    "hipStreamCreateWithFlags": [_NEW_HANDLE, c_uint],
    "hipStreamDestroy": [_HANDLE],
    "hipStreamSynchronize": [_HANDLE],
    "hipStreamBeginCapture": [_HANDLE, c_int],
    "hipStreamEndCapture": [_HANDLE, _NEW_HANDLE],
    "hipEventCreateWithFlags": [_NEW_HANDLE, c_uint],
    "hipEventDestroy": [_HANDLE],
    "hipEventRecord": [_HANDLE, _HANDLE],
    "hipEventSynchronize": [_HANDLE],
    "hipGraphInstantiateWithFlags": [_NEW_HANDLE, _HANDLE, c_uint64],
    "hipGraphUpload": [_HANDLE, _HANDLE],
    "hipGraphLaunch": [_HANDLE, _HANDLE],
    "hipGraphDestroy": [_HANDLE],
    "hipGraphExecDestroy": [_HANDLE],
}


class Properties(ctypes.Structure):
    """hipDeviceProp_tR0600, which ROCm 6 froze."""

    _fields_ = (
        ("name", c_char * 256),
        ("_skipped0", c_char * 32),
        ("totalGlobalMem", c_size_t),
        ("sharedMemPerBlock", c_size_t),
        ("_skipped1", c_char * 16),
        ("maxThreadsPerBlock", c_int),
        ("_skipped2", c_char * 64),
        ("multiProcessorCount", c_int),
        ("_skipped3", c_char * 4),
        ("integrated", c_int),
        ("_skipped4", c_char * 760),
        ("gcnArchName", c_char * 256),
        ("_skipped5", c_char * 56),
    )


class Hip:
    def __init__(self, file: str, library: ctypes.CDLL) -> None:
        self.file = file
        self._functions: dict[str, Any] = {}
        for name, types in SIGNATURES.items():
            try:
                self._functions[name] = library[name]
            except AttributeError as error:
                raise DeviceError(
                    f"The HIP runtime {file} has no {name}, so it is older than ROCm 6: {_REMEDY}."
                ) from error
            self._functions[name].argtypes = types
        self._functions["hipGetErrorString"].restype = c_char_p

    def attempt(self, name: str, *args: Any) -> int:
        if status := self._functions[name](*args):
            self._functions["hipGetLastError"]()  # or a later call would be blamed for it
        return status

    def check(self, name: str, status: int) -> None:
        if status:
            reason = (self._functions["hipGetErrorString"](status) or b"error %d" % status).decode()
            raise DeviceError(f"HIP failed in {name} ({reason}): check the GPU with `rocminfo`.")

    def call(self, name: str, *args: Any) -> None:
        self.check(name, self.attempt(name, *args))


@functools.cache
def open_hip() -> Hip:
    """The first that is found stays: two in one process would not know each other's memory."""
    for name in (*_sonames(MAJORS), _NAME):  # PyTorch may have loaded one, and its own has no number
        with contextlib.suppress(OSError):
            return Hip(name, ctypes.CDLL(name, os.RTLD_NOLOAD))
    failures = []
    for file in _candidates(MAJORS):
        try:
            return Hip(file, ctypes.CDLL(file))
        except OSError as error:
            if not str(error).startswith(f"{file}: cannot open"):  # it is there, and something else is wrong
                failures.append(f"{file} does not load ({error})")
    if failures:
        raise DeviceError(f"The HIP runtime {failures[0]}: {_REMEDY}.")
    for major in (5, 8):
        for file in _candidates((major,)):
            with contextlib.suppress(OSError):
                ctypes.CDLL(file)
                raise DeviceError(f"The HIP runtime {file} is that of ROCm {major}: {_REMEDY}.")
    raise DeviceError(f"There is no HIP runtime ({' or '.join(_sonames(MAJORS))}): {_REMEDY}.")


def _sonames(majors: tuple[int, ...]) -> list[str]:
    return [f"{_NAME}.{major}" for major in majors]


def _candidates(majors: tuple[int, ...]) -> Iterator[str]:
    def within(*folders: Path) -> list[str]:
        files = (folder / name for folder in folders for name in _sonames(majors))
        return [str(file) for file in files if os.access(file, os.F_OK)]

    if chosen := os.environ.get("ROCM_PATH"):
        yield from within(Path(chosen, "lib"), Path(chosen, "lib64"))
    yield from _sonames(majors)
    yield from within(SYSTEM_FOLDER / "lib")
    yield from within(*(Path(entry, _PIP_FOLDER) for entry in sys.path if entry))
