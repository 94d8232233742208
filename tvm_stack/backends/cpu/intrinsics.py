"""TVM's last passes over host code, kept from analyzing the indices of our own kernels."""

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import OWN_KERNEL, Expr

_OPAQUE = "tvm_stack.opaque"
_IRREGULAR = (tirx.Min, tirx.Max, tirx.Select, tirx.Div, tirx.Mod)  # the analyzer learns no alignment of them


def finalize_host() -> tvm.transform.Pass:
    """LowerIntrin expands every chain of bound indices, which takes most of a matmul's compile time.

    It does so only to lower floor divisions, of which our kernels have none left.
    """
    passes = tirx.transform
    return tvm.transform.Sequential(
        [passes.LowerTVMBuiltin(), passes.Apply(_hide), passes.LowerIntrin(), passes.Apply(_reveal)]
    )


def _hide(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def wrap(bind: tirx.Bind) -> tirx.Stmt:
        kind = bind.value.ty
        if not isinstance(kind, tvm.ir.PrimType) or str(kind.dtype) != "int64":
            return bind
        return tirx.Bind(bind.var, tirx.call_extern("int64", _OPAQUE, bind.value))

    if OWN_KERNEL not in function.attrs:
        return function
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Bind, wrap)))


def _reveal(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def unwrap(bind: tirx.Bind) -> tirx.Stmt:
        call = bind.value
        external = isinstance(call, tvm.ir.Call) and getattr(call.op, "name", "") == "tirx.call_extern"
        return _bound(bind.var, call.args[1]) if external and call.args[0].value == _OPAQUE else bind

    if OWN_KERNEL not in function.attrs:
        return function
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Bind, unwrap)))


def _bound(variable: tirx.Var, value: Expr) -> tirx.Stmt:
    """The code generator expands those chains too, for up to 90% of its time, but it stops at a load.

    LLVM removes the detour through memory, so the machine code is the same.
    """
    if not isinstance(value, _IRREGULAR):
        return tirx.Bind(variable, value)
    slot = tirx.decl_buffer([1], "int64", "slot", layout=None)
    stored = tirx.BufferLoad(slot, [0])
    return tirx.SeqStmt(
        [tirx.AllocBuffer(slot), tirx.BufferStore(slot, value, [0]), tirx.Bind(variable, stored)]
    )
