"""Giving a fused graph the wider formats and the shifted columns that `quant/mending.py` chose."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.weights import Shifts
from tvm_stack.compiler.passes.activations import changed
from tvm_stack.formats import FORMATS
from tvm_stack.ir.calls import OpCall, call_op, parse_call, shape_of
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.views import view_of
from tvm_stack.ops import Attention, Embed, GroupedLinear, Linear, Load, Norm
from tvm_stack.quant.shifts import factors

Site = str | int  # where values are rounded: a matrix by its weight's name, or KV pages by their layer


@dataclass(frozen=True)
class Mends:
    formats: Mapping[Site, str] = field(default_factory=dict)  # a format's name, or the pages' dtype
    shifts: Mapping[Site, Shifts] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.formats or self.shifts)


def apply_mends(mends: Mends) -> tvm.transform.Pass:
    @graph_pass("ApplyMends")
    def edit(graph: Graph) -> None:
        calls = {var: parsed for var in graph.order if (parsed := parse_call(graph.value(var)))}
        uses = collections.Counter(call.weight.name for call, _ in calls.values() if call.weight)
        for var, (call, inputs) in calls.items():
            op, shape = call.op, shape_of(var)
            if isinstance(op, Attention) and call.layer in mends.formats:
                call = replace(call, op=replace(op, kv_dtype=mends.formats[call.layer]))
                graph.define(var, call_op(call, inputs, shape))
            elif isinstance(op, Embed | Linear | GroupedLinear) and call.weight:
                shifts, call = mends.shifts.get(call.weight.name, ()), _mended(call, mends)
                if shifts and isinstance(op, Embed):  # the table is also the head's matrix
                    graph.define(var, _unshifted(graph.emit(call_op(call, inputs, shape)), shifts, shape[1]))
                    continue
                if shifts and not _fold_into_norm(graph, inputs[0], var, shifts, uses):
                    inputs[0] = graph.emit(_unshifted(inputs[0], shifts, op.matrix.columns))
                graph.define(var, call_op(call, inputs, shape))

    return edit


def _mended(call: OpCall, mends: Mends) -> OpCall:
    op, weight = call.op, call.weight
    assert isinstance(op, Embed | Linear | GroupedLinear) and weight
    form = FORMATS[mends.formats.get(weight.name, weight.format.name)]
    matrix = replace((op.linear if isinstance(op, GroupedLinear) else op).matrix, format=form)
    weight = replace(weight, format=form, shifts=mends.shifts.get(weight.name, ()))
    return OpCall(changed(op, matrix=matrix), weight)


def _unshifted(x: relax.Expr, shifts: Shifts, columns: int) -> relax.Expr:
    """A row of `x` has `columns` elements, or that many for each chosen expert."""
    inverses = np.tile(1 / factors(shifts, columns), shape_of(x)[1] // columns)
    return relax.op.multiply(x, relax.const(inverses, "float32"))


def _fold_into_norm(
    graph: Graph, x: relax.Expr, user: relax.Var, shifts: Shifts, uses: Mapping[str, int]
) -> bool:
    """Folds the inverse shifts into the stored weights of the norm that makes `x`, if there is one."""
    view = view_of(graph, x)
    norm = graph.match_op(view.source, Norm)
    if (
        not norm
        or not view.whole
        or not graph.only_feeds(view.chain, user)
        or graph.operands(user).count(x) > 1
    ):
        return False
    op, _, (_, *affine) = norm
    weights = [load[1].weight for var in affine if (load := graph.match_op(var, Load)) and load[1].weight]
    own = graph.only_feeds(affine, view.source) and all(uses[weight.name] == 1 for weight in weights)
    if not (op.weight and own and len(weights) == len(affine) and op.width == shape_of(x)[1]):
        return False
    for var, weight in zip(affine, weights, strict=True):
        inverse = replace(weight, shifts=tuple((column, -exponent) for column, exponent in shifts))
        graph.define(var, call_op(OpCall(Load(), inverse), [], weight.shape))
    return True
