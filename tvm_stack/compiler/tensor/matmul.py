"""Matmuls and table lookups as our ops."""

import numpy as np
from tvm import relax

from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.ir.calls import OpCall, dtype_of, shape_of
from tvm_stack.ir.sizes import is_one, is_static, product
from tvm_stack.ir.tensor_graph import Array, TensorGraph, constant
from tvm_stack.ops import BatchMatmul, Embed, Linear, Matrix


def linear(graph: TensorGraph, constants: Constants, x: relax.Expr, matrix: Array) -> relax.Expr:
    """x @ matrix.T, over the last axis."""
    weight, rows = constants.weight(matrix), graph.rows(x)
    call = OpCall(Linear(Matrix(len(matrix), matrix.shape[1], weight.format)), weight)
    out = graph.call(call, [rows], [shape_of(rows)[0], len(matrix)])
    return graph.reshape(out, [*shape_of(x)[:-1], len(matrix)])


def matmul(constants: Constants, graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    args = graph.match(var, "matmul")
    if not args or any(dtype_of(x) != "float32" for x in (var, *args)):
        return None
    if any(isinstance(size, int) and size == 0 for x in args for size in shape_of(x)):
        return None
    a, b = args
    a = graph.with_rank(a, max(a.ty.ndim, 2))
    b = graph.reshape(b, [*shape_of(b), 1]) if b.ty.ndim == 1 else b
    if graph.is_constant(b) and all(map(is_one, shape_of(b)[:-2])):
        out = linear(graph, constants, a, graph.array(b).reshape(shape_of(b)[-2:]).T)
    elif graph.is_constant(a) and all(map(is_one, shape_of(a)[:-2])):
        matrix = graph.array(a).reshape(shape_of(a)[-2:])
        out = graph.swap_last(linear(graph, constants, graph.swap_last(b), matrix))
    else:
        out = _batched(graph, a, b)
    return graph.reshape(out, shape_of(var))


def _batched(graph: TensorGraph, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    if b.ty.ndim == 2:
        a = graph.rows(a)
    rank = max(a.ty.ndim, b.ty.ndim)
    transposed = (graph.order_of(b) or [0])[-1:] == [b.ty.ndim - 2] and graph.name(b) == "permute_dims"
    (rows, depth), columns = shape_of(a)[-2:], shape_of(b)[-1]
    a, b = graph.with_rank(a, rank), graph.with_rank(graph.swap_last(b) if transposed else b, rank)
    batch = [y if is_one(x) else x for x, y in zip(shape_of(a)[:-2], shape_of(b)[:-2], strict=True)]
    inputs = [
        graph.reshape(graph.broadcast(x, [*batch, *shape_of(x)[-2:]]), [product(batch), *shape_of(x)[-2:]])
        for x in (a, b)
    ]
    op = BatchMatmul(depth if is_static(depth) else 0, columns if is_static(columns) else 0, transposed)
    return graph.call(OpCall(op), inputs, [product(batch), rows, columns])


def lookup(constants: Constants, graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    args = graph.match(var, "take")
    if not args or not graph.is_constant(args[0]) or dtype_of(var) != "float32":
        return None
    (table, indices), attrs = args, graph.attrs(var)
    if table.ty.ndim != 2 or attrs.axis not in (0, -2) or not isinstance(indices.ty, relax.TensorType):
        return None
    rows, columns = shape_of(table)
    if not is_static(rows, columns) or attrs.mode not in ("fast", "clip", "nan"):
        return None
    # Before they are narrowed. Past either end, the op gives NaN.
    bounds = (0, rows - 1) if attrs.mode == "clip" else (-1, rows)
    low, high = (constant(np.int64(bound)) for bound in bounds)
    wide = graph.emit(relax.op.maximum(graph.cast(indices, "int64"), low))
    narrow = graph.cast(graph.emit(relax.op.minimum(wide, high)), "int32")
    count, weight = product(shape_of(indices)), constants.weight(graph.array(table))
    call = OpCall(Embed(Matrix(rows, columns, weight.format)), weight)
    return graph.reshape(graph.call(call, [graph.reshape(narrow, [count])], [count, columns]), shape_of(var))
