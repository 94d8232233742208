"""Running TVM's passes without its analysis of bound indices, which expands each chain of them."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Expr

_OPAQUE = "tvm_stack.opaque"


def hidden(function: tirx.PrimFunc, hides: Callable[[Expr], bool]) -> tirx.PrimFunc:
    """Wraps each index that is bound to such a value in a call, which the analyzer cannot see into."""

    def wrap(bind: tirx.Bind) -> tirx.Stmt:
        kind = bind.value.ty
        if isinstance(kind, tvm.ir.PrimType) and str(kind.dtype) in ("int32", "int64") and hides(bind.value):
            return tirx.Bind(bind.var, tirx.call_extern(str(kind.dtype), _OPAQUE, bind.value))
        return bind

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Bind, wrap)))


def revealed(
    function: tirx.PrimFunc, bound: Callable[[tirx.Var, Expr], tirx.Stmt] = tirx.Bind
) -> tirx.PrimFunc:
    def unwrap(bind: tirx.Bind) -> tirx.Stmt:
        call = bind.value
        external = isinstance(call, tvm.ir.Call) and getattr(call.op, "name", "") == "tirx.call_extern"
        return bound(bind.var, call.args[1]) if external and call.args[0].value == _OPAQUE else bind

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Bind, unwrap)))


def unanalyzed(step: tvm.transform.Pass) -> tvm.transform.Pass:
    """Chains of minima and selects take the analyzer longer than all else in attention's compilation.

    A function with a floor division is left as it is, since what is known of signs shortens those.
    """

    def hide(function: tirx.PrimFunc) -> tirx.PrimFunc:
        floors: list[Expr] = []
        tvm_ffi.structural_walk(
            function.body, [(kind, floors.append) for kind in (tirx.FloorDiv, tirx.FloorMod)]
        )
        return (
            function
            if floors
            else hidden(function, lambda x: isinstance(x, tirx.Min | tirx.Max | tirx.Select))
        )

    return tvm.transform.Sequential([tirx.transform.Apply(hide), step, tirx.transform.Apply(revealed)])
