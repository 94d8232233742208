"""TVM's ROCm module, which holds the kernels' LLVM IR until the export puts a code object in its place."""

import struct
from pathlib import Path

import tvm
from tvm import tirx

from tvm_stack.backends.device_export import Code, export_with_code, packed_imports
from tvm_stack.backends.rocm.toolchain import build_with
from tvm_stack.errors import BuildError

_MARK = b"; The kernels of a tvmstack library\n"


def module_holding(ir: str, mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Module:
    """TVM records the kernels' arguments and launch parameters, for which it needs no bodies."""
    empty = tvm.IRModule({name: f.with_body(tirx.Evaluate(0)) for name, f in mod.functions.items()})
    return build_with(empty, target, [], lambda _: _MARK + ir.encode())


def held_ir(module: tvm.runtime.Module) -> str:
    imports = packed_imports(module)
    if imports.count(_MARK) != 1:
        raise BuildError(
            f"The build made {imports.count(_MARK)} ROCm modules, and a library needs exactly one. "
            "Compile every function with the backend's own target."
        )
    start = imports.index(_MARK)
    return imports[start : start + struct.unpack_from("<Q", imports, start - 8)[0]].decode()


def export_with_code_object(module: tvm.runtime.Module, code_object: bytes, path: Path, machine: str) -> None:
    ir = Code(b"hsaco", held_ir(module).encode())
    export_with_code(module, b"hip", ir, Code(b"hsaco", code_object), path, machine)
