"""The exact integer dot products of a run of columns that share a scale, for a tile of rows and channels."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_stack.formats.groups import GroupCodec, Plane
from tvm_stack.kernels.builder import Builder, Expr, lane_count
from tvm_stack.kernels.cpu.vector import bitcast, like, splat, unrolled
from tvm_stack.kernels.levels import QUADS, quad_codes

# A quantized row is, for each group: 8 words of int8, an f32 scale, and a word from `Dot.offset`.
SCALE_WORD, OFFSET_WORD, GROUP_WORDS = 8, 9, 10
# After all the groups come their sums, which only some formats read. For each group they are a word from
# `Dot.half_sum` for each half, and then in f32 minus the sum of the values of each half and of the whole.
FLOAT_SUMS, SUM_WORDS = 2, 5
HALF = QUADS // 2

Products = Iterator[tuple[int, int, Expr]]  # a row, a column, and its vector of sums: int32 or float32


@dataclass(frozen=True)
class Tile:
    """A column is a vector of output channels. A k_step is one word of each channel's stored weights."""

    b: Builder
    codec: GroupCodec
    quads: range  # of the chunk: all, or one half
    rows: int
    columns: int
    lanes: int
    unroll: int  # k_steps
    weights: Callable[[Expr, int], Expr]  # (k_step, column): a vector of words
    inputs: Callable[[int, Expr, int], Expr]  # (row, first word, count): words of its quantized activations
    sums: Callable[[int, int], Expr]  # (row, word): one word of its sums
    # (quad, column, what unpacks their codes): those codes, if a block's tiles share them
    shared_codes: Callable[[int, int, Callable[[], Expr]], Expr] | None = None

    @property
    def bits(self) -> int:
        return self.codec.format.bits

    def input(self, row: int, word: Expr) -> Expr:
        """One word of the row's activations, repeated in every lane."""
        return splat(self.inputs(row, word, 1), self.lanes)

    def half_sums(self, row: int, quads: range, dtype: str) -> Expr:
        """Adds up the row's words from `Dot.half_sum` for those quads, as lanes of that type."""
        words = (splat(self.sums(row, quad // HALF), self.lanes) for quad in quads[::HALF])
        return functools.reduce(operator.add, (bitcast(word, dtype) for word in words))

    def plane_word(self, plane: Plane, index: int, column: int) -> Expr:
        return bitcast(self.weights(plane.shift + index, column), "uint32")

    def _codes(self, quad: int, column: int) -> Expr:
        def unpack() -> Expr:
            word = functools.partial(self.plane_word, column=column)
            return bitcast(quad_codes(self.codec, quad, word), "int32")

        return self.shared_codes(quad, column, unpack) if self.shared_codes else self.b.let(unpack())

    def byte_vectors(self, quads: range) -> Iterator[tuple[Expr, list[Expr]]]:
        """Yields each word of activations, with each column's codes for it, one to a byte."""
        b, columns = self.b, range(self.columns)
        if len(quads) < QUADS or self.bits not in (4, 8) or self.shared_codes:
            for quad in quads:
                yield quad, [self._codes(quad, column) for column in columns]
            return
        for k_step in unrolled(b, self.bits, self.bits if self.rows == 1 else self.unroll):
            stored = [b.let(self.weights(k_step, column)) for column in columns]
            if self.bits == 8:
                yield k_step, stored
            else:
                yield k_step, [b.let(vector & like(0x0F0F0F0F, vector)) for vector in stored]
                yield k_step + 4, [b.let((vector >> 4) & like(0x0F0F0F0F, vector)) for vector in stored]


class Dot:
    """The portable dot product. An instruction set that has a faster one overrides it."""

    # Adjacent k_steps of a channel: [k_step // word_run][channel][k_step % word_run]. The vector of
    # `weights(k_step, column)` is then part `k_step % word_run` of the column's run.
    word_run = 1
    most_float_sums = 128  # vectors of a tile that stay in registers, beside its integer sums

    def byte_flip(self, codec: GroupCodec) -> int:
        """The mask that is XORed into each stored word as it is packed."""
        return 0

    def offset(self, word: Expr, scale: Expr) -> Expr:
        """How a row stores -8 times the sum of a group's int8s, which cancels q4's zero point."""
        return bitcast(word.astype("float32") * scale, "int32")

    def leaves_offset(self, codec: GroupCodec) -> bool:
        """Whether its products lack `offset`. The multiply by the row's scale then adds that for free."""
        return codec.plain and codec.format.bits == 4

    def half_sum(self, low: Expr, high: Expr) -> Expr:
        """How a row stores minus the sum of 16 int8s. `low` is that of each word's first two bytes."""
        return low & 0xFFFF | bitcast(bitcast(high, "uint32") << 16, "int32")

    def look_up(self, b: Builder, table: Sequence[int], codes: Expr) -> Expr:
        """Replaces each byte of a vector of words by its entry in a table of 16 bytes."""
        codes = b.let(bitcast(codes, "uint8"))
        entries = [like(entry & 0xFF, codes) for entry in table]
        for bit in (1, 2, 4, 8):
            unset = tirx.EQ(codes & like(bit, codes), like(0, codes))
            entries = [tirx.Select(unset, *entries[i : i + 2]) for i in range(0, len(entries), 2)]
        return bitcast(entries[0], "int32")

    def products(self, tile: Tile) -> Products:
        # An int16 lane takes two products from each quad. Where they fit, they are widened only once.
        peak = max(map(abs, tile.codec.level_range))
        fitting = [count for count in (QUADS, HALF) if 2 * count * peak * 127 < 2**15]
        step = min(fitting[0] if fitting else QUADS, len(tile.quads))
        runs = [
            self._lane_sums(tile, tile.quads[first : first + step], narrow=bool(fitting))
            for first in range(0, len(tile.quads), step)
        ]
        for row in range(tile.rows):
            for column in range(tile.columns):
                parts = (sums[row][column] for sums in runs)
                widened = (self._add_halves(tile.b, part) if fitting else part for part in parts)
                yield row, column, functools.reduce(operator.add, widened)

    def _lane_sums(self, tile: Tile, quads: range, narrow: bool) -> list[list[Expr]]:
        """For each row and column: if `narrow`, int16 lanes from unsigned bytes, and else int32 lanes."""
        b, bias = tile.b, unsigned_bias(tile.codec) if narrow else 0

        def start(row: int) -> Expr:
            if not bias or self.leaves_offset(tile.codec):
                return bitcast(splat(0, tile.lanes, "int32"), "int16" if narrow else "int32")
            return bitcast(tile.half_sums(row, quads, "uint16") << bias.bit_length() - 1, "int16")

        sums = [[b.register(value) for _ in range(tile.columns)] for value in map(start, range(tile.rows))]
        for word, vectors in self._weight_bytes(tile, quads, bias):
            for row, registers in enumerate(sums):
                x = b.let(tile.input(row, word))
                for total, w in zip(registers, vectors, strict=True):
                    pairs = self._pair_products(b, w, x, signed=not narrow)
                    total.value = self._add(b, total.value, pairs if narrow else self._add_halves(b, pairs))
        return [[total.value for total in registers] for registers in sums]

    def _weight_bytes(self, tile: Tile, quads: range, bias: int) -> Iterator[tuple[Expr, list[Expr]]]:
        """`Tile.byte_vectors`, with the codes of a table turned into their levels plus `bias`."""
        table = [level + bias for level in tile.codec.table]
        for word, vectors in tile.byte_vectors(quads):
            yield word, [tile.b.let(self.look_up(tile.b, table, x)) for x in vectors] if table else vectors

    def _add(self, b: Builder, total: Expr, more: Expr) -> Expr:
        if lane_count(total) == lane_count(bitcast(total, "int32")):
            return total + more
        # The sum is unsigned, since a partial sum of int16s may wrap around.
        return bitcast(bitcast(total, "uint16") + bitcast(more, "uint16"), "int16")

    def _pair_products(self, b: Builder, w: Expr, x: Expr, signed: bool) -> Expr:
        """int16 lanes, each the sum of two adjacent bytes' products."""
        w, x = b.let(bitcast(w, "int16")), b.let(bitcast(x, "int16"))
        return low_half(w, 8) * low_half(x, 8) + (w >> 8) * (x >> 8)

    def _add_halves(self, b: Builder, pairs: Expr) -> Expr:
        words = b.let(bitcast(pairs, "int32"))
        return low_half(words, 16) + (words >> 16)


def unsigned_bias(codec: GroupCodec) -> int:
    """What is added to a level to make it an unsigned byte: 0, or a power of two."""
    lowest = codec.level_range[0]
    return 1 << (-lowest - 1).bit_length() if lowest else 0


def byte_table(table: Sequence[int], count: int) -> Expr:
    """An int8 vector of `count` lanes that repeats the table."""
    entries = [tirx.const((table[i % len(table)] + 128) % 256 - 128, "int8") for i in range(count)]
    return tirx.Shuffle(entries, [tirx.const(i, "int32") for i in range(count)])


def low_half(value: Expr, bits: int) -> Expr:
    """Sign-extends the low half. The left shift is unsigned, since a signed one may not overflow."""
    signed = f"int{2 * bits}"
    return bitcast(bitcast(value, "u" + signed) << bits, signed) >> bits
