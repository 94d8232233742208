"""Emits a plan's expressions for a vector of elements. What has no vector form goes lane by lane.

A lane's arithmetic is that of a scalar, so an element's bits do not depend on where a vector ends.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from tvm_stack.kernels.builder import Array, Builder, Expr, Register, element_type, lane_count, run
from tvm_stack.kernels.cpu import vector
from tvm_stack.kernels.cpu.vector import fold, like, splat, take
from tvm_stack.kernels.generic.arithmetic import Arithmetic, builtin, spread, wrap_in_llvm
from tvm_stack.kernels.generic.functions import Composed, small_power
from tvm_stack.kernels.generic.indices import loads, long, static, substitute, uses
from tvm_stack.kernels.generic.stages import Plan
from tvm_stack.kernels.generic.values import Values, flat

_OURS = ("exp", "tanh", "erf", "sigmoid")  # the functions that we compute ourselves, in f32
_IN_LLVM = ("sqrt", "fabs", "floor", "ceil", "trunc", "round", "nearbyint", "isnan")


class Lanes(Values):
    def __init__(self, plan: Plan, b: Builder) -> None:
        super().__init__(plan, Arithmetic(b, _function, wrap_in_llvm))
        self._lane: Expr = tirx.Var("lane", "int64")  # stands for all lanes at once
        self._width = 1
        self._single: Expr | None = None  # the lane, while going one by one
        self._disagree: Register | None = None  # is set within a choice that each lane makes for itself

    def vectors(self, start: Expr, extent: Expr, width: int, whole: bool) -> Iterator[tuple[Expr, int]]:
        """(index, lanes) over a range whose start is a multiple of `width`.

        What is left after the last whole vector goes as a shorter one if it can, and unless `whole`.
        """
        size = static(extent)
        if size is None or size >= width:
            count = self.named(
                tirx.Div(self.index(extent), long(width)) if size is None else long(size // width)
            )
            for i in self.loop(count):
                yield from self._vector(start + i * width, width)
        if size is not None and not whole:
            if size % width:
                yield from self._vector(start + size // width * width, size % width)
            return
        rest = self.named(tirx.Mod(self.index(extent), long(width)) if size is None else long(size % width))
        for i in self.loop(rest):
            yield self.indices.bound(self.b.let(start + self.index(extent) - rest + i), 2**62), 1

    def _vector(self, start: Expr, width: int) -> Iterator[tuple[Expr, int]]:
        if width == 1:
            yield start, 1
            return
        self._lane, self._width = self.indices.bound(tirx.Var("lane", "int64"), long(width)), width
        with self.scope():
            yield start + self._lane, width

    def _varies(self, node: Any) -> bool:
        return uses(node, self._lane)

    def _variable(self, variable: Expr) -> Expr:
        return tirx.Ramp(long(0), long(1), self._width) if variable.same_as(self._lane) else variable

    def _widened(self, value: Expr, model: Expr) -> Expr:
        return spread(value, self._width) if self._varies(model) else value

    def _each_lane(self, dtype: str, compute: Callable[[dict[Any, Expr]], Expr]) -> Expr:
        held = "int32" if dtype == "bool" else element_type(self.math.constant(0, dtype))
        results = self.b.alloc("lanes", (self._width,), held)
        for lane in self.loop(self._width, "lane"):
            self._single = lane
            value = compute({self._lane: lane})
            results[lane] = self.math.convert(value, dtype, held) if dtype == "bool" else value
        self._single = None
        whole = results[run(0, self._width)]
        return self.math.convert(whole, held, dtype) if dtype == "bool" else whole

    def _by_lanes(self, expr: Expr) -> Expr:
        return self._each_lane(element_type(expr), lambda lane: self.value(substitute(expr, lane)))

    def _choose(self, whole: Expr, condition: Expr, first: Expr, second: Expr) -> Expr:
        """Where the lanes disagree, the outermost choice starts again, lane by lane."""
        if self._varies(condition):
            condition = self.indices.simplify(condition)
        if not self._varies(condition):
            return super()._choose(whole, condition, first, second)
        if not loads([first, second]):
            return self.math.select(*map(self.value, (condition, first, second)))
        outer = self._disagree
        self._disagree = disagree = outer or self.b.register(splat(0, 1, "int32"))
        votes = self.b.let(self.math.convert(spread(self.value(condition), self._width), "bool", "int32"))
        total = fold(self.b, vector.pad(votes, 1 << (self._width - 1).bit_length()), operator.add)
        result = self.math.variable(spread(self.math.constant(0, element_type(whole)), self._width))
        with self.b.when(tirx.EQ(total, self._width)), self.scope():
            result.value = self.value(first)
        with self.b.otherwise():
            with self.b.when(tirx.EQ(total, 0)), self.scope():
                result.value = self.value(second)
            with self.b.otherwise():
                disagree.value = splat(1, 1, "int32")
        self._disagree = outer
        if outer is None:
            with self.b.when(disagree.value > 0), self.scope():
                result.value = self._by_lanes(whole)
        return result.value

    def _result(self, load: Expr) -> Expr:
        result = super()._result(load)
        if self._single is None or lane_count(result) == 1:
            return result
        is_bool = element_type(result) == "bool"
        result = self.math.convert(result, "bool", "int32") if is_bool else result
        held = self.b.alloc("held", (self._width,), element_type(result))
        held[run(0, self._width)] = result
        return tirx.NE(held[self._single], 0) if is_bool else held[self._single]

    def _gather(self, load: Expr, indices: list[Expr]) -> Expr:
        if any(loads(index) and self._varies(index) for index in indices):
            return self._by_lanes(load)
        return super()._gather(load, indices)

    def _run_at(self, buffer: Expr, indices: list[Expr]) -> tuple[Any, ...] | None:
        """The index of the lanes' elements as one vector, or None if they are not adjacent."""
        offset = self.indices.offset(buffer.shape, indices)
        if self.indices.stride(offset, self._lane) != 1:
            return None
        return flat(buffer, self.index(substitute(offset, {self._lane: 0})), self._width)

    def _read(self, buffer: Expr, indices: list[Expr]) -> Expr:
        if not self._varies(indices):
            return super()._read(buffer, indices)
        if (place := self._run_at(buffer, indices)) is not None:
            return self.math.from_memory(Array(self.b, buffer)[place])
        offset = self.indices.offset(buffer.shape, indices)

        def one(lane: dict[Any, Expr]) -> Expr:
            return self.math.from_memory(
                Array(self.b, buffer)[flat(buffer, self.index(substitute(offset, lane)))]
            )

        return self._each_lane(str(buffer.dtype), one) if self._varies(offset) else one({})

    def store(self, buffer: Expr, indices: list[Expr], value: Expr) -> None:
        if not self._varies(indices):
            super().store(buffer, indices, value)
        elif not loads(indices) and (place := self._run_at(buffer, indices)) is not None:
            Array(self.b, buffer)[place] = self.math.to_memory(spread(value, self._width), str(buffer.dtype))
        else:
            value = self.math.keep(spread(value, self._width))
            for lane in range(self._width):
                super().store(
                    buffer, [substitute(i, {self._lane: lane}) for i in indices], take(value, lane, 1)
                )


