"""A GPU kernel for any op that we do not own: a thread for each element, or some threads for each row."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tvm
from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.kernels.builder import Builder, Expr, element_type, lane_count, run
from tvm_stack.kernels.generic.arithmetic import Arithmetic, Wrap, builtin, wrap_in_c
from tvm_stack.kernels.generic.functions import Composed, small_power
from tvm_stack.kernels.generic.indices import long, static, substitute
from tvm_stack.kernels.generic.nests import Axis, NotALoopNest
from tvm_stack.kernels.generic.stages import Plan, Reduction, Stage
from tvm_stack.kernels.generic.values import Point, Values, deep_recursion, lowered
from tvm_stack.kernels.gpu import chain
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.longs import PairedLongs
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.gpu.trigonometry import QUARTER_TURNS, sine

_TERMS_FOR_A_THREAD = 4  # the fewest terms of a row that one thread takes
_LANES = 64  # threads for a row whose length is not known
_IN_BACKENDS = ("tanh", "erf")  # the backends define these, since the templates use them too


def default_schedule(gpu: Gpu, has_longs: bool = True, wrap: Wrap = wrap_in_c) -> tvm.transform.Pass:
    """Without `has_longs`, the device has no 64-bit integers. `wrap` suits the language of its code."""
    arithmetic = functools.partial(Arithmetic if has_longs else PairedLongs, function=_function, wrap=wrap)

    def link(b: GpuBuilder, function: tirx.PrimFunc, homes: Mapping[Any, Any], token: Expr) -> None:
        with deep_recursion():
            _Lowering(Plan(function), b, arithmetic).in_block(homes, token)

    @tvm.transform.module_pass(opt_level=0, name="DefaultSchedule")
    def apply(mod: tvm.IRModule, _: object) -> tvm.IRModule:
        mod = mod.clone()
        for variable, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc) and chain.SPEC in function.attrs:
                mod[variable] = chain.fill(gpu, function, link)
            elif isinstance(function, tirx.PrimFunc) and not function.attrs.get("tirx.is_scheduled", False):
                try:
                    mod[variable] = lowered(
                        function, lambda plan: _Lowering(plan, GpuBuilder(gpu), arithmetic).build()
                    )
                except NotALoopNest as error:
                    raise BuildError(
                        f"The op {variable.name_hint} has {error}, which cannot be spread over a GPU's "
                        "threads. Build this model with `--target cpu`."
                    ) from error
        return mod

    return apply


def fits_a_block(gpu: Gpu, function: tirx.PrimFunc) -> bool:
    """Whether it is one stage with a token axis, of which one block soon does a token's share."""
    try:
        with deep_recursion():
            plan = Plan(function)
    except NotALoopNest:
        return False
    if len(plan.stages) != 1 or plan.temporaries or (stage := plan.stages[0]).nest.body is not None:
        return False
    sizes = [size for param in function.params for size in param.shape] + [axis.extent for axis in stage.rows]
    sizes = [size for size in sizes if static(size) is None]
    rows, inner = ([static(axis.extent) for axis in axes] for axes in (stage.rows, stage.inner))
    terms = [reduction.size for reduction in stage.reductions]
    if rows.count(None) != 1 or None in (*inner, *terms) or 0 in (*rows, *inner):
        return False
    if not all(isinstance(size, tirx.Var) and size.same_as(sizes[0]) for size in sizes):
        return False
    threads = gpu.threads(gpu.schedule.threads)
    lanes, count = _lanes(stage, threads), math.prod(filter(None, rows))
    if lanes > 1 and count * lanes > threads:  # its lanes could not meet in a loop
        return False
    each = max([math.prod(filter(None, inner)), *(ceil_div(size, _TERMS_FOR_A_THREAD) for size in terms)])
    return bool(ceil_div(count * lanes, threads) * ceil_div(each, lanes) <= chain.MOST_TURNS)


def _function(b: Builder, name: str, arguments: list[Expr]) -> Expr:
    def base(name: str, *arguments: Expr) -> Expr:
        if name in QUARTER_TURNS:
            x, result = arguments[0], sine(b, arguments[0], QUARTER_TURNS[name])
            return (
                tirx.Select(tirx.EQ(x, f32(0)), x, result) if name == "sin" else result
            )  # -0 keeps its sign
        return builtin(name, list(arguments))

    if name == "pow" and (product := small_power(*arguments)) is not None:
        return product
    if element_type(arguments[0]) != "float32" or name in _IN_BACKENDS:
        return builtin(name, arguments)
    return Composed(b, base)(name, *arguments) if name in Composed.NAMES else base(name, *arguments)


def _lanes(stage: Stage, threads: int) -> int:
    """Threads for each row. It follows from static sizes, so a row's bits do not depend on the batch."""
    if not stage.reductions or not all(reduction.associative for reduction in stage.reductions):
        return 1
    unknown = _TERMS_FOR_A_THREAD * (_LANES if stage.rows else threads)
    terms = max(math.prod(static(axis.extent) or unknown for axis in r.axes) for r in stage.reductions)
    rows = math.prod(static(axis.extent) or (_LANES if i else 1) for i, axis in enumerate(stage.rows))
    if not stage.along and terms <= _TERMS_FOR_A_THREAD * rows:
        return 1  # adjacent threads then read adjacent elements, and there are enough of them
    return min(power_above(ceil_div(terms, _TERMS_FOR_A_THREAD)), threads)


