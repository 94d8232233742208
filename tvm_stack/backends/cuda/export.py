"""Exporting a library with a fatbin where TVM would embed CUDA source, to be compiled at load."""

from pathlib import Path

import tvm

from tvm_stack.backends.device_export import Code, export_with_code
from tvm_stack.errors import BuildError


def cuda_source(module: tvm.runtime.Module) -> str:
    found = module._collect_from_import_tree(lambda imported: imported.kind == "cuda")
    if len(found) != 1:
        raise BuildError(
            f"The build made {len(found)} CUDA modules, and a library needs exactly one. "
            "Compile every function with the backend's own target."
        )
    return found[0].inspect_source("cuda")


def export_with_fatbin(module: tvm.runtime.Module, fatbin: bytes, path: Path, machine: str) -> None:
    source = Code(b"cuda", cuda_source(module).encode())
    export_with_code(module, b"cuda", source, Code(b"fatbin", fatbin), path, machine)
