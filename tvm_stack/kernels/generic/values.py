"""Emits a plan's expressions and statements for one element at a time."""

import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm_ffi
from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, element_type, lane_count, run, vector_type
from tvm_stack.kernels.generic.arithmetic import DIVISIONS, Arithmetic, Variable, is_float, poison, spread
from tvm_stack.kernels.generic.indices import found, key, loads, long, static, substitute
from tvm_stack.kernels.generic.nests import Axis, NotALoopNest
from tvm_stack.kernels.generic.stages import Plan, Reduction, Stage

Point = dict[Any, Expr]  # the values of some axes
_DEEPEST = 20000  # calls: TVM fuses up to 256 ops, and each is followed by recursion
_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_BINARY = (
    *(*_COMPARISONS, *DIVISIONS, "Add", "Sub", "Mul", "Max", "Min", "And", "Or"),
    *("LShift", "RShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)


class Values:
    def __init__(self, plan: Plan, arithmetic: Arithmetic) -> None:
        self.plan, self.indices, self.math, self.b = plan, plan.indices, arithmetic, arithmetic.b
        self._plain = Arithmetic(self.b, lambda _, name, arguments: arithmetic.call(name, arguments))
        self._known: ChainMap[Any, Expr] = ChainMap()  # elements of lazy nests, and bound variables
        self.reduced: dict[Any, Variable] = {}  # keyed by buffer
        self.homes: dict[Any, Expr] = {}  # within another function, what stands for each buffer and size

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Encloses the body of a loop or a branch, whose values are of no use after it."""
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def loop(self, extent: Expr, name: str = "i") -> Iterator[Expr]:
        count = self.index(long(extent))
        for variable in self.b.loop(0 if static(count) == 0 else count, name):
            with self.scope():
                yield self.indices.bound(variable, extent)

    def points(self, axes: list[Axis], point: Point) -> Iterator[Point]:
        """Loops over the axes."""
        if not axes:
            yield point
            return
        for variable in self.loop(substitute(axes[0].extent, point)):
            yield from self.points(axes[1:], {**point, axes[0].variable: variable})

    def unravel(self, flat: Expr, axes: list[Axis], point: Point) -> Point:
        """Adds the point that is number `flat` among those of the axes."""
        point = dict(point)
        for place, (variable, extent) in reversed(list(enumerate(axes))):
            extent = substitute(extent, point)
            # An empty axis has no points, but TVM still folds the division.
            size = long(1) if static(extent) == 0 else self.named(self.index(extent))
            index = self.b.let(tirx.Mod(flat, size) if place else flat, "axis")
            point[variable], flat = self.indices.bound(index, extent), tirx.Div(flat, size)
        return point

    def count(self, axes: list[Axis], point: Point) -> Expr:
        total = long(1)
        for axis in axes:
            total = total * tirx.max(self.index(substitute(axis.extent, point)), 0)
        return total

    def named(self, index: Expr) -> Expr:
        return index if isinstance(index, tirx.Var | tirx.IntImm) else self.b.let(index, "index")

    def index(self, expr: Expr) -> Expr:
        """An integer, as an int64 that may address memory."""
        if loads(expr) or self._has_bound(expr):
            return self.math.to_index(self.value(expr), element_type(expr))
        return long(self._of_sizes(self.indices.simplify(expr)))

    def _has_bound(self, expr: Expr) -> bool:
        return any(variable in self._known for variable in found(expr, tirx.Var))

    def _of_sizes(self, expr: Expr) -> Expr:
        """Emits an expression that reads no data, in the device's own integers."""
        usual, self.math = self.math, self._plain
        result = self.value(expr)
        self.math = usual
        return result

    def value(self, expr: Expr) -> Expr:
        node, dtype, math = type(expr).__name__, element_type(expr), self.math
        match node:
            case "Var":
                return self._known[expr] if expr in self._known else self._variable(expr)
            case "IntImm" | "FloatImm":
                return math.constant(expr.value, dtype)
            case "TensorLoad":
                return self._load(expr)
            case "Cast":
                return math.convert(self.value(expr.value), element_type(expr.value), dtype)
            case "Select":  # TVM makes it lazy where a side reads memory
                if loads([expr.true_value, expr.false_value]) and not loads(expr.condition):
                    return self._choose(expr, expr.condition, expr.true_value, expr.false_value)
                return math.select(*map(self.value, (expr.condition, expr.true_value, expr.false_value)))
            case "Not" | "BitwiseNot":
                return math.unary(node, dtype, self.value(expr.a))
            case "Let":
                inline = tirx.Var, lambda variable: expr.value if variable.same_as(expr.var) else variable
                return self.value(tvm_ffi.structural_map(expr.body, inline))
            case "Call":
                return self._call(expr, str(expr.op.name).rpartition(".")[2])
        if node not in _BINARY:
            raise NotALoopNest(f"the expression {node}")
        dtype = element_type(expr.a)
        if (node in DIVISIONS or node in _COMPARISONS) and not is_float(dtype) and dtype != "bool":
            if (
                math is not self._plain
                and node in _COMPARISONS
                and not loads(expr)
                and not self._has_bound(expr)
            ):
                return self._of_sizes(expr)
            if math is self._plain and node in DIVISIONS and self._least(expr.a) >= 0 < self._least(expr.b):
                first, second = self.value(expr.a), self.value(expr.b)
                lanes = max(lane_count(first), lane_count(second))
                return getattr(tirx, node.removeprefix("Floor"))(spread(first, lanes), spread(second, lanes))
        return math.binary(node, dtype, self.value(expr.a), self.value(expr.b))

    def _least(self, expr: Expr) -> int:
        return int(self.indices.analyzer.const_int_bound(expr).min_value)

    def _variable(self, variable: Expr) -> Expr:
        return self.math.from_index(self.homes.get(variable, variable))

    def _call(self, call: Expr, name: str) -> Expr:
        if name == "if_then_else":
            return self._choose(call, *call.args)
        if name == "likely":
            return self.value(call.args[0])
        if name == "reinterpret":
            source, dtype = element_type(call.args[0]), element_type(call)
            held = self.math.to_memory(self.value(call.args[0]), source)
            return self.math.from_memory(tirx.reinterpret(vector_type(dtype, lane_count(held)), held))
        if not call.args or not all(is_float(element_type(argument)) for argument in call.args):
            raise NotALoopNest(f"the function {name}")
        return self.math.call(name, [self.value(argument) for argument in call.args])

    def _choose(self, whole: Expr, condition: Expr, first: Expr, second: Expr) -> Expr:
        """The side that is not taken may read out of bounds."""
        return self._branch(
            whole, self.value(condition), lambda: self.value(first), lambda: self.value(second)
        )

    def _branch(
        self, whole: Expr, condition: Expr, first: Callable[[], Expr], second: Callable[[], Expr]
    ) -> Expr:
        result = self.math.variable(self._widened(self.math.constant(0, element_type(whole)), whole))
        with self.b.when(condition), self.scope():
            result.value = first()
        with self.b.otherwise(), self.scope():
            result.value = second()
        return result.value

    def _widened(self, value: Expr, model: Expr) -> Expr:
        """Gives the value as many lanes as `model` has when it is computed."""
        return value

    def _load(self, load: Expr) -> Expr:
        buffer = load.source
        if buffer in self.reduced:
            return self._result(load)
        indices = [self.indices.simplify(index) for index in load.indices]
        if loads(indices) or self._has_bound(indices):
            return self._gather(load, indices)
        return self._element(buffer, indices)

    def _result(self, load: Expr) -> Expr:
        return self.reduced[load.source].value

    def _element(self, buffer: Expr, indices: list[Expr]) -> Expr:
        if (nest := self.plan.lazy.get(buffer)) is None:
            return self._read(buffer, indices)
        if (place := key(buffer, indices)) not in self._known:
            self._known[place] = self.math.keep(self.value(self.plan.expand(nest, indices)))
        return self._known[place]

    def _read(self, buffer: Expr, indices: list[Expr]) -> Expr:
        offset = self.index(self.indices.offset(buffer.shape, indices))
        if (static(offset) or 0) < 0:  # this branch is never taken, but GLSL would still reject it
            return self.math.constant(poison(str(buffer.dtype)), str(buffer.dtype))
        home = self.homes.get(buffer, buffer)
        return self.math.from_memory(Array(self.b, home)[flat(home, offset)])

    def _checked(self, buffer: Expr, indices: list[Expr]) -> tuple[Expr, list[Expr]]:
        """Whether those indices that come from data are in bounds, and all of them free of data."""
        tests, checked = [], []
        for index, size in zip(indices, buffer.shape, strict=True):
            if loads(index) or self._has_bound(index):
                index = self.b.let(self.math.keep(self.index(index)), "index")
                tests += [index >= 0, index < self.index(size)]
            checked.append(index)
        return tirx.all(*tests), checked

    def _gather(self, load: Expr, indices: list[Expr]) -> Expr:
        inside, indices = self._checked(load.source, indices)
        stray = self.math.constant(poison(element_type(load)), element_type(load))
        return self._branch(load, inside, lambda: self._element(load.source, indices), lambda: stray)

    def store(self, buffer: Expr, indices: list[Expr], value: Expr) -> None:
        """A store is dropped if its index comes from data and is out of bounds."""
        if loads(indices) or self._has_bound(indices):
            value, (inside, indices) = self.math.keep(value), self._checked(buffer, indices)
            with self.b.when(inside):
                self.store(buffer, indices, value)
            return
        offset = self.index(self.indices.offset(buffer.shape, indices))
        home = self.homes.get(buffer, buffer)
        Array(self.b, home)[flat(home, offset)] = self.math.to_memory(value, str(buffer.dtype))

    def finish(self, stage: Stage, point: Point) -> None:
        """Emits the stage's stores, or its body, at one point of all its axes."""
        if stage.nest.body is not None:
            self._run(substitute(stage.nest.body, point))
        results = [self.math.keep(self.value(substitute(value, point))) for value in stage.values]
        for store, result in zip(stage.nest.stores, results, strict=True):
            self.store(store.buffer, [substitute(index, point) for index in store.indices], result)

    def reduce(self, reduction: Reduction, point: Point, lanes: int = 1) -> None:
        """Emits the reduction term by term, in order."""
        for buffer, first in zip(reduction.buffers, reduction.first, strict=True):
            value = self.value(substitute(first, point))
            self.reduced[buffer] = self.math.variable(spread(value, lanes) if lanes > 1 else value)
        for inner in self.points(reduction.axes, point):
            updates = [self.math.keep(self.value(substitute(x, inner))) for x in reduction.updates]
            for buffer, update in zip(reduction.buffers, updates, strict=True):
                self.reduced[buffer].value = update

    def combine(self, reduction: Reduction, first: Expr, second: Expr) -> Expr:
        """Joins two partial results of an `associative` reduction."""
        update = reduction.updates[0]
        return self.math.binary(type(update).__name__, element_type(update), first, second)

    def _run(self, statement: Any) -> None:
        match type(statement).__name__:
            case "SeqStmt":
                for part in statement.seq:
                    self._run(part)
            case "For":
                for i in self.loop(statement.extent):
                    self._run(substitute(statement.body, {statement.loop_var: long(statement.min) + i}))
            case "IfThenElse":
                with self.b.when(self.value(statement.condition)), self.scope():
                    self._run(statement.then_case)
                if statement.else_case is not None:
                    with self.b.otherwise(), self.scope():
                        self._run(statement.else_case)
            case "Bind":
                self._known[statement.var] = self.math.keep(self.value(statement.value))
            case "AllocBuffer" if [static(size) for size in statement.buffer.shape] == [1]:
                zero = self.math.constant(0, str(statement.buffer.dtype))
                self.reduced[statement.buffer] = self.math.variable(zero)
            case "BufferStore" if statement.buffer in self.reduced:
                self.reduced[statement.buffer].value = self.value(statement.value)
            case "BufferStore":
                self.store(statement.buffer, list(statement.indices), self.value(statement.value))
            case node:
                raise NotALoopNest(f"the statement {node}")


def flat(buffer: Expr, offset: Expr, lanes: int = 1) -> tuple[Any, ...]:
    """Indices that reach any element by the last axis alone."""
    return (*[0] * (len(buffer.shape) - 1), run(offset, lanes)) if len(buffer.shape) else ()


@contextmanager
def deep_recursion() -> Iterator[None]:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(max(usual, _DEEPEST))
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def lowered(function: tirx.PrimFunc, build: Callable[[Plan], tirx.PrimFunc]) -> tirx.PrimFunc:
    """The op's function, with the body and the attributes that `build` gives."""
    with deep_recursion():
        built = build(Plan(function))
    return function.with_body(built.body).with_attr(dict(built.attrs.items()))
