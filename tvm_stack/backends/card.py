"""Lets a GPU library's host code ask the card how many multiprocessors it has."""

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.intrinsics import PREFIX

_MULTIPROCESSOR_COUNT = 7  # of TVM's DeviceAttrKind


def ask_the_card(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Follows MakePackedAPI, which finds the device from the arguments."""
    device: dict[str, Expr] = {}

    def note(statement: tirx.AttrStmt) -> None:
        device.setdefault(str(statement.attr_key), statement.value)

    def rewrite(call: tvm.ir.Call) -> Expr:
        if not call.args or getattr(call.args[0], "value", None) != PREFIX + "card_multiprocessors":
            return call
        arguments = device["device_type"], device["device_id"], _MULTIPROCESSOR_COUNT
        return tirx.max(tirx.call_packed("runtime.GetDeviceAttr", *arguments), 1)

    if function.attrs["target"].kind.name != "llvm":
        return function
    tvm_ffi.structural_walk(function.body, (tirx.AttrStmt, note))
    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, rewrite)))
