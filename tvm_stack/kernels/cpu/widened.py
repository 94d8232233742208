"""q8 GEMM in 16-bit integers, for long steps with AVX2. Shorter steps take the usual tiles.

Signed bytes take three instructions of the multiplying ports for each 32 products. Winograd's inner product
takes one, and three additions, which any port does:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms are summed for each group as its bytes are widened, once for many products. The integer
sums are exact and are scaled as the usual tiles scale theirs, so the bits are the same.
"""

import operator
from functools import partial

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.cpu.dot import GROUP_WORDS, SCALE_WORD, low_half
from tvm_stack.kernels.cpu.dot_x86 import pinned, word_products
from tvm_stack.kernels.cpu.layout import Panels
from tvm_stack.kernels.cpu.matmul import Matmul
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.vector import bitcast, cast, fma, fold, prefetch, splat, view
from tvm_stack.kernels.levels import QUADS, scale_of
from tvm_stack.ops import Linear

_HEIGHT, _VECTORS = 4, 2  # of a tile: its sums and operands fill the 16 registers
# A widened group is the even bytes of each quad, the odd ones, minus the sum of their products, and a scale.
_ODD, _OWN_PRODUCTS, _SCALE, _WORDS = QUADS, 2 * QUADS, 2 * QUADS + 1, 2 * QUADS + 2
_BLOCK_TILES = 40  # the most that share a widened group of weights; their sums stay in the nearest cache
_TASK_TILES = 10  # the fewest that repay the widening
_MOST_BYTES = 2**20  # of widened activations, on the stack
_LEAST_WEIGHTS = 2**16  # a smaller matrix is not worth the compile time


def takes(cpu: Cpu, op: Linear) -> bool:
    panels, matrix = Panels(cpu, op.matrix), op.matrix
    least = panels.schedule.widened_rows
    if not (least and cpu.profile.int8_dot == "avx2" and op.quantized_input and panels.codec.plain):
        return False
    fits = panels.schedule.vectors == _VECTORS and _most_tiles(panels) * _HEIGHT >= least
    return fits and matrix.format.bits == 8 and matrix.rows * matrix.columns >= _LEAST_WEIGHTS


def linear(cpu: Cpu, op: Linear) -> tirx.PrimFunc:
    return _WidenedMatmul(cpu, op).build()


def _most_tiles(panels: Panels) -> int:
    return _MOST_BYTES // (panels.groups * _HEIGHT * _WORDS * 4)


