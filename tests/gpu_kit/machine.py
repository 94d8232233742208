"""A machine for a kit to run on: a Python with no packages, and an emulator or lavapipe for a GPU.

`python -m tests.gpu_kit.machine KIT [ARGUMENT...]` runs a kit there, with the kit's own version of Python.
Its `--device` chooses the machine: a CUDA or ROCm profile's chip, by default sm_80, or lavapipe for Vulkan.
"""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from benchmarks.gpu_kit.report import Report
from tests.backends.vulkan import tools
from tests.emulator.process import scratch
from tests.gpu_kit.amd import emulated_hip
from tools.emulator.toolchain import CUDART, DRIVER
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.bundling.launcher import find_python

ROOT = Path(__file__).parents[2]

# A bundle's Python reads no variable and no site-packages, so this stands in for the interpreter itself.
_PYTHON = """
import getopt, pathlib, runpy, sys
here = pathlib.Path(__file__).parent
sys.executable = str(here / "python3")
drivers = [runpy.run_path(str(path)) for path in here.glob("emulated_*.py")]
flags, sys.argv[:] = getopt.getopt(sys.argv[1:], "ISPX:c:")
if "-c" in dict(flags):
    sys.argv.insert(0, "-c")
    exec(dict(flags)["-c"], {})
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Runs as the interpreter starts. The PTX is translated in another, which has the emulator's sources.
_DRIVER = """
import ctypes, hashlib, pathlib, subprocess

def translate(image, text, capacity):
    fatbin = ctypes.string_at(image, 16 + ctypes.c_uint64.from_address(image + 8).value)
    link = pathlib.Path({folder!r}, hashlib.sha256(fatbin).hexdigest())
    errors = b""
    if not link.exists():
        command = [{python!r}, "-c", {translator!r}, link]
        settings = dict(capture_output=True, cwd={root!r}, env={variables!r})
        errors = subprocess.run(command, input=fatbin, **settings).stderr
    for handlers in link.resolve().parent.glob("handlers-*.so") if link.exists() else []:
        ctypes.CDLL(handlers, ctypes.RTLD_GLOBAL)
    answer = (bytes(link) if link.exists() else errors)[1 - capacity :] + b"\\0"
    ctypes.memmove(text, answer, len(answer))
    return not link.exists()

driver, cudart = ctypes.CDLL({driver!r}), ctypes.CDLL({cudart!r})
translator = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)(translate)
driver.emulator_set_translator(translator)
driver.emulator_configure(1024, 99 * 1024, False)  # the least that a chip of sm_80 or later has
driver.emulator_set_card({chip}, ctypes.c_size_t({memory}))
"""
_TRANSLATOR = """
import ctypes, pathlib, sys
from tools.emulator.toolchain import DRIVER, build_kernels
link = pathlib.Path(sys.argv[1])
ctypes.CDLL(link.with_name(DRIVER))
library = build_kernels(sys.stdin.buffer.read(), link.parent)
try:
    link.symlink_to(library)
except FileExistsError:  # another process has translated it meanwhile
    pass
"""


def bare_python(folder, real=sys.executable):
    """Each of its processes first runs the `emulated_*.py` files that are beside it."""
    folder.mkdir(exist_ok=True)
    (folder / "start.py").write_text(_PYTHON)
    command = shlex.join([str(real), "-I", "-S", str(folder / "start.py")])
    (folder / "python3").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "python3").chmod(0o755)
    return folder / "python3"


def install_emulator(folder, chip=80, memory=2**31):
    """Writes emulated_driver.py, which works for as long as this process lives."""
    paths = {"folder": scratch(), "driver": scratch() / DRIVER, "cudart": scratch() / CUDART, "root": ROOT}
    texts = {name: str(path) for name, path in paths.items()}
    variables = {
        name: os.environ[name] for name in ("PATH", "HOME", "CXX", "XDG_CACHE_HOME") if name in os.environ
    }
    settings = {"python": sys.executable, "translator": _TRANSLATOR, "variables": variables}
    (folder / "emulated_driver.py").write_text(_DRIVER.format(chip=chip, memory=memory, **settings, **texts))


def start(python, program, *arguments, variables=os.environ, **settings):
    environment = {name: value for name, value in variables.items() if not name.startswith("PYTHON")}
    return subprocess.run([python, program, *arguments], env=environment, check=False, **settings)


def run(python, program, folder, *arguments, variables=os.environ):
    """`program` is a kit's run.py, or its bundle's launcher. Returns the ended process and its report."""
    settings = {"cwd": folder, "capture_output": True, "text": True, "timeout": 600}
    done = start(python, program, *arguments, variables=variables, **settings)
    paths = list(folder.glob("gpu-kit-*.json"))
    assert len(paths) == 1 and paths[0].stat().st_size, done.stderr
    return done, msgspec.json.decode(paths[0].read_bytes(), type=Report)


@contextlib.contextmanager
def lavapipe(folder):
    """Gives its environment, and fails if the validation layers report anything in any worker."""
    os.mkfifo(log := folder / "validation")  # each worker would empty a file
    with os.fdopen(os.open(log, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        yield tools.environment() | {"VK_KHRONOS_VALIDATION_LOG_FILENAME": str(log)}
        assert not tools.complaints((pipe.read() or b"").decode(errors="replace"))


def main(kit, *arguments):
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_known_args(arguments)[0].device.partition(":")[0]
    version = Path(kit, "python-version").read_text().strip()
    if not (real := find_python(version)):
        sys.exit(f"The kit is for Python {version}, and there is no python{version} on the PATH.")
    real = subprocess.check_output([real, "-c", "import sys; print(sys.executable)"], text=True).strip()
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        python, variables = bare_python(folder := Path(temporary), real), os.environ
        if device.startswith("rocm"):
            stack.enter_context(emulated_hip(folder, resolve_target(device)[0]))
        elif device.startswith("vulkan"):
            variables = stack.enter_context(lavapipe(folder))
        else:
            install_emulator(folder, resolve_target(device.replace("auto", "cuda"))[0].ptx, memory=2**32)
        return start(python, Path(kit, "run.py"), *arguments, variables=variables).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
