"""Exporting a library whose device module is not as TVM would serialize it."""

import json
import struct
from pathlib import Path

import tvm

from tvm_stack.backends.cpu_target import baseline
from tvm_stack.backends.link import linker_for


def packed_imports(module: tvm.runtime.Module) -> bytes:
    return tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()[8:]


def export_with_imports(module: tvm.runtime.Module, imports: bytes, path: Path, machine: str = "") -> None:
    def pack_imports(_root: tvm.runtime.Module, system_lib: bool, prefix: str, workspace: str) -> str:
        target, file = json.dumps(baseline(machine)), str(Path(workspace, "imports.o"))
        blob = tvm.get_global_func("codegen.codegen_blob")(sized(imports), system_lib, target, prefix)
        blob.write_to_file(file)
        return file

    module.export_library(str(path), fcompile=linker_for(machine), fpack_imports=pack_imports)


def sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data
