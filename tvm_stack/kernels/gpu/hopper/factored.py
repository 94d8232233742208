"""A slab of a quantized format that f16 arithmetic cannot unpack. Its weights are worked out in f32.

A thread's 32 weights are laid out as one stored chunk, whose quad q has two weights of each of its rows,
from octet q of the slab. Each plane is [vectors, 256 threads, up to 4 words]. After the planes, each of the
128 rows has a record with its factors for the slab's columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from tvm import tirx

from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import CHUNK, GroupCodec, Plane
from tvm_stack.kernels.builder import Array, Expr, reinterpreted, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.codes import Scaling, element_of, float_levels
from tvm_stack.kernels.gpu.hopper.warpgroup import CONSUMERS, PANEL
from tvm_stack.kernels.gpu.intrinsics import pack_f16, permute, word
from tvm_stack.kernels.gpu.matrix import CodePiece, Weights
from tvm_stack.kernels.levels import QUADS, quad_codes

Row = Callable[[Expr], tuple[Expr, Expr]]  # for one of a thread's two sides: its row, and whether it exists


@dataclass(frozen=True)
class Slab:
    codec: GroupCodec

    @cached_property
    def _record(self) -> tuple[dict[str, int], int]:
        """The first byte of each array's elements in a record, and its words. Wide elements come first."""
        starts, size = {}, 0
        for factor in sorted(self.codec.factor_arrays.values(), key=lambda factor: -factor.size):
            starts[factor.array], size = size, size + factor.count(PANEL) * factor.size
        return starts, ceil_div(size, 4)

    @property
    def words(self) -> int:
        return int(self._record_at(CONSUMERS // 4, 0))

    def _record_at(self, quad: Expr, side: Expr) -> Expr:
        return (2 * quad + side) * self._record[1] + CONSUMERS * self.codec.format.bits

    def _byte_in_record(self, factor: Factor, column: Expr) -> Expr:
        index = column // factor.span if 0 < factor.span < PANEL else 0
        return self._record[0][factor.array] + index * factor.size

    def _word_at(self, plane: Plane, thread: Expr, index: Expr) -> Expr:
        lanes = min(plane.bits, QUAD)
        return (index // lanes * CONSUMERS + thread) * lanes + (index % lanes + CONSUMERS * plane.shift)

    def pack(
        self, b: GpuBuilder, stored: Weights, row_of: Row, first: Expr, put: Callable[[Expr, Expr], None]
    ) -> None:
        """Writes this thread's words of the slab that starts at column `first`."""
        for plane, array in zip(self.codec.planes, stored.planes, strict=True):
            for index in b.loop(plane.bits, "index"):
                value = b.register(word(0))
                for field in b.loop(CHUNK // plane.bits, "field"):
                    slot, byte = field // 4, field % 4
                    row, exists = row_of(byte // 2)
                    column = b.let(first + (slot * plane.bits + index) * 8 + b.thread % 4 * 2 + byte % 2)
                    with b.when(tirx.all(exists, column < stored.columns)):
                        width = 4 * plane.bits
                        held = array[row, column // CHUNK * width + column % width].astype("uint32")
                        code = held >> (column % CHUNK // width * plane.bits).astype("uint32")
                        at = (8 * byte + slot * plane.bits).astype("uint32")
                        value.value = value.value | (code & word((1 << plane.bits) - 1)) << at
                put(self._word_at(plane, b.thread, index), value.value)
        with b.when(b.thread % 4 < 2):
            (row, exists), record = row_of(b.thread % 4), b.zeros("record", (self._record[1],), "uint32")
            with b.when(tirx.all(exists, first < stored.columns)):
                for factor in self.codec.factor_arrays.values():
                    for column in range(0, PANEL, factor.span or PANEL):
                        index = (first + column) // factor.span if factor.span else 0
                        bits = reinterpreted(
                            stored.others[factor.array][row, index], f"uint{8 * factor.size}"
                        )
                        at, byte = divmod(self._byte_in_record(factor, column), 4)
                        record[at] = record[at] | bits.astype("uint32") << word(8 * byte)
            for i in range(self._record[1]):
                put(self._record_at(b.thread // 4, b.thread % 4) + i, record[i])

    def unpack(self, b: GpuBuilder, pool: Array, start: Expr, first_step: int, steps: int) -> Array:
        """This thread's left operands for some steps of 16 columns, from the slab at `start` in the pool."""

        @cache
        def vector(plane: Plane | None, first: int) -> Array:
            """Words of a plane from `first` on, or with no plane the record of side `first`."""
            count = min(plane.bits, QUAD) if plane else self._record[1]
            at = self._word_at(plane, b.thread, first) if plane else self._record_at(b.thread // 4, first)
            at, words = b.let(start + at, "at"), b.alloc("words", (count,), "uint32")
            for i in range(0, count, lanes := count & -count):
                words[run(i, lanes)] = pool[run(at + i, lanes)]
            return words

        @cache
        def scaling(side: int, column: int) -> Scaling:
            return self._scaling(b, vector(None, side).__getitem__, column)

        left = b.alloc("left", (steps, QUAD), "uint32")
        for i, quad in enumerate(range(QUADS)[2 * first_step : 2 * (first_step + steps)]):
            codes = quad_codes(self.codec, quad, lambda plane, at: vector(plane, at - at % QUAD)[at % QUAD])
            levels, size = float_levels(b, self.codec, codes), self.codec.format.group_size
            for side in range(2):
                weights = map(scaling(side, 8 * quad // size * size).weight, levels[2 * side : 2 * side + 2])
                left[i // 2, i % 2 * 2 + side] = pack_f16(*weights)
        return left

    def e4m3_operands(self, b: GpuBuilder, pool: Array, start: Expr, steps: int) -> tuple[Array, list[Expr]]:
        """FP8 codes as left operands for steps of 32 columns, within a group, and their rows' scales."""
        left, (plane,) = b.alloc("left", (steps, QUAD), "uint32"), self.codec.planes
        for step in range(steps):
            slab, first = divmod(step * QUAD, QUADS)
            at = b.let(start + slab * self.words + self._word_at(plane, b.thread, first), "at")
            words = b.viewed(pool[run(at, QUAD)], "uint32")
            for i in range(QUAD):
                halves = word(0x07060302 if i % 2 else 0x05040100)
                left[step, i] = permute(words[i // 2 * 2], words[i // 2 * 2 + 1], halves)
        at = b.let(start + self._record_at(b.thread // 4, 0), "at")
        scales = b.viewed(pool[run(at, 2)], "uint32")
        return left, [reinterpreted(scales[side], "float32") for side in range(2)]

    def piece(
        self, b: GpuBuilder, at: Callable[[Expr], Expr], quad: Expr, side: Expr, column: Expr, size: int
    ) -> CodePiece:
        """Gathers `size` weights of one row from that column of the slab on. `at` reads the slab's words."""

        def two_codes(octet: Expr, thread: Expr) -> Expr:
            codes = quad_codes(self.codec, octet, lambda plane, i: at(self._word_at(plane, thread, i)))
            return codes >> (16 * side).astype("uint32") & word(0xFFFF)

        def codes(index: int) -> Expr:
            halves = (two_codes(column // 8 + index // 2, 4 * quad + index % 2 * 2 + i) for i in range(2))
            return next(halves) | next(halves) << word(16)

        def record(index: Expr) -> Expr:
            return at(self._record_at(quad, side) + index)

        scalings = [self._scaling(b, record, column + first) for first in range(0, size, self.codec.run)]
        return CodePiece(b, self.codec, codes, scalings)

    def _scaling(self, b: GpuBuilder, record: Callable[[Expr], Expr], column: Expr) -> Scaling:
        def stored(factor: Factor) -> Expr:
            byte = self._byte_in_record(factor, column)
            return element_of(record(byte // 4), byte % 4, factor)

        return Scaling.of(b, self.codec, stored)
