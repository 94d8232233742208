"""What follows a matmul, a convolution or a norm, and can be done in its kernel."""

from functools import partial

import numpy as np
from msgspec.structs import replace
from tvm import relax

from tvm_stack.compiler.tensor.producers import Producer, can_stack, producer, sliced_producer, stacked
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.ir.calls import shape_of
from tvm_stack.ir.formulas import formula_roots, read_formula
from tvm_stack.ir.sizes import is_one, same_shape
from tvm_stack.ir.tensor_graph import Array, TensorGraph, constant
from tvm_stack.ir.views import both_orders
from tvm_stack.ops import Linear, Norm


def fold_affine(constants: Constants, graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    """Folds a constant scale or shift of each channel, such as a batch norm, into the op before it."""
    if (name := graph.name(var)) not in ("add", "multiply"):
        return None
    for x, other in both_orders(list(graph.value(var).args)):
        if not graph.is_constant(other) or not all(map(is_one, shape_of(other)[:-1])):
            continue
        found = producer(graph, x, var)
        if not found or getattr(found.op, "activation", None) or not graph.only_feeds(found.chain, var):
            continue
        values = np.broadcast_to(graph.array(other).ravel(), shape_of(var)[-1:])
        if all(map(graph.is_constant, found.inputs[1:])) and np.isfinite(values).all():
            if name == "multiply":
                return _scaled(constants, graph, var, found, values)
            inputs = found.inputs[: len(found.inputs) - found.op.bias]
            bias = values + graph.array(found.inputs[-1]) if found.op.bias else values
            return found.redone(graph, var, [*inputs, constant(bias)], bias=True)
    return None


def _scaled(
    constants: Constants, graph: TensorGraph, var: relax.Var, found: Producer, scale: Array
) -> relax.Expr:
    x, *rest = found.inputs  # each of the rest has the channels as its last axis
    rest = [constant(graph.array(part) * scale) for part in rest]
    if isinstance(found.op, Norm) and not found.op.weight:
        return found.redone(graph, var, [x, constant(scale), *rest], weight=True)
    call = found.call
    if call.weight:
        matrix = constants.array(call.weight) * scale[:, None]
        call = replace(call, weight=constants.weight(matrix))
    return found.redone(graph, var, [x, *rest], call)


def fuse_activations(constants: Constants, graph: TensorGraph) -> None:
    """Fuses any elementwise formula of one op, of two parts of a matmul, or of two matmuls on one input."""
    absorbed: set[relax.Var] = set()
    for var in formula_roots(graph, absorbed):
        leaves: list[Producer] = []
        inner: list[relax.Var] = []
        formula = read_formula(graph, var, partial(_input_index, graph, var, leaves), inner)
        passed = {*inner, *(step for leaf in leaves for step in leaf.chain)} - {var}
        if formula is None or not graph.only_feeds(passed, var):
            continue
        if len(leaves) == 1 and leaves[0].columns is None:
            graph.define(var, leaves[0].redone(graph, var, leaves[0].inputs, activation=formula))
            absorbed |= passed
        elif len(leaves) == 2 and can_stack(graph, *leaves):
            graph.define(var, graph.reshape(stacked(constants, graph, leaves, formula), shape_of(var)))
            absorbed |= passed


def _input_index(graph: TensorGraph, root: relax.Var, leaves: list[Producer], x: relax.Expr) -> int | None:
    """Adds what gives `x` to `leaves`, if it is a matmul or convolution whose epilogue is still open."""
    found = producer(graph, x, root) or sliced_producer(graph, x, root)
    if not found or isinstance(found.op, Norm) or found.op.activation:
        return None
    for index, leaf in enumerate(leaves):
        if leaf.chain[-1].same_as(found.chain[-1]) and leaf.columns == found.columns:
            leaf.chain[:0] = found.chain
            return index
    leaves.append(found)
    return len(leaves) - 1


def fuse_residual(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    for x, residual in both_orders(list(graph.value(var).args) if graph.name(var) == "add" else None):
        found = producer(graph, x, var)
        if not found or not isinstance(found.op, Linear) or not graph.only_feeds(found.chain, var):
            continue
        if same_shape(shape_of(residual), shape_of(var)) and not residual.same_as(x):
            return found.redone(graph, var, [*found.inputs, graph.rows(residual)], residual=True)
    return None
