"""Linking object files into a shared library."""

import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from tvm_stack.backends.lld import REPORT_FULL_DISK, find_lld
from tvm_stack.errors import BuildError
from tvm_stack.support.scratch import scratch_folder, temporary_files_in

_EMULATIONS = {"x86_64": "elf_x86_64", "aarch64": "aarch64linux"}
_SYSTEM_LIBRARIES = ("libm.so.6", "libgcc_s.so.1", "libc.so.6")


def is_foreign(machine: str) -> bool:
    """An empty name stands for this machine's."""
    return machine not in ("", platform.machine())


def find_compiler(machine: str = "") -> str:
    if is_foreign(machine):
        return _find_cross_compiler(machine)
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for name in names:
        if path := shutil.which(name):
            return path
    raise BuildError(
        f"Building needs a C++ compiler to link with, and {' or '.join(names)} is not on PATH. "
        "Install one (Debian and Ubuntu: `apt-get install g++`), or set CXX."
    )


def _find_cross_compiler(machine: str) -> str:
    variable = f"CXX_{machine.upper()}"
    name = os.environ.get(variable) or f"{machine}-linux-gnu-g++"
    if path := shutil.which(name):
        return path
    raise BuildError(
        f"A Vulkan or ROCm library for {machine} needs a C++ cross-compiler for its runtime, and {name} is "
        "not on PATH. Install one (Debian and Ubuntu: "
        f"`apt-get install g++-{machine.replace('_', '-')}-linux-gnu`), or set {variable}. "
        "CPU and CUDA libraries need none."
    )


def link(output: str, objects: list[str], **_: object) -> None:
    """An `fcompile` for TVM's `export_library`."""
    _run([find_compiler(), "-shared", "-fPIC", "-o", output, *objects, "-lm"], output)


def linker_for(machine: str) -> Callable[..., None]:
    """`link`, or its like for another architecture, which needs none of that system's files."""
    if not is_foreign(machine):
        return link
    lld, _ = find_lld(f"A build for {machine}")
    command = [*lld, "-m", _EMULATIONS[machine], "-shared", "--eh-frame-hdr", REPORT_FULL_DISK]

    def cross_link(output: str, objects: list[str], **_: object) -> None:
        # Empty libraries put the names of the real ones in the result; the loader finds the functions.
        with scratch_folder() as folder:
            stubs = [Path(folder, name) for name in _SYSTEM_LIBRARIES]
            for stub in stubs:
                _run([*command, "-soname", stub.name, "-o", str(stub), os.devnull], output)
            _run([*command, "-o", output, *objects, *map(str, stubs)], output)

    return cross_link


def _run(command: list[str], output: str) -> None:
    env = temporary_files_in(Path(output).parent)
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    if done.returncode:
        raise BuildError(f"Linking {output} failed: {done.stderr.strip()}")
