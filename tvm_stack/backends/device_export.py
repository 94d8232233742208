"""Exporting a library whose device module is not as TVM would serialize it."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

import tvm

from tvm_stack.backends.cpu.target import baseline
from tvm_stack.backends.link import linker_for
from tvm_stack.backends.object_files import export_module
from tvm_stack.errors import BuildError


class Code(NamedTuple):
    format: bytes  # as TVM names it
    data: bytes


def packed_imports(module: tvm.runtime.Module) -> bytes:
    return tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()[8:]


def export_with_code(
    module: tvm.runtime.Module, kind: bytes, held: Code, final: Code, path: Path, machine: str
) -> None:
    """A device module is serialized as sized(kind) + sized(sized(format) + functions + sized(code))."""
    imports, tag, code = packed_imports(module), sized(held.format), sized(held.data)
    code_at = imports.find(code)
    format_at, end = imports.rfind(tag, 0, max(code_at, 0)), code_at + len(code)
    if format_at < 0 or not imports[:format_at].endswith(sized(kind) + struct.pack("<Q", end - format_at)):
        raise BuildError(
            f"TVM {tvm.__version__} serializes device modules in a way that tvmstack does not know. "
            "Reinstall tvmstack, which pins the TVM that it needs."
        )
    replaced = sized(final.format) + imports[format_at + len(tag) : code_at] + sized(final.data)
    imports = imports[: format_at - 8] + sized(replaced) + imports[end:]
    blob = tvm.get_global_func("codegen.codegen_blob")(
        sized(imports), False, json.dumps(baseline(machine)), ""
    )
    export_module(module, path, linker_for(machine), blob)


def sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data
