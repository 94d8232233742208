"""The ROCm device runtime that travels in an artifact."""

from pathlib import Path

from tvm_stack.backends.native import SOURCES, compile_runtime, oldest_glibc


def runtime_library(machine: str = "") -> Path:
    """The runtime needs no HIP headers to build, and opens libamdhip64 when it is loaded."""
    return compile_runtime(SOURCES / "rocm", machine=machine)


def runtime_glibc(machine: str) -> str:
    return oldest_glibc(runtime_library(machine))
