"""Runs CUDA source through the driver's own calls, for kernels that TVM would not generate."""

import ctypes
import functools
from dataclasses import dataclass

import numpy as np

from tests.backends.cuda.harness import HOPPER as HOPPER
from tests.backends.cuda.harness import PROFILES
from tests.emulator.process import emulate
from tvm_stack.backends.cuda.nvrtc import Toolchain
from tvm_stack.runtime.cuda import driver as cuda

PROFILE = PROFILES["ordinary"]
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6


@dataclass(frozen=True)
class TensorMap:
    """A parameter that is a map of this array of 16-bit elements. The box has the array's order of axes."""

    array: np.ndarray
    box: tuple[int, ...]
    swizzle: int = 3  # of 0, 32, 64 or 128 bytes


def fatbin_of(source, profile=PROFILE):
    chip, suffix = (90, "a") if profile.matrix_unit == "wgmma" else (PROFILE.ptx, "")
    return Toolchain().compile(source, [], chip, suffix).fatbin


def load(fatbin, name):
    """In the emulator's process, as are the next."""
    driver, module, kernel = cuda._Driver(), ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuModuleLoadData", ctypes.byref(module), fatbin)
    driver.call("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
    return kernel


def start(kernel, values, threads, blocks=1, dynamic_bytes=0, cluster=0, dependent=False, stream=0):
    """Each value is an array that holds one parameter."""
    wanted = {CLUSTER_DIMENSION: cluster, PROGRAMMATIC_STREAM_SERIALIZATION: dependent}
    attributes = np.uint32([[key, 0, value, 1, 1, *[0] * 13] for key, value in wanted.items() if value])
    config = np.uint32([blocks, 1, 1, threads, 1, 1, dynamic_bytes, *[0] * 7])
    config.view(np.uint64)[4:] = stream, attributes.ctypes.data, len(attributes)
    arguments = np.uint64([value.ctypes.data for value in values])
    cuda._Driver().call("cuLaunchKernelEx", config.ctypes, kernel, arguments.ctypes, None)


def _parameter(given, tensor):
    if not isinstance(given, TensorMap):
        return np.uint64([tensor.data_ptr()])
    room, array = np.zeros(192, np.uint8), given.array
    out, address = room[-room.ctypes.data % 64 :], ctypes.c_uint64(tensor.data_ptr())
    sides = np.uint64(array.shape[::-1]), np.uint64(array.strides[-2::-1]), np.uint32(given.box[::-1])
    sides = [side.ctypes for side in (*sides, np.ones(array.ndim, np.uint32))]
    cuda._Driver().call(
        "cuTensorMapEncodeTiled", out.ctypes, 1, array.ndim, address, *sides, 0, given.swizzle, 0, 0
    )
    return out


def launch(fatbin, name, arrays, threads=32, blocks=1, dynamic_bytes=0, opt_in=None, **attributes):
    """The kernel's parameters are the arrays, and the last one comes back."""
    import tvm

    kernel = load(fatbin, name)
    if opt_in is not None:
        cuda._Driver().call("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, opt_in)
    tensors = [tvm.runtime.tensor(getattr(array, "array", array), tvm.cuda()) for array in arrays]
    start(kernel, list(map(_parameter, arrays, tensors)), threads, blocks, dynamic_bytes, **attributes)
    return tensors[-1].numpy()


def run(source, arrays, *shape, name="kernel", profile=PROFILE, **attributes):
    with_attributes = functools.partial(launch, **attributes)
    return emulate(profile, with_attributes, fatbin_of(source, profile), name, arrays, *shape)
