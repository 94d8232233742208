"""One subgroup's 16 rows of attention on a matrix unit: their queries, running softmax and output."""

import math
import operator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.intrinsics import exp2, pack_f16
from tvm_stack.kernels.gpu.matrix_unit import SIDE, MatrixUnit
from tvm_stack.kernels.gpu.numbers import f32, within_f16
from tvm_stack.kernels.gpu.span import LOWEST, Span

_LIFT = 15  # a power of two on all weights, which their total cancels


def scaled_query(span: Span, value: Expr) -> Expr:
    """Scaling the query before it is rounded saves a product for each score."""
    return within_f16(value * span.query_factor)


class Rows:
    """The rows start at `row` of the block. `result` has `strips` fragments of the output's columns."""

    def __init__(self, b: GpuBuilder, unit: MatrixUnit, span: Span, row: Expr, strips: int) -> None:
        self._b, self._unit, self._span, self._row, self._strips = b, unit, span, row, strips
        self._cells = [(index, *unit.cell(index)) for index in range(unit.cells)]
        self.result = unit.sums("result", strips)
        # Each of this lane's rows has a peak, and a total of the lane's own columns.
        self._peaks = [b.register(f32(LOWEST)) for _ in unit.rows]
        self._totals = [b.register(f32(0)) for _ in unit.rows]
        self._slopes = [span.slope(b, row + own) for own in unit.rows if span.cache.op.slopes]

    def queries(self) -> Array:
        """Loads the queries as left operands."""
        b, unit, span, strips = self._b, self._unit, self._span, self._span.cache.op.head_dim // SIDE
        queries = unit.operands("queries", strips)
        for word in range(unit.words):
            row, column = unit.left_pair(word)
            token, head = span.query(b, self._row + row)
            for strip in b.unrolled(strips, "step"):
                pair = b.load(span.queries, token, (head * strips + strip) * (SIDE // 2) + column // 2, 2)
                queries[strip, word] = pack_f16(scaled_query(span, pair[0]), scaled_query(span, pair[1]))
        return queries

    def weigh(self, scores: Array, first_key: Expr) -> list[Expr]:
        """Turns a turn's products into weights. Returns the factors that bring `result` to the new peaks."""
        b, unit, span, groups = self._b, self._unit, self._span, int(scores.buffer.shape[0])
        if span.cache.op.softcap:
            for group in b.unrolled(groups, "group"):
                for i in b.unrolled(unit.cells):
                    scores[group, i] = span.capped(scores[group, i])
        if self._slopes:
            self._add_bias(scores, first_key)
        with b.when(span.hides_any(first_key)):
            for group in b.unrolled(groups, "group"):
                for i, row, column in self._cells:
                    visible = span.visible(self._row + unit.rows[row], first_key + group * SIDE + column)
                    scores[group, i] = tirx.Select(visible, scores[group, i], f32(-math.inf))

        before = [b.let(peak.value) for peak in self._peaks]
        for group in b.unrolled(groups, "group"):
            for i, row, _ in self._cells:
                self._peaks[row].value = tirx.max(self._peaks[row].value, scores[group, i])
        decays = []
        for old, peak, total in zip(before, self._peaks, self._totals, strict=True):
            peak.value = unit.across_row(peak.value, tirx.max)
            decays.append(b.let(exp2(old - peak.value)))
            total.value = total.value * decays[-1]
        for group in b.unrolled(groups, "group"):
            for i, row, _ in self._cells:
                power = scores[group, i] - self._peaks[row].value
                # Flushing would lose the weights below 2**-14, and in a long context they add up.
                scores[group, i] = exp2(power + f32(_LIFT) if unit.flushes else power)
                self._totals[row].value = self._totals[row].value + scores[group, i]
        return decays

    def _add_bias(self, scores: Array, first_key: Expr) -> None:
        """A lane's columns lie at constant distances from its first, so a row needs only one conversion."""
        b, first = self._b, self._cells[0][2]
        ages = [
            b.let(self._span.age(self._row + x, first_key + first).astype("float32")) for x in self._unit.rows
        ]
        for group in b.unrolled(int(scores.buffer.shape[0]), "group"):
            for i, row, column in self._cells:
                later = (group * SIDE + (column - first)).astype("float32")
                scores[group, i] = scores[group, i] + self._slopes[row] * (later - ages[row])

    def decay(self, factors: list[Expr]) -> None:
        for strip in self._b.unrolled(self._strips, "step"):
            for i, row, _ in self._cells:
                self.result[strip, i] = self.result[strip, i] * factors[row]

    def pack(self, scores: Array, weights: Array) -> None:
        """Packs the scores into `weights`, as left operands."""
        for group in self._b.unrolled(int(scores.buffer.shape[0]), "group"):
            self._unit.pack_left((weights, group), [scores[group, i] for i in range(self._unit.cells)])

    def write(self, first_strip: Expr = 0, first_written: Expr | None = None) -> None:
        """`result` starts at fragment `first_strip`. Any before `first_written` are another subgroup's."""
        b, unit, count = self._b, self._unit, self._unit.adjacent
        for index, row in enumerate(unit.rows):
            total = unit.across_row(self._totals[index].value, operator.add)
            peak = self._peaks[index].value
            if unit.flushes and self._span.sinks:  # the sink's weight must be lifted too
                peak = peak - f32(_LIFT)
            for write in self._span.writer(b, self._row + row, peak, total):
                for strip in b.unrolled(self._strips, "step"):
                    place = first_strip + strip
                    with b.guard(
                        first_written is not None, None if first_written is None else place >= first_written
                    ):
                        for first in range(0, unit.cells, count):
                            if unit.cell(first)[0] == index:
                                sums = [self.result[strip, first + i] for i in range(count)]
                                write(place * (SIDE // count) + unit.cell(first)[1] // count, sums)
