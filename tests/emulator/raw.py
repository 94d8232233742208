"""Runs CUDA source through the driver's own calls, for kernels that TVM would not generate."""

import ctypes

from tests.emulator.process import emulate
from tests.gpu.harness import PROFILES
from tvm_stack.backends.nvrtc import Toolchain
from tvm_stack.runtime import cuda

PROFILE = PROFILES["ordinary"]
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


def fatbin_of(source):
    return Toolchain().compile(source, [], PROFILE.ptx).fatbin


def launch(fatbin, name, arrays, threads=32, blocks=1, dynamic_bytes=0, opt_in=None):
    """In the emulator's process. The kernel's parameters are the arrays, and the last one comes back."""
    import tvm

    driver, module, kernel = cuda._Driver(), ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuModuleLoadData", ctypes.byref(module), fatbin)
    driver.call("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
    if opt_in is not None:
        driver.call("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, opt_in)
    tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays]
    pointers = [ctypes.c_uint64(tensor.data_ptr()) for tensor in tensors]
    arguments = (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
    config = (ctypes.c_uint32 * 14)(blocks, 1, 1, threads, 1, 1, dynamic_bytes)
    driver.call("cuLaunchKernelEx", config, kernel, arguments, None)
    return tensors[-1].numpy()


def run(source, arrays, *shape, name="kernel", profile=PROFILE):
    return emulate(profile, launch, fatbin_of(source), name, arrays, *shape)
