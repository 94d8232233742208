"""Values that must lie in a range, such as indices: proved to, refused before a run, or checked by it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from tvm_stack.artifact.conditions import Term, evaluate
from tvm_stack.artifact.tensors import IndexRange, ValueCheck
from tvm_stack.frontend.tensor_source import TensorSource
from tvm_stack.ir.calls import dtype_of, shape_of
from tvm_stack.ir.sizes import TIR_OPERATORS, Size, as_term, bounded_analyzer, product, simplified
from tvm_stack.ir.tensor_graph import TensorGraph, constant

Span = tuple[Size | None, Size | None]  # the least and the most that an element can be; None if unknown

_UNKNOWN: Span = (None, None)
_KEEP_ALL = {"reshape", "expand_dims", "squeeze", "flatten", "permute_dims", "broadcast_to", "flip"}
_KEEP_SOME = {"strided_slice", "take", "gather_elements", "max", "min"}


def settle_checks(source: TensorSource) -> TensorSource:
    """The source with only those checks that need a run.

    For each, the graph's result then holds two int64 numbers: the largest value, and -1 less the smallest.
    """
    if not source.checks:
        return source
    graph = TensorGraph(relax.transform.EliminateCommonSubexpr()(source.module)["main"])
    count, spans = len(source.outputs), _Spans(graph, source)
    inputs = {param: spec.name for param, spec in zip(graph.params, source.inputs, strict=True)}
    ranges = {found.input: (found.least, found.most) for found in source.indices}
    conditions = list(source.conditions)
    left: dict[tuple[Any, ...], ValueCheck] = {}
    for check, checked in zip(source.checks, list(graph.result.fields)[count:], strict=True):
        x = _origin(graph, checked)
        (low, high), least, most = spans.of(x), spans.size(check.least), spans.size(check.most)
        if any(isinstance(size, int) and size == 0 for size in shape_of(checked)):
            continue
        if spans.at_most(least, low) and spans.at_most(high, most):
            continue
        if x in inputs and not check.flags and isinstance(least, int) and isinstance(most, int):
            known = ranges.get(inputs[x], (least, most))
            ranges[inputs[x]] = max(known[0], least), min(known[1], most)
        elif low is not None and high is not None and not check.flags and _reaches_its_ends(graph, x):
            pairs = ((least, low), (high, most))
            conditions += [Term("<=", as_term(a), as_term(b)) for a, b in pairs if not spans.at_most(a, b)]
        else:
            left.setdefault((x, check.least, check.most), check)
    results = [*list(graph.result.fields)[:count], *(_extremes(graph, x) for x, *_ in left)]
    main = graph.function(result=relax.Tuple(results)).with_attr("global_symbol", "main")
    return dataclasses.replace(
        source,
        module=tvm.IRModule({"main": main}),
        conditions=tuple(conditions),
        indices=tuple(IndexRange(name, *ends) for name, ends in ranges.items()),
        checks=tuple(left.values()),
    )


def _extremes(graph: TensorGraph, x: relax.Expr) -> relax.Expr:
    """One kernel finds both, as the maxima of x and of its complement."""
    rank = x.ty.ndim
    masks = constant(np.array([0, -1], np.int64).reshape(2, *[1] * rank))
    both = graph.emit(relax.op.bitwise_xor(graph.cast(x, "int64"), masks))
    return graph.emit(relax.op.max(both, list(range(1, rank + 1)))) if rank else both


def _origin(graph: TensorGraph, x: relax.Expr) -> relax.Expr:
    """The earliest tensor that holds the same set of values."""
    while graph.name(x) in _KEEP_ALL or _is_widening(graph, x):
        x = graph.args(x)[0]
    return graph.resolve(x)


def _is_widening(graph: TensorGraph, x: relax.Expr) -> bool:
    return graph.name(x) == "astype" and "int" in dtype_of(x) and _holds(dtype_of(x), graph.args(x)[0])


def _holds(dtype: str, x: relax.Expr) -> bool:
    return "float" not in dtype_of(x) and bool(np.can_cast(dtype_of(x), dtype))


def _reaches_its_ends(graph: TensorGraph, x: relax.Expr) -> bool:
    """Whether it is a constant, or a range that is shifted or scaled by one number, as positions are."""
    if graph.is_constant(x) or graph.name(x) == "arange":
        return True
    if graph.name(x) not in ("add", "subtract", "multiply"):
        return False
    args = [_origin(graph, arg) for arg in graph.args(x)]
    return graph.scalar(args[1]) is not None and _reaches_its_ends(graph, args[0])


class _Spans:
    """Bounds on the elements of integer tensors, as formulas of the dimensions."""

    def __init__(self, graph: TensorGraph, source: TensorSource) -> None:
        self._graph, self._analyzer = graph, bounded_analyzer(graph.params, source.dimensions)
        sizes = (size for x in graph.params for size in shape_of(x))
        self._variables: Mapping[str, Size] = {str(s.name): s for s in sizes if tvm.ir.is_prim_var(s)}
        self._found: dict[relax.Expr, Span] = {}
        for var in graph.order:  # operands first, so that a long chain needs no recursion
            if isinstance(var.ty, relax.TensorType) and "float" not in dtype_of(var):
                self._found[var] = self._fitted(self._derive(var), dtype_of(var))

    def size(self, term: int | str | Term) -> Size:
        return simplified(evaluate(term, self._variables, TIR_OPERATORS))

    def at_most(self, a: Size | None, b: Size | None) -> bool:
        if a is None or b is None:
            return False
        gap = simplified(b - a)
        return gap >= 0 if isinstance(gap, int) else bool(self._analyzer.can_prove(gap >= 0))

    def of(self, x: relax.Expr) -> Span:
        x = self._graph.resolve(x)
        if self._graph.is_constant(x) and "float" not in dtype_of(x):
            values = self._graph.array(x)
            return self._fitted((int(values.min()), int(values.max())), dtype_of(x))
        return self._found.get(x, _UNKNOWN)

    def _fitted(self, span: Span, dtype: str) -> Span:
        """Ends stay small, so that their sums and products cannot overflow."""
        if dtype == "bool":
            return (0, 1) if span[0] is None or span[1] is None else span
        low, high = (None if end is None else simplified(end) for end in span)
        return (
            None if isinstance(low, int) and abs(low) >= 2**31 else low,
            None if isinstance(high, int) and abs(high) >= 2**31 else high,
        )

    def _derive(self, var: relax.Var) -> Span:
        graph = self._graph
        name, args, value = graph.name(var), graph.args(var), graph.value(var)
        if isinstance(value, relax.TupleGetItem) and graph.name(value.tuple_value) == "topk" and value.index:
            var, name, args = value.tuple_value, "argsort", graph.args(value.tuple_value)
        if name in _KEEP_ALL | _KEEP_SOME:
            return self.of(args[0])
        if name == "astype":
            low, high = self.of(args[0])
            fits = _holds(dtype_of(var), args[0]) or self._fits((low, high), dtype_of(var))
            return (low, high) if fits else _UNKNOWN
        if name == "arange" and dtype_of(var) == "int64" and simplified(args[2]) == 1:
            return args[0], args[1] - 1
        if name in ("argmax", "argmin", "argsort"):
            shape, axis = shape_of(args[0]), graph.attrs(var).axis
            return 0, (product(shape) if axis is None else shape[int(axis)]) - 1
        if len(args) != 2 or not all(isinstance(x.ty, relax.TensorType) for x in args):
            return _UNKNOWN
        return self._combine(name, self.of(args[0]), self.of(args[1]), dtype_of(var))

    def _combine(self, name: str, a: Span, b: Span, dtype: str) -> Span:
        if name == "equal" and (self._below(a[1], b[0]) or self._below(b[1], a[0])):
            return 0, 0
        if name == "maximum":
            return _either(tirx.max, a[0], b[0]), _both(tirx.max, a[1], b[1])
        if name == "minimum":
            return _both(tirx.min, a[0], b[0]), _either(tirx.min, a[1], b[1])
        if self.at_most(1, b[0]) and b[1] is not None:
            if name == "floor_mod" or (name == "mod" and self.at_most(0, a[0])):
                return 0, b[1] - 1
        if a[0] is None or a[1] is None or b[0] is None or b[1] is None:
            return _UNKNOWN
        span = _UNKNOWN
        if name == "add":
            span = a[0] + b[0], a[1] + b[1]
        elif name == "subtract":
            span = a[0] - b[1], a[1] - b[0]
        elif name == "multiply" and self.at_most(0, a[0]) and self.at_most(0, b[0]):
            span = a[0] * b[0], a[1] * b[1]
        return span if self._fits(span, dtype) else _UNKNOWN

    def _below(self, a: Size | None, b: Size | None) -> bool:
        return a is not None and self.at_most(a + 1, b)

    def _fits(self, span: Span, dtype: str) -> bool:
        """Whether that type holds it without wrapping around."""
        if "int" not in dtype:
            return False
        limits = np.iinfo(dtype)
        return self.at_most(max(limits.min, -(2**62)), span[0]) and self.at_most(
            span[1], min(limits.max, 2**62)
        )


def _both(function: Any, a: Size | None, b: Size | None) -> Size | None:
    if a is None or b is None:
        return None
    return function(*(tirx.IntImm("int64", x) if isinstance(x, int) else x for x in (a, b)))


def _either(function: Any, a: Size | None, b: Size | None) -> Size | None:
    return b if a is None else a if b is None else _both(function, a, b)
