"""Which of an op's nests get loops of their own, and which are computed where they are read.

A pointwise nest is computed where it is read. So is a reduction, once for each row, if its one reader sees
it at that row's indices: a softmax or a norm is then one pass over rows, with no memory between its steps.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import tirx

from tvm_stack.kernels.builder import Expr, element_type
from tvm_stack.kernels.generic.indices import Indices, found, key, loads, static, substitute, uses
from tvm_stack.kernels.generic.nests import Axis, Nest, read_nests

_ASSOCIATIVE = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min, tirx.And, tirx.Or)
_FINITE_ENDS = {"float16": 65504.0, "float32": 3.4028234663852886e38, "float64": 1.7976931348623157e308}


@dataclass
class Reduction:
    """A reduction within a stage. Its expressions are over the stage's axes and its own."""

    axes: list[Axis]
    buffers: list[Expr]  # a load of one stands for its accumulator, and afterwards for its result
    first: list[Expr]
    updates: list[Expr]

    @property
    def associative(self) -> bool:
        """Whether it is one `accumulator op term`, so that lanes or threads can share the terms."""
        update = self.updates[0]
        if len(self.updates) > 1 or not self.axes or not isinstance(update, _ASSOCIATIVE):
            return False
        neutral = {tirx.Add: 0, tirx.Mul: 1}.get(type(update))  # the others may count `first` many times
        own = [load for load in loads(update) if load.source.same_as(self.buffers[0])]
        alone = len(own) == 1 and own[0].same_as(update.a)
        return alone and neutral in (None, getattr(self.first[0], "value", math.nan))

    @property
    def size(self) -> int | None:
        sizes = [static(axis.extent) for axis in self.axes]
        return None if None in sizes else math.prod(size or 0 for size in sizes)


@dataclass
class Stage:
    """At each point of `rows`, a stage runs its reductions in order, then its nest over `inner`."""

    nest: Nest
    rows: list[Axis] = field(default_factory=list)
    inner: list[Axis] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    values: list[Expr] = field(default_factory=list)  # one for each of the nest's stores
    along: bool = False  # adjacent elements lie along the reductions, rather than in adjacent rows
    reads: list[Expr] = field(default_factory=list)  # offsets into real buffers, outside the reductions


class Plan:
    def __init__(self, function: tirx.PrimFunc) -> None:
        self.indices = Indices(function)
        self._nests, allocated = read_nests(function)
        for nest in self._nests:
            for variable, extent in nest.axes + nest.reduced:
                self.indices.bound(variable, extent)
        writers = Counter(buffer for nest in self._nests for buffer in set(nest.written))
        # Where a buffer is written twice, it matters when it is read.
        ordered = any(nest.body is not None for nest in self._nests) or max(writers.values(), default=0) > 1
        self.lazy: dict[Any, Nest] = {
            nest.written[0]: nest
            for nest in self._nests
            if not ordered
            and nest.aligned
            and nest.written[0] in set(allocated)
            and not self._pads_rows(nest)
        }
        while (stages := self._stages()) is None:
            pass
        self.stages = stages
        self.temporaries = [buffer for buffer in allocated if buffer in writers and buffer not in self.lazy]

    def expand(self, nest: Nest, indices: list[Expr]) -> Expr:
        """A pointwise nest's value at these indices."""
        value = nest.stores[0].value
        if nest.reshapes:
            source = value.source
            return tirx.BufferLoad(
                source, self.indices.reshaped(nest.written[0].shape, indices, source.shape)
            )
        return substitute(value, nest.at(indices))

    def _pads_rows(self, nest: Nest) -> bool:
        """Whether a reduction slides along an axis that this nest pads. A copy then beats a test per term."""
        if nest.first or not nest.axes:
            return False
        choices = [c for c in found(nest.stores[0].value, tvm.ir.Call) if c.op.name.endswith(".if_then_else")]
        return any(uses(choice.args[0], nest.axes[-1].variable) for choice in choices) and any(
            load.source.same_as(nest.written[0]) and not all(map(_is_plain, load.indices))
            for reader in self._nests
            if reader.first
            for load in loads([store.value for store in reader.stores])
        )

    def _stages(self) -> list[Stage] | None:
        """Returns None after it takes out of `lazy` a reduction that needs loops of its own."""
        stages, taken = [], set[Any]()
        for nest in self._nests:
            if nest.body is not None:
                stages.append(Stage(nest, nest.axes))
            elif nest.written[0] not in self.lazy:
                walk = _Walk(self, nest, taken)
                if walk.misfit is not None:
                    del self.lazy[walk.misfit]
                    return None
                stages.append(walk.stage)
        return stages


