"""Finding the op of ours that gives a value, and stacking matmuls that share their input."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from tvm import relax, tirx

from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.ir.calls import OpCall, parse_call, shape_of
from tvm_stack.ir.sizes import equal, same_shape
from tvm_stack.ir.tensor_graph import TensorGraph, constant
from tvm_stack.ops import GroupedConv, Linear, Matrix, Norm
from tvm_stack.ops.formula import Formula


@dataclasses.dataclass(frozen=True)
class Producer:
    """One of our ops, seen through reshapes that keep its last axis."""

    op: Any
    call: OpCall
    inputs: list[relax.Expr]
    chain: list[relax.Var]  # the variables on the way; its own comes last
    columns: slice | None = None  # if only these of its results are taken

    def redone(
        self,
        graph: TensorGraph,
        var: relax.Var,
        inputs: list[relax.Expr],
        call: OpCall | None = None,
        **fields: Any,
    ) -> relax.Expr:
        """Calls the op again with those fields changed, and gives the result the shape of `var`."""
        call = replace(call or self.call, op=replace(self.op, **fields))
        return graph.reshape(graph.call(call, inputs, shape_of(self.chain[-1])), shape_of(var))


def producer(graph: TensorGraph, x: relax.Expr, user: relax.Var) -> Producer | None:
    """The op that gives `x`, if it adds no residual yet, and `x` has the shape of `user`."""
    found = any_producer(graph, x, user)
    return None if found and getattr(found.op, "residual", False) else found


def any_producer(graph: TensorGraph, x: relax.Expr, user: relax.Var) -> Producer | None:
    chain = through_reshapes(graph, x)
    parsed = parse_call(graph.value(chain[-1]))
    if not parsed or not isinstance(op := parsed[0].op, Linear | GroupedConv | Norm) or not x.ty.ndim:
        return None
    if not same_shape(shape_of(x), shape_of(user)):
        return None
    return Producer(op, *parsed, chain) if equal(shape_of(x)[-1], shape_of(chain[-1])[-1]) else None


def sliced_producer(graph: TensorGraph, x: relax.Expr, user: relax.Var) -> Producer | None:
    """Works like `producer`, where `x` is some adjacent columns of the result."""
    if not (args := graph.match(x, "strided_slice")) or not same_shape(shape_of(x), shape_of(user)):
        return None
    whole, *limits = args
    numbers = [field for limit in limits for field in limit.fields]
    if len(numbers) != 4 or not all(isinstance(number, tirx.IntImm) for number in numbers):
        return None
    axis, start, end, step = map(int, numbers)
    if axis not in (-1, x.ty.ndim - 1) or step != 1 or not 0 <= start < end:
        return None
    found = producer(graph, whole, whole)
    return found and dataclasses.replace(found, chain=[x, *found.chain], columns=slice(start, end))


def can_stack(graph: TensorGraph, first: Producer, second: Producer) -> bool:
    """Whether both are matmuls of one input, with no more in their epilogues than a constant bias."""
    for each in (first, second):
        if not isinstance(each.op, Linear) or each.op.activation:
            return False
        if not all(map(graph.is_constant, each.inputs[1:])):
            return False
    one, other = (through_reshapes(graph, each.inputs[0])[-1] for each in (first, second))
    return one.same_as(other) and first.op.matrix.columns == second.op.matrix.columns


def stacked(
    constants: Constants, graph: TensorGraph, parts: Sequence[Producer], activation: Formula | None = None
) -> relax.Var:
    """Makes one matmul that gives the parts' results side by side, or else the `activation` of two."""
    matrices, biases = [], []
    for part in parts:
        assert part.call.weight
        matrix, columns = constants.array(part.call.weight), part.columns or slice(None)
        bias = graph.array(part.inputs[1]) if part.op.bias else np.zeros(len(matrix), np.float32)
        matrices.append(matrix[columns])
        biases.append(bias[columns])
    weight, x = constants.weight(np.concatenate(matrices)), parts[0].inputs[0]
    (rows, depth), has_bias = weight.shape, any(part.op.bias for part in parts)
    op = Linear(Matrix(rows, depth, weight.format, paired=activation is not None), has_bias, activation)
    inputs = [x, constant(np.concatenate(biases))] if has_bias else [x]
    return graph.call(OpCall(op, weight), inputs, [shape_of(x)[0], op.matrix.outputs])


def through_reshapes(graph: TensorGraph, x: relax.Expr) -> list[relax.Expr]:
    """The variables from `x` back to the first that is neither a reshape nor a mere name."""
    chain = [x]
    while isinstance(value := graph.value(chain[-1]), relax.Var) or graph.name(chain[-1]) == "reshape":
        chain.append(value if isinstance(value, relax.Var) else value.args[0])
    return chain
