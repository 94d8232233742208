"""How an op gives only some of each token's elements, and what it then needs of its operands.

Elements are numbered as in `views.py`. An op without a rule here is computed whole on every rank.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.weights import Weight
from tvm_stack.compiler.parallel.cuts import Cut
from tvm_stack.compiler.parallel.plan import POINTWISE, column_order, is_row_norm, linear_of
from tvm_stack.compiler.passes.activations import changed, match_matmul
from tvm_stack.compiler.passes.rope import locate_heads
from tvm_stack.ir.calls import OpCall, call_op, operator_name, shape_of, token_axis, token_shape
from tvm_stack.ir.graph import Graph
from tvm_stack.ir.head_linear import every_head, match_head_linear
from tvm_stack.ir.views import Indices
from tvm_stack.ops import Attention, GroupedLinear, Heads, Load, Norm


class Rank(Protocol):
    """A rank's graph, as far as it is built. Arguments are of the original graph, and results of this one."""

    tokens: Any

    def emit(self, value: relax.Expr) -> relax.Var: ...

    def whole(self, value: relax.Expr) -> relax.Expr: ...

    def locate(self, var: relax.Var, indices: Indices) -> tuple[relax.Var, Indices]:
        """A matrix [tokens, some elements], and the columns of it that are those elements."""

    def gather(self, var: relax.Var, indices: Indices) -> relax.Var:
        """[tokens, those elements]"""

    def weight(self, cut: Cut) -> Weight: ...

    def layer(self, index: int) -> int: ...


@dataclass(frozen=True)
class Recipe:
    gives: Indices  # the elements that are the columns of its result; perhaps more than were asked for
    parts: list[tuple[relax.Var, Indices]]  # what it needs of operands
    wholes: list[relax.Expr]
    build: Callable[[Rank], relax.Var]


def size_of(var: relax.Expr) -> int:
    return math.prod(token_shape(var))


def recipe_for(graph: Graph, var: relax.Var, wanted: Indices) -> Recipe | None:
    """`wanted` is rising."""
    name = operator_name(graph.value(var))
    if by_heads := match_head_linear(graph, var):
        return _heads_of_matmul(wanted, *by_heads)
    if match := match_matmul(graph, var):
        return _rows_of_matmul(graph, wanted, *match)
    if match := graph.match_op(var, Attention):
        return _heads(wanted, *match)
    if is_row_norm(graph, var) and (match := graph.match_op(var, Norm)):
        return _rows_of_norm(wanted, *match)
    if (order := column_order(graph, var)) is not None:
        part = graph.value(var).args[0], order[wanted]
        return Recipe(wanted, [part], [], lambda rank: rank.gather(*part))
    if name in ("concat", "stack"):
        return _concat(graph.value(var), var, wanted)
    return _pointwise(graph.value(var), var, wanted) if name in POINTWISE else None


def columns_of_matmul(graph: Graph, var: relax.Var, columns: range, first: bool) -> Recipe:
    """Makes one rank's term of the whole result. Only the `first` rank adds the bias."""
    match = match_matmul(graph, var)
    assert match
    op, call, (x, *extras) = match
    linear, grouped = linear_of(op), isinstance(op, GroupedLinear)
    indices = _runs(np.arange(op.inputs if grouped else 1), linear.matrix.columns, np.array(columns))

    def build(rank: Rank) -> relax.Var:
        inputs = [rank.gather(x, indices), *map(rank.whole, extras[:grouped])]
        if linear.bias:
            inputs.append(_load(rank, Cut(_loaded(graph, extras[grouped]), zeros=not first)))
        part = changed(op, matrix=replace(linear.matrix, columns=len(columns)))
        assert call.weight
        weight = rank.weight(Cut(call.weight, columns=columns))
        return rank.emit(call_op(OpCall(part, weight), inputs, shape_of(var)))

    return Recipe(np.arange(size_of(var)), [(x, indices)], extras[:grouped], build)


def _rows_of_matmul(
    graph: Graph, wanted: Indices, op: Any, call: OpCall, inputs: list[relax.Expr]
) -> Recipe | None:
    linear, grouped = linear_of(op), isinstance(op, GroupedLinear)
    matrix, kept = linear.matrix, inputs[: 1 + grouped]
    if linear.residual or (linear.bias and not graph.match_op(inputs[-1], Load)):
        return None
    outputs = np.unique(wanted % matrix.outputs)
    own = _runs(np.arange(1 + matrix.paired), matrix.outputs, outputs)
    rows = tuple(_runs(np.arange(op.experts if grouped else 1), matrix.rows, own).tolist())
    gives = _runs(np.arange(op.k if grouped else 1), matrix.outputs, outputs)

    def build(rank: Rank) -> relax.Var:
        assert call.weight
        args = list(map(rank.whole, kept))
        if linear.bias:
            args.append(_load(rank, Cut(_loaded(graph, inputs[-1]), rows)))
        part = OpCall(changed(op, matrix=replace(matrix, rows=len(own))), rank.weight(Cut(call.weight, rows)))
        return rank.emit(call_op(part, args, (rank.tokens, len(gives))))

    return Recipe(gives, [], kept, build)


