"""Exporting a library with a fatbin where TVM would embed CUDA source, to be compiled at load."""

import struct
from pathlib import Path

import tvm

from tvm_stack.backends.device_export import export_with_imports, packed_imports, sized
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
    imports = _replace_source(packed_imports(module), cuda_source(module).encode(), fatbin)
    export_with_imports(module, imports, path, machine)


def _replace_source(modules: bytes, source: bytes, fatbin: bytes) -> bytes:
    """A CUDA module is serialized as sized("cuda") + sized(sized(format) + functions + sized(code))."""
    tag, code = sized(b"cuda"), sized(source)
    code_at = modules.find(code)
    format_at, end = modules.rfind(tag, 0, max(code_at, 0)), code_at + len(code)
    if format_at < 0 or not modules[:format_at].endswith(tag + struct.pack("<Q", end - format_at)):
        raise BuildError(
            f"TVM {tvm.__version__} serializes CUDA modules in a way that tvmstack does not know. "
            "Reinstall tvmstack, which pins the TVM that it needs."
        )
    functions = modules[format_at + len(tag) : code_at]
    return modules[: format_at - 8] + sized(sized(b"fatbin") + functions + sized(fatbin)) + modules[end:]
