"""Cutting a table that is too large for one buffer into runs of rows, each a weight of its own.

It comes last, once formats are final, so the rest of a build sees whole tables. A large output table that a
draft head shares is cut too, so that a guess can read its first piece alone.
"""

from typing import Any

import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.weights import Weight
from tvm_stack.ir.calls import OpCall, call_op, module_calls, parse_call, shape_of
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ops import Embed, Linear, Matrix

LARGEST_BYTES = 2**30  # the buffer that every Vulkan device allows
_MOST_VALUES = 2**31 - 1  # GPU kernels index with 32 bits
_TILE_ROWS = 256  # a piece is a multiple of this, so that no layout pads it past the limit
_SHORTLISTED_ROWS = (
    100_000  # from this size on, the first quarter of a vocabulary has most of an English text
)

Pieces = dict[Weight, list[Weight]]


def table_pieces(mod: tvm.IRModule) -> Pieces:
    """The pieces of each such table. Only lookups and plain matmuls, such as a tied head, may read it."""
    calls = module_calls(mod)
    whole = {call.weight for call in calls if not _can_cut(call)}
    weights = dict.fromkeys(call.weight for call in calls if call.weight not in whole)
    shared = {call.weight for call in module_calls(mod, ["head"])}
    shared &= {call.weight for call in module_calls(mod, ["draft_head"])}
    found = {
        weight: _pieces(weight, 4 if weight in shared and weight.shape[0] >= _SHORTLISTED_ROWS else 1)
        for weight in filter(None, weights)
    }
    return {weight: pieces for weight, pieces in found.items() if len(pieces) > 1}


def cut_tables(mod: tvm.IRModule) -> tvm.IRModule:
    pieces = table_pieces(mod)

    @graph_pass("CutTables")
    def cut(graph: Graph) -> None:
        for var in graph.order:
            if (found := parse_call(graph.value(var))) and (weight := found[0].weight) in pieces:
                (call, inputs), count = found, shape_of(var)[0]
                join: Any = _look_up if isinstance(call.op, Embed) else _multiply
                graph.define(var, join(graph, call.op, pieces[weight], count, *inputs))

    return cut(mod) if pieces else mod


def _can_cut(call: OpCall) -> bool:
    op, weight = call.op, call.weight
    plain = isinstance(op, Embed) or (isinstance(op, Linear) and not op.matrix.paired)
    return plain and weight is not None and len(weight.parts) == 1


def _pieces(weight: Weight, least: int = 1) -> list[Weight]:
    """All but the last have one height, and so share their kernels."""
    (rows, columns), (part,) = weight.shape, weight.parts
    most = min(LARGEST_BYTES // Matrix(1, columns, weight.format).stored_bytes, _MOST_VALUES // columns)
    tiles = -(-rows // _TILE_ROWS)
    count = max(-(-tiles // max(most // _TILE_ROWS, 1)), least)
    height = -(-tiles // count) * _TILE_ROWS
    parts = [replace(part, start=start, rows=min(height, rows - start)) for start in range(0, rows, height)]
    return [
        replace(weight, name=f"{weight.name}[{each.start}:]", shape=(each.rows, columns), parts=(each,))
        for each in parts
    ]


def _look_up(graph: Graph, op: Embed, pieces: list[Weight], count: object, indices: relax.Expr) -> relax.Var:
    """Every piece looks up its nearest row. An index outside the whole table stays so, and gives NaN."""

    def apply(function: Any, x: relax.Expr, number: int) -> relax.Var:
        return graph.emit(function(x, relax.const(number, "int32")))

    column, found = graph.emit(relax.op.expand_dims(indices, 1)), None
    for piece in pieces:
        own, start = indices, piece.parts[0].start
        if start:
            own = apply(relax.op.subtract, apply(relax.op.maximum, own, start), start)
        if piece is not pieces[-1]:
            own = apply(relax.op.minimum, own, piece.shape[0] - 1)
        rows = graph.emit(call_op(_on(piece, op), [own], (count, op.matrix.columns)))
        found = (
            graph.emit(relax.op.where(apply(relax.op.less, column, start), found, rows)) if start else rows
        )
    return found


def _multiply(
    graph: Graph, op: Linear, pieces: list[Weight], count: object, x: relax.Expr, *extras: relax.Expr
) -> relax.Expr:
    """`extras` are the bias and the residual, whose last axis has the outputs."""
    products = []
    for piece in pieces:
        start, rows = piece.parts[0].start, piece.shape[0]
        own = [relax.op.strided_slice(each, [each.ty.ndim - 1], [start], [start + rows]) for each in extras]
        products.append(graph.emit(call_op(_on(piece, op), [x, *map(graph.emit, own)], (count, rows))))
    return relax.op.concat(products, axis=1)


def _on(piece: Weight, op: Embed | Linear) -> OpCall:
    return OpCall(replace(op, matrix=replace(op.matrix, rows=piece.shape[0])), piece)
