"""Matrices in the order in which the GEMM's threads take them, so that a stage is one run of bytes.

The matrix is [tiles, slabs, words]. A tile has 128 rows, and a slab 64 of their columns; zeros pad both.
A slab is [vectors, 256 threads, 4 words], and then for integers [64 quads, 2 groups] words of two scales.
Four threads form a quad, and share two rows: adjacent ones, or a gate's and its up projection's.
A thread has 16 pairs of adjacent weights, in the order of `wgmma`'s operands. A pair's second weight is
16 bits above its first, and a word holds as many pairs as fit. Integers are unsigned.
That holds for floats and for plain integer formats. `factored.py` has the slab of all others.
"""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tvm_stack.formats import ArrayType, Format, groups_of
from tvm_stack.kernels.builder import Array, Expr, reinterpreted
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.codes import Scaling
from tvm_stack.kernels.gpu.hopper.factored import Slab
from tvm_stack.kernels.gpu.hopper.warpgroup import CONSUMERS, PANEL
from tvm_stack.kernels.gpu.intrinsics import word
from tvm_stack.kernels.gpu.matrix import FloatPiece, Piece, Weights, piece_size
from tvm_stack.kernels.gpu.numbers import f32, widened
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.ops import Matrix

ROWS, QUADS = 128, 64  # of a tile
PAIRS = 16  # of a thread, in a slab
_WHOLE_SLABS = 2  # a row has a multiple of this many, which the deepest stage takes


