"""Exporting a library whose device module is not as TVM would serialize it."""

import json
import struct
from pathlib import Path

import tvm

from tvm_stack.backends.link import link


def packed_imports(module: tvm.runtime.Module) -> bytes:
    return tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()[8:]


def export_with_imports(module: tvm.runtime.Module, imports: bytes, path: Path) -> None:
    def pack_imports(_root: tvm.runtime.Module, _system_lib: bool, _prefix: str, workspace: str) -> str:
        data, assembly = Path(workspace, "imports.bin"), Path(workspace, "imports.s")
        data.write_bytes(sized(imports))
        assembly.write_text(
            ".section .rodata\n.balign 16\n.globl __tvm_ffi__library_bin\n"
            ".type __tvm_ffi__library_bin, %object\n__tvm_ffi__library_bin:\n"
            f".incbin {json.dumps(str(data), ensure_ascii=False)}\n"
            '.section .note.GNU-stack, "", %progbits\n',
            encoding="utf-8",
        )
        return str(assembly)

    module.export_library(str(path), fcompile=link, fpack_imports=pack_imports)


def sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data
