"""GEMM on int8 activations and integer weights, by dot products of four."""

from functools import partial

from tvm import tirx

from tvm_stack.formats import groups_of
from tvm_stack.formats.groups import CHUNK, GroupCodec
from tvm_stack.kernels.builder import Expr, reinterpreted
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, shared_bytes
from tvm_stack.kernels.gpu.codes import Scaling
from tvm_stack.kernels.gpu.feeding import Feed, Put
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.matrix import int8_words
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.products import Parts, Tiling
from tvm_stack.kernels.gpu.quantized import GROUP_WORDS, Quantized, add_dot_products
from tvm_stack.kernels.gpu.tile import Accumulator, Tile, add_products, tile_shape

# A tile's row has the levels of this many groups, and then their scales, which fill one more quad.
# A weight's row has such a quad for each term: the scale and any offset of each run in a group.
_GROUPS = QUAD
_SCALES = _GROUPS * GROUP_WORDS


def _terms(codec: GroupCodec) -> int:
    return CHUNK // codec.run * (2 if codec.offset else 1)


class _Sums(Accumulator):
    def __init__(self, b: GpuBuilder, rows: int, columns: int, codec: GroupCodec, pipelined: bool) -> None:
        super().__init__(b, rows, columns, transposed=True, pipelined=pipelined)
        self._terms, self._runs = _terms(codec), CHUNK // codec.run

    def _steps(self, left: Tile) -> int:
        return _GROUPS

    def _add_step(self, left: Tile, right: Tile, k_step: Expr) -> None:
        b, sums, group = self._b, self.values, k_step
        factors = b.alloc("factors", (self._width, GROUP_WORDS), "uint32")
        terms = [b.alloc("scales", (self._width,)) for _ in range(self._terms)]
        for j in b.unrolled(self._width, "j"):
            column = right.top + self._own_unit(j)
            words = b.load(right.array, column, group, GROUP_WORDS)
            for k in b.unrolled(GROUP_WORDS, "k"):
                factors[j, k] = words[k]
            for index, term in enumerate(terms):
                term[j] = reinterpreted(right.array[column, _SCALES + index * _GROUPS + group], "float32")
        for i in b.unrolled(self._height):
            row = left.top + self._own_row(i)
            words = b.load(left.array, row, group, GROUP_WORDS)
            scale = b.let(reinterpreted(left.array[row, _SCALES + group], "float32"))
            for j in b.unrolled(self._width, "j"):
                scalings = [
                    Scaling(*(term[j] for term in terms[run :: self._runs])) for run in range(self._runs)
                ]
                levels = [factors[j, k] for k in range(GROUP_WORDS)]
                sums[i, j] = add_dot_products(sums[i, j], words, scale, levels, scalings)


class IntegerTiling(Tiling):
    @property
    def depth(self) -> int:
        return _GROUPS * CHUNK

    @property
    def _words(self) -> tuple[int, int]:
        """In a row of x's tile, and of a weights' tile."""
        return _SCALES + _GROUPS, _SCALES + _GROUPS * _terms(groups_of(self.op.matrix.format))

    @property
    def shared_bytes(self) -> int:
        x_words, weight_words = self._words
        weights = [tile_shape(self.stages * self.outputs, weight_words)] * self.parts
        return shared_bytes(tile_shape(self.stages * self.tile.tokens, x_words), *weights)

    def start(self, b: GpuBuilder, layer: Layer, first_token: Expr, first_output: Expr) -> Parts:
        weights, stages, tokens, outputs = layer.weights, self.stages, self.tile.tokens, self.outputs
        x, per_group = Quantized(layer.x, layer.op.matrix.columns), CHUNK // weights.piece_size
        # A pipeline's cell is a whole group, so that no branch follows the products. LLVM would sink them
        # past it, and spill their operands.
        together = per_group if self.pipelined else 1
        overhangs, cells = x.groups % _GROUPS > 0, per_group // together

        def tile(name: str, rows: int, words: int) -> Tile:
            return Tile(b.shared(name, tile_shape(stages * rows, words), "uint32"), stages * rows, words)

        def put_scale(into: Tile, row: Expr, group: Expr, scale: Expr, term: int = 0) -> None:
            into.array[into.top + row, _SCALES + term * _GROUPS + group] = reinterpreted(scale, "uint32")

        x_tile = tile("x_tile", tokens, self._words[0])
        weight_tiles = [tile("weight_tile", outputs, self._words[1]) for _ in range(self.parts)]
        sums = [
            _Sums(b, tokens, outputs, groups_of(weights.format), self.pipelined) for _ in range(self.parts)
        ]

        def fetch_x(turn: Expr, t: Expr, group: Expr) -> Put:
            # Past the row's end the last group is repeated, with a scale of zero.
            token, wanted = layer.input_row(first_token + t), turn * _GROUPS + group
            source = b.clamped(wanted, x.groups, overhangs)
            words, scale = x.words(b, token, source, GROUP_WORDS), x.scale(token, source)
            scale = b.let(scale) if self.pipelined else scale

            def put(stage: Expr) -> None:
                into = x_tile.stage(stage, stages)
                b.store(into.array, into.top + t, group, [words[k] for k in range(GROUP_WORDS)])
                put_scale(into, t, group, tirx.Select(wanted < x.groups, scale, f32(0)))

            return put

        def fetch_weights(part: int, turn: Expr, output: Expr, cell: Expr) -> Put:
            indices, pieces = [cell * together + i for i in range(together)], []
            for index in indices:
                source = b.clamped(turn * (_GROUPS * per_group) + index, weights.pieces, overhangs)
                pieces.append(weights.fetch(layer.row(first_output + output, part), source))

            def put(stage: Expr) -> None:
                into, scalings = weight_tiles[part].stage(stage, stages), pieces[0].scalings
                for index, piece in zip(indices, pieces, strict=True):
                    b.store(into.array, into.top + output, index, int8_words(piece))
                with b.guard(cells > 1, tirx.EQ(cell % cells, b.index(0))):
                    terms = [x for each in zip(*scalings, strict=True) for x in each if x is not None]
                    for term, value in enumerate(terms):
                        put_scale(into, output, cell // cells, value, term)

            return put

        def multiply(stage: Expr) -> None:
            rights = [each.stage(stage, stages) for each in weight_tiles]
            add_products(sums, x_tile.stage(stage, stages), rights, self.pipelined)

        feeds = [Feed(outputs, _GROUPS * cells, partial(fetch_weights, p)) for p in range(self.parts)]
        return Parts([Feed(tokens, _GROUPS, fetch_x), *feeds], multiply, sums)