class _Lowering:
    def __init__(self, plan: Plan, b: GpuBuilder, arithmetic: Callable[[Builder], Arithmetic]) -> None:
        self.plan, self.b = plan, b
        self.values = Values(plan, arithmetic(self.b))
        self.threads = b.gpu.threads(b.gpu.schedule.threads)

    def build(self) -> tirx.PrimFunc:
        for buffer in self.plan.temporaries:
            self.b.emit(tirx.AllocBuffer(buffer))
        for stage in self.plan.stages:
            self.values.reduced.clear()
            with self.values.scope():
                self._launch(stage, _lanes(stage, self.threads))
        return self.b.finish()

    def in_block(self, homes: Mapping[Any, Any], token: Expr) -> None:
        """One token's share of a function that `fits_a_block`, within a chain whose buffers are `homes`."""
        b, values, (stage,) = self.b, self.values, self.plan.stages
        (tokens,) = (axis for axis in stage.rows if static(axis.extent) is None)
        values.homes = {**homes, tokens.extent: list(homes.values())[-1].shape[0]}
        point = {tokens.variable: values.indices.bound(b.let(long(token), "token"), tokens.extent)}
        axes, lanes = [axis for axis in stage.rows if axis is not tokens], _lanes(stage, self.threads)
        together = self.threads // lanes
        for turn in b.unrolled(ceil_div(math.prod(int(axis.extent) for axis in axes), together), "turn"):
            self._row(stage, lanes, b.let(long(turn * together + b.thread // lanes), "own"), axes, point)

    def _launch(self, stage: Stage, lanes: int) -> None:
        b, together = self.b, self.threads // lanes
        rows = _on_host(stage.rows)
        for (block,) in b.launch(
            [tirx.Div(rows + (together - 1), long(together)).astype("int32")], self.threads
        ):
            own = b.let(long(block) * together + long(b.thread // lanes), "own")
            self._row(stage, lanes, own, stage.rows, {})

    def _row(self, stage: Stage, lanes: int, own: Expr, axes: list[Axis], fixed: Point) -> None:
        """Does row number `own` of those along `axes`, if there is one."""
        b, values = self.b, self.values
        rows = values.named(values.count(axes, {}))
        if lanes == 1:
            with b.when(own < rows):
                row = values.unravel(own, axes, fixed)
                for reduction in stage.reductions:
                    values.reduce(reduction, row)
                for point in values.points(stage.inner, row):
                    values.finish(stage, point)
            return
        row = values.unravel(b.clamped(own, rows), axes, fixed)  # the whole block meets to reduce
        for reduction in stage.reductions:
            self._reduce(reduction, row, lanes)
        with b.when(own < rows):
            for point in self._shared_out(stage.inner, row, lanes):
                values.finish(stage, point)

    def _shared_out(self, axes: list[Axis], row: Point, lanes: int) -> Iterator[Point]:
        b, values = self.b, self.values
        count, lane = values.named(values.count(axes, row)), long(b.thread % lanes)
        for turn in b.loop(tirx.Div(count + (lanes - 1) - lane, long(lanes)), "turn"):
            with values.scope():
                yield values.unravel(b.let(turn * lanes + lane, "item"), axes, row)

    def _reduce(self, reduction: Reduction, row: Point, lanes: int) -> None:
        values = self.values
        total = values.math.variable(values.value(substitute(reduction.first[0], row)))
        for point in self._shared_out(reduction.axes, row, lanes):
            term = values.value(substitute(reduction.updates[0].b, point))
            total.value = values.combine(reduction, total.value, term)
        total.value = self._across(total.value, lanes, lambda x, y: values.combine(reduction, x, y))
        values.reduced[reduction.buffers[0]] = total

    def _across(self, value: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """`GpuBuilder.across`, for any type."""
        b, convert, dtype, count = self.b, self.values.math.convert, element_type(value), lane_count(value)
        if tvm.DataType(dtype).bits < 32:

            def widened(first: Expr, second: Expr) -> Expr:
                return convert(
                    combine(*(convert(x, "int32", dtype) for x in (first, second))), dtype, "int32"
                )

            return convert(b.across(convert(value, dtype, "int32"), lanes, widened), "int32", dtype)
        if tvm.DataType(dtype).bits * count == 32:
            return b.across(value, lanes, combine)
        partial, first = b.shared("partial", (self.threads * count,), dtype), b.thread - b.thread % lanes
        partial[run(b.thread * count, count)] = value
        b.barrier()
        total = b.register(partial[run(first * count, count)])
        for i in b.loop(lanes - 1):
            total.value = combine(total.value, b.let(partial[run((first + i + 1) * count, count)]))
        return total.value


def _on_host(axes: list[Axis]) -> Expr:
    """The axes' number of points, as one expression that `compiler/launches.py` can evaluate."""
    return math.prod((tirx.max(long(axis.extent), 0) for axis in axes), start=long(1))
