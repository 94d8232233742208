"""Making TVM's CUDA runtime free memory without throwing.

After a kernel faults, every call in its context fails, cudaFree too. TVM throws then, from a tensor's
destructor, and that aborts the process. A kernel runs while the host goes on, so a free may be the first call
to meet the fault, and no check beforehand can help. So that one virtual function is replaced.

The replacement is machine code, because the machine that runs an artifact has no compiler, and because
destructors also run where Python cannot: under TVM's locks, as a thread ends, and after the interpreter has.
"""

import ctypes
import functools
import mmap
import os
import platform
import tempfile
from ctypes import c_void_p
from typing import Any

from tvm_stack.errors import DeviceError

# native/cuda/free.c, compiled. tests/backends/cuda/test_cuda_free.py compiles it again,
# and prints what belongs here.
MACHINE_CODE = {
    "x86_64": (
        "41574156534883ec104989d64889f3488b0783fb03750f4c89f74883c4105b415e415fff60e8488d7c240c4989c7ff50"
        "d085c0752348c1eb20395c240c740689df41ff57d84c89f741ff57e08b7c240c39df740441ff57d84883c4105b415e41"
        "5fc3"
    ),
    "aarch64": (
        "fd7bbda9f50b00f9150040f9fd030091f44f02a9f40301aaf30302aa9f0e0071e1000054e00313aaf44f42a9a1825ef8"
        "f50b40f9fd7bc3a820001fd6a8025df8a073009100013fd60002003594fe60d3a81f40b91f01146b80000054a8825df8"
        "e003142a00013fd6a8025ef8e00313aa00013fd6a01f40b91f00146b60000054a8825df800013fd6f44f42a9f50b40f9"
        "fd7bc3a8c0035fd6"
    ),
}
CALLS = ("cudaGetDevice", "cudaSetDevice", "cudaFree", "cudaFreeHost")  # in the order of `Calls` in free.c

# The virtual functions of DeviceAPI in tvm/runtime/device_api.h, of the pinned release.
_HEADER, _SLOTS = 2, 20  # words that C++ keeps before the table, and in it
_ALLOCATE, _FREE = 7, 8  # the second AllocDataSpace, which CUDA inherits, and FreeDataSpace
_ALLOCATE_NAME = (
    "_ZN3tvm7runtime9DeviceAPI14AllocDataSpaceE8DLDeviceiPKl10DLDataTypeNS_3ffi8OptionalINS6_6StringEvEE"
)
_REMEDY = "Reinstall tvmstack, which names the apache-tvm wheel that it needs."


@functools.cache
def never_throw(device_api: int, runtime: str, cudart: str) -> None:
    """Takes the address of TVM's CUDADeviceAPI, and the names of two libraries that are loaded."""
    pointer = c_void_p.from_address(device_api)
    start = (pointer.value or 0) - _HEADER * ctypes.sizeof(c_void_p)
    words = list((c_void_p * (_HEADER + _SLOTS)).from_address(start))
    inherited = getattr(ctypes.CDLL(runtime), _ALLOCATE_NAME, None)
    if inherited is None or words[_HEADER + _ALLOCATE] != _address(inherited):
        raise DeviceError(f"TVM's CUDA runtime is not laid out as this release expects. {_REMEDY}")
    code = bytes.fromhex(MACHINE_CODE[platform.machine()])
    words[_HEADER + _FREE] = _lasting(code, mmap.PROT_READ | mmap.PROT_EXEC)
    calls = [_address(ctypes.CDLL(cudart)[name]) for name in CALLS]
    table = _lasting(bytes((c_void_p * (len(calls) + len(words)))(*calls, *words)))
    pointer.value = table + (len(calls) + _HEADER) * ctypes.sizeof(c_void_p)


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def _lasting(data: bytes, protection: int = mmap.PROT_READ) -> int:
    """The address of a copy that Python does not own, as TVM frees tensors while the process exits.

    It maps a file, since a hardened service may not make its own memory executable.
    """
    types = c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    map_file = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *types, use_errno=True)(("mmap", ctypes.CDLL(None)))
    in_memory = hasattr(os, "memfd_create")  # some builds of Python lack it
    with os.fdopen(os.memfd_create("tvmstack"), "wb") if in_memory else tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        address = map_file(None, len(data), protection, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == -1:
        raise DeviceError(
            f"Code for CUDA cannot be mapped ({os.strerror(ctypes.get_errno())}): "
            "allow this process to load libraries from memory."
        )
    return int(address)
