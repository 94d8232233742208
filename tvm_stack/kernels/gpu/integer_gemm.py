"""GEMM on int8 activations and integer weights, by dot products of four."""

from tvm import tirx

from tvm_stack.formats import groups_of
from tvm_stack.formats.groups import CHUNK, GroupCodec
from tvm_stack.kernels.builder import Expr, reinterpreted
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.codes import Scaling
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.matrix import int8_words
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.quantized import GROUP_WORDS, Quantized, add_dot_products
from tvm_stack.kernels.gpu.tile import Accumulator, Tile, tile_shape

# A tile's row has the levels of this many groups, and then their scales, which fill one more quad.
# A weight's row has such a quad for each term: the scale and any offset of each run in a group.
_GROUPS = QUAD
_SCALES = _GROUPS * GROUP_WORDS


def _terms(codec: GroupCodec) -> int:
    return CHUNK // codec.run * (2 if codec.offset else 1)


class _Sums(Accumulator):
    def __init__(self, b: GpuBuilder, rows: int, columns: int, codec: GroupCodec) -> None:
        super().__init__(b, rows, columns, transposed=True)
        self._terms, self._runs = _terms(codec), CHUNK // codec.run

    def add_product(self, left: Tile, right: Tile) -> None:
        b, sums = self._b, self.values
        for group in b.loop(_GROUPS, "group"):
            factors = b.alloc("factors", (self._width, GROUP_WORDS), "uint32")
            terms = [b.alloc("scales", (self._width,)) for _ in range(self._terms)]
            for j in b.unrolled(self._width, "j"):
                column = self._own_unit(j)
                words = b.load(right.array, column, group, GROUP_WORDS)
                for k in b.unrolled(GROUP_WORDS, "k"):
                    factors[j, k] = words[k]
                for index, term in enumerate(terms):
                    term[j] = reinterpreted(right.array[column, _SCALES + index * _GROUPS + group], "float32")
            for i in b.unrolled(self._height):
                row = self._own_row(i)
                words = b.load(left.array, row, group, GROUP_WORDS)
                scale = b.let(reinterpreted(left.array[row, _SCALES + group], "float32"))
                for j in b.unrolled(self._width, "j"):
                    scalings = [
                        Scaling(*(term[j] for term in terms[run :: self._runs])) for run in range(self._runs)
                    ]
                    levels = [factors[j, k] for k in range(GROUP_WORDS)]
                    sums[i, j] = add_dot_products(sums[i, j], words, scale, levels, scalings)


def gemm(b: GpuBuilder, layer: Layer) -> None:
    schedule, weights, parts = b.gpu.schedule.gemm, layer.weights, layer.parts
    x, per_group = Quantized(layer.x, layer.op.matrix.columns), CHUNK // weights.piece_size
    codec = groups_of(weights.format)
    x_words, weight_words = _SCALES + _GROUPS, _SCALES + _GROUPS * _terms(codec)

    def needed(tokens: int, rows: int) -> int:
        return shared_bytes(tile_shape(tokens, x_words), *[tile_shape(rows // parts, weight_words)] * parts)

    def tile(name: str, rows: int, words: int) -> Tile:
        return Tile(b.shared(name, tile_shape(rows, words), "uint32"), rows, words)

    def put_scale(into: Tile, row: Expr, group: Expr, scale: Expr, term: int = 0) -> None:
        into.array[row, _SCALES + term * _GROUPS + group] = reinterpreted(scale, "uint32")

    tokens, rows = b.gpu.shrink((schedule.tokens, schedule.rows), (1, parts), needed)
    outputs, overhangs = rows // parts, x.groups % _GROUPS > 0
    threads = b.gpu.threads(schedule.threads)
    for output_block, first_token in layer.launch(ceil_div(layer.outputs, outputs), tokens, threads):
        x_tile = tile("x_tile", tokens, x_words)
        weight_tiles = [tile("weight_tile", outputs, weight_words) for _ in range(parts)]
        sums = [_Sums(b, tokens, outputs, codec) for _ in range(parts)]
        first_output = output_block * outputs
        for stage in b.loop(ceil_div(x.groups, _GROUPS), "stage"):
            for t, group in b.spread(tokens, _GROUPS):
                # Past the row's end the last group is repeated, with a scale of zero.
                token, wanted = layer.input_row(first_token + t), stage * _GROUPS + group
                source = b.clamped(wanted, x.groups, overhangs)
                words = x.words(b, token, source, GROUP_WORDS)
                b.store(x_tile.array, t, group, [words[k] for k in range(GROUP_WORDS)])
                put_scale(x_tile, t, group, tirx.Select(wanted < x.groups, x.scale(token, source), f32(0)))
            for part, weight_tile in enumerate(weight_tiles):
                for output, index in b.spread(outputs, _GROUPS * per_group):
                    source = b.clamped(stage * (_GROUPS * per_group) + index, weights.pieces, overhangs)
                    piece = weights.fetch(layer.row(first_output + output, part), source)
                    b.store(weight_tile.array, output, index, int8_words(piece))
                    with b.guard(per_group > 1, tirx.EQ(index % per_group, b.index(0))):
                        terms = [
                            x for each in zip(*piece.scalings, strict=True) for x in each if x is not None
                        ]
                        for term, value in enumerate(terms):
                            put_scale(weight_tile, output, index // per_group, value, term)
            b.barrier()
            for accumulator, weight_tile in zip(sums, weight_tiles, strict=True):
                accumulator.add_product(x_tile, weight_tile)
            b.barrier()
        for t, output, cell in sums[0].cells():
            layer.finish(first_token + t, first_output + output, [[part.values[cell]] for part in sums])
