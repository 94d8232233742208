"""Host libraries, made with the system's compiler: the stand-ins for NVIDIA's, and one for each fatbin."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.emulator.translate import translate
from tvm_stack.runtime.cuda import CUDA_MAJOR, nvidia_file

NATIVE = Path(__file__).parent / "native"
DRIVER, CUDART = "libcuda.so.1", f"libcudart.so.{CUDA_MAJOR}"


def build_stand_ins(folder):
    names = "launch.cc", "driver.cc", "memory.cc", "shared.cc", "matrix.cc", "counters.cc", "streams.cc"
    sources = [NATIVE / name for name in names]
    options = ["-std=c++17", "-O2", "-fno-semantic-interposition"]
    _compile(folder / DRIVER, *options, *sources)
    _compile(folder / CUDART, *options, NATIVE / "cudart.cc", folder / DRIVER, "-Wl,--default-symver")


def build_kernels(fatbin, folder):
    work = Path(tempfile.mkdtemp(dir=folder))
    (work / "image.fatbin").write_bytes(fatbin)
    ptx = _run(nvidia_file("bin/cuobjdump"), "-ptx", work / "image.fatbin")
    (work / "kernels.c").write_text(translate(ptx))
    # Optimizing would take longer than the tests run. Faults are exceptions that pass through this code.
    options = ["-O0", "-w", "-fexceptions", "-fwrapv", "-ffp-contract=off", f"-I{NATIVE}"]
    _compile(work / "kernels.so", *options, folder / DRIVER, "-x", "c", work / "kernels.c")
    return work / "kernels.so"


def _compile(library, *arguments):
    linking = ["-shared", "-fPIC", "-Wl,--no-as-needed", f"-Wl,-soname,{library.name}"]
    _run(os.environ.get("CXX", "c++"), *linking, "-o", library, *arguments)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[:2000]}")
    return done.stdout
