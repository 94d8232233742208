"""The exact integer dot products of one group of 32 columns, for a tile of rows and output channels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm_stack.kernels.builder import Builder, Expr, lane_count
from tvm_stack.kernels.cpu.vector import bitcast, like, splat, unrolled

# A quantized row is, for each group: 8 words of int8, an f32 scale, and a word from `Dot.offset`.
SCALE_WORD, OFFSET_WORD, GROUP_WORDS = 8, 9, 10

Products = Iterator[tuple[int, int, Expr]]  # a row, a column, and its vector of sums: int32 or float32


@dataclass(frozen=True)
class Tile:
    """A column is a vector of output channels. A k_step is one word of each channel's stored weights."""

    b: Builder
    bits: int  # a weight's width; 32 weights take this many words
    rows: int
    columns: int
    lanes: int
    unroll: int  # k_steps
    weights: Callable[[Expr, int], Expr]  # (k_step, column): a vector of words
    inputs: Callable[[int, Expr, int], Expr]  # (row, first word, count): words of its quantized activations

    def input(self, row: int, word: Expr) -> Expr:
        """One word of the row's activations, repeated in every lane."""
        return splat(self.inputs(row, word, 1), self.lanes)

    def byte_vectors(self) -> Iterator[tuple[Expr, list[Expr]]]:
        """Yields each word of activations, with each column's weights for it, one to a byte."""
        b = self.b
        for k_step in unrolled(b, self.bits, self.bits if self.rows == 1 else self.unroll):
            stored = [b.let(self.weights(k_step, column)) for column in range(self.columns)]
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

    def byte_flip(self, bits: int) -> int:
        """The mask that is XORed into each stored word as it is packed."""
        return 0

    def offset(self, word: Expr) -> Expr:
        """How a row stores -8 times the sum of a group's int8s, which cancels the weights' zero point."""
        return word & 0xFFFF  # as two int16s

    def products(self, tile: Tile) -> Products:
        b = tile.b
        # A group of 4-bit products fits int16, offset and all (32 * 8 * 127), so it is widened only once.
        narrow = tile.bits == 4
        starts = [
            bitcast(tile.input(row, OFFSET_WORD), "int16") if narrow else splat(0, tile.lanes, "int32")
            for row in range(tile.rows)
        ]
        sums = [[b.register(start) for _ in range(tile.columns)] for start in starts]
        for word, vectors in tile.byte_vectors():
            for row, registers in enumerate(sums):
                x = b.let(tile.input(row, word))
                for total, w in zip(registers, vectors, strict=True):
                    pairs = self._pair_products(b, w, x, signed=not narrow)
                    total.value = self._add(total.value, pairs if narrow else self._add_halves(b, pairs))
        for column in range(tile.columns):
            for row, registers in enumerate(sums):
                total = registers[column]
                yield row, column, self._add_halves(b, total.value) if narrow else total.value

    def _add(self, total: Expr, more: Expr) -> Expr:
        if lane_count(total) == lane_count(bitcast(total, "int32")):
            return total + more
        # The sum is unsigned, since a partial sum of int16s may wrap around.
        return bitcast(bitcast(total, "uint16") + bitcast(more, "uint16"), "int16")

    def _pair_products(self, b: Builder, w: Expr, x: Expr, signed: bool) -> Expr:
        """int16 lanes, each the sum of two adjacent bytes' products."""
        w, x = b.let(bitcast(w, "int16")), b.let(bitcast(x, "int16"))
        return _low_half(w, 8) * _low_half(x, 8) + (w >> 8) * (x >> 8)

    def _add_halves(self, b: Builder, pairs: Expr) -> Expr:
        words = b.let(bitcast(pairs, "int32"))
        return _low_half(words, 16) + (words >> 16)


def _low_half(value: Expr, bits: int) -> Expr:
    """Sign-extends the low half. The left shift is unsigned, since a signed one may not overflow."""
    signed = f"int{2 * bits}"
    return bitcast(bitcast(value, "u" + signed) << bits, signed) >> bits
