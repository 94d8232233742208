"""Host libraries, made with the system's compiler: the stand-ins for NVIDIA's, and one for each fatbin."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from tests.emulator.translate import translate
from tvm_stack.runtime.cuda import CUDA_MAJOR, nvidia_file

NATIVE = Path(__file__).parent / "native"
DRIVER, CUDART = "libcuda.so.1", f"libcudart.so.{CUDA_MAJOR}"
_loaded_handlers = set()


def build_stand_ins(folder):
    names = "launch.cc", "driver.cc", "memory.cc", "shared.cc", "matrix.cc", "counters.cc", "streams.cc"
    sources = [NATIVE / name for name in names]
    options = ["-std=c++17", "-O2", "-fno-semantic-interposition"]
    _compile(folder / DRIVER, *options, *sources)
    _compile(folder / CUDART, *options, NATIVE / "cudart.cc", folder / DRIVER, "-Wl,--default-symver")


def build_kernels(fatbin, folder):
    """In the emulator's process, into which it loads the handlers that are still missing."""
    work = Path(tempfile.mkdtemp(dir=folder))
    (work / "image.fatbin").write_bytes(fatbin)
    ptx = _run(nvidia_file("bin/cuobjdump"), "-ptx", work / "image.fatbin")
    source, handlers = translate(ptx)
    if missing := sorted(handlers.keys() - _loaded_handlers):
        text = '#include "instructions.h"\n' + "".join(handlers[name] for name in missing)
        # Faults are exceptions that pass through this code.
        options = ["-O1", "-fexceptions", "-fwrapv", "-ffp-contract=off", "-fno-plt", folder / DRIVER, "-lm"]
        ctypes.CDLL(_compile_c(work / f"handlers-{work.name}", text, *options), ctypes.RTLD_GLOBAL)
        _loaded_handlers.update(missing)
    return _compile_c(work / "kernels", source)


def _compile_c(stem, text, *options):
    source, library = stem.with_suffix(".c"), stem.with_suffix(".so")
    source.write_text(text)
    _compile(library, "-w", "-nodefaultlibs", f"-I{NATIVE}", *options, "-x", "c", source)
    return library


def _compile(library, *arguments):
    linking = ["-shared", "-fPIC", "-Wl,--no-as-needed", f"-Wl,-soname,{library.name}"]
    _run(os.environ.get("CXX", "c++"), *linking, "-o", library, *arguments)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[:2000]}")
    return done.stdout
