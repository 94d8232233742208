"""From LLVM IR to a code object, by the LLVM within TVM.

TVM's ROCm build is the only way to that LLVM's optimizer. It links in whatever IR one callback names, and
hands its object file to another. So a build of no functions, with our IR for a library, compiles that IR.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm_ffi

from tvm_stack.backends.kernel_cache import cached
from tvm_stack.backends.rocm.linker import Linker
from tvm_stack.support.scratch import scratch_folder

_INTRINSICS = Path(__file__).with_name("intrinsics.ll")
_LIBRARIES, _LINK = "tvm_callback_rocm_bitcode_path", "tvm_callback_rocm_link"

stock_codegen = tvm.get_global_func("target.build.rocm")
_callbacks: ContextVar[dict[str, Callable[..., object]]] = ContextVar("callbacks")  # each thread has its own


@dataclass(frozen=True)
class Code:
    ir: str  # the IR after optimization
    assembly: str
    code_object: bytes


def compile_ir(ir: str, target: tvm.target.Target, linker: Linker) -> Code:
    def make() -> dict[str, bytes]:
        objects: list[bytes] = []
        with scratch_folder() as folder:
            source = Path(folder, "kernels.ll")
            source.write_text(ir)
            module = build_with(tvm.IRModule(), target, [source, _INTRINSICS], objects.append)
        texts = {form: module.inspect_source(form).encode() for form in ("llvm", "asm")}
        return {**texts, "hsaco": linker.link(objects[0])}

    parts = cached([tvm.__version__, linker.version, target.attrs["mcpu"], _INTRINSICS.read_text(), ir], make)
    return Code(parts["llvm"].decode(), parts["asm"].decode(), parts["hsaco"])


def build_with(
    mod: tvm.IRModule,
    target: tvm.target.Target,
    libraries: Sequence[Path],
    link: Callable[[bytes], bytes | None],
) -> tvm.runtime.Module:
    """`link` takes the object file, and gives what the module holds as its code."""
    token = _callbacks.set(
        {_LIBRARIES: lambda: list(map(str, libraries)), _LINK: lambda code: link(bytes(code)) or b""}
    )
    try:
        return stock_codegen(mod, target)
    finally:
        _callbacks.reset(token)


def _redirect(name: str) -> None:
    """Builds that are not ours keep TVM's callback."""
    stock = tvm.get_global_func(name)
    tvm_ffi.register_global_func(
        name, lambda *args: _callbacks.get({name: stock})[name](*args), override=True
    )


_redirect(_LIBRARIES)
_redirect(_LINK)
