"""On a GPU a small kernel costs little but its launch, so small ops join the large ones beside them.

One op is one host function. Its schedule then decides, by the token count, how many launches that takes.
"""

import math
from typing import Any

import tvm_ffi
from msgspec.structs import replace
from tvm import relax

from tvm_stack.ir.calls import (
    OpCall,
    call_op,
    call_op_as,
    dtype_of,
    shape_of,
    token_axis,
    token_shape,
    tokens_first,
)
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.views import View, both_orders, view_of
from tvm_stack.ops import Attention, Linear, Norm, WriteSource


@graph_pass("ShareAngles")
def share_angles(graph: Graph) -> None:
    """What follows from the positions alone is worked out once, though each layer may spell it again."""
    if len(graph.params) < 2:
        return
    first: dict[tvm_ffi.StructuralKey, relax.Var] = {}
    twins: dict[relax.Var, relax.Var] = {}
    places = [graph.params[1], *(param for param in graph.params if param.name == "rotary")]
    positional = set[relax.Var]().union(*map(graph.dependents, places)) - graph.dependents(graph.params[0])
    for var in graph.order:
        if any(x in twins for x in graph.operands(var)):
            rule = relax.DataflowVar, lambda x: twins.get(x, x)
            graph.define(var, tvm_ffi.structural_map(graph.value(var), rule))
        if var in positional:
            twins[var] = first.setdefault(tvm_ffi.StructuralKey(graph.value(var)), var)


@graph_pass("FuseNormOffset")
def fuse_norm_offset(graph: Graph) -> None:
    """Gemma adds one to each norm's weight, in every step."""
    for var in graph.order:
        if (match := graph.match_op(var, Norm)) and match[0].weight:
            op, call, (x, weight, *bias) = match
            stored, offset = split_offset(graph, weight)
            if offset:
                fused = replace(call, op=replace(op, offset=offset))
                graph.define(var, call_op(fused, [x, stored, *bias], shape_of(var), dtype_of(var)))


def split_offset(graph: Graph, weight: relax.Expr) -> tuple[relax.Expr, float]:
    """A vector, and the number that is added to it to make the weight."""
    for stored, constant in both_orders(graph.match(weight, "add")):
        if (value := graph.scalar(constant)) is not None and shape_of(stored) == shape_of(weight):
            return stored, value
    return weight, 0.0


@graph_pass("FuseSandwich")
def fuse_sandwich(graph: Graph) -> None:
    """A branch's norm, its add to the residual stream, any factor on that, and the next branch's norm."""
    for var in graph.order:
        if not (match := graph.match_op(var, Norm)) or not (view := _whole_rows(graph, match[2][0])):
            continue
        (op, _, (rows, *affine)), (total, scale) = match, _unscaled(graph, view.source)
        for update, residual in both_orders(graph.match(total, "add")):
            if not all(tokens_first(x) and token_shape(x) == token_shape(total) for x in (update, residual)):
                continue
            branch = view_of(graph, update)
            found = graph.match_op(branch.source, Norm)
            if not found or not branch.whole or not graph.only_feeds(branch.chain, total):
                continue
            inner, _, (x, *weight) = found
            plain = Norm(op.width, inner.epsilon, weight=inner.weight, offset=inner.offset)
            if inner != plain or residual in branch.chain:
                continue
            inputs = [x, *affine, *weight, graph.emit(relax.op.reshape(residual, rows.ty.shape)), *scale]
            call = OpCall(replace(op, inner=inner, scaled=bool(scale)))
            stream, out = _outputs(graph, call, inputs, [rows.ty, var.ty])
            graph.define_reshaped(view.source, stream)
            graph.define(var, out)
            break


def _unscaled(graph: Graph, var: relax.Expr) -> tuple[relax.Expr, list[relax.Expr]]:
    """What it is a multiple of, and that one number as a vector. Layers with other numbers share a kernel."""
    for x, factor in both_orders(graph.match(var, "multiply")):
        if math.prod(token_shape(factor)) == 1 and token_axis(factor) is None and graph.only_feeds([x], var):
            if graph.is_constant(factor):
                return x, [relax.const(graph.array(factor).reshape(1))]
            return x, [graph.emit(relax.op.reshape(factor, (1,)))]
    return var, []


@graph_pass("AttachNorms")
def attach_norms(graph: Graph) -> None:
    """The norm of a matmul's whole output becomes part of that op."""
    items: dict[relax.Var, list[relax.Var]] = {}  # the users of each tuple
    for var in graph.order:
        if isinstance(value := graph.value(var), relax.TupleGetItem):
            items.setdefault(value.tuple_value, []).append(var)
    for var in graph.order:
        match = graph.match_op(var, Norm)
        if not match or match[0].quantize or not (view := _whole_rows(graph, match[2][0])):
            continue
        norm, _, (_, *others) = match
        if not (found := graph.match_op(view.source, Linear)) or found[0].matrix.outputs != norm.width:
            continue
        if norm.inner and not graph.only_feeds(view.chain, var):  # its residual could depend on the matmul
            continue
        op, call, inputs = found
        types = [*(var.ty.fields if norm.inner else [var.ty]), view.source.ty]
        *sides, out = _outputs(graph, replace(call, op=replace(op, norm=norm)), [*inputs, *others], types)
        graph.define(view.source, out)
        for user in items[var] if norm.inner else [var]:
            graph.define(user, sides[graph.value(user).index if norm.inner else 0])


@graph_pass("AttachPageWrites")
def attach_page_writes(graph: Graph) -> None:
    for var in graph.order:
        if (match := graph.match_op(var, Attention)) and writes_own_pages(match[0]):
            op, call, inputs = match
            fused = replace(call, op=replace(op, writes=True))
            graph.define(var, call_op(fused, inputs, shape_of(var), dtype_of(var)))


def writes_own_pages(op: Attention) -> bool:
    """False for both halves of a cross-attention."""
    return not (op.cross or isinstance(op, WriteSource))


def _whole_rows(graph: Graph, rows: relax.Expr) -> View | None:
    """The view, if `rows` has one row for each token, with all its source's elements in order."""
    view = view_of(graph, rows)
    return view if token_shape(rows)[0] == 1 and view.whole and tokens_first(view.source) else None


def _outputs(graph: Graph, call: OpCall, inputs: list[relax.Expr], types: list[Any]) -> list[relax.Expr]:
    """Calls an op with side outputs. Its value is a tuple of those and `out`."""
    made = graph.emit(call_op_as(call, inputs, relax.TupleType(types)))
    return [relax.TupleGetItem(made, index) for index in range(len(types))]
