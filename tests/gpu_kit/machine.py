"""A machine for a kit to run on: an interpreter with only NumPy, and an emulator or lavapipe for a GPU.

`python -m tests.gpu_kit.machine KIT [OPTION...]` runs a kit there, if it was built for this Python.
Its `--device` chooses the machine: CUDA's by default, a ROCm profile's chip, or lavapipe for Vulkan.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.gpu_kit.report import Report
from tests.emulator.process import scratch
from tests.emulator.toolchain import CUDART, DRIVER
from tests.gpu_kit.amd import emulated_hip
from tests.vulkan import tools
from tvm_stack.profiles import resolve_target

ROOT = Path(__file__).parents[2]

# Runs as the interpreter starts. The PTX is translated in another, which has the emulator's sources.
_DRIVER = """
import ctypes, hashlib, pathlib, subprocess

def translate(image, text, capacity):
    fatbin = ctypes.string_at(image, 16 + ctypes.c_uint64.from_address(image + 8).value)
    link = pathlib.Path({folder!r}, hashlib.sha256(fatbin).hexdigest())
    errors = b""
    if not link.exists():
        command = [{python!r}, "-c", {translator!r}, link]
        errors = subprocess.run(command, input=fatbin, capture_output=True, cwd={root!r}).stderr
    for handlers in link.resolve().parent.glob("handlers-*.so") if link.exists() else []:
        ctypes.CDLL(handlers, ctypes.RTLD_GLOBAL)
    answer = (bytes(link) if link.exists() else errors)[1 - capacity :] + b"\\0"
    ctypes.memmove(text, answer, len(answer))
    return not link.exists()

driver, cudart = ctypes.CDLL({driver!r}), ctypes.CDLL({cudart!r})
translator = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)(translate)
driver.emulator_set_translator(translator)
driver.emulator_configure(1024, 99 * 1024, False)  # the least that a chip of sm_80 or later has
"""
_TRANSLATOR = """
import ctypes, pathlib, sys
from tests.emulator.toolchain import DRIVER, build_kernels
link = pathlib.Path(sys.argv[1])
ctypes.CDLL(link.with_name(DRIVER))
link.symlink_to(build_kernels(sys.stdin.buffer.read(), link.parent))
"""


def bare_python(folder, emulator=True):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / path.name).symlink_to(path)
    if emulator:
        install_emulator(packages)
    return folder / "bin" / "python"


def install_emulator(packages):
    """In a site-packages folder, for as long as this process lives."""
    paths = {
        "folder": scratch(),
        "driver": scratch() / DRIVER,
        "cudart": scratch() / CUDART,
        "root": ROOT,
    }
    texts = {name: str(path) for name, path in paths.items()}
    source = _DRIVER.format(python=sys.executable, translator=_TRANSLATOR, **texts)
    (packages / "emulated_driver.py").write_text(source)
    (packages / "emulated_driver.pth").write_text("import emulated_driver\n")


def site_packages(python):
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    return packages


def run_kit(python, kit, *options, variables=os.environ, **settings):
    environment = {name: value for name, value in variables.items() if not name.startswith("PYTHON")}
    return subprocess.run([python, kit / "run.py", *options], env=environment, check=False, **settings)


def run(python, kit, folder, *options, variables=os.environ):
    """Returns the ended process and its report."""
    settings = {"cwd": folder, "capture_output": True, "text": True, "timeout": 600}
    done, path = (
        run_kit(python, kit, *options, variables=variables, **settings),
        folder / "gpu-kit-report.json",
    )
    assert path.exists() and path.stat().st_size, done.stderr
    return done, msgspec.json.decode(path.read_bytes(), type=Report)


@contextlib.contextmanager
def lavapipe(folder):
    """Gives its environment, and fails if the validation layers report anything in any worker."""
    os.mkfifo(log := folder / "validation")  # each worker would empty a file
    with os.fdopen(os.open(log, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        yield tools.environment() | {"VK_KHRONOS_VALIDATION_LOG_FILENAME": str(log)}
        assert not tools.complaints((pipe.read() or b"").decode(errors="replace"))


def main(kit, *options):
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_known_args(options)[0].device.partition(":")[0]
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        python, variables = bare_python(Path(temporary), device.startswith(("cuda", "auto"))), os.environ
        if device.startswith("rocm"):
            stack.enter_context(emulated_hip(site_packages(python), resolve_target(device)[0]))
        elif device.startswith("vulkan"):
            variables = stack.enter_context(lavapipe(Path(temporary)))
        return run_kit(python, Path(kit), *options, variables=variables).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
