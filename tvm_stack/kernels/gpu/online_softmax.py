"""One subgroup's 16 rows of attention on a matrix unit: their queries, running softmax and output."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.intrinsics import exp2, pack_f16
from tvm_stack.kernels.gpu.matrix_unit import SIDE, MatrixUnit
from tvm_stack.kernels.gpu.numbers import f32, within_f16
from tvm_stack.kernels.gpu.span import LOWEST, Span

_LIFT = 15  # a power of two on all weights, which their total cancels

# Both count a head's columns in vectors of the length that they give or take.
Read = Callable[[Expr, Expr, int], list[Expr]]  # (a strip, index from its start, length)
Write = Callable[[Expr, Sequence[Expr]], None]  # (index, sums)


class Softmax(ABC):
    """The rows start at `row` of the block. `result` has `strips` fragments of the output's columns."""

    _lowest = LOWEST  # the first peak

    def __init__(self, b: GpuBuilder, unit: MatrixUnit, row: Expr, head_dim: int, strips: int) -> None:
        self._b, self._unit, self._row, self._head_dim, self._strips = b, unit, row, head_dim, strips
        self._cells = [(index, *unit.cell(index)) for index in range(unit.cells)]
        self.result = unit.sums("result", strips)
        # Each of this lane's rows has a peak, and a total of the lane's own columns.
        self._peaks = [b.register(f32(self._lowest)) for _ in unit.rows]
        self._totals = [b.register(f32(0)) for _ in unit.rows]

    @abstractmethod
    def query(self, row: Expr) -> Read:
        """Reads the query of any row of the block. Scaling it here saves a product for each score."""

    @abstractmethod
    def _adjust(self, scores: Array, first_key: Expr) -> None:
        """Turns products into scores, which are minus infinity for the keys that a row does not see."""

    @abstractmethod
    def _writer(self, row: Expr, peak: Expr, total: Expr) -> Iterator[Write]:
        """Yields what divides a row's sums by its total and stores them, if the row has work."""

    def _power(self, difference: Expr) -> Expr:
        """The power of two that a difference of scores stands for."""
        return difference

    def queries(self) -> Array:
        """Loads the queries as left operands."""
        b, unit, strips = self._b, self._unit, self._head_dim // SIDE
        queries = unit.operands("queries", strips)
        for word in range(unit.words):
            row, column = unit.left_pair(word)
            read = self.query(self._row + row)
            for strip in b.unrolled(strips, "step"):
                queries[strip, word] = pack_f16(*read(strip, column // 2, 2))
        return unit.as_lefts(queries)

    def weigh(self, scores: Array, first_key: Expr) -> list[Expr]:
        """Turns a turn's products into weights. Returns the factors that bring `result` to the new peaks."""
        b, unit, groups = self._b, self._unit, int(scores.buffer.shape[0])
        self._adjust(scores, first_key)
        before = [b.let(peak.value) for peak in self._peaks]
        for group in b.unrolled(groups, "group"):
            for i, row, _ in self._cells:
                self._peaks[row].value = tirx.max(self._peaks[row].value, scores[group, i])
        decays = []
        for old, peak, total in zip(before, self._peaks, self._totals, strict=True):
            peak.value = unit.across_row(peak.value, tirx.max)
            decays.append(b.let(exp2(self._power(old - peak.value))))
            total.value = total.value * decays[-1]
        for group in b.unrolled(groups, "group"):
            for i, row, _ in self._cells:
                power = self._power(scores[group, i] - self._peaks[row].value)
                # Flushing would lose the weights below 2**-14, and in a long context they add up.
                scores[group, i] = exp2(power + f32(_LIFT) if unit.flushes else power)
                self._totals[row].value = self._totals[row].value + scores[group, i]
        return decays

    def decay(self, factors: list[Expr]) -> None:
        self._unit.scale_rows(self.result, factors)

    def pack(self, scores: Array, weights: Array) -> None:
        """Packs the scores into `weights`, as the pairs of left operands."""
        for group in self._b.unrolled(int(scores.buffer.shape[0]), "group"):
            self._unit.pack_left((weights, group), [scores[group, i] for i in range(self._unit.cells)])

    def write(self, first_strip: Expr = 0, first_written: Expr | None = None) -> None:
        """`result` starts at fragment `first_strip`. Any before `first_written` are another subgroup's."""
        b, unit, count = self._b, self._unit, self._unit.adjacent
        result = unit.cells_of(self.result)
        for index, row in enumerate(unit.rows):
            total = unit.across_row(self._totals[index].value, operator.add)
            for write in self._writer(self._row + row, self._peaks[index].value, total):
                for strip in b.unrolled(self._strips, "step"):
                    place = first_strip + strip
                    with b.guard(
                        first_written is not None, None if first_written is None else place >= first_written
                    ):
                        for first in range(0, unit.cells, count):
                            if unit.cell(first)[0] == index:
                                sums = [result[strip, first + i] for i in range(count)]
                                write(place * (SIDE // count) + unit.cell(first)[1] // count, sums)


class Rows(Softmax):
    """The rows of a span of paged attention."""

    def __init__(self, b: GpuBuilder, unit: MatrixUnit, span: Span, row: Expr, strips: int) -> None:
        super().__init__(b, unit, row, span.cache.op.head_dim, strips)
        self._span = span
        self._slopes = [span.slope(b, row + own) for own in unit.rows if span.cache.op.slopes]
        self._heads = [span.query(b, row + own)[1] for own in unit.rows if span.cache.op.distances]

    def query(self, row: Expr) -> Read:
        span, (token, head) = self._span, self._span.query(self._b, row)

        def read(strip: Expr, index: Expr, count: int) -> list[Expr]:
            first = (head * (self._head_dim // SIDE) + strip) * (SIDE // count)
            values = self._b.load(span.queries, token, first + index, count)
            return [within_f16(values[i] * span.query_factor) for i in range(count)]

        return read

    def _adjust(self, scores: Array, first_key: Expr) -> None:
        b, unit, span, groups = self._b, self._unit, self._span, int(scores.buffer.shape[0])
        if span.cache.op.softcap:
            for group in b.unrolled(groups, "group"):
                for i in b.unrolled(unit.cells):
                    scores[group, i] = span.capped(scores[group, i])
        if self._slopes:
            self._add_slopes(scores, first_key)
        if self._heads:
            for group in b.unrolled(groups, "group"):
                for i, row, column in self._cells:
                    age = span.age(self._row + unit.rows[row], first_key + group * SIDE + column)
                    scores[group, i] = scores[group, i] + span.bias(self._heads[row], age)
        with b.when(span.hides_any(first_key)):
            for group in b.unrolled(groups, "group"):
                for i, row, column in self._cells:
                    visible = span.visible(self._row + unit.rows[row], first_key + group * SIDE + column)
                    scores[group, i] = tirx.Select(visible, scores[group, i], f32(-math.inf))

    def _add_slopes(self, scores: Array, first_key: Expr) -> None:
        """A lane's columns lie at constant distances from its first, so a row needs only one conversion."""
        b, first = self._b, self._cells[0][2]
        ages = [
            b.let(self._span.age(self._row + x, first_key + first).astype("float32")) for x in self._unit.rows
        ]
        for group in b.unrolled(int(scores.buffer.shape[0]), "group"):
            for i, row, column in self._cells:
                later = (group * SIDE + (column - first)).astype("float32")
                scores[group, i] = scores[group, i] + self._slopes[row] * (later - ages[row])

    def _writer(self, row: Expr, peak: Expr, total: Expr) -> Iterator[Write]:
        if self._unit.flushes and (
            self._span.cache.sinks or self._span.fresh
        ):  # their weights must be lifted too
            peak = peak - f32(_LIFT)
        return self._span.writer(self._b, row, peak, total)