def _is_plain(index: Expr) -> bool:
    return isinstance(index, tirx.Var | tirx.IntImm)


class _Walk:
    """Follows one nest's reads back to real buffers, and gathers the reductions on the way."""

    def __init__(self, plan: Plan, nest: Nest, taken: set[Any]) -> None:
        self._plan, self._taken = plan, taken
        self.stage = stage = Stage(nest, nest.axes, values=[store.value for store in nest.stores])
        self.misfit: Expr | None = None
        self._seen: set[Any] = set()
        self._places: dict[Any, Any] = {}  # where each reduction is read
        self._scattered = Counter[bool]()  # by `along`: how many reads are of elements that lie apart
        if nest.first:
            self._reduce(nest, {})
            stage.values = [tirx.BufferLoad(store.buffer, store.indices) for store in nest.stores]
        else:
            if nest.reshapes:
                stage.values = [plan.expand(nest, list(nest.stores[0].indices))]
            self._follow(stage.values, None)
        self._follow([list(store.indices) for store in nest.stores], None)
        stage.inner = [axis for axis in nest.axes if not any(axis is row for row in stage.rows)]
        if stage.reductions and all(reduction.associative for reduction in stage.reductions):
            stage.along = not stage.rows or self._scattered[True] < self._scattered[False]

    def _reduce(self, nest: Nest, values: dict[Any, Expr]) -> None:
        updates = [substitute(store.value, values) for store in nest.stores]
        axes = [Axis(variable, substitute(extent, values)) for variable, extent in nest.reduced]
        first = [_unbounded(substitute(x, values), y) for x, y in zip(nest.first, updates, strict=True)]
        reduction = Reduction(axes, nest.written, first, updates)
        self._follow([updates, first], reduction)
        self.stage.reductions.append(reduction)

    def _follow(self, node: Any, within: Reduction | None) -> None:
        plan = self._plan
        for load in loads(node):
            buffer, indices = load.source, [plan.indices.simplify(index) for index in load.indices]
            place = key(buffer, indices)
            if place in self._seen or (within and any(map(buffer.same_as, within.buffers))):
                continue
            self._seen.add(place)
            if (nest := plan.lazy.get(buffer)) is None:
                offset = plan.indices.offset(buffer.shape, indices)
                if within is None:
                    self.stage.reads.append(offset)
                elif within.axes:
                    self._count(offset, within)
            elif not nest.first:
                self._follow(plan.expand(nest, indices), within)
            elif self._attach(nest, indices):
                self._reduce(nest, nest.at(indices))
            elif self.misfit is None:
                self.misfit = buffer

    def _attach(self, nest: Nest, indices: list[Expr]) -> bool:
        stage, buffer, values = self.stage, nest.written[0], nest.at(indices)
        equal = self._plan.indices.analyzer.can_prove_equal
        rows = [
            axis
            for axis in stage.nest.axes
            if any(axis.variable.same_as(values[own]) and equal(size, axis.extent) for own, size in nest.axes)
        ]
        # Reductions of one stage have the same rows, and a root that reduces has no inner axes.
        settled = bool(self._places or stage.nest.first)
        if buffer in self._taken or len(rows) != len(nest.axes):
            return False
        if settled and [id(axis) for axis in rows] != [id(axis) for axis in stage.rows]:
            return False
        # A few rows would each leave a long loop to one thread.
        if not rows and stage.nest.axes:
            return False
        stage.rows = rows
        self._taken.add(buffer)
        self._places[buffer] = indices
        return True

    def _count(self, offset: Expr, within: Reduction) -> None:
        if not self.stage.rows:
            return
        for along, axis in ((True, within.axes[-1]), (False, self.stage.rows[-1])):
            self._scattered[along] += self._plan.indices.stride(offset, axis.variable) is None


def _unbounded(first: Expr, update: Expr) -> Expr:
    """TVM starts a maximum at the lowest finite float, which would be its result for a row of -inf."""
    if isinstance(update, tirx.Max | tirx.Min) and isinstance(first, tirx.FloatImm):
        if abs(first.value) >= _FINITE_ENDS.get(element_type(first), math.inf):
            return tirx.const(math.copysign(math.inf, first.value), element_type(first))
    return first
