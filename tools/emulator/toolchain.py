"""Host libraries, made with the system's compiler: stand-ins for the vendors', and one for each fatbin."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from tools.emulator.inherited import CORE, CUDART, DRIVER, HIP
from tools.emulator.translate import translate
from tvm_stack.backends.kernel_cache import cached
from tvm_stack.runtime.cuda.driver import nvidia_file
from tvm_stack.support.host import cpu_flags

NATIVE = Path(__file__).parent / "native"
_FOR_THIS_CPU = ["-march=native", "-ffp-contract=off"]  # wide vectors, and an instruction for fmaf
loaded_handlers = {}  # the library that has each


def build_stand_ins(folder):
    """NVIDIA's, and the device that all stand-ins share."""
    _build(folder / CORE, "launch memory order shared barriers bulk matrix wgmma counters streams")
    _build(folder / DRIVER, "driver", folder / CORE)
    _build(folder / CUDART, "cudart", folder / DRIVER, folder / CORE, "-Wl,--default-symver")


def build_hip(folder):
    """In a folder of its own, which can stand for ROCM_PATH."""
    library = folder / HIP
    library.parent.mkdir(parents=True)
    # The fortified longjmp refuses to go to another stack.
    _build(library, "hip fibers amdgpu amdgpu_matrix", folder / CORE, "-U_FORTIFY_SOURCE")


def _build(library, names, *options):
    """Through the kernel cache, which the processes of a test run share."""
    sources = [NATIVE / f"{name}.cc" for name in names.split()]
    flags = ["-std=c++17", "-O2", "-ftree-vectorize", *_FOR_THIS_CPU, "-fno-semantic-interposition"]
    flags.append("-Wl,-rpath,$ORIGIN:$ORIGIN/../..")

    def make():
        compile_library(library, *flags, *sources, *options)
        return {"library": library.read_bytes()}

    texts = [path.read_text() for path in (Path(__file__), *sorted(NATIVE.iterdir()))]
    texts += sorted(cpu_flags())
    library.write_bytes(cached([library.name, _run(_compiler(), "--version"), *texts], make)["library"])


def build_kernels(fatbin, folder):
    """In the emulator's process, into which it loads the handlers that are still missing."""
    work = Path(tempfile.mkdtemp(dir=folder))
    (work / "image.fatbin").write_bytes(fatbin)
    ptx = _run(nvidia_file("bin/cuobjdump"), "-ptx", work / "image.fatbin")
    source, handlers = translate(ptx)
    if missing := sorted(handlers.keys() - loaded_handlers.keys()):
        text = '#include "instructions.h"\n' + "".join(handlers[name] for name in missing)
        # Faults are exceptions that pass through this code.
        options = ["-O1", "-fexceptions", "-fwrapv", *_FOR_THIS_CPU, "-fno-plt", folder / CORE, "-lm"]
        library = _compile_c(work / f"handlers-{work.name}", text, *options)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        loaded_handlers.update(dict.fromkeys(missing, library))
    return _compile_c(work / "kernels", source)


def _compile_c(stem, text, *options):
    source, library = stem.with_suffix(".c"), stem.with_suffix(".so")
    source.write_text(text)
    compile_library(library, "-w", "-nodefaultlibs", f"-I{NATIVE}", *options, "-x", "c", source)
    return library


def compile_library(library, *arguments):
    linking = ["-shared", "-fPIC", "-Wl,--no-as-needed", f"-Wl,-soname,{library.name}"]
    _run(_compiler(), *linking, "-o", library, *arguments)


def _compiler():
    return os.environ.get("CXX", "c++")


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[:2000]}")
    return done.stdout
