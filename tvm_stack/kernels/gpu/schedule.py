"""The choices that a GPU file in `schedules/` makes, and how they shrink to fit a profile.

`threads` are those of a block, and `pipeline_bytes` is the shared memory for a tile's stages, which sets
their number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from tvm_stack.artifact.profiles import GpuProfile, Positive
from tvm_stack.errors import BuildError

Threads = Literal[16, 32, 64, 128, 256, 512, 1024]
TileSize = Literal[4, 8, 16, 32, 64, 128, 256]


class GemvSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads
    lanes: Threads  # threads that share one row of the matrix
    rows: Literal[2, 4, 8]  # matrix rows for each thread; they share each load of the activations
    tokens: Literal[1, 2, 4, 8]  # tokens for each block; they share each load of the weights
    max_tokens: Positive  # a step with more takes the GEMM
    loads: Literal[1, 2, 4, 8] = 4  # 16-byte loads from each row that a thread has under way at once
    dots: bool = False  # beside a matrix unit, integer weights take integer dot products


class GemmTile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A tile of the portable GEMM, which loads the next stage into registers while it multiplies."""

    threads: Threads
    tokens: TileSize
    rows: TileSize  # rows of the matrix
    depth: Literal[32, 64, 128, 256]  # columns in a stage; integer dot products always take 128
    slices: Literal[1, 2, 4, 8] = 1  # with cooperative matrices, the subgroups split K this many ways
    blocks: Positive = 1  # K is split among blocks while that makes no more than this


class GemmSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads
    tokens: TileSize  # with `rows`, the tile of the output that a block computes
    rows: TileSize  # rows of the matrix
    depth: Annotated[int, msgspec.Meta(gt=0, multiple_of=32)]  # columns at a time, in whole groups
    tiles: tuple[GemmTile, ...] = ()  # smallest first; those that fit take the place of the tile above
    busy_blocks: Positive = 96  # a larger one of them is used only if it makes this many


class AttentionSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads
    rows: TileSize  # tokens times query heads that share each load of K and V
    keys: TileSize  # keys in shared memory at a time


class SplitSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How decode attention divides a sequence's keys among blocks."""

    blocks: Positive = 1024  # a launch aims for this many
    most: Positive = 64  # the most blocks for one sequence and KV head
    least_bytes: Positive = 65536  # a block's least K and V; less would not pay for its partial result


class FoldSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """In steps of up to so many tokens, a small kernel's work is folded into the large one beside it."""

    norm_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0  # a matmul's last block applies the norm after it
    attention_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0  # decode writes its pages and merges its parts


class ScanSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads = 128  # of a recurrence
    conv_threads: Threads = 64  # of a short convolution


class MmaGemmTile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads
    tokens: Literal[16, 32, 64, 128, 256]
    rows: Literal[32, 64, 128, 256]  # rows of the matrix
    depth: Literal[64, 128, 256]  # columns in a stage
    slices: Literal[1, 2, 4, 8]  # the subgroups split K this many ways
    pipeline_bytes: Positive  # shared memory for the stages
    # "lean" has the bits of "basic" in fewer instructions. So has "unpacked", which holds quantized weights
    # as f16 in shared memory. "int8" rounds activations for q4 and q8, and is "unpacked" for other codes.
    method: Literal["basic", "lean", "int8", "unpacked"] = "basic"
    blocks: Literal[0, 1, 2, 4] = 0  # a last wave splits K to make this many for each multiprocessor


class MmaAttentionTile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads  # each subgroup takes 16 rows: tokens times query heads
    keys: Literal[16, 32, 64, 128]  # keys in a stage
    pipeline_bytes: Positive


class MmaSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The choices for profiles with a matrix unit."""

    gemv_tokens: Positive  # a step with more takes the GEMM
    integer_gemv_tokens: Positive  # the same for q4 and q8
    busy_blocks: Positive  # a larger GEMM tile is used only if it makes this many
    gemm: tuple[MmaGemmTile, ...]  # smallest first
    prefill: MmaAttentionTile
    decode: MmaAttentionTile


class CooperativeSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """FlashAttention on cooperative matrices. Dense attention takes `prefill`."""

    prefill: MmaAttentionTile
    decode: MmaAttentionTile
    paged: bool = False  # paged attention takes these, and not the portable kernel


class WarpgroupTile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A GEMM tile of 128 matrix rows. Of several persistent ones, a step takes the one that ends soonest."""

    tokens: Annotated[int, msgspec.Meta(ge=8, le=256, multiple_of=8)]
    depth: Literal[64, 128]  # columns in a stage
    pipeline_bytes: Positive
    blocks: Positive  # K is split while that makes no more than this; or the most that are persistent
    persistent: bool = False


class WarpgroupAttentionTile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An attention tile of 128 rows: tokens times query heads."""

    keys: Literal[64, 128]  # keys in a stage
    pipeline_bytes: Positive
    blocks: Positive  # the number of persistent blocks
    alternates: bool = False  # the warpgroups start their products in turns


class WarpgroupSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The choices for profiles with `wgmma`."""

    busy_blocks: Positive  # a persistent tile is used only if it makes this many
    gemm: tuple[WarpgroupTile, ...]  # smallest first
    prefill: WarpgroupAttentionTile
    fp8_tokens: Positive | None = None  # a step with more multiplies FP8 weights with FP8 activations


class GpuSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads  # the block size of kernels without tiles
    gemv: GemvSchedule
    gemm: GemmSchedule
    prefill: AttentionSchedule
    decode: AttentionSchedule
    split: SplitSchedule = SplitSchedule()
    fold: FoldSchedule = FoldSchedule()
    scan: ScanSchedule = ScanSchedule()
    tensor: MmaSchedule | None = None
    warpgroup: WarpgroupSchedule | None = None
    split_k_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**30)] = 0  # scratch for a GEMM's partial sums
    cooperative: CooperativeSchedule | None = None
    shared_bytes: int = 0  # a Vulkan variant may use this much, and only devices that have it try that


# What `tvmstack tune` tries. Values that change the order of a deterministic sum fail its gate.
CHOICES: dict[type, dict[str, tuple[Any, ...]]] = {
    GemvSchedule: {
        "threads": (64, 128, 256),
        "lanes": (16, 32, 64, 128),
        "rows": (2, 4, 8),
        "tokens": (2, 4, 8),
        "max_tokens": (2, 8, 16, 32),
        "loads": (1, 2, 4, 8),
        "dots": (False, True),
    },
    GemmSchedule: {
        "threads": (64, 128, 256),
        "tokens": (16, 32, 64, 128),
        "rows": (32, 64, 128),
        "depth": (32, 64, 128),
    },
    GemmTile: {
        "threads": (128, 256),
        "tokens": (16, 32, 64, 128),
        "rows": (32, 64, 128, 256),
        "depth": (32, 64, 128, 256),
        "blocks": (1, 128, 512),
    },
    CooperativeSchedule: {"paged": (False, True)},
    AttentionSchedule: {"threads": (64, 128, 256), "rows": (4, 8, 16, 32, 64), "keys": (16, 32, 64, 128)},
    SplitSchedule: {
        "blocks": (256, 1024, 4096),
        "most": (16, 64, 128),
        "least_bytes": (16384, 65536, 262144),
    },
    FoldSchedule: {"norm_tokens": (0, 1, 4), "attention_tokens": (0, 4, 64)},
    ScanSchedule: {"threads": (64, 128, 256), "conv_threads": (64, 128, 256)},
    MmaSchedule: {
        "gemv_tokens": (2, 8, 16),
        "integer_gemv_tokens": (1, 2, 8),
        "busy_blocks": (32, 96, 256),
    },
    MmaGemmTile: {
        "threads": (128, 256),
        "tokens": (16, 32, 64, 128, 256),
        "rows": (32, 64, 128, 256),
        "depth": (64, 128, 256),
        "slices": (1, 2, 4, 8),
        "pipeline_bytes": (24576, 49152, 101376, 166912),  # this sets the count of stages
        "method": ("basic", "lean", "unpacked"),
        "blocks": (0, 1, 2),
    },
    WarpgroupSchedule: {"busy_blocks": (48, 96, 128)},
    WarpgroupTile: {
        "depth": (64, 128),
        "pipeline_bytes": (75776, 112640, 232448),  # these fit 3, 2 and 1 blocks on a multiprocessor
        "blocks": (132, 200, 400),
    },
    WarpgroupAttentionTile: {"keys": (64, 128), "alternates": (False, True)},
    MmaAttentionTile: {
        "threads": (32, 64, 128, 256),
        "keys": (16, 32, 64, 128),
        "pipeline_bytes": (24576, 49152, 101376),
    },
}


@dataclass(frozen=True)
class Gpu:
    profile: GpuProfile
    schedule: GpuSchedule
    static_bytes: int  # the shared memory that a kernel may declare as separate arrays

    def __post_init__(self) -> None:
        if self.has_matrix_unit and not self.schedule.tensor:
            raise BuildError(
                f"The profile {self.profile.name} has a matrix unit, and {self.profile.schedule} has no "
                '[tensor] table. Copy that from the shipped gpu.toml, or set `matrix_unit = "none"`.'
            )
        if self.has_warpgroups and not self.schedule.warpgroup:
            raise BuildError(
                f"The profile {self.profile.name} has `wgmma`, and {self.profile.schedule} has no "
                '[warpgroup] table. Copy that from the shipped hopper.toml, or set `matrix_unit = "mma"`.'
            )

    @property
    def has_warpgroups(self) -> bool:
        return self.profile.matrix_unit == "wgmma"

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel starts while the one before it still runs."""
        return self.has_warpgroups

    @property
    def has_matrix_unit(self) -> bool:
        """Whether kernels hold a unit's fragments in their own registers, unlike cooperative matrices."""
        return self.profile.matrix_unit not in ("none", "cooperative")

    @property
    def copies_asynchronously(self) -> bool:
        return self.profile.matrix_unit in ("mma", "wgmma")  # the two came with the same chips

    def threads(self, wanted: int) -> int:
        """A block's size, which is always a power of two, and whole subgroups."""
        return min(max(wanted, self.profile.subgroup_size), power_below(self.profile.max_threads_per_block))

    def shrink(
        self, tile: tuple[int, int], least: tuple[int, int], shared_bytes: Callable[[int, int], int]
    ) -> tuple[int, int]:
        """Halves the longer side until the tile fits. If even `least` does not, allocating it says so."""
        first, second = tile
        while shared_bytes(first, second) > self.static_bytes:
            if first > least[0] and (first >= second or second <= least[1]):
                first //= 2
            elif second > least[1]:
                second //= 2
            else:
                break
        return first, second


def power_below(count: int) -> int:
    """The largest power of two that is at most `count`."""
    return 1 << (count.bit_length() - 1)


def power_above(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()
