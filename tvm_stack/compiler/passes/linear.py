"""Fusions around matmuls: Q, K and V as one; gate and up with the activation; the residual add."""

import collections
from functools import partial

import numpy as np
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.weights import Weight
from tvm_stack.compiler.passes.activations import changed, match_matmul
from tvm_stack.ir.calls import (
    OpCall,
    as_rows,
    call_op,
    dtype_of,
    shape_of,
    token_axis,
    token_shape,
    tokens_first,
)
from tvm_stack.ir.formulas import formula_roots, read_formula
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.views import View, both_orders, view_of
from tvm_stack.ops import Attention, GroupedLinear, Linear, Load
from tvm_stack.ops.formula import Formula


@graph_pass("FuseQKV")
def fuse_qkv(graph: Graph) -> None:
    def is_linear(var: relax.Var) -> bool:
        return graph.match_op(var, Linear) is not None

    for var in graph.order:
        if attention := graph.match_op(var, Attention):
            op, _, inputs = attention
            sides = relax.Tuple(inputs[op.cross :])  # a source's rows make only its K and V
            projections = [found for found in graph.ancestors(sides, stop=is_linear) if is_linear(found)]
            by_format = collections.defaultdict(list)  # a Q4_K_M file has V in a wider one than Q and K
            for projection in projections:
                if match := graph.match_op(projection, Linear):
                    by_format[match[0].matrix.format].append(projection)
            for alike in by_format.values():
                if len(alike) > 1 and (stacked := _stack(graph, alike)) is not None:
                    start = 0
                    for projection in alike:
                        end = start + shape_of(projection)[1]
                        graph.define(projection, relax.op.strided_slice(stacked, [1], [start], [end], [1]))
                        start = end


@graph_pass("FuseActivation")
def fuse_activation(graph: Graph) -> None:
    """Any elementwise formula of one matmul, of its two halves, or of two matmuls on one input.

    A GroupedLinear has two halves for each choice.
    """
    absorbed: set[relax.Var] = set()
    for var in formula_roots(graph, absorbed):
        if not tokens_first(var):
            continue
        leaves: list[View] = []
        inner: list[relax.Var] = []
        activation = read_formula(graph, var, partial(_input_index, graph, var, leaves), inner)
        passed = {*inner, *(step for leaf in leaves for step in leaf.chain)} - {var}
        if activation is None or not graph.only_feeds(passed, var):
            continue
        source = _formula_source(graph, leaves)
        if source is None or not (match := match_matmul(graph, source)):
            continue
        op, call, inputs = match
        if len(leaves) == 2 and leaves[0].indices.flat[0] > 0:
            activation = _swap_inputs(activation)
        op = changed(op, activation=activation, matrix=replace(_linear(op).matrix, paired=len(leaves) == 2))
        tokens, width = shape_of(source)
        graph.define_reshaped(var, call_op(replace(call, op=op), inputs, (tokens, width // len(leaves))))
        absorbed |= passed


@graph_pass("FuseResidual")
def fuse_residual(graph: Graph) -> None:
    for var in graph.order:
        for residual, update in both_orders(graph.match(var, "add")):
            if not all(
                tokens_first(x) and token_shape(x) == token_shape(var) for x in (residual, update, var)
            ):
                continue
            view = view_of(graph, update)
            match = graph.match_op(view.source, Linear)
            if match and not match[0].residual and view.whole and graph.only_feeds(view.chain, var):
                op, call, inputs = match
                rows = graph.emit(relax.op.reshape(as_rows(graph.emit, residual), view.source.ty.shape))
                fused = replace(call, op=replace(op, residual=True))
                graph.define_reshaped(var, call_op(fused, [*inputs, rows], shape_of(rows)))
                break


def _linear(op: Linear | GroupedLinear) -> Linear:
    return op.linear if isinstance(op, GroupedLinear) else op


def _stack(graph: Graph, linears: list[relax.Var]) -> relax.Var | None:
    """One matmul that gives all their results side by side, if they are alike and share their input."""
    matches = [match for var in linears if (match := graph.match_op(var, Linear))]
    if len(matches) < len(linears):
        return None
    op, _, (x, *_) = matches[0]
    first = view_of(graph, x)
    for other, _, inputs in matches:
        view = view_of(graph, inputs[0])
        alike = replace(other, matrix=replace(other.matrix, rows=op.matrix.rows)) == op
        if not alike or not (view.source.same_as(first.source) and view.span and view.span == first.span):
            return None
    biases = [graph.match_op(inputs[1], Load) for _, _, inputs in matches if op.bias]
    if op.activation or op.residual or not all(biases):
        return None
    weight = _stacked_weight([call for _, call, _ in matches])
    inputs = [x]
    if op.bias:
        bias = _stacked_weight([match[1] for match in biases if match])
        inputs.append(graph.emit(call_op(OpCall(Load(), bias), [], bias.shape)))
    op = replace(op, matrix=replace(op.matrix, rows=weight.shape[0]))
    return graph.emit(call_op(OpCall(op, weight), inputs, (shape_of(x)[0], weight.shape[0])))


def _stacked_weight(calls: list[OpCall]) -> Weight:
    weights = [call.weight for call in calls if call.weight]
    parts = tuple(part for weight in weights for part in weight.parts)
    shape = (sum(part.rows for part in parts), *weights[0].shape[1:])
    return Weight("+".join(weight.name for weight in weights), shape, weights[0].format, parts)


def _input_index(graph: Graph, root: relax.Var, leaves: list[View], x: relax.Expr) -> int | None:
    """Adds `x` to `leaves`, if it is a view of a matmul whose epilogue is still open."""
    if token_axis(x) is None or token_shape(x) != token_shape(root) or dtype_of(x) != "float32":
        return None
    view = view_of(graph, x)
    match = match_matmul(graph, view.source)
    if not match or _linear(match[0]).activation or _linear(match[0]).residual:
        return None
    for index, leaf in enumerate(leaves):
        if leaf.source.same_as(view.source) and np.array_equal(leaf.indices, view.indices):
            leaves[index] = View(leaf.source, leaf.indices, leaf.chain + view.chain)
            return index
    leaves.append(view)
    return len(leaves) - 1


def _formula_source(graph: Graph, leaves: list[View]) -> relax.Var | None:
    """The one matmul whose result, or whose two halves, the leaves are."""
    if len(leaves) == 1:
        return leaves[0].source if leaves[0].whole else None
    if len(leaves) != 2:
        return None
    first, second = leaves
    if not first.source.same_as(second.source):
        return _stack(graph, [first.source, second.source]) if first.whole and second.whole else None
    match, (height, width) = match_matmul(graph, first.source), token_shape(first.source)
    if not match or height > 1 or (rows := _linear(match[0]).matrix.rows) % 2:
        return None
    halves = np.arange(width).reshape(-1, 2, rows // 2).swapaxes(0, 1).reshape(2, -1)
    taken = sorted(leaf.indices.ravel().tolist() for leaf in leaves)
    return first.source if taken == halves.tolist() else None


def _swap_inputs(node: Formula) -> Formula:
    if node.op == "input":
        return replace(node, value=1 - node.value)
    return replace(node, args=tuple(_swap_inputs(arg) for arg in node.args))
