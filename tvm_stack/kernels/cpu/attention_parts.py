"""Attention's keys in parts at fixed positions, and the merging of the parts' sums.

Each part is summed from zero, and the parts are merged in order. So a part can be a task of its own, and the
bits stay the same.
"""

from itertools import chain

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr, run
from tvm_stack.kernels.cpu.vector import exp2_negative, fma, llvm, spans, splat
from tvm_stack.ops import PAGE_SIZE

# These fix the order of the sums, so a schedule may not change them.
LANES = PAGE_SIZE
BLOCK_PAGES = 4
BLOCK = BLOCK_PAGES * PAGE_SIZE  # keys
# As powers of two: a part has at least 4 blocks, and 8 more parts double the length.
_PART_SHIFT, _DOUBLING_SHIFT = 2, 3

# Scores are in powers of two. A row's peak starts far above a masked score, whose weight is therefore 0.
UNSEEN, _FIRST_PEAK = -3e38, -2e38


def part_of(b: Builder, position: Expr) -> Expr:
    block = b.let(position // BLOCK)
    highest_bit = 63 - llvm("llvm.ctlz", "int64", block, tirx.const(0, "bool"))
    shift = b.let(tirx.max(highest_bit - _DOUBLING_SHIFT, _PART_SHIFT))
    return b.let(((shift - _PART_SHIFT) << _DOUBLING_SHIFT) + (block >> shift))


def first_block(b: Builder, part: Expr) -> Expr:
    doublings = b.let(tirx.max((part >> _DOUBLING_SHIFT) - 1, 0))
    return b.let((part - (doublings << _DOUBLING_SHIFT)) << (doublings + _PART_SHIFT))


def sums_width(dim: int) -> int:
    return -(-(dim + 2) // LANES) * LANES


class Sums:
    """For each row: `dim` weighted values, the peak score, and the total weight."""

    def __init__(self, b: Builder, rows: int, dim: int) -> None:
        self._b, self.rows, self._dim = b, rows, dim
        self.array, self.peak, self.total = b.alloc("sums", (rows, sums_width(dim))), dim, dim + 1

    def clear(self) -> "Sums":
        for row in self._b.loop(self.rows, "row"):
            for start, count in spans(self._b, sums_width(self._dim), LANES):
                self.array[row, run(start, count)] = splat(0.0, count)
            self.array[row, self.peak] = splat(_FIRST_PEAK, 1)
        return self

    def copy(self, row: Expr, other: "Sums", its_row: Expr) -> None:
        for start, count in spans(self._b, sums_width(self._dim), LANES):
            self.array[row, run(start, count)] = other.array[its_row, run(start, count)]

    def merge(self, row: Expr, other: "Sums", its_row: Expr) -> None:
        b, own, part = self._b, self.array, other.array
        peaks = b.let(own[row, self.peak]), b.let(part[its_row, self.peak])
        peak = b.let(tirx.max(*peaks))
        old, new = (exp2_negative(b, each - peak) for each in peaks)
        for start, count in chain(spans(b, self._dim, LANES), [(self.total, 1)]):
            at = run(start, count)
            own[row, at] = fma(part[its_row, at], splat(new, count), own[row, at] * splat(old, count))
        own[row, self.peak] = peak
