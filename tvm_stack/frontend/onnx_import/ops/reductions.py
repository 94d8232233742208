"""Ops that look along an axis: reductions, softmax, running totals and the largest elements."""

from collections.abc import Sequence

import numpy as np

from tvm_stack.frontend.onnx_import import arrays
from tvm_stack.frontend.onnx_import.arithmetic import (
    add,
    apply,
    cast,
    divide,
    highest,
    lowest,
    multiply,
    reduce,
    softmax,
    subtract,
    where,
)
from tvm_stack.frontend.onnx_import.arrays import along, arange, axis_of, replaced, reshape, unsqueeze
from tvm_stack.frontend.onnx_import.node import Node, converts
from tvm_stack.frontend.onnx_import.ops.indexing import take_along
from tvm_stack.frontend.onnx_import.ops.shapes import pad
from tvm_stack.frontend.onnx_import.sizes import at_most, product
from tvm_stack.frontend.onnx_import.values import Value, known, require_at_most, span_of

_PLAIN = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceProd": "prod",
    "ReduceMax": "max",
    "ReduceMin": "min",
}
_SHORT_SCAN = 128  # elements, up to which each running total is summed afresh


def _extreme(name: str, x: Value, axes: Sequence[int], keep: bool) -> Value:
    """TVM starts from the last finite number, and so never gives an infinity back."""
    result = reduce(name, x, axes, keep)
    if not x.is_float:
        return result
    end = lowest(x.dtype) if name == "max" else highest(x.dtype)
    return where(reduce("max", apply("not_equal", x, end), axes, keep), result, end)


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
    if node.op in ("ReduceMax", "ReduceMin"):
        return _extreme(_PLAIN[node.op], x, axes, keep)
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


def _first_extreme(name: str, x: Value, axis: int, *, last: bool = False) -> Value:
    """Its index, on an axis of size 1. Two plain reductions run on any device, unlike TVM's argmax."""
    size = x.shape[axis]
    places = along(arange(size), axis, x.rank)
    hits = apply("equal", x, _extreme(name, x, [axis], keep=True))
    if x.is_float:
        hits = apply("logical_or", hits, apply("isnan", x))
    return reduce("max" if last else "min", where(hits, places, 0 if last else size - 1), [axis], keep=True)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Value:
    x = node[0]
    axis = axis_of(node.attribute("axis", 0), x.rank)
    found = _first_extreme(node.op[3:].lower(), x, axis, last=bool(node.attribute("select_last_index", 0)))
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
        result = cast(apply("equal", places, _first_extreme("max", x, axis)), x.dtype)
    else:
        shifted = subtract(x, reduce("max", x, [axis], keep=True))
        result = subtract(shifted, apply("log", reduce("sum", apply("exp", shifted), [axis], keep=True)))
    return reshape(result, node[0].shape)


@converts("LpNormalization")
def _lp_normalization(node: Node) -> Value:
    x, axes = node[0], [node.attribute("axis", -1)]
    if node.attribute("p", 2) == 1:
        norm = reduce("sum", apply("abs", x), axes, keep=True)
    else:
        norm = apply("sqrt", reduce("sum", multiply(x, x), axes, keep=True))
    return where(apply("equal", norm, 0), 0, divide(x, norm))


def _flipped(x: Value, axis: int) -> Value:
    return arrays.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


@converts("CumSum", "CumProd")
def _scan(node: Node) -> Value:
    x, adds = node[0], node.op == "CumSum"
    axis = axis_of(node.constant(1, "axis").item(), x.rank)
    size, neutral = x.shape[axis], known(0 if adds else 1, x.dtype)
    exclusive, reverse = node.attribute("exclusive", 0), node.attribute("reverse", 0)
    if x.constant is None and not (isinstance(size, int) and size > _SHORT_SCAN):
        test = ("greater" if reverse else "less") + ("" if exclusive else "_equal")
        seen = apply(test, along(arange(size), axis + 1, x.rank + 1), along(arange(size), axis, x.rank + 1))
        result = reduce("sum" if adds else "prod", where(seen, unsqueeze(x, axis), neutral), [axis + 1])
        if adds and (span := span_of(x)) and at_most(0, span[0]) and x.dtype.kind == "i":
            result.span = 0, span[1] * (size - 1 if exclusive else size)
        return result

    def shifted(x: Value, by: int) -> Value:
        return pad(arrays.narrow(x, axis, 0, size - by), axis, by, 0, neutral)

    assert isinstance(size, int)
    x = _flipped(x, axis) if reverse else x
    x = shifted(x, 1) if exclusive and size else x
    for step in range(max(size - 1, 0).bit_length()):
        x = apply("add" if adds else "multiply", x, shifted(x, 1 << step))
    return _flipped(x, axis) if reverse else x


@converts("TopK")
def _top_k(node: Node) -> list[Value]:
    x = node[0]
    (k,) = node.sizes(1, "k") or ()
    axis, largest = axis_of(node.attribute("axis", -1), x.rank), node.attribute("largest", 1)
    node.ignore("sorted")
    require_at_most(k, x.shape[axis])
    if k == 1:
        indices = _first_extreme("max" if largest else "min", x, axis)
        return [take_along(x, indices, axis), indices]
    # An element's rank is the number that come before it. A NaN counts as infinite.
    keys = where(apply("isnan", x), np.inf, x) if x.is_float else x
    own, other = unsqueeze(keys, axis + 1), unsqueeze(keys, axis)
    places = along(arange(x.shape[axis]), axis + 1, x.rank + 1)
    tied = apply(
        "logical_and",
        apply("equal", other, own),
        apply("less", places, along(arange(x.shape[axis]), axis, x.rank + 1)),
    )
    before = apply("logical_or", apply("greater" if largest else "less", other, own), tied)
    ranks = reduce("sum", cast(before, "int64"), [axis + 1])
    hits = apply("equal", unsqueeze(ranks, axis), along(arange(k), axis, x.rank + 1))
    indices = reduce("max", where(hits, places, 0), [axis + 1])
    return [take_along(x, indices, axis), indices]