def _exp(b: Builder, x: Expr) -> Expr:
    """`vector.exp`, extended to give zero and infinity outside its range."""
    high = x > like(88.0, x)
    result = vector.exp(b, tirx.Select(high, x - like(1.0, x), x))
    return tirx.Select(x < like(-87.0, x), like(0.0, x), tirx.Select(high, result * like(math.e, x), result))


def _function(b: Builder, name: str, arguments: list[Expr]) -> Expr:
    x, dtype = arguments[0], element_type(arguments[0])
    if name in _OURS and dtype == "float32":
        return Composed(b, lambda _, x: _exp(b, x))(name, x)
    if name in _IN_LLVM:
        return builtin(name, arguments)
    if name == "rsqrt":
        return like(1.0, x) / builtin("sqrt", [x])
    if name == "sigmoid":
        return like(1.0, x) / (like(1.0, x) + _function(b, "exp", [b.let(x * like(-1.0, x))]))
    if name == "exp10":
        return _function(b, "pow", [like(10.0, x), x])
    if name == "pow" and (product := small_power(*arguments)) is not None:
        return product
    # These come from libm, since TVM's own forms of some are coarse series.
    name, lanes = f"{name}f" if dtype == "float32" else name, lane_count(x)
    results = [tirx.call_pure_extern(dtype, name, *(take(a, i, 1) for a in arguments)) for i in range(lanes)]
    return results[0] if lanes == 1 else tirx.Shuffle(results, [splat(i, 1, "int32") for i in range(lanes)])
