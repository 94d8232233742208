"""Ops that look along an axis: reductions, softmax, running totals and the largest elements."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from tvm_stack.frontend.onnx import arrays
from tvm_stack.frontend.onnx.arithmetic import (
    add,
    apply,
    cast,
    divide,
    multiply,
    reduce,
    softmax,
    subtract,
    where,
)
from tvm_stack.frontend.onnx.arrays import along, arange, axis_of, replaced, reshape
from tvm_stack.frontend.onnx.node import Node, converts
from tvm_stack.frontend.onnx.ops.elementwise import log_one_plus
from tvm_stack.frontend.onnx.sizes import at_most, product
from tvm_stack.frontend.onnx.values import Value, emit, graph, known, require_at_most, span_of

_PLAIN = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceProd": "prod",
    "ReduceMax": "max",
    "ReduceMin": "min",
}


def _log_sum_exp(x: Value, axes: Sequence[int], keep: bool) -> Value:
    largest = np.finfo(x.dtype).max
    peak = apply("maximum", apply("minimum", reduce("max", x, axes, keep=True), largest), -largest)
    total = reduce("sum", apply("exp", subtract(x, peak)), axes, keep)
    return add(apply("log", total), reshape(peak, total.shape))


@converts(*_PLAIN, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
def _reduce(node: Node) -> Value:
    x, keep = node[0], bool(node.attribute("keepdims", 1))
    nothing = node.attribute("noop_with_empty_axes", 0)
    axes = node.integers(1, "axes") or ([] if nothing else list(range(x.rank)))
    if node.op in _PLAIN:
        return reduce(_PLAIN[node.op], x, axes, keep)
    if node.op in ("ReduceL1", "ReduceSumSquare"):
        return reduce("sum", apply("abs", x) if node.op == "ReduceL1" else multiply(x, x), axes, keep)
    real = x if x.is_float else cast(x, "float64")
    if node.op == "ReduceL2":
        return cast(apply("sqrt", reduce("sum", multiply(real, real), axes, keep)), x.dtype)
    if node.op == "ReduceLogSum":
        return cast(apply("log", reduce("sum", real, axes, keep)), x.dtype)
    return cast(_log_sum_exp(real, axes, keep), x.dtype)


def _flipped(x: Value, axis: int) -> Value:
    return arrays.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _first_extreme(name: str, x: Value, axis: int) -> Value:
    """Gives the index of the first largest or smallest element, on an axis of size 1."""
    require_at_most(1, x.shape[axis])
    if x.constant is not None:
        return known(getattr(np, name)(x.constant, axis, keepdims=True))
    return emit(getattr(relax.op, name)(x.expr, axis, keepdims=True), replaced(x.shape, axis, 1))


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Value:
    x = node[0]
    axis = axis_of(node.attribute("axis", 0), x.rank)
    if node.attribute("select_last_index", 0):
        found = subtract(x.shape[axis] - 1, _first_extreme(node.op.lower(), _flipped(x, axis), axis))
    else:
        found = _first_extreme(node.op.lower(), x, axis)
    return found if node.attribute("keepdims", 1) else reshape(found, replaced(x.shape, axis))


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Value:
    x = node[0]
    axis = axis_of(node.attribute("axis", -1 if node.opset >= 13 else 1), x.rank)
    if node.opset < 13:  # over every axis from this one on
        x = reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    if node.op == "Softmax":
        result = softmax(x, axis)
    elif node.op == "Hardmax":
        places = along(arange(x.shape[axis]), axis, x.rank)
        result = cast(apply("equal", places, _first_extreme("argmax", x, axis)), x.dtype)
    else:
        shifted = subtract(x, reduce("max", x, [axis], keep=True))
        # The peak's own 1 is kept out of the sum, where it would swallow the digits of the others.
        peaks = apply("equal", shifted, 0)
        others = reduce("sum", where(peaks, 0, apply("exp", shifted)), [axis], keep=True)
        ties = subtract(reduce("sum", cast(peaks, "int32"), [axis], keep=True), 1)
        result = subtract(shifted, log_one_plus(add(others, cast(ties, x.dtype))))
    return reshape(result, node[0].shape)


@converts("LpNormalization")
def _lp_normalization(node: Node) -> Value:
    x, axes = node[0], [node.attribute("axis", -1)]
    if node.attribute("p", 2) == 1:
        norm = reduce("sum", apply("abs", x), axes, keep=True)
    else:
        norm = apply("sqrt", reduce("sum", multiply(x, x), axes, keep=True))
    return where(apply("equal", norm, 0), 0, divide(x, norm))


@converts("CumSum", "CumProd", folds=False)
def _scan(node: Node) -> Value:
    x, reverse, exclusive = node[0], node.attribute("reverse", 0), bool(node.attribute("exclusive", 0))
    axis = axis_of(node.constant(1, "axis").item(), x.rank)
    x = _flipped(x, axis) if reverse else x
    result = emit(getattr(relax.op, node.op.lower())(x.expr, axis, exclusive=exclusive), x.shape)
    if node.op == "CumSum" and (span := span_of(x)) and at_most(0, span[0]):  # positions, from a mask
        result.span = 0, span[1] * (x.shape[axis] - exclusive)
    return _flipped(result, axis) if reverse else result


@converts("TopK", folds=False)
def _top_k(node: Node) -> list[Value]:
    x, (k,) = node[0], node.sizes(1, "k") or []
    axis, largest = axis_of(node.attribute("axis", -1), x.rank), bool(node.attribute("largest", 1))
    node.ignore("sorted")
    require_at_most(k, x.shape[axis])
    count = k if isinstance(k, int) and k else x.shape[axis]  # Relax takes a fixed count, or all
    call = relax.op.topk(x.expr, k if isinstance(k, int) else 0, axis, "both", largest, "int64")
    both = graph().builder.emit(call)
    parts = (emit(relax.TupleGetItem(both, index), replaced(x.shape, axis, count)) for index in (0, 1))
    return [arrays.narrow(part, axis, 0, k) for part in parts]
