"""What follows a matmul, a convolution or a norm, and can be done in its kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from tvm import relax

from tvm_stack.compiler.calls import OpCall, parse_call, shape_of
from tvm_stack.compiler.elementwise import ELEMENTWISE
from tvm_stack.compiler.tensor.graph import Array, TensorGraph, constant, dtype_of
from tvm_stack.compiler.tensor.sizes import equal, is_one, same_shape
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.compiler.views import both_orders
from tvm_stack.kernels.dense_ops import GroupedConv
from tvm_stack.kernels.formula import Formula, apply
from tvm_stack.kernels.ops import Linear, Norm

_LARGEST_FORMULA = 32  # ops, counting each use
_FORMULAS: dict[str, Callable[..., Formula]] = {
    **ELEMENTWISE,
    "clip": lambda x, low, high: apply("minimum", apply("maximum", x, low), high),
    "nn.relu6": lambda x: apply("minimum", apply("maximum", x, 0.0), 6.0),
}


@dataclass(frozen=True)
class _Producer:
    """One of our ops, seen through reshapes that keep its last axis."""

    op: Any
    call: OpCall
    inputs: list[relax.Expr]
    chain: list[relax.Var]  # its own variable comes last

    def redone(
        self,
        graph: TensorGraph,
        var: relax.Var,
        inputs: list[relax.Expr],
        call: OpCall | None = None,
        **fields: Any,
    ) -> relax.Expr:
        call = replace(call or self.call, op=replace(self.op, **fields))
        return graph.reshape(graph.call(call, inputs, shape_of(self.chain[-1])), shape_of(var))


def _producer(graph: TensorGraph, x: relax.Expr, user: relax.Var) -> _Producer | None:
    """Only one whose epilogue is still open, and whose result has the shape of `user`."""
    chain = [x]
    while isinstance(value := graph.value(chain[-1]), relax.Var) or graph.name(chain[-1]) == "reshape":
        chain.append(value if isinstance(value, relax.Var) else value.args[0])
    parsed = parse_call(value)
    if not parsed or not isinstance(op := parsed[0].op, Linear | GroupedConv | Norm) or not x.ty.ndim:
        return None
    if getattr(op, "residual", False) or not same_shape(shape_of(x), shape_of(user)):
        return None
    return _Producer(op, *parsed, chain) if equal(shape_of(x)[-1], shape_of(chain[-1])[-1]) else None


def fold_affine(constants: Constants, graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    """A constant scale or shift of each channel, such as a bias or a batch norm."""
    if (name := graph.name(var)) not in ("add", "multiply"):
        return None
    for x, other in both_orders(list(graph.value(var).args)):
        if not graph.is_constant(other) or not all(map(is_one, shape_of(other)[:-1])):
            continue
        found = _producer(graph, x, var)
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
    constants: Constants, graph: TensorGraph, var: relax.Var, found: _Producer, scale: Array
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


def fuse_activations(graph: TensorGraph) -> None:
    absorbed: set[relax.Var] = set()
    for var in reversed(graph.order):  # so that the largest formula is found first
        if (
            var in absorbed
            or graph.name(var) not in (*_FORMULAS, "nn.leakyrelu")
            or dtype_of(var) != "float32"
        ):
            continue
        inner: list[relax.Var] = []
        leaves: list[_Producer] = []
        formula = _read_formula(graph, var, var, inner, leaves)
        if formula is None or len({leaf.chain[-1] for leaf in leaves}) != 1:
            continue
        passed = {*inner, *(step for leaf in leaves for step in leaf.chain)} - {var}
        if graph.only_feeds(passed, var):
            graph.define(var, leaves[0].redone(graph, var, leaves[0].inputs, activation=formula))
            absorbed |= passed


def _read_formula(
    graph: TensorGraph, x: relax.Expr, root: relax.Var, inner: list[relax.Var], leaves: list[_Producer]
) -> Formula | None:
    if (number := graph.scalar(x)) is not None:
        return Formula("constant", value=number) if np.isfinite(number) else None  # JSON has no infinity
    if (name := graph.name(x)) not in (*_FORMULAS, "nn.leakyrelu"):
        found = _producer(graph, x, root) if isinstance(x.ty, relax.TensorType) else None
        if not found or isinstance(found.op, Norm) or found.op.activation:
            return None
        leaves.append(found)
        return Formula("input")
    inner.append(x)
    args: list[Formula] = []
    for arg in graph.value(x).args:
        if len(inner) > _LARGEST_FORMULA or (part := _read_formula(graph, arg, root, inner, leaves)) is None:
            return None
        args.append(part)
    zero = any(arg.op == "constant" and not arg.value for arg in args)
    if (zero and name in ("multiply", "divide")) or (name == "nn.leakyrelu" and not graph.attrs(x).alpha):
        return None  # in a formula, TVM would fold these to 0, also for NaN and infinity
    if name == "nn.leakyrelu":
        below = apply("multiply", apply("minimum", args[0], 0.0), float(graph.attrs(x).alpha))
        return apply("add", apply("maximum", args[0], 0.0), below)
    return _FORMULAS[name](*args)


def fuse_residual(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    for x, residual in both_orders(list(graph.value(var).args) if graph.name(var) == "add" else None):
        found = _producer(graph, x, var)
        if not found or not isinstance(found.op, Linear) or not graph.only_feeds(found.chain, var):
            continue
        if same_shape(shape_of(residual), shape_of(var)) and not residual.same_as(x):
            return found.redone(graph, var, [*found.inputs, graph.rows(residual)], residual=True)
    return None
