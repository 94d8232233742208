"""Integer dot products with Arm's `sdot` and `smmla`.

Both multiply signed bytes, so no offset is needed. A q4 weight is packed signed, and goes to the high
half of a byte. Its products are 16 times too large, which the conversion to float takes out exactly, and at
no cost.

A tile's activations stay in registers while its columns go by, so that few integer sums are live at once.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from tvm import tirx

from tvm_stack.formats.groups import GroupCodec, Plane
from tvm_stack.kernels.builder import Builder, Expr
from tvm_stack.kernels.cpu.dot import Dot, Products, Tile, byte_table
from tvm_stack.kernels.cpu.vector import bitcast, like, llvm, splat
from tvm_stack.kernels.levels import quad_codes


class NeonDot(Dot):
    """`sdot` takes its word of activations from any lane of a register."""

    def byte_flip(self, codec: GroupCodec) -> int:
        return 0x88888888 - 2**32 if _in_high_halves(codec) else 0

    def leaves_offset(self, codec: GroupCodec) -> bool:
        return False

    def half_sum(self, low: Expr, high: Expr) -> Expr:
        return like(0, low)

    def look_up(self, b: Builder, table: Sequence[int], codes: Expr) -> Expr:
        return llvm("llvm.aarch64.neon.tbl1", "int8x16", byte_table(table, 16), bitcast(codes, "int8"))

    def products(self, tile: Tile) -> Products:
        for row, column, total in self._sums(tile):
            if _in_high_halves(tile.codec):
                total = llvm("llvm.aarch64.neon.vcvtfxs2fp", "float32x4", total, tirx.const(4, "int32"))
            yield row, column, total

    def _sums(self, tile: Tile) -> Products:
        inputs = [_activations(tile, row) for row in range(tile.rows)]
        for column in range(tile.columns):
            sums = [tile.b.register(splat(0, 4, "int32")) for _ in inputs]
            for _, word, weights in self._signed_bytes(tile, column):
                for total, x in zip(sums, inputs, strict=True):
                    total.value = _add("sdot", total.value, weights, _pick(x, [word] * 4))
            for row, total in enumerate(sums):
                yield row, column, total.value

    def _signed_bytes(self, tile: Tile, column: int) -> Iterator[tuple[int, int, Expr]]:
        """Yields (weight word's index, activation word's index, the weights as one to a byte)."""
        b, codec = tile.b, tile.codec
        if _in_high_halves(codec):
            for k_step in range(tile.bits):
                stored = b.let(bitcast(tile.weights(k_step, column), "uint8"))
                yield k_step, k_step, b.let(stored << like(4, stored))
                yield k_step, k_step + 4, b.let(stored & like(0xF0, stored))
            return
        for quad in tile.quads:
            codes = bitcast(quad_codes(codec, quad, partial(self._plane_word, tile, column, quad)), "uint8")
            levels = codes - like(codec.format.zero_point, codes)
            yield quad, quad, b.let(self.look_up(b, codec.table, codes) if codec.table else levels)

    def _plane_word(self, tile: Tile, column: int, quad: int, plane: Plane, index: int) -> Expr:
        return tile.plane_word(plane, index, column)


class NeonI8mm(NeonDot):
    """`smmla` multiplies 8 bytes of two rows with 8 bytes of two channels.

    So a vector of weights has two words of two channels. A row with no partner takes `sdot` on that layout.
    """

    word_run = 2

    def _plane_word(self, tile: Tile, column: int, quad: int, plane: Plane, index: int) -> Expr:
        """A plane of one bit has one word for a channel. It is repeated, with the other quad's bit moved."""
        words, part = tile.plane_word(plane, index, column), quad % 2
        if plane.bits > 1:
            return words
        words = tile.b.let(words)
        pair = [words << 1, words] if part else [words, words >> 1]
        return _pick(pair, [2 * part, 2 * part + 4, 2 * part + 1, 2 * part + 5])

    def _sums(self, tile: Tile) -> Products:
        pairs = [(row, min(row + 1, tile.rows - 1)) for row in range(0, tile.rows, 2)]
        inputs = [_side_by_side(tile, *pair) for pair in pairs]
        for column in range(tile.columns):
            # One list is for the column's first two channels, and one for its last two.
            sums = [[tile.b.register(splat(0, 4, "int32")) for _ in range(2)] for _ in pairs]
            for k_step, word, weights in self._signed_bytes(tile, column):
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


def _in_high_halves(codec: GroupCodec) -> bool:
    return codec.plain and codec.format.bits == 4


def _pick(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    return tirx.Shuffle(list(vectors), [tirx.const(lane, "int32") for lane in lanes])


def _add(instruction: str, total: Expr, left: Expr, right: Expr) -> Expr:
    operands = (bitcast(each, "int8") for each in (left, right))
    return llvm(f"llvm.aarch64.neon.{instruction}", "int32x4", total, *operands)
