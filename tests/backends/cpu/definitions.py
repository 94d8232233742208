"""The VNNI variants' kernels on a processor without VNNI, which qemu does not emulate either.

Their TIR is as shipped, with its vector widths, layouts and tiles. Only `vpdpbusd` is replaced by its
definition, and LLVM compiles the result for this machine. That checks the arithmetic, and not the shipped
machine code.
"""

import tvm
import tvm_ffi
from tvm.target import codegen

from tvm_stack.kernels.cpu.vector import bitcast, like


def without_vnni(function):
    def replace(call):
        if getattr(call.op, "name", "") not in ("tirx.call_llvm_pure_intrin", "tirx.call_llvm_intrin"):
            return call
        if "vpdpbusd." not in codegen.llvm_get_intrinsic_name(int(call.args[0])):
            return call
        return _vpdpbusd(*list(call.args)[-3:])

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, replace)))


def _vpdpbusd(total, unsigned, signed):
    """Each 32-bit lane adds the products of its four unsigned bytes with its four signed bytes."""
    unsigned, signed = bitcast(unsigned, "uint32"), bitcast(signed, "uint32")
    for byte in range(4):
        left = bitcast((unsigned >> 8 * byte) & like(0xFF, unsigned), "int32")
        total = total + left * (bitcast(signed << 24 - 8 * byte, "int32") >> 24)
    return total
