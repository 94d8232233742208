"""Reading a matrix in its stored layout, and the embedding lookup."""

from dataclasses import dataclass

from tvm import tirx

from tvm_stack.formats import Format, array_types
from tvm_stack.kernels.builder import Array, Expr, kernel_type, run
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.intrinsics import word
from tvm_stack.kernels.gpu.numbers import f32, level, widened
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.ops import Embed, Matrix

OCTET = 8  # weights that are unpacked at a time


@dataclass(frozen=True)
class Piece:
    """Adjacent weights of a row, in registers and still packed."""

    format: Format
    stored: Array  # holds words, for an integer format
    scale: Expr | None

    def unscaled(self, index: int) -> Expr:
        form = self.format
        if not form.quantized:
            return widened(self.stored[index])
        half, byte = divmod(index, VECTOR_BYTES)  # a 4-bit group's second half is in the high bits
        return level(self.stored[byte // 4], byte % 4 * 8 + half * 4, form.bits, form.zero_point)

    def int8_words(self) -> list[Expr]:
        """The integers less their zero point, in order, four to a word."""
        words = [self.stored[i] for i in range(QUAD)]
        if self.format.bits == 4:
            words = [packed >> word(shift) & word(0x0F0F0F0F) for shift in (0, 4) for packed in words]
        if not self.format.zero_point:
            return words
        # Each byte is raised so that its zero point is 128, with no carry, and then its top bit is flipped.
        raised = word((128 - self.format.zero_point) * 0x01010101)
        return [packed + raised ^ word(0x80808080) for packed in words]


class Weights:
    """A matrix as kernel parameters. A row is read in pieces of 16 bytes, or for f32 of an octet."""

    def __init__(self, b: GpuBuilder, matrix: Matrix) -> None:
        self._b, self.format = b, matrix.format
        types = [kernel_type(array) for array in array_types((matrix.rows, matrix.columns), matrix.format)]
        self.data = b.param("weights", types[0].shape, types[0].dtype)
        if matrix.format.quantized:
            self.scales = b.param("scales", types[1].shape, types[1].dtype)
        self.piece_size = max(VECTOR_BYTES * 8 // matrix.format.bits, OCTET)
        self.pieces: int = ceil_div(matrix.columns, self.piece_size)  # pieces in a row
        self.ragged: bool = self.pieces * self.piece_size > matrix.columns  # the last piece ends in zeros

    def fetch(self, row: Expr, piece: Expr) -> Piece:
        b, form = self._b, self.format
        if not form.quantized:
            return Piece(form, b.load(self.data, row, piece, self.piece_size, self.ragged), None)
        words = b.viewed(self.data[row, run(b.index(piece) * VECTOR_BYTES, VECTOR_BYTES)], "uint32")
        scale = self.scales[row, piece // (form.group_size // self.piece_size)]
        return Piece(form, words, b.let(scale.astype("float32")))

    def read(self, row: Expr, piece: Expr) -> list[Expr]:
        """A piece's weights, as f32."""
        fetched = self.fetch(row, piece)
        values = [fetched.unscaled(i) for i in range(self.piece_size)]
        return values if fetched.scale is None else [value * fetched.scale for value in values]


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
