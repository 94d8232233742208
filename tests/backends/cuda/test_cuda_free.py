"""The machine code that frees CUDA's memory: that it is its source's, and what it calls."""

import ctypes
import mmap
import platform
import struct
import subprocess
import sys

import pytest

from tvm_stack.backends.native import SOURCES
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.cuda import free as cuda_free

_FLAGS = ["-Os", "-ffreestanding", "-fno-stack-protector", "-fno-asynchronous-unwind-tables"]
_CODE, _RELOCATIONS = 1, 4  # SHT_PROGBITS and SHT_RELA
_EXECUTABLE = 4  # SHF_EXECINSTR


@pytest.mark.parametrize("machine", cuda_free.MACHINE_CODE)
def test_the_code_is_what_its_source_compiles_to(machine, tmp_path):
    command = [sys.executable, "-m", "ziglang", "clang", f"--target={machine}-linux-gnu", *_FLAGS]
    subprocess.run([*command, "-c", SOURCES / "cuda" / "free.c", "-o", tmp_path / "free.o"], check=True)
    elf = (tmp_path / "free.o").read_bytes()
    start, size, count = struct.unpack_from("<Q10xHH", elf, 40)
    sections = [struct.unpack_from("<4xIQ8xQQ", elf, start + i * size) for i in range(count)]
    assert all(kind != _RELOCATIONS for kind, *_ in sections)
    (code,) = (elf[at : at + n] for kind, flags, at, n in sections if kind == _CODE and flags & _EXECUTABLE)
    assert code.hex() == cuda_free.MACHINE_CODE[machine], f"MACHINE_CODE[{machine!r}] is {code.hex()}"


@pytest.mark.parametrize(
    ("kind", "index", "expected"),
    [
        (2, 1, [("cudaFree", 4096)]),
        (2, 3, [("cudaSetDevice", 3), ("cudaFree", 4096), ("cudaSetDevice", 1)]),
        (3, 0, [("cudaFreeHost", 4096)]),
    ],
)
def test_it_frees_on_the_tensors_device_and_keeps_the_threads(kind, index, expected):
    calls = []

    def stand_in(name):
        def call(argument):
            if name == "cudaGetDevice":
                ctypes.c_int.from_address(argument).value = 1
                return 0
            calls.append((name, argument & 0xFFFFFFFF))
            return 700

        return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64)(call)

    functions = [stand_in(name) for name in cuda_free.CALLS]
    table = (ctypes.c_void_p * 6)(*map(cuda_free._address, functions))
    api = ctypes.c_void_p(ctypes.addressof(table) + ctypes.sizeof(table))
    code = bytes.fromhex(cuda_free.MACHINE_CODE[platform.machine()])
    address = cuda_free._lasting(code, mmap.PROT_READ | mmap.PROT_EXEC)
    free = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 3)(address)
    free(ctypes.addressof(api), index << 32 | kind, 4096)
    assert calls == expected


def test_a_runtime_with_another_layout_is_refused_and_left_alone():
    table = (ctypes.c_void_p * 22)()
    api = ctypes.c_void_p(ctypes.addressof(table) + 16)
    with pytest.raises(DeviceError, match="not laid out"):
        cuda_free.never_throw(ctypes.addressof(api), "libtvm_runtime.so", "absent")
    assert api.value == ctypes.addressof(table) + 16
