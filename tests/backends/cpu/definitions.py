"""The VNNI variants' kernels on a processor without VNNI, which qemu does not emulate either.

Their TIR is as shipped, with its vector widths, layouts and tiles. `vpdpbusd` is replaced by its
definition and a wide `vpshufb` or `vpmaddwd` by two narrow ones, `amx.c` stands for AMX, and LLVM compiles
the result for this machine. That checks the arithmetic, and not the shipped machine code.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import tvm
import tvm_ffi
from tvm.target import codegen

from tvm_stack.kernels.cpu.vector import bitcast, like, llvm, take


def without_vnni(function):
    def replace(call):
        if getattr(call.op, "name", "") == "tirx.call_extern" and "tvmstack_amx_" in call.args[0].value:
            load_amx()
            return tvm.tirx.call_extern(
                call.ty.dtype, call.args[0].value.replace("tvmstack", "defined"), *call.args[1:]
            )
        if getattr(call.op, "name", "") not in ("tirx.call_llvm_pure_intrin", "tirx.call_llvm_intrin"):
            return call
        name = codegen.llvm_get_intrinsic_name(int(call.args[0]))
        if name.endswith("pshuf.b.512"):
            halves = ([take(x, start, 32) for x in list(call.args)[-2:]] for start in (0, 32))
            return tvm.tirx.Shuffle(
                [llvm("llvm.x86.avx2.pshuf.b", "int8x32", *x) for x in halves], [*range(64)]
            )
        if name.endswith("pmaddw.d.512"):
            halves = ([take(x, start, 16) for x in list(call.args)[-2:]] for start in (0, 16))
            return tvm.tirx.Shuffle(
                [llvm("llvm.x86.avx2.pmadd.wd", "int32x8", *x) for x in halves], [*range(16)]
            )
        return _vpdpbusd(*list(call.args)[-3:]) if "vpdpbusd." in name else call

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, replace)))


@functools.cache
def load_amx():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("amx.c"), f"{folder}/amx.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _vpdpbusd(total, unsigned, signed):
    """Each 32-bit lane adds the products of its four unsigned bytes with its four signed bytes."""
    unsigned, signed = bitcast(unsigned, "uint32"), bitcast(signed, "uint32")
    for byte in range(4):
        left = bitcast((unsigned >> 8 * byte) & like(0xFF, unsigned), "int32")
        total = total + left * (bitcast(signed << 24 - 8 * byte, "int32") >> 24)
    return total
