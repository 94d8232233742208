"""Kernels written in LLVM IR, compiled to real code objects and launched through the real runtime."""

import ctypes
import struct

from tests.emulator.process import emulate, scratch
from tools.emulator import device, hip
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.backends.device_export import sized
from tvm_stack.backends.rocm.backend import RocmBackend
from tvm_stack.backends.rocm.linker import find_linker
from tvm_stack.backends.rocm.toolchain import compile_ir
from tvm_stack.formats import ArrayType

_TAGS = "blockIdx.x", "blockIdx.y", "threadIdx.x", "tirx.use_dyn_shared_memory"
_TYPES = {int: (0, 32, 1), float: (2, 32, 1)}  # as DLPack codes them; anything else is an address


def profile(chip):
    return resolve_target(f"rocm-{chip}")[0]


def code_object(chip, params, body, preamble="", most_threads=256):
    """Of one kernel, in whose body `%i` is the thread's index."""
    ir = f"""{preamble}
define amdgpu_kernel void @kernel({params}) convergent "target-cpu"="{chip}"
    "amdgpu-flat-work-group-size"="1,{most_threads}" {{
  %i = call i32 @llvm.amdgcn.workitem.id.x()
  {body}
  ret void
}}"""
    code = compile_ir(ir, RocmBackend(profile(chip)).target, find_linker())
    hip.register(scratch(), code.code_object, code.ir)
    return code.code_object


def serialized(code, arguments):
    """As a library holds it."""
    types = b"".join(struct.pack("<BBH", *_TYPES.get(type(x), (3, 64, 1))) for x in arguments)
    tags = b"".join(sized(tag.encode()) for tag in _TAGS)
    kernel = sized(b"kernel") + _count(arguments) + types + _count(_TAGS) + tags + _count([])
    return sized(b"hsaco") + _count([kernel]) + sized(b"kernel") + kernel + sized(code)


def _count(items):
    return struct.pack("<Q", len(items))


def load(module):
    """In the emulator's process."""
    import tvm

    return tvm.get_global_func("ffi.Module.load_from_bytes.hip")(module)["kernel"]


def launch(module, arguments, threads, blocks=(1, 1), dynamic_bytes=0):
    """In the emulator's process. The last argument comes back, and an ArrayType is unwritten memory."""
    import tvm

    held = [
        tvm.runtime.empty(x.shape, x.dtype, device.gpu()) if isinstance(x, ArrayType) else device._upload(x)
        for x in arguments
        if type(x) not in _TYPES
    ]
    addresses = (ctypes.c_void_p(tensor.data_ptr()) for tensor in held)
    values = [x if type(x) in _TYPES else next(addresses) for x in arguments]
    load(module)(*values, *blocks, threads, dynamic_bytes)
    return held[-1].numpy()


def run(chip, code, arguments, *shape):
    return emulate(profile(chip), launch, serialized(code, arguments), arguments, *shape)
