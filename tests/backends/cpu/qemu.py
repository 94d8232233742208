"""A kernel's aarch64 machine code, run by qemu-user and called like a kernel of this machine."""

import atexit
import functools
import mmap
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tvm

from tests.shared import made_once
from tvm_stack.backends.lld import find_lld

# The least processor for each profile, so that a newer instruction is an illegal one.
PROCESSORS = {"cpu-neon-i8mm": "max,sve=off", "cpu-neon-dot": "cortex-a76", "cpu-neon": "cortex-a53"}
_BASE, _SIZE = 2**36, 2**30  # of the shared memory, in the guest
_INTEGER, _TENSOR = 1, 7  # types of a packed argument
_CODES = {"i": 0, "u": 1, "f": 2}  # DLPack's, by NumPy's kind


@functools.cache
def _tools():
    """qemu, LLD, and the driver's object file."""
    qemu = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
    assert qemu, "qemu-aarch64 is missing: run `make system-packages`, or install qemu-user."
    lld, _ = find_lld("The emulator")
    assert Path(lld[0]).name == "zig", "The driver needs the C compiler of the ziglang package."

    def make(folder):
        options = ["-O1", "-ffreestanding", "-fno-stack-protector", f"-DBASE={_BASE}", f"-DSIZE={_SIZE}"]
        source = Path(__file__).with_name("driver.c")
        headers = Path(lld[0]).parent / "lib" / "include"
        command = [lld[0], "clang", "--target=aarch64-linux-gnu", "-nostdinc", "-isystem", headers, *options]
        subprocess.run([*command, "-c", source, "-o", folder / "driver.o"], check=True)

    return qemu, lld, made_once("aarch64-driver", make) / "driver.o"


@functools.cache
def _memory():
    file = os.memfd_create("arguments")
    os.ftruncate(file, _SIZE)
    return file, np.frombuffer(mmap.mmap(file, _SIZE), np.uint8)


class Kernel:
    """`module` has a function named `kernel`. Its tensors are copied in before a call, and back after it."""

    def __init__(self, module, processor):
        self._folder, self._processor = tempfile.TemporaryDirectory(), processor
        atexit.register(self._folder.cleanup)
        self._program = Path(self._folder.name, "kernel")
        _, lld, driver = _tools()
        module.write_to_file(f"{self._program}.o")
        command = [*lld, "--threads=1", "-static", driver, f"{self._program}.o", "-o", self._program]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert not done.returncode, done.stderr

    def __call__(self, *arguments):
        _, memory = _memory()
        end, copies = _aligned(16 * len(arguments)), []
        for index, value in enumerate(arguments):
            if isinstance(value, int):
                struct.pack_into("iiq", memory, 16 * index, _INTEGER, 0, value)
                continue
            array = value.numpy()
            shape, data = end + 48, _aligned(end + 48 + 8 * array.ndim)
            dtype = _CODES[array.dtype.kind], 8 * array.itemsize, 1
            struct.pack_into("iiq", memory, 16 * index, _TENSOR, 0, _BASE + end)
            fields = _BASE + data, tvm.cpu().dlpack_device_type(), 0, array.ndim, *dtype, _BASE + shape, 0, 0
            struct.pack_into(f"qiiiBBHqqq{array.ndim}q", memory, end, *fields, *array.shape)
            copy = memory[data : data + array.nbytes].view(array.dtype).reshape(array.shape)
            copy[...] = array
            copies.append((value, copy))
            end = _aligned(data + array.nbytes)
        process = _process(self._program, self._processor)
        process.stdin.write(struct.pack("qq", len(arguments), end))
        if (status := process.stdout.read(1)) != b"\0":
            _process.cache_clear()
            said = process.communicate()[1].decode()
            raise RuntimeError(f"The kernel {'failed' if status else 'crashed'} on {self._processor}: {said}")
        for value, copy in copies:
            value.copyfrom(copy)


class _Process(subprocess.Popen):
    def __del__(self):
        if self.returncode is None:
            self.communicate()  # the driver ends with its input


@functools.lru_cache(4)  # a test takes turns among a few kernels
def _process(program, processor):
    file, pipe = _memory()[0], subprocess.PIPE
    command = [_tools()[0], "-cpu", processor, program, str(file)]
    return _Process(command, 0, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=[file], cwd=program.parent)


def _aligned(offset):
    return -(-offset // 64) * 64


atexit.register(_process.cache_clear)
