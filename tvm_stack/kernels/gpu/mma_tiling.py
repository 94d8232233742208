"""The tiles of the GEMM on a matrix unit: how a block's subgroups share one, and its shared memory."""

from dataclasses import dataclass, replace
from typing import Any

from tvm_stack.formats import FORMATS, Format, groups_of
from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import VECTOR_BYTES, ceil_div
from tvm_stack.kernels.gpu.matrix_unit import SIDE
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.staging import PaddedTile, SwizzledTile, stage_count, tile_words
from tvm_stack.ops import Matrix

GROUP = 2 * SIDE  # columns
HALVES = VECTOR_BYTES // 2  # f16 values in a chunk
PADDING = 8  # words after a row of sums, which put the rows that a subgroup writes in different banks
_LEAST_PADDED = 8  # chunks in a row; padding a shorter one would waste too much


@dataclass(frozen=True)
class Tiling:
    gpu: Gpu
    threads: int
    tokens: int
    rows: int
    depth: int
    slices: int
    across: int  # subgroups side by side, each with its own rows of the matrix
    down: int  # subgroups one below another, each with its own tokens
    format: Format  # of the weights in shared memory
    pipeline_bytes: int
    method: str
    blocks: int

    @property
    def order(self) -> object:
        """Equal for tilings that give the same bits, while no block splits K with another."""
        return self.slices, self.method == "int8"

    @property
    def weight_chunks(self) -> int:
        bits = groups_of(self.format).planes[0].bits if self.format.quantized else self.format.bits
        return self.depth * bits // 8 // VECTOR_BYTES

    @property
    def word_spans(self) -> dict[str, int]:
        """The columns that a word covers, in each array but the first. 0 stands for the whole row."""
        if not self.format.quantized:
            return {}
        codec = groups_of(self.format)
        planes = {plane.suffix[1:]: 32 // plane.bits for plane in codec.planes[1:]}
        return planes | {name: factor.span * 4 // factor.size for name, factor in codec.factor_arrays.items()}

    @property
    def other_words(self) -> dict[str, int]:
        """The words that one row has in a stage, of each array but the first."""
        return {name: ceil_div(self.depth, span or self.depth) for name, span in self.word_spans.items()}

    def tiles(self, pool: Any, start: Expr) -> tuple[SwizzledTile, SwizzledTile]:
        """A stage's activations and weights. With few tokens, working out swizzles would cost too much."""
        pads = self.method == "lean" and self.tokens == SIDE and self.weight_chunks >= _LEAST_PADDED
        kind = PaddedTile if pads else SwizzledTile
        x = kind(pool, start, self.tokens, self.depth // HALVES)
        return x, kind(pool, x.end, self.rows, self.weight_chunks)

    @property
    def stage_words(self) -> int:
        return int(self.tiles(None, 0)[1].end) + self.rows * sum(self.other_words.values())

    @property
    def rounded_words(self) -> int:
        """For a stage's activations as int8, and their scales. These follow the stages."""
        levels = tile_words(self.tokens, self.depth // VECTOR_BYTES)
        return levels + self.tokens * self.depth // GROUP if self.method == "int8" else 0

    @property
    def fitting_stages(self) -> int:
        return (self.pipeline_bytes // 4 - self.rounded_words) // self.stage_words

    @property
    def stages(self) -> int:
        relays = self.method == "unpacked"  # through registers, so a third stage would stay empty
        return min(max(self.fitting_stages, 1), 2) if relays else stage_count(self.gpu, self.fitting_stages)

    @property
    def rounds(self) -> int:
        """How many rounds take the sums through shared memory, which they could outgrow with few stages."""
        rounds, most = 1, 1 if self.gpu.copies_asynchronously else self.tokens // self.down // SIDE
        while rounds < most and self._sum_words // rounds > self.stages * self.stage_words:
            rounds *= 2
        return rounds

    @property
    def _sum_words(self) -> int:
        return self.tokens * (self.rows + PADDING)

    @property
    def words(self) -> int:
        sliced = self.tokens * self.rows * (self.slices - 1)
        return max(
            self.stages * self.stage_words + self.rounded_words, self._sum_words // self.rounds, sliced
        )


def tilings(gpu: Gpu, matrix: Matrix, rounds_to: str = "") -> list[Tiling]:
    """The schedule's tilings that fit the profile. It is empty if the rows cannot be copied in words."""
    form, mma, profile = matrix.format, gpu.schedule.tensor, gpu.profile
    if not gpu.has_matrix_unit or not mma or form.bits > 16:
        return []
    if matrix.columns % (2 * GROUP if form.quantized else HALVES):
        return []
    found = []
    for tile in mma.gemm:
        rows = max(tile.rows, GROUP * (1 + matrix.paired))
        threads = gpu.threads(tile.threads)
        slices = min(tile.slices, threads // profile.subgroup_size, tile.depth // GROUP)
        across = down = 1
        while across * down * slices * profile.subgroup_size < threads:
            if rows // across >= tile.tokens // down:
                across *= 2
            else:
                down *= 2
        budget = min(tile.pipeline_bytes, profile.shared_memory_bytes)
        method = tile.method
        if method == "int8" and rounds_to != "int8":
            method = "lean" if form.quantized and groups_of(form).plain else "unpacked"
        if method == "unpacked" and (not form.quantized or matrix.columns % tile.depth):
            method = "lean"
        shape = tile.tokens, rows, tile.depth, slices, across, down
        held = FORMATS["f16"] if method == "unpacked" else form
        tiling = Tiling(gpu, threads, *shape, held, budget, method, tile.blocks)
        if method != "basic":
            tiling = _shallow_enough(tiling)
        whole = min(rows // across, tile.tokens // down) >= SIDE
        if whole and threads >= tile.threads and 4 * tiling.words <= profile.shared_memory_bytes:
            found.append(tiling)
    return found


def _shallow_enough(tiling: Tiling) -> Tiling:
    """Wider weights take fewer columns in a stage, so that the pipeline keeps its stages."""
    wanted = (2 if tiling.method == "unpacked" else 3) if tiling.gpu.copies_asynchronously else 1
    while tiling.fitting_stages < wanted and tiling.depth > GROUP * max(tiling.slices, 2):
        tiling = replace(tiling, depth=tiling.depth // 2)
    return tiling


class Stage:
    """Shared memory for `depth` columns."""

    def __init__(self, pool: Array, tiling: Tiling, index: Expr) -> None:
        self.pool = pool
        self.x, self.weights = tiling.tiles(pool, index * tiling.stage_words)
        self._tiling = tiling

    def other(self, name: str, row: Expr, index: Expr) -> Expr:
        """The place of a row's word in one of the other arrays, which follow the weights in order."""
        words = self._tiling.other_words
        before = sum(list(words.values())[: list(words).index(name)])
        return self.weights.end + before * self._tiling.rows + row * words[name] + index