def _heads_of_matmul(wanted: Indices, op: GroupedLinear, call: OpCall, inputs: list[relax.Expr]) -> Recipe:
    matrix = op.linear.matrix
    heads = np.unique(wanted // matrix.outputs)
    gives, rows, columns = (
        _runs(heads, size, np.arange(size)) for size in (matrix.outputs, matrix.rows, matrix.columns)
    )

    def build(rank: Rank) -> relax.Var:
        assert call.weight
        weight = rank.weight(Cut(call.weight, tuple(rows.tolist())))
        args = [rank.gather(inputs[0], columns), rank.emit(every_head(len(heads), rank.tokens))]
        part = OpCall(replace(op, experts=len(heads), k=len(heads)), weight)
        return rank.emit(call_op(part, args, (rank.tokens, len(gives))))

    return Recipe(gives, [(inputs[0], columns)], [], build)


def _heads(wanted: Indices, op: Attention, call: OpCall, inputs: list[relax.Expr]) -> Recipe:
    group, elements = op.q.count // op.k.count, np.arange(op.head_dim)
    heads = np.unique(wanted // op.value_dim)
    if len(kv_heads := np.unique(heads // group)) > 1:  # each KV head must have as many queries
        heads = _runs(kv_heads, group, np.arange(group))
    parts = [
        (x, where.offset + _runs(own, where.stride, elements))
        for x, where, own in zip(inputs, op.layouts.values(), (heads, kv_heads, kv_heads), strict=False)
    ]

    def place(rank: Rank, x: relax.Var, indices: Indices) -> tuple[relax.Var, Heads]:
        source, columns = rank.locate(x, indices)
        if found := locate_heads(source, columns.reshape(-1, op.head_dim)):
            return source, found
        return rank.gather(x, indices), Heads(len(indices) // op.head_dim, len(indices), 0, op.head_dim)

    def build(rank: Rank) -> relax.Var:
        sources, (q, k, *v) = zip(*(place(rank, *part) for part in parts), strict=True)
        sinks = call.weight and rank.weight(Cut(call.weight, tuple(heads.tolist())))
        slopes = tuple(op.slopes[head] for head in heads if op.slopes)
        part = OpCall(
            replace(op, q=q, k=k, v=v[0] if v else None, slopes=slopes), sinks, rank.layer(call.layer)
        )
        args = [*sources, *map(rank.whole, inputs[len(parts) :])]
        return rank.emit(call_op(part, args, (rank.tokens, len(heads) * op.value_dim)))

    return Recipe(_runs(heads, op.value_dim, np.arange(op.value_dim)), parts, inputs[len(parts) :], build)


def _rows_of_norm(wanted: Indices, op: Norm, call: OpCall, inputs: list[relax.Expr]) -> Recipe:
    gives = _runs(np.unique(wanted // op.width), op.width, np.arange(op.width))

    def build(rank: Rank) -> relax.Var:
        rows = rank.emit(relax.op.reshape(rank.gather(inputs[0], gives), (-1, op.width)))
        result = rank.emit(call_op(call, [rows, *map(rank.whole, inputs[1:])], shape_of(rows)))
        return rank.emit(relax.op.reshape(result, (rank.tokens, len(gives))))

    return Recipe(gives, [(inputs[0], gives)], inputs[1:], build)


def _pointwise(value: relax.Call, var: relax.Var, wanted: Indices) -> Recipe:
    def indices(x: relax.Expr) -> Indices:
        numbered = np.arange(size_of(x)).reshape(token_shape(x))
        return np.broadcast_to(numbered, token_shape(var)).ravel()[wanted if numbered.size > 1 else [0]]

    def varies(x: relax.Expr) -> bool:
        return isinstance(getattr(x, "ty", None), relax.TensorType) and token_axis(x) is not None

    def operand(rank: Rank, x: relax.Expr) -> relax.Expr:
        if varies(x):
            return rank.gather(x, indices(x))
        if not isinstance(getattr(x, "ty", None), relax.TensorType) or not x.ty.ndim:
            return rank.whole(x)
        flat = rank.emit(relax.op.reshape(rank.whole(x), (size_of(x),)))
        return rank.emit(relax.op.take(flat, relax.const(indices(x), "int32"), axis=0, mode="clip"))

    def build(rank: Rank) -> relax.Var:
        return rank.emit(relax.Call(value.op, [operand(rank, x) for x in value.args], value.attrs))

    parts = [(x, indices(x)) for x in value.args if varies(x)]
    return Recipe(wanted, parts, [x for x in value.args if not varies(x)], build)


def _concat(value: relax.Call, var: relax.Var, wanted: Indices) -> Recipe | None:
    axis = int(value.attrs.axis or 0) % var.ty.ndim
    if not isinstance(value.args[0], relax.Tuple) or axis == token_axis(var):
        return None
    fields = list(value.args[0].fields)
    stacked = operator_name(value) == "stack"
    ends = np.cumsum([1 if stacked else token_shape(x)[axis] for x in fields])
    places = np.split(np.arange(size_of(var)).reshape(token_shape(var)), ends[:-1], axis)
    taken = [(x, own.ravel(), np.isin(own.ravel(), wanted)) for x, own in zip(fields, places, strict=True)]
    parts = [(x, np.flatnonzero(mask)) for x, _, mask in taken if mask.any()]

    def build(rank: Rank) -> relax.Var:
        return rank.emit(relax.op.concat([rank.gather(*part) for part in parts], axis=1))

    return Recipe(np.concatenate([own[mask] for _, own, mask in taken]), parts, [], build)


def _runs(blocks: Indices, stride: int, within: Indices) -> Indices:
    return (blocks[:, None] * stride + within).ravel()


def _loaded(graph: Graph, var: relax.Expr) -> Weight:
    match = graph.match_op(var, Load)
    assert match and match[1].weight
    return match[1].weight


def _load(rank: Rank, cut: Cut) -> relax.Var:
    weight = rank.weight(cut)
    return rank.emit(call_op(OpCall(Load(), weight), [], weight.shape))
