"""Exporting a library whose device module is not as TVM would serialize it."""

import json
import struct
from pathlib import Path

import tvm

from tvm_stack.backends.cpu.target import baseline
from tvm_stack.backends.link import linker_for
from tvm_stack.backends.object_files import export_module


def packed_imports(module: tvm.runtime.Module) -> bytes:
    return tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()[8:]


def export_with_imports(module: tvm.runtime.Module, imports: bytes, path: Path, machine: str) -> None:
    blob = tvm.get_global_func("codegen.codegen_blob")(
        sized(imports), False, json.dumps(baseline(machine)), ""
    )
    export_module(module, path, linker_for(machine), blob)


def sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data
