"""TVM's last passes over host code, kept from analyzing the indices of our own kernels."""

import tvm
from tvm import tirx

from tvm_stack.kernels.builder import OWN_KERNEL, Expr
from tvm_stack.kernels.unanalyzed import hidden, revealed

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
    own = OWN_KERNEL in function.attrs
    return hidden(function, lambda value: str(value.ty.dtype) == "int64") if own else function


def _reveal(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return revealed(function, _bound) if OWN_KERNEL in function.attrs else function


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
