"""A parallel, vectorized kernel for any op that we do not own.

No reduction is split among threads, and its order depends only on its own length. So a row's bits depend
on neither the batch nor the thread count.
"""

import math
from collections.abc import Iterator

import tvm
from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, element_type
from tvm_stack.kernels.cpu.lanes import Lanes
from tvm_stack.kernels.cpu.vector import fold
from tvm_stack.kernels.generic.arithmetic import spread
from tvm_stack.kernels.generic.indices import long, static, substitute, uses
from tvm_stack.kernels.generic.nests import Axis, NotALoopNest
from tvm_stack.kernels.generic.stages import Plan, Reduction, Stage
from tvm_stack.kernels.generic.values import Point, lowered

_SERIAL_ELEMENTS = 16384  # a static stage this small is not worth waking other threads for
_TASK_ELEMENTS = 1024  # a task's part of the last axis, so that threads share one long row too
_ACCUMULATORS = 4  # vectors: enough to hide the latency of an addition


def default_schedule(lanes: int) -> tvm.transform.Pass:
    @tirx.transform.prim_func_pass(opt_level=0, name="DefaultSchedule")
    def apply(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        if function.attrs.get("tirx.is_scheduled", False):
            return function
        try:
            return lowered(function, lambda plan: _Lowering(plan, lanes).build())
        except NotALoopNest:
            return function  # a program with loops of its own choosing, which TVM compiles as written

    return apply


class _Lowering:
    def __init__(self, plan: Plan, lanes: int) -> None:
        self.plan, self.lanes, self.b = plan, lanes, Builder()
        self.values = Lanes(plan, self.b)

    def build(self) -> tirx.PrimFunc:
        for buffer in self.plan.temporaries:
            self.b.emit(tirx.AllocBuffer(buffer))
        for stage in self.plan.stages:
            self.values.reduced.clear()
            self._stage(stage)
        return self.b.finish()

    def _stage(self, stage: Stage) -> None:
        lengths = [[axis.extent for axis in reduction.axes] for reduction in stage.reductions]
        alike = bool(stage.rows) and not uses(
            lengths, stage.rows[-1].variable
        )  # an adaptive pool's rows differ in length
        if stage.along and not (alike and all((static(x[-1]) or self.lanes) < self.lanes for x in lengths)):
            self._along(stage)
        elif alike and stage.nest.body is None:
            self._across(stage)
        else:
            for row in self._tasks(stage, stage.rows):
                self._row(stage, row, 1)

    def _tasks(self, stage: Stage, axes: list[Axis]) -> Iterator[Point]:
        sizes = [static(axis.extent) for axis in stage.nest.axes]
        terms = max((r.size or _SERIAL_ELEMENTS for r in stage.reductions), default=1)
        small = None not in sizes and math.prod(size or 0 for size in sizes) * terms <= _SERIAL_ELEMENTS
        count = self.values.count(axes, {})
        serial = (small and stage.nest.body is None) or static(count) in (0, 1)
        for task in self.b.loop(count, "task") if serial else self.b.parallel(count):
            with self.values.scope():
                yield self.values.unravel(task, axes, {})

    def _row(self, stage: Stage, row: Point, lanes: int) -> None:
        for reduction in stage.reductions:
            self.values.reduce(reduction, row, lanes)
        for point in self.values.points(stage.inner, row):
            self.values.finish(stage, point)

    def _across(self, stage: Stage) -> None:
        """Vectorizes across rows: each lane has a row of its own."""
        values, (*outer, last) = self.values, stage.rows
        size, width, piece = static(last.extent), self.lanes, _TASK_ELEMENTS
        if stage.reductions:
            piece = _ACCUMULATORS * width
            width = max(
                width * count
                for count in (1, 2, _ACCUMULATORS)
                if count == 1 or (size or 1) % (width * count) == 0
            )
        pieces = Axis(tirx.Var("piece", "int64"), (long(last.extent) + (piece - 1)) // piece)
        axes, stride = [*outer, pieces], self.plan.indices.stride
        # In a transposition, successive tasks read the rest of the same cache lines.
        apart = [offset for offset in stage.reads if stride(offset, last.variable) is None]
        axes.sort(key=lambda axis: any(stride(offset, axis.variable) == 1 for offset in apart))
        for point in self._tasks(stage, axes):
            start, count = point[pieces.variable] * piece, last.extent
            if size is not None and size <= piece:
                start = long(0)
            elif size is not None and size % piece == 0:
                count = long(piece)
            else:
                count = values.named(tirx.min(values.index(last.extent) - start, piece))
            for index, lanes in values.vectors(start, count, width, whole=False):
                self._row(stage, {**point, last.variable: index}, lanes)

    def _along(self, stage: Stage) -> None:
        """Vectorizes along a row: each lane has a partial result."""
        values = self.values
        for row in self._tasks(stage, stage.rows):
            for reduction in stage.reductions:
                self._reduce_along(reduction, row)
            if not stage.inner:
                values.finish(stage, row)
                continue
            *outer, last = stage.inner
            for point in values.points(outer, row):
                for index, _ in values.vectors(long(0), last.extent, self.lanes, whole=False):
                    values.finish(stage, {**point, last.variable: index})

    def _reduce_along(self, reduction: Reduction, row: Point) -> None:
        values, (*outer, last) = self.values, reduction.axes
        size = static(last.extent) or 1
        width = self.lanes * (2 if size % (2 * self.lanes) == 0 else 1)
        first = values.math.keep(values.value(substitute(reduction.first[0], row)))
        partial = {lanes: values.math.variable(spread(first, lanes)) for lanes in (width, 1)}
        for point in values.points(outer, row):
            for index, lanes in values.vectors(long(0), substitute(last.extent, point), width, whole=True):
                term = values.value(substitute(reduction.updates[0].b, {**point, last.variable: index}))
                partial[lanes].value = values.combine(reduction, partial[lanes].value, term)
        total = self._fold(reduction, partial[width].value)
        partial[1].value = values.combine(reduction, total, partial[1].value)
        values.reduced[reduction.buffers[0]] = partial[1]

    def _fold(self, reduction: Reduction, lanes: Expr) -> Expr:
        values, convert = self.values, self.values.math.convert
        if element_type(lanes) != "bool":
            return fold(self.b, lanes, lambda x, y: values.combine(reduction, x, y))

        def combine(*halves: Expr) -> Expr:
            truths = (convert(half, "int32", "bool") for half in halves)
            return convert(values.combine(reduction, *truths), "bool", "int32")

        return convert(fold(self.b, convert(lanes, "bool", "int32"), combine), "int32", "bool")
