"""TVM's ROCm module, which holds the kernels' LLVM IR until the export puts a code object in its place."""

import struct
from pathlib import Path

import tvm
from tvm import tirx

from tvm_stack.backends.device_export import export_with_imports, packed_imports, sized
from tvm_stack.backends.rocm.toolchain import build_with
from tvm_stack.errors import BuildError

_MARK = b"; The kernels of a tvmstack library\n"


def module_holding(ir: str, mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Module:
    """TVM records the kernels' arguments and launch parameters, for which it needs no bodies."""
    empty = tvm.IRModule({name: f.with_body(tirx.Evaluate(0)) for name, f in mod.functions.items()})
    return build_with(empty, target, [], lambda _: _MARK + ir.encode())


def held_ir(module: tvm.runtime.Module) -> str:
    imports = packed_imports(module)
    _, start, end = _locate(imports)
    return imports[start:end].decode()


def export_with_code_object(module: tvm.runtime.Module, code_object: bytes, path: Path, machine: str) -> None:
    imports = packed_imports(module)
    first, start, end = _locate(imports)
    replaced = sized(imports[first : start - 8] + sized(code_object))
    export_with_imports(module, imports[: first - 8] + replaced + imports[end:], path, machine)


def _locate(imports: bytes) -> tuple[int, int, int]:
    """Where the module starts, and where its code starts and ends.

    It is serialized as sized("hip") + sized(sized("hsaco") + functions + sized(code)).
    """
    if imports.count(_MARK) != 1:
        raise BuildError(
            f"The build made {imports.count(_MARK)} ROCm modules, and a library needs exactly one. "
            "Compile every function with the backend's own target."
        )
    start = imports.index(_MARK)
    end = start + struct.unpack_from("<Q", imports, start - 8)[0]
    first = imports.rfind(sized(b"hsaco"), 0, start)
    if first < 0 or not imports[:first].endswith(sized(b"hip") + struct.pack("<Q", end - first)):
        raise BuildError(
            f"TVM {tvm.__version__} serializes ROCm modules in a way that tvmstack does not know. "
            "Reinstall tvmstack, which pins the TVM that it needs."
        )
    return first, start, end
