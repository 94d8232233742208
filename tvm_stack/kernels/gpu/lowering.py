"""The passes for our own kernels, which are final as written.

TVM's stock pipeline would add barriers, narrow the 64-bit offsets, and take far longer.
"""

import tvm
import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.intrinsics import PREFIX
from tvm_stack.kernels.unanalyzed import unanalyzed


def flatten() -> tvm.transform.Pass:
    """Makes every array one-dimensional."""
    passes = tirx.transform
    return tvm.transform.Sequential(
        [passes.Apply(_truncate_divisions), unanalyzed(passes.FlattenBuffer()), passes.Apply(_join_ramps)]
    )


def lower() -> tvm.transform.Pass:
    """Splits host code from device code."""
    passes = tirx.transform
    split = [passes.SplitHostDevice(), passes.Apply(_unrestrict_exchanges)]
    return tvm.transform.Sequential([flatten(), *split, passes.MakePackedAPI()])


def _unrestrict_exchanges(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Where threads read what others stored to global memory, a restricted load could pass their barrier."""
    names: list[tvm.ir.StringImm] = []
    tvm_ffi.structural_walk(function.body, (tvm.ir.StringImm, names.append))
    exchanges = any(name.value == PREFIX + "acquire_stores" for name in names)
    return function.without_attr("tirx.noalias") if exchanges else function


def _truncate_divisions(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """No kernel divides a negative index, so none needs the code that rounds one down."""
    rules = [(tirx.FloorDiv, lambda e: tirx.Div(e.a, e.b)), (tirx.FloorMod, lambda e: tirx.Mod(e.a, e.b))]
    return function.with_body(tvm_ffi.structural_map(function.body, rules))


def _join_ramps(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Flattening leaves broadcast + ramp, and code generators make a vector access only of a bare ramp."""

    def join(total: tirx.Add) -> Expr:
        if isinstance(total.a, tirx.Broadcast) and isinstance(total.b, tirx.Ramp):
            return tirx.Ramp(total.a.value + total.b.base, total.b.stride, total.b.lanes)
        return total

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Add, join)))
