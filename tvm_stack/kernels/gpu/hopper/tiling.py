"""The GEMM's tiles: what each takes of a multiprocessor, and which one a step gets."""

import itertools
from dataclasses import dataclass

from msgspec.structs import replace

from tvm_stack.errors import BuildError
from tvm_stack.kernels.gpu.block import ceil_div
from tvm_stack.kernels.gpu.hopper.packed import Layout
from tvm_stack.kernels.gpu.hopper.warpgroup import CONSUMERS, PANEL, PANEL_WORDS, WARP, WARPGROUP, Ring
from tvm_stack.kernels.gpu.schedule import Gpu, WarpgroupTile
from tvm_stack.ops import Matrix

OCTET = 8  # tokens, of which a thread has a quad of sums
MOST_SPLITS = 8  # the largest cluster that every chip allows
_LEAST_TURNS = 2  # of each part of a split
_ENOUGH_STAGES, _MOST_STAGES = 3, 16
_SHARED_WORDS, _REGISTERS = 228 * 256, 65536  # of a multiprocessor
_RESERVED_WORDS = 256  # of shared memory, for each block
_TILE_OVERHEAD = 32  # tokens; on an H100, a persistent tile takes as long as if it had this many more
_OTHER_REGISTERS = 60  # of a thread, beside its sums
_WIDEST_PART = 128  # tokens; the registers hold no more FP8 sums beside a large tile's own


@dataclass(frozen=True)
class Tiling:
    tile: WarpgroupTile
    layout: Layout
    budget: int  # words of shared memory
    fp8: bool = False  # the activations are bytes, so a panel of them spans two slabs

    @property
    def slabs(self) -> int:
        """In a stage."""
        return self.tile.depth // PANEL

    @property
    def panels(self) -> int:
        """Of activations, in a stage."""
        return 1 if self.fp8 else self.slabs

    @property
    def part_tokens(self) -> int:
        """Of one FP8 product."""
        tokens = self.tile.tokens
        return max(size for size in range(OCTET, _WIDEST_PART + 1, OCTET) if tokens % size == 0)

    @property
    def turns(self) -> int:
        return self.layout.slabs // self.slabs

    @property
    def x_words(self) -> int:
        return self.panels * self.tile.tokens * PANEL_WORDS

    @property
    def weight_words(self) -> int:
        return self.slabs * self.layout.slab_words

    @property
    def stages(self) -> int:
        return max(min(self.budget // (self.x_words + self.weight_words + Ring.words(1)), _MOST_STAGES), 2)

    @property
    def barriers_at(self) -> int:
        """The parts of a split meet where the stages were."""
        parts = 0 if self.tile.persistent else CONSUMERS * self.tile.tokens // 2
        return max(self.stages * (self.x_words + self.weight_words), parts)

    @property
    def words(self) -> int:
        return self.barriers_at + Ring.words(self.stages)

    @property
    def resident(self) -> int:
        """Blocks that a multiprocessor is to hold, which may be those of the next launch."""
        if self.tile.persistent:
            return 1
        registers = (self.tile.tokens + self.part_tokens * self.fp8) // 2 + _OTHER_REGISTERS
        by_registers = _REGISTERS // self.threads // 8 * 8 // registers
        return max(min(_SHARED_WORDS // (self.words + _RESERVED_WORDS), by_registers), 1)

    @property
    def threads(self) -> int:
        return CONSUMERS + (WARPGROUP if self.tile.persistent else 2 * WARP)

    @property
    def by_warps(self) -> bool:
        """For one octet of tokens, `mma.sync` is a little quicker than `wgmma`."""
        return self.tile.tokens == OCTET and not self.fp8

    @property
    def most_splits(self) -> int:
        """Where a block needs a whole multiprocessor, larger clusters than pairs do not all fit at once."""
        return min(MOST_SPLITS if self.resident > 1 else 2, self.turns // _LEAST_TURNS)

    def count(self, tokens: int) -> int:
        """The tiles of a product."""
        return int(ceil_div(tokens, self.tile.tokens)) * self.layout.tiles

    def time(self, tokens: int) -> int:
        """For comparing persistent tiles. A last wave takes its whole time, however few its blocks."""
        return int(ceil_div(self.count(tokens), self.tile.blocks)) * (self.tile.tokens + _TILE_OVERHEAD)


def tilings(gpu: Gpu, matrix: Matrix, fp8: bool = False) -> list[Tiling]:
    """Those of the schedule that fit the profile."""
    assert gpu.schedule.warpgroup
    found, most = [], gpu.profile.shared_memory_bytes
    for tile in gpu.schedule.warpgroup.gemm:
        tile = replace(tile, depth=matrix.format.group_size) if fp8 else tile
        tiling = Tiling(tile, Layout(matrix), min(tile.pipeline_bytes, most) // 4, fp8)
        if tiling.stages < _ENOUGH_STAGES and not fp8:
            tiling = Tiling(replace(tile, depth=PANEL), tiling.layout, tiling.budget)
        if 4 * tiling.words <= most:
            found.append(tiling)
    return found


def choices(gpu: Gpu, matrix: Matrix, fp8: bool = False) -> list[tuple[int, Tiling]]:
    """The tiling for each range of token counts, with the range's first count."""
    schedule = gpu.schedule.warpgroup
    assert schedule
    if (after := schedule.fp8_tokens if fp8 else 0) is None:
        return []
    found, busy = tilings(gpu, matrix, fp8), schedule.busy_blocks
    if not found:
        raise BuildError(
            f"No tile in [warpgroup] of {gpu.profile.schedule} fits {gpu.profile.name}. Add a smaller one."
        )
    split, persistent = ([x for x in found if x.tile.persistent == wanted] for wanted in (False, True))

    def best(tokens: int) -> Tiling:
        """The quickest persistent tile that fills the chip, or else the smallest that holds the tokens."""
        holding = next((x for x in split if x.tile.tokens >= tokens), None)
        full = [x for x in persistent if x.count(tokens) >= busy or not split]
        if holding:
            full = [x for x in full if x.tile.tokens <= holding.tile.tokens]
        return min(full, key=lambda x: x.time(tokens), default=None) or holding or split[-1]

    counts = range(after + 1, gpu.profile.max_step_tokens + 1, OCTET)
    return [(next(run), tiling) for tiling, run in itertools.groupby(counts, best)]