@dataclass(frozen=True)
class Layout:
    matrix: Matrix

    @property
    def tiles(self) -> int:
        return int(ceil_div(self.matrix.rows, ROWS))

    @property
    def slabs(self) -> int:
        return int(ceil_div(self.matrix.columns, _WHOLE_SLABS * PANEL)) * _WHOLE_SLABS

    @property
    def factored(self) -> Slab | None:
        form = self.matrix.format
        return Slab(groups_of(form)) if form.quantized and not groups_of(form).plain else None

    @property
    def pairs_per_word(self) -> int:
        return 16 // self.matrix.format.bits

    @property
    def scales_at(self) -> int:
        return CONSUMERS * PAIRS // self.pairs_per_word

    @property
    def slab_words(self) -> int:
        if self.factored:
            return self.factored.words
        return self.scales_at + 2 * QUADS if self.matrix.format.quantized else self.scales_at

    @property
    def array(self) -> ArrayType:
        return ArrayType((self.tiles, self.slabs * self.slab_words), "uint32")

    def row(self, quad: Expr, side: Expr) -> tuple[Expr, Expr]:
        """One of a quad's two rows, and whether it exists. Quads are counted through all the tiles."""
        if self.matrix.paired:
            return quad + side * self.matrix.outputs, quad < self.matrix.outputs
        return 2 * quad + side, 2 * quad + side < self.matrix.rows

    def quad(self, row: Expr) -> tuple[Expr, Expr]:
        """The inverse of `row`."""
        outputs = self.matrix.outputs
        return (row % outputs, row // outputs) if self.matrix.paired else (row // 2, row % 2)


def offset(form: Format) -> int:
    """What a packed integer has above its value."""
    return 1 << form.bits - 1


def pack(gpu: Gpu, matrix: Matrix) -> tirx.PrimFunc:
    """A block for each slab, whose threads write the words that they will read in the GEMM."""
    b, layout, form = GpuBuilder(gpu), Layout(matrix), matrix.format
    stored = Weights(b, matrix)
    packed = b.param("matrix", layout.array.shape, layout.array.dtype)

    def bits(row: Expr, column: Expr) -> Expr:
        if form.bits == 4:  # a group's second half is in the high bits
            byte = stored.data[row, column // 32 * 16 + column % 16].astype("uint32")
            return byte >> (column // 16 % 2 * 4).astype("uint32") & word(0xF)
        unsigned = reinterpreted(stored.data[row, column], f"uint{form.bits}").astype("uint32")
        return unsigned ^ word(offset(form)) if form.quantized else unsigned

    for tile, slab in b.launch([layout.tiles, layout.slabs], CONSUMERS):
        quad, first = b.let(tile * QUADS + b.thread // 4, "quad"), b.let(slab * layout.slab_words, "first")
        if layout.factored:

            def put(at: Expr, value: Expr, tile: Expr = tile, first: Expr = first) -> None:
                packed[tile, first + at] = value

            layout.factored.pack(b, stored, partial(layout.row, quad), slab * PANEL, put)
            continue
        for index in b.loop(PAIRS // layout.pairs_per_word, "index"):
            value = b.register(word(0))
            for slot in range(layout.pairs_per_word):
                pair = b.let(index * layout.pairs_per_word + slot, "pair")
                row, exists = layout.row(quad, pair % 2)
                column = b.let(slab * PANEL + pair // 2 * 8 + b.thread % 4 * 2, "column")
                with b.when(tirx.all(exists, column < matrix.columns)):
                    both = bits(row, column) | bits(row, column + 1) << word(16)
                    value.value = value.value | both << word(slot * form.bits)
            packed[tile, first + (index // QUAD * CONSUMERS + b.thread) * QUAD + index % QUAD] = value.value
        if form.quantized:
            with b.when(b.thread % 4 < 2):
                scales, group = b.register(word(0)), b.let(slab * 2 + b.thread % 4, "group")
                for side in range(2):
                    row, exists = layout.row(quad, side)
                    with b.when(tirx.all(exists, group < matrix.columns // form.group_size)):
                        scale = reinterpreted(stored.others["scales"][row, group], "uint16").astype("uint32")
                        scales.value = scales.value | scale << word(16 * side)
                packed[tile, first + layout.scales_at + b.thread // 4 * 2 + b.thread % 4] = scales.value
    return b.finish()


class PackedWeights(Weights):
    """The GEMM copies `data` as it is. Other kernels, such as a tied embedding, gather their pieces."""

    def __init__(self, b: GpuBuilder, matrix: Matrix) -> None:
        self._b, self.format, self.layout = b, matrix.format, Layout(matrix)
        self.data: Array = b.param("matrix", self.layout.array.shape, self.layout.array.dtype)
        self.piece_size = piece_size(matrix.format)
        self.pieces, self.ragged = matrix.columns // self.piece_size, False

    def fetch(self, row: Expr, piece: Expr) -> Piece:
        b, layout, form = self._b, self.layout, self.format
        quad, side = (b.let(each) for each in layout.quad(b.index(row)))
        start = b.let(b.index(piece) * self.piece_size, "start")
        tile, first = quad // QUADS, b.let(start // PANEL * layout.slab_words, "first")
        if slab := layout.factored:
            return slab.piece(
                b, lambda at: self.data[tile, first + at], quad % QUADS, side, start % PANEL, self.piece_size
            )
        values = b.alloc("gathered", (self.piece_size,))
        for i in b.unrolled(self.piece_size):
            pair, thread = b.let((start + i) % PANEL // 8 * 2 + side, "pair"), quad % QUADS * 4 + i % 8 // 2
            index, slot = pair // layout.pairs_per_word, pair % layout.pairs_per_word
            held = self.data[tile, first + (index // QUAD * CONSUMERS + thread) * QUAD + index % QUAD]
            field = held >> (slot * form.bits + i % 2 * 16).astype("uint32") & word((1 << form.bits) - 1)
            values[i] = (
                field.astype("float32") - f32(offset(form)) if form.quantized else _float(field, form.name)
            )
        if not form.quantized:
            return FloatPiece(values, [])
        scales = self.data[tile, first + layout.scales_at + quad % QUADS * 2 + start // form.group_size % 2]
        return FloatPiece(values, [Scaling(b.let(_float(scales >> (side * 16).astype("uint32"), "f16")))])


def _float(bits: Expr, name: str) -> Expr:
    """From the low half of a word."""
    half = bits.astype("uint16")
    return widened(reinterpreted(half, "float16") if name == "f16" else half)
