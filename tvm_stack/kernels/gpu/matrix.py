"""Reading a matrix in its stored layout, and the embedding lookup."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tvm_stack.formats import Format, array_types, groups_of
from tvm_stack.formats.factors import Factor
from tvm_stack.formats.groups import CHUNK, GroupCodec
from tvm_stack.kernels.builder import Array, Expr, kernel_type, run
from tvm_stack.kernels.gpu.block import VECTOR_BYTES, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.codes import Scaling, float_levels, int8_levels
from tvm_stack.kernels.gpu.numbers import f32, level, widened
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.levels import quad_codes
from tvm_stack.ops import Embed, Matrix

OCTET = 8  # weights that are unpacked at a time


@dataclass(frozen=True)
class FloatPiece:
    """Adjacent weights of a row, in registers. With `scalings`, they are levels."""

    stored: Array
    scalings: list[Scaling]

    def levels(self, first: int, count: int) -> list[Expr]:
        return [widened(self.stored[i]) for i in range(first, first + count)]


@dataclass(frozen=True)
class CodePiece:
    """Adjacent weights of a quantized row, in registers and still packed."""

    b: GpuBuilder
    codec: GroupCodec
    quad: Callable[[int], Expr]  # gives four codes in the bytes of a word
    scalings: list[Scaling]  # one for each of its equal runs
    whole_codes: Array | None = None  # its words, if each level can be taken straight from them

    def levels(self, first: int, count: int) -> list[Expr]:
        """As f32, for whole quads."""
        form, places = self.codec.format, range(first, first + count)
        if words := self.whole_codes:  # the second half of a chunk of 4-bit codes is in the high bits
            return [
                level(words[i // 4 % 4], i % 4 * 8 + i // 16 * 4, form.bits, form.zero_point) for i in places
            ]
        return [x for i in places[::4] for x in float_levels(self.b, self.codec, self.quad(i // 4))]


Piece = FloatPiece | CodePiece


def int8_words(piece: Piece) -> list[Expr]:
    """The levels of an integer format's piece in order, four to a word."""
    assert isinstance(piece, CodePiece)
    return [
        int8_levels(piece.b, piece.codec, piece.quad(i)) for i in range(piece_size(piece.codec.format) // 4)
    ]


def piece_size(form: Format) -> int:
    """The weights in 16 bytes, but at least an octet and at most a chunk. Split codes make a whole chunk."""
    return CHUNK if form.bits < 8 else max(VECTOR_BYTES * 8 // form.bits, OCTET)


class Weights:
    """A matrix as kernel parameters. A row is read in pieces."""

    def __init__(self, b: GpuBuilder, matrix: Matrix) -> None:
        self._b, self.format, self.columns = b, matrix.format, matrix.columns
        types = [kernel_type(array) for array in array_types((matrix.rows, matrix.columns), matrix.format)]
        self.data = b.param("weights", types[0].shape, types[0].dtype)
        if matrix.format.quantized:
            codec = groups_of(matrix.format)
            names = [*(plane.suffix[1:] for plane in codec.planes[1:]), *codec.factor_arrays]
            # All arrays but the first, by name
            self.others = {
                name: b.param(name, kind.shape, kind.dtype)
                for name, kind in zip(names, types[1:], strict=True)
            }
            self.planes = [self.data, *self.others.values()][: len(codec.planes)]
        self.piece_size = piece_size(matrix.format)
        self.pieces: int = ceil_div(matrix.columns, self.piece_size)  # pieces in a row
        self.ragged: bool = self.pieces * self.piece_size > matrix.columns  # x ends within the last piece

    def fetch(self, row: Expr, piece: Expr) -> Piece:
        b, size = self._b, self.piece_size
        if not self.format.quantized:
            return FloatPiece(b.load(self.data, row, piece, size, self.ragged), [])
        codec, words = groups_of(self.format), {}
        for plane, array in zip(codec.planes, self.planes, strict=True):
            count = size * plane.bits // 8
            words[plane] = b.viewed(array[row, run(b.index(piece) * count, count)], "uint32")

        def stored(first: int, factor: Factor) -> Expr:
            span = factor.span
            index = (
                piece // (span // size)
                if span >= size
                else piece * (size // span) + first // span
                if span
                else 0
            )
            return self.others[factor.array][row, index]

        def quad(index: int) -> Expr:
            return quad_codes(codec, index, lambda plane, i: words[plane][i])

        scalings = [Scaling.of(b, codec, partial(stored, first)) for first in range(0, size, codec.run)]
        whole = self.format.bits in (4, 8) and not (codec.table or codec.float_levels)
        return CodePiece(b, codec, quad, scalings, words[codec.planes[0]] if whole else None)

    def read(self, row: Expr, piece: Expr) -> list[Expr]:
        """A piece's weights, as f32."""
        return self.values(self.fetch(row, piece))

    def values(self, fetched: Piece) -> list[Expr]:
        size = self.piece_size
        values, scalings = fetched.levels(0, size), fetched.scalings
        return (
            [scalings[i * len(scalings) // size].weight(x) for i, x in enumerate(values)]
            if scalings
            else values
        )


def embed(gpu: Gpu, op: Embed, reader: type[Weights]) -> tirx.PrimFunc:
    b = GpuBuilder(gpu)
    n = b.dim("n")
    indices = b.param("indices", (n,), "int32")
    weights = reader(b, op.matrix)
    out = b.param("out", (n, op.matrix.columns))
    threads = gpu.threads(min(gpu.schedule.threads, power_above(weights.pieces)))
    for (token,) in b.launch([n.astype("int32")], threads):
        row = b.let(indices[token], "row")
        known = tirx.all(row >= 0, row < op.matrix.rows)
        for piece in b.strided(weights.pieces, b.thread, threads):
            values = weights.read(b.let(tirx.Select(known, row, b.index(0)), "row"), piece)
            checked = [tirx.Select(known, value, f32(float("nan"))) for value in values]
            b.store(out, token, piece, checked, weights.ragged)
    return b.finish()
