"""The Python half of the stand-in for HIP: from a code object to host libraries of its kernels."""

import ctypes
import functools
import hashlib
import json
import os
import platform
import struct
import sys
import tempfile
from pathlib import Path

import msgspec

from tools.emulator import device
from tools.emulator.amdgpu import translate
from tools.emulator.inherited import HipTranslator
from tools.emulator.toolchain import HIP, compile_library
from tvm_stack.runtime import loader
from tvm_stack.runtime.rocm import driver as rocm
from tvm_stack.support import host

_METADATA_NOTE = struct.pack("<I", 32) + b"AMDGPU\0\0"  # its type and its name, which its size precedes
_CODE_OBJECT_V5 = 3  # as the ELF header's ABI version
_launched = []


def register(folder, code_object, ir):
    """A library holds only the code object, so the emulator looks up the IR behind it by its hash."""
    _ir_file(folder, code_object).write_text(ir)


def register_dump(folder, dump):
    for code_object in dump.rglob("kernels.hsaco"):
        register(folder, code_object.read_bytes(), code_object.with_suffix(".ll").read_text())


def install(folder, rocm_path, runtime):
    """In the emulator's process. The product finds the stand-in as it would find HIP."""

    def answer(image, kernel, text, capacity):
        code_object = code_object_at(image)
        if kernel:
            _launched.append(kernel.decode())
            return device.reply(text, capacity, _kernel_library, folder, code_object, kernel.decode())
        return device.reply(text, capacity, _check_code_object, folder, code_object)

    os.environ["ROCM_PATH"] = str(rocm_path)
    loader.import_tvm()
    rocm.load_runtime(runtime)
    stand_in, translator = ctypes.CDLL(folder / HIP), HipTranslator(answer)
    stand_in.emulator_set_hip_translator(translator)
    device._state.update(kind="rocm", driver=stand_in, copy=stand_in.hipMemcpyAsync, translator=translator)


def code_object_at(image):
    """An ELF file, which ends with its table of sections."""
    sections_at, size, count = struct.unpack_from("<Q10xHH", ctypes.string_at(image, 64), 40)
    return ctypes.string_at(image, sections_at + size * count)


def newly_launched():
    """The kernels that have had their first launch since the last call."""
    names, _launched[:] = set(_launched), []
    return names


def _ir_file(folder, code_object):
    return folder / f"{hashlib.sha256(code_object).hexdigest()}.ll"


@functools.lru_cache(4)
def _metadata(code_object):
    at = code_object.index(_METADATA_NOTE)
    (size,), start = struct.unpack_from("<I", code_object, at - 4), at + len(_METADATA_NOTE)
    return msgspec.msgpack.decode(code_object[start : start + size])


def _check_code_object(folder, code_object):
    target, chip = _metadata(code_object)["amdhsa.target"].partition("--")[2], rocm.chip(0)
    if target != chip:
        raise ValueError(f"a code object for {target}, on {chip}")
    if code_object[8] != _CODE_OBJECT_V5:
        raise ValueError(f"a code object of version {code_object[8] + 2}")
    if not _ir_file(folder, code_object).exists():
        raise ValueError("a code object whose IR was never registered")


def _kernel_library(folder, code_object, name):
    return _build_kernel(folder, code_object, sys.intern(_ir_file(folder, code_object).read_text()), name)


@functools.cache
def _build_kernel(folder, code_object, ir, name):
    """The IR is part of the key, since two texts may compile to one code object."""
    import tvm

    kernels = {kernel[".name"]: kernel for kernel in _metadata(code_object)["amdhsa.kernels"]}
    if name not in kernels:
        raise ValueError(f"the code object has no kernel {name}")
    is_emulated = functools.partial(hasattr, ctypes.CDLL(folder / HIP))
    source = Path(tempfile.mkdtemp(dir=folder), "kernel.ll")
    source.write_text(translate(ir, kernels[name], is_emulated) + _target())
    tvm.get_global_func("ffi.Module.load_from_file.ll")(str(source), "ll").write_to_file(
        str(source.with_suffix(".o"))
    )
    library = source.with_name(f"{source.parent.name}.so")
    compile_library(library, source.with_suffix(".o"), folder / HIP, "-nostdlib", "-lm", "-lgcc")
    return library


def _target():
    """The module flag from which TVM takes it. Unoptimized: a kernel compiles longer than it runs."""
    target = {"kind": "llvm", "opt-level": 0}
    if platform.machine() == "x86_64":
        target["mattr"] = [f"+{flag}" for flag in sorted({"avx2", "f16c", "fma"} & host.cpu_flags())]
    text = json.dumps(target).replace('"', r"\22")
    return f'\n!llvm.module.flags = !{{!0}}\n!0 = !{{i32 2, !"tvm_target", !"{text}"}}\n'
