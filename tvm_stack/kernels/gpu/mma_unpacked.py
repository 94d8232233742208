"""The "unpacked" method of the GEMM on a matrix unit: weights become f16 on their way to shared memory.

So each is unpacked once in a block, and not in every subgroup and lane whose operand holds it. That pays
where copies pass through registers anyway, and most on RDNA 3, whose half waves hold the same operands.
"""

from collections.abc import Callable

from tvm_stack.formats import groups_of
from tvm_stack.kernels.builder import Expr, reinterpreted, run
from tvm_stack.kernels.gpu.block import QUAD, VECTOR_BYTES
from tvm_stack.kernels.gpu.feeding import Feed, Put, overlapping
from tvm_stack.kernels.gpu.intrinsics import call, pack_f16, pick_bytes, scaled_pair, word
from tvm_stack.kernels.gpu.mma_gemm import Block
from tvm_stack.kernels.gpu.mma_tiling import GROUP, HALVES, Stage

_Pairs = Callable[[], list[Expr]]  # unpacks a piece that has been loaded


class UnpackedBlock(Block):
    """Its tiling has the format f16, and a depth that divides the columns."""

    def _take_turns(self) -> None:
        tiling, part = self._tiling, self._part
        feeds = [
            Feed(tiling.tokens, tiling.depth // HALVES, self._fetch_x),
            Feed(tiling.rows, tiling.depth // self._layer.weights.piece_size, self._fetch_weights),
        ]
        for turn, stage in overlapping(self._b, feeds, part.turns, tiling.stages, part.first_turn):
            self._multiply_stage(Stage(self._pool, tiling, stage), turn)

    def _fetch_x(self, turn: Expr, token: Expr, chunk: Expr) -> Put:
        layer, first = self._layer, (turn * (self._tiling.depth // HALVES) + chunk) * HALVES
        words = self._b.viewed(
            layer.x[layer.input_row(self._first_token + token), run(first, HALVES)], "uint32"
        )

        def put(stage: Expr) -> None:
            at = Stage(self._pool, self._tiling, stage).x.word(token, chunk)
            self._pool[run(at, QUAD)] = words[run(0, QUAD)]

        return put

    def _fetch_weights(self, turn: Expr, row: Expr, piece: Expr) -> Put:
        b, weights = self._b, self._layer.weights
        source = self._layer.row(self._first_output + row % self._outputs, row // self._outputs)
        fetch = self._fetch_plain if groups_of(weights.format).plain else self._fetch_any
        unpack = fetch(source, turn * (self._tiling.depth // weights.piece_size) + piece)

        def put(stage: Expr) -> None:
            tile, pairs = Stage(self._pool, self._tiling, stage).weights, unpack()
            for chunk in range(chunks := len(pairs) // QUAD):
                words = b.alloc("pairs", (QUAD,), "uint32")
                for i in range(QUAD):
                    words[i] = pairs[chunk * QUAD + i]
                self._pool[run(tile.word(row, piece * chunks + chunk), QUAD)] = words[run(0, QUAD)]

        return put

    def _fetch_plain(self, row: Expr, piece: Expr) -> _Pairs:
        b, weights = self._b, self._layer.weights
        codes = b.viewed(weights.data[row, run(piece * VECTOR_BYTES, VECTOR_BYTES)], "uint32")
        half = b.let(
            reinterpreted(weights.others["scales"][row, piece * weights.piece_size // GROUP], "uint16")
        )

        def unpack() -> list[Expr]:
            bits, zero = weights.format.bits, weights.format.zero_point
            scale = b.let(call("uint32", "repeat_half", half.astype("uint32"), 0))
            spread = [b.let(pick_bytes(codes[i], word(x))) for i in range(QUAD) for x in (0x4140, 0x4342)]
            shifts = range(0, 8, bits)  # the second half of a chunk of 4-bit codes is in the high bits
            return [scaled_pair(x, at, bits, zero, scale, signed=not zero) for at in shifts for x in spread]

        return unpack

    def _fetch_any(self, row: Expr, piece: Expr) -> _Pairs:
        fetched = self._layer.weights.fetch(row, piece)

        def unpack() -> list[Expr]:
            values = self._layer.weights.values(fetched)
            return list(map(pack_f16, values[::2], values[1::2]))

        return unpack