class _WidenedMatmul(Matmul):
    def build(self) -> tirx.PrimFunc:
        b = self.b
        with b.when(self.n >= self.panels.schedule.widened_rows):
            self._long_step()
        with b.otherwise():
            self.multiply_all()
        return b.finish()

    def _long_step(self) -> None:
        """In rounds of equal size, the threads widen some rows together, and then multiply those."""
        b, panels, most = self.b, self.panels, _most_tiles(self.panels)
        inputs = b.alloc("widened", (panels.groups, most, _HEIGHT, _WORDS), "int32")
        all_tiles = b.let(tirx.ceildiv(self.n, _HEIGHT))
        rounds = b.let(tirx.ceildiv(all_tiles, most))
        for turn in b.loop(rounds, "round"):
            first = b.let(turn * all_tiles // rounds)
            tiles = b.let((turn + 1) * all_tiles // rounds - first)
            for tile in b.parallel(tiles, "tile"):
                self._widen_inputs(inputs, tile, (first + tile) * _HEIGHT)
            blocks = b.let(tirx.ceildiv(tiles, _BLOCK_TILES))
            tasks = b.let(tirx.max(tiles // blocks // _TASK_TILES, 1))  # of a block and a panel
            for place, task, joined in b.parallel_runs(blocks * panels.count, tasks, _BLOCK_TILES):
                block, panel = b.let(place // panels.count), b.let(place % panels.count)
                start, end = (
                    b.let((block * tasks + i) * tiles // (blocks * tasks)) for i in (task, task + joined)
                )
                row = b.let((first + start) * _HEIGHT)
                rows = b.let(tirx.min((end - start) * _HEIGHT, self.n - row))
                self.write(panel, row, self._products(inputs, start, b.let(end - start), panel, row), rows)

    def _halves(self, words: Expr) -> tuple[Expr, Expr]:
        """The even bytes and the odd ones, as int16."""
        pairs = self.b.let(bitcast(words, "int16"))
        return self.b.let(low_half(pairs, 8)), self.b.let(pairs >> 8)

    def _widen_inputs(self, inputs: Array, tile: Expr, first: Expr) -> None:
        b = self.b
        for r in b.loop(_HEIGHT, "r"):
            row = b.let(tirx.min(first + r, self.n - 1))
            for group in b.loop(self.panels.groups, "group"):
                place = group, tile, r
                even, odd = self._halves(self.x[row, run(group * GROUP_WORDS, QUADS)])
                inputs[(*place, run(0, QUADS))] = bitcast(even, "int32")
                inputs[(*place, run(_ODD, QUADS))] = bitcast(odd, "int32")
                inputs[(*place, _OWN_PRODUCTS)] = -fold(b, word_products(even, odd), operator.add)
                inputs[(*place, _SCALE)] = self.x[row, group * GROUP_WORDS + SCALE_WORD]

    def _widen_weights(self, weights: Array, block: Expr) -> None:
        b, panels, lanes = self.b, self.panels, self.cpu.lanes
        for vector in range(_VECTORS):
            own, at = b.register(splat(0, lanes, "int32")), run(vector * lanes, lanes)
            for quad in range(QUADS):
                even, odd = self._halves(self.weights[run(panels.word(block, quad, vector * lanes), lanes)])
                weights[quad, at] = bitcast(even, "int32")
                weights[_ODD + quad, at] = bitcast(odd, "int32")
                own.value = own.value - word_products(even, odd)
            weights[_OWN_PRODUCTS, at] = own.value
            scale = scale_of(panels.codec, partial(self.factor, block, column=0, vector=vector))
            weights[_SCALE, at] = bitcast(scale, "int32")

    def _products(self, inputs: Array, first: Expr, tiles: Expr, panel: Expr, row: Expr) -> Array:
        """Gives the sums of those tiles, which start at that `row` of the output, as [row, channel]."""
        b, panels = self.b, self.panels
        results = b.alloc("results", (_BLOCK_TILES * _HEIGHT, panels.channels))
        weights = b.alloc("weights", (_WORDS, panels.channels), "int32")
        for r in b.loop(tiles * _HEIGHT, "r"):
            results[r, run(0, panels.channels)] = splat(0.0, panels.channels)
        for group in b.loop(panels.groups, "group"):
            self._widen_weights(weights, self.block(panel, group))
            for tile in b.loop(tiles, "tile"):
                with b.when(group >= panels.groups - _HEIGHT):  # the epilogue would wait for each row
                    for array in filter(None, (self.out, self.residual)):
                        prefetch(b, array[row + tile * _HEIGHT + group % _HEIGHT, panel * panels.outputs])
                own = view(b, inputs, group, first + tile)
                self._add_group(own, weights, view(b, results, tile * _HEIGHT))
        return results

    def _add_group(self, inputs: Array, weights: Array, results: Array) -> None:
        b, lanes, rows, vectors = self.b, self.cpu.lanes, range(_HEIGHT), range(_VECTORS)

        def x(r: int, word: int, dtype: str) -> Expr:
            return b.let(bitcast(splat(inputs[r, word], lanes), dtype))

        def w(vector: int, word: int, dtype: str) -> Expr:
            return b.let(bitcast(weights[word, run(vector * lanes, lanes)], dtype))

        own = [w(v, _OWN_PRODUCTS, "int32") for v in vectors]
        starts = (x(r, _OWN_PRODUCTS, "int32") for r in rows)
        sums = [[b.register(pinned(b, start + each)) for each in own] for start in starts]
        for quad in range(QUADS):
            halves = [(w(v, quad, "int16"), w(v, _ODD + quad, "int16")) for v in vectors]
            for r, registers in enumerate(sums):
                even, odd = x(r, quad, "int16"), x(r, _ODD + quad, "int16")
                pairs = [
                    b.let(pinned(b, word_products(even + w_odd, odd + w_even))) for w_even, w_odd in halves
                ]
                for total, pair in zip(registers, pairs, strict=True):
                    total.value = pinned(b, total.value + pair)
        scales = [w(v, _SCALE, "float32") for v in vectors]
        for r, registers in enumerate(sums):
            scale = x(r, _SCALE, "float32")
            for v, total in enumerate(registers):
                at = run((r * _VECTORS + v) * lanes, lanes)
                results[at] = fma(cast(total.value, "float32"), scales[v] * scale, results[at])
