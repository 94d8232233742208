"""A GEMM's grid, sized by the card. The tiles of a last wave that would not fill it are split along K.

Their turns are laid end to end and dealt out in equal shares, as in Stream-K. A share is less than a tile, so
a block has parts of at most two. It leaves their sums in scratch memory, and the last block to finish a tile
adds that tile's parts in the order of K. A deterministic call splits nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.layer import Layer, Scratch
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.ops import COUNTER_COUNT, Matrix

_LEAST_COLUMNS = 512  # of a share, and of what splitting saves; fewer would not pay for the partial sums
_LEAST_GAIN = 20  # splitting must save one part in so many of the time
_FIRST_COUNTER = 1  # those before it are the layer's own


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the matrix
    depth: int  # columns in a turn
    threads: int


class Deal(NamedTuple):
    whole: Expr  # the first tiles, which have a block each
    share: Expr  # the turns of each later block
    blocks: Expr


def scratch_floats(gpu: Gpu, matrix: Matrix) -> int:
    """It depends on no tile, since all variants of a kernel take the same parameters."""
    splits = matrix.columns >= 2 * _LEAST_COLUMNS and not gpu.has_warpgroups  # their clusters split K
    return gpu.schedule.split_k_bytes // 4 * splits


def scratch(gpu: Gpu, matrix: Matrix) -> Scratch | None:
    floats = scratch_floats(gpu, matrix)
    return (lambda _: ((floats,), "float32")) if floats else None


def deal(let: Callable[[Expr], Expr], tiles: Expr, turns: int, depth: int, wave: Expr, room: int) -> Deal:
    """A `wave` is the blocks that run at once, and scratch memory has `room` for so many parts."""
    rest, least = let(tiles % wave), ceil_div(_LEAST_COLUMNS, depth)
    sharers = tirx.max(tirx.min(wave, room - rest), 1)  # there are fewer parts than blocks and tiles together
    share = let(tirx.max(ceil_div(rest * turns, sharers), least))
    pays = tirx.all(turns - share >= least, (turns - share) * _LEAST_GAIN // turns > tiles // wave)
    share = let(tirx.Select(tirx.all(pays, _FIRST_COUNTER + rest <= COUNTER_COUNT), share, turns))
    return Deal(let(tiles - rest), share, let(tiles - rest + ceil_div(rest * turns, share)))


@dataclass(frozen=True)
class Part:
    """Some turns of a tile. Here they are all of them."""

    output_block: Expr
    token: Expr
    first_turn: Expr
    turns: Expr

    @contextmanager
    def completed(self, sums: Sequence[Array], threads: int) -> Iterator[None]:
        """Runs its body in the one block of the tile that ends with the whole of `sums`.

        These are f32 arrays of two axes in the registers of the first `threads`, and have a tile's outputs
        between them. The whole block must get here. Its pool is then overwritten, and needs a barrier.
        """
        yield


def launch(b: GpuBuilder, layer: Layer, tile: Tile, wave: Expr | None) -> Iterator[Iterator[Part]]:
    """Emits one kernel, and yields a block's parts. A `wave` is the blocks that run at once, if known."""
    output_blocks = ceil_div(layer.outputs, tile.rows // layer.parts)
    turns = ceil_div(layer.op.matrix.columns, tile.depth)
    if wave is None or not hasattr(layer, "scratch"):
        for output_block, token in layer.launch(output_blocks, tile.tokens, tile.threads):
            yield iter([Part(output_block, token, 0, turns)])
        return
    token_blocks = b.let(layer.token_blocks(tile.tokens), "token_blocks")
    with b.when(token_blocks > 0):
        at_once = b.let(tirx.Select(layer.deterministic, b.index(1), b.index(wave)), "wave")
        room = int(layer.scratch.buffer.shape[0]) // (tile.tokens * tile.rows)
        tiles = token_blocks * output_blocks
        dealt = deal(b.let, tiles, turns, tile.depth, at_once, room)
        # With the maximum, the build can count this launch without knowing the card.
        for (block,) in b.launch([tirx.max(dealt.blocks, 1)], tile.threads):
            yield _Block(b, layer, tile, dealt, block, turns).parts(tiles, token_blocks)


class _Block:
    def __init__(self, b: GpuBuilder, layer: Layer, tile: Tile, dealt: Deal, block: Expr, turns: int) -> None:
        self.b, self.layer, self.tile, self.turns = b, layer, tile, turns
        self._whole, self.share = self._held(dealt.whole), self._held(dealt.share)
        self.place = self._held(block - self._whole)  # negative for the block of a whole tile

    def _held(self, value: Expr) -> Expr:
        """TVM's analyzer would inline what `let` binds, and take seconds over these chains."""
        return self.b.register(value).value

    def parts(self, tiles: Expr, token_blocks: Expr) -> Iterator[Part]:
        """Blocks that need the same weights are adjacent in the grid, so all but one find them in cache."""
        b, held, turns = self.b, self._held, self.turns
        start, all_turns = held(tirx.max(self.place, 0) * self.share), (tiles - self._whole) * turns
        end = held(tirx.Select(self.place >= 0, tirx.min(start + self.share, all_turns), turns))
        for i in b.loop(tirx.min((end - 1) // turns - start // turns + 1, 2), "part"):
            shared = held(start // turns + i)  # counts the tiles after the whole ones
            index = held(self._whole + tirx.min(self.place, 0) + shared)
            first_turn = held(tirx.max(start - shared * turns, 0))
            count = held(tirx.min(end - shared * turns, turns) - first_turn)
            for token in self.layer.first_token(index % token_blocks, self.tile.tokens):
                yield _Share(held(index // token_blocks), held(token), first_turn, count, self, shared)
            b.barrier()


@dataclass(frozen=True)
class _Share(Part):
    block: _Block
    shared: Expr

    @contextmanager
    def completed(self, sums: Sequence[Array], threads: int) -> Iterator[None]:
        block, b = self.block, self.block.b
        scratch, counters, holds = block.layer.scratch, block.layer.counters, b.thread < threads
        complete = b.register(tirx.EQ(self.turns, b.index(block.turns)).astype("int32"))
        with b.when(complete.value < 1):
            with b.guard(threads < b.threads, holds):
                for array, row, cell, count, at in self._vectors(sums, threads, block.place):
                    scratch[run(at, count)] = array[row, run(cell, count)]
            first = b.let(self.shared * block.turns // block.share, "first")
            parts = b.let(((self.shared + 1) * block.turns - 1) // block.share - first + 1, "parts")
            for _ in counters.last(_FIRST_COUNTER + self.shared, parts):
                complete.value = b.index(1)
                with b.guard(threads < b.threads, holds):
                    self._add_parts(scratch, sums, threads, first, parts)
        with b.when(complete.value > 0):
            yield

    def _add_parts(
        self, scratch: Array, sums: Sequence[Array], threads: int, first: Expr, parts: Expr
    ) -> None:
        """The block reads its own part back too, so that the order does not depend on which one is last."""
        b = self.block.b
        for array, row, cell, count, _ in self._vectors(sums, threads, first):
            for i in range(count):
                array[row, cell + i] = tirx.const(0, "float32")
        for part in b.loop(parts, "part"):
            for array, row, cell, count, at in self._vectors(sums, threads, first + part):
                values = b.viewed(scratch[run(at, count)], "float32")
                for i in range(count):
                    array[row, cell + i] = array[row, cell + i] + values[i]

    def _vectors(
        self, sums: Sequence[Array], threads: int, place: Expr
    ) -> Iterator[tuple[Array, Expr, int, int, Expr]]:
        """Yields (array, row, first cell, cells, their index in scratch memory) for the part of that block.

        From one part to the next, the block or the tile goes up. So their sum is a part's own number.
        """
        b, size = self.block.b, self.block.tile.tokens * self.block.tile.rows
        start, used = b.let((place + self.shared) * size, "start"), 0
        for array in sums:
            rows, cells = map(int, array.buffer.shape)
            count = math.gcd(cells, QUAD)
            own = b.let(start + used + b.thread * count, "own")
            for row in b.unrolled(rows, "row"):
                for cell in range(0, cells, count):
                    yield array, row, cell, count, own + (row * cells + cell) * threads
            used += rows * cells * threads
        assert used <= size
