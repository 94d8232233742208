"""Integer dot products with Arm's `sdot` and `smmla`.

Both multiply signed bytes, so no offset is needed. A 4-bit weight is packed signed, and goes to the high
half of a byte. Its products are 16 times too large, which the conversion to float takes out exactly, and at
no cost.

A tile's activations stay in registers while its columns go by, so that few integer sums are live at once.
"""

from collections.abc import Iterator, Sequence

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.cpu.dot import Dot, Products, Tile
from tvm_stack.kernels.cpu.vector import bitcast, like, llvm, splat


class NeonDot(Dot):
    """`sdot` takes its word of activations from any lane of a register."""

    def byte_flip(self, bits: int) -> int:
        return 0x88888888 - 2**32 if bits == 4 else 0

    def offset(self, word: Expr) -> Expr:
        return like(0, word)

    def products(self, tile: Tile) -> Products:
        for row, column, total in self._sums(tile):
            if tile.bits == 4:
                total = llvm("llvm.aarch64.neon.vcvtfxs2fp", "float32x4", total, tirx.const(4, "int32"))
            yield row, column, total

    def _sums(self, tile: Tile) -> Products:
        inputs = [_activations(tile, row) for row in range(tile.rows)]
        for column in range(tile.columns):
            sums = [tile.b.register(splat(0, 4, "int32")) for _ in inputs]
            for _, word, weights in _byte_vectors(tile, column):
                for total, x in zip(sums, inputs, strict=True):
                    total.value = _add("sdot", total.value, weights, _pick(x, [word] * 4))
            for row, total in enumerate(sums):
                yield row, column, total.value


class NeonI8mm(NeonDot):
    """`smmla` multiplies 8 bytes of two rows with 8 bytes of two channels.

    So a vector of weights has two words of two channels. A row with no partner takes `sdot` on that layout.
    """

    word_run = 2

    def _sums(self, tile: Tile) -> Products:
        pairs = [(row, min(row + 1, tile.rows - 1)) for row in range(0, tile.rows, 2)]
        inputs = [_side_by_side(tile, *pair) for pair in pairs]
        for column in range(tile.columns):
            # One list is for the column's first two channels, and one for its last two.
            sums = [[tile.b.register(splat(0, 4, "int32")) for _ in range(2)] for _ in pairs]
            for k_step, word, weights in _byte_vectors(tile, column):
                for (first, second), x, totals in zip(pairs, inputs, sums, strict=True):
                    name, total = "sdot" if first == second else "smmla", totals[k_step % 2]
                    total.value = _add(name, total.value, x[word // 2], weights)
            for (first, second), totals in zip(pairs, sums, strict=True):
                halves = [total.value for total in totals]
                if first == second:  # each channel's sum is in two lanes
                    yield first, column, llvm("llvm.aarch64.neon.addp", "int32x4", *halves)
                else:
                    yield first, column, _pick(halves, [0, 1, 4, 5])
                    yield second, column, _pick(halves, [2, 3, 6, 7])


def _activations(tile: Tile, row: int) -> list[Expr]:
    return [tile.b.let(tile.inputs(row, word, 4)) for word in (0, 4)]


def _side_by_side(tile: Tile, first: int, second: int) -> list[Expr]:
    """Four vectors, each with two words of one row and then the same two of the other."""
    words = _activations(tile, first) + _activations(tile, second)
    return [tile.b.let(_pick(words, [at, at + 1, at + 8, at + 9])) for at in range(0, 8, 2)]


def _byte_vectors(tile: Tile, column: int) -> Iterator[tuple[int, int, Expr]]:
    """Yields (weight word's index, activation word's index, the weights as one to a byte)."""
    for k_step in range(tile.bits):
        stored = tile.b.let(bitcast(tile.weights(k_step, column), "uint8"))
        if tile.bits == 8:
            yield k_step, k_step, stored
        else:
            yield k_step, k_step, tile.b.let(stored << like(4, stored))
            yield k_step, k_step + 4, tile.b.let(stored & like(0xF0, stored))


def _pick(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    return tirx.Shuffle(list(vectors), [tirx.const(lane, "int32") for lane in lanes])


def _add(instruction: str, total: Expr, left: Expr, right: Expr) -> Expr:
    operands = (bitcast(each, "int8") for each in (left, right))
    return llvm(f"llvm.aarch64.neon.{instruction}", "int32x4", total, *operands)
