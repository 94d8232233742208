"""From lowered TIR to the LLVM IR of AMDGPU kernels, not yet optimized."""

import math
import re

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.backends.rocm.chips import Chip, llvm_target
from tvm_stack.errors import BuildError
from tvm_stack.kernels.gpu.intrinsics import PREFIX

_KERNEL = re.compile(
    r"^(define [^\n]*?amdgpu_kernel [^\n]*?@([\w.$]+)\([^\n]*\))[^\n)]*\{$(.*?)^\}", re.M | re.S
)
_ADDRESS = re.compile(r'!"0x[0-9a-f]+')
_COUNTED_ALLOCA = re.compile(r"= alloca (.+), i32 (\d+),")
_VECTOR_ACCESS = re.compile(r"((?:load|store) <(\d+) x (half|float|i8|i16|i32)>[^\n]*?, align )\d+")
_BYTES = {"i8": 1, "half": 2, "i16": 2, "float": 4, "i32": 4}
_WIDEST_ACCESS = 16
# LLVM would end the process on these, or leave a call to a maths library.
_LIBRARY_CALL = re.compile(
    r"@(llvm\.(?:(?:exp|exp2|exp10|log|log2|log10|pow|sin|cos)\.(?:v\d+)?f64|a?(?:tanh?|tan2|sinh|cosh)\.\w+"
    rf"|(?:asin|acos)\.\w+)|(?!llvm\.|{PREFIX})[\w.]+)\("
)

# TVM's own ROCm build gives its IR only once it has compiled it. Its build for LLVM targets gives it at
# once, and looks for a generator by the name of the architecture.
tvm_ffi.register_global_func(
    "tvm.codegen.llvm.target_amdgcn", tvm.get_global_func("tvm.codegen.llvm.target_rocm"), override=True
)


def kernels_ir(mod: tvm.IRModule, chip: Chip) -> str:
    module = tvm.get_global_func("target.build.llvm")(mod, llvm_target(chip.name, **{"opt-level": 0}))
    threads = {str(f.attrs["global_symbol"]): _threads(f) for f in mod.functions.values()}

    def finish(kernel: re.Match[str]) -> str:
        head, name, body = kernel.groups()
        # With no "target-features", xnack and sramecc are "any", and the code loads under every setting.
        attributes = {
            "amdgpu-flat-work-group-size": f"{threads[name]},{threads[name]}",
            "target-cpu": chip.name,
            "uniform-work-group-size": "true",
            "no-nans-fp-math": "false",  # TVM sets it for the whole target
        }
        # LLVM splits an array into scalars. A count of elements it would make one unwieldy vector.
        body = _COUNTED_ALLOCA.sub(r"= alloca [\2 x \1],", body)
        listed = " ".join(f'"{key}"="{value}"' for key, value in attributes.items())
        return f"{head} convergent nounwind {listed} {{{_VECTOR_ACCESS.sub(_align, body)}}}"

    text, found = _KERNEL.subn(finish, module.inspect_source("ll"))
    if found != len(threads):
        raise BuildError(
            f"TVM {tvm.__version__} writes LLVM IR in a way that tvmstack does not know. "
            "Reinstall tvmstack, which pins the TVM that it needs."
        )
    for name, suffix in chip.variants.items():
        text = text.replace(f"@{PREFIX}{name}(", f"@{PREFIX}{name}.{suffix}(")
    # TVM names its types for alias analysis by their addresses, which would differ in every build.
    numbers: dict[str, int] = {}
    return _ADDRESS.sub(lambda address: f'!"{numbers.setdefault(address[0], len(numbers))}', text)


def refuse_library_calls(ir: str, chip: Chip) -> None:
    for _, name, body in _KERNEL.findall(ir):
        if call := _LIBRARY_CALL.search(body):
            raise BuildError(
                f"The op {name} calls {call[1]}, which {chip.name} has no instruction for, and tvmstack "
                "links no maths library for ROCm. Build this model with `--target cpu`."
            )


def _align(access: re.Match[str]) -> str:
    """Every vector is aligned, as CUDA demands too. Where TVM cannot prove that, LLVM would split it."""
    if "addrspace(1)" not in access[1] and "addrspace(3)" not in access[1]:
        return access[0]
    return access[1] + str(math.gcd(int(access[2]) * _BYTES[access[3]], _WIDEST_ACCESS))


def _threads(function: tirx.PrimFunc) -> int:
    extents: dict[str, int] = {}

    def visit(statement: tirx.AttrStmt) -> None:
        if statement.attr_key == "thread_extent" and statement.node.thread_tag.startswith("threadIdx"):
            extents[statement.node.thread_tag] = int(statement.value)

    tvm_ffi.structural_walk(function.body, (tirx.AttrStmt, visit))
    return math.prod(extents.values())
