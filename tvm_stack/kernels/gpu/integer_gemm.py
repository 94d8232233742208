"""GEMM on int8 activations and integer weights, by dot products of four."""

from tvm import tirx

from tvm_stack.kernels.builder import Expr, reinterpreted
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div, shared_bytes
from tvm_stack.kernels.gpu.intrinsics import dot4
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.quantized import GROUP_WORDS, Quantized
from tvm_stack.kernels.gpu.tile import Accumulator, Tile, tile_shape

# A tile's row has the levels of this many groups, and then their scales, which fill one more quad.
_GROUPS = QUAD
_SCALES = _GROUPS * GROUP_WORDS
_WORDS = _SCALES + _GROUPS


class _Sums(Accumulator):
    def add_product(self, left: Tile, right: Tile) -> None:
        b, sums = self._b, self.values
        for group in b.loop(_GROUPS, "group"):
            factors = b.alloc("factors", (self._width, GROUP_WORDS), "uint32")
            scales = b.alloc("scales", (self._width,))
            for j in b.unrolled(self._width, "j"):
                column = self._own_unit(j)
                words = b.load(right.array, column, group, GROUP_WORDS)
                for k in b.unrolled(GROUP_WORDS, "k"):
                    factors[j, k] = words[k]
                scales[j] = reinterpreted(right.array[column, _SCALES + group], "float32")
            for i in b.unrolled(self._height):
                row = self._own_row(i)
                words = b.load(left.array, row, group, GROUP_WORDS)
                scale = b.let(reinterpreted(left.array[row, _SCALES + group], "float32"))
                for j in b.unrolled(self._width, "j"):
                    total = b.index(0)
                    for k in range(GROUP_WORDS):
                        total = dot4(words[k], factors[j, k], total)
                    sums[i, j] = sums[i, j] + total.astype("float32") * (scale * scales[j])


def gemm(b: GpuBuilder, layer: Layer) -> None:
    schedule, weights, parts = b.gpu.schedule.gemm, layer.weights, layer.parts
    x, per_group = (
        Quantized(layer.x, layer.op.matrix.columns),
        weights.format.group_size // weights.piece_size,
    )

    def needed(tokens: int, rows: int) -> int:
        return shared_bytes(tile_shape(tokens, _WORDS), *[tile_shape(rows // parts, _WORDS)] * parts)

    def tile(name: str, rows: int) -> Tile:
        return Tile(b.shared(name, tile_shape(rows, _WORDS), "uint32"), rows, _WORDS)

    def put_scale(into: Tile, row: Expr, group: Expr, scale: Expr) -> None:
        into.array[row, _SCALES + group] = reinterpreted(scale, "uint32")

    tokens, rows = b.gpu.shrink((schedule.tokens, schedule.rows), (1, parts), needed)
    outputs, overhangs = rows // parts, x.groups % _GROUPS > 0
    threads = b.gpu.threads(schedule.threads)
    for output_block, first_token in layer.launch(ceil_div(layer.outputs, outputs), tokens, threads):
        x_tile, weight_tiles = tile("x_tile", tokens), [tile("weight_tile", outputs) for _ in range(parts)]
        sums = [_Sums(b, tokens, outputs, transposed=True) for _ in range(parts)]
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
                    b.store(weight_tile.array, output, index, piece.int8_words())
                    with b.guard(per_group > 1, tirx.EQ(index % per_group, b.index(0))):
                        put_scale(weight_tile, output, index // per_group, piece.scale)
            b.barrier()
            for accumulator, weight_tile in zip(sums, weight_tiles, strict=True):
                accumulator.add_product(x_tile, weight_tile)
            b.barrier()
        for t, output, cell in sums[0].cells():
            layer.finish(first_token + t, first_output + output, [[part.values[cell]] for part in sums])
