"""The choices that a GPU file in `schedules/` makes, and how they shrink to fit a profile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from tvm_stack.profiles import CudaProfile, Positive

GpuProfile = CudaProfile

Threads = Literal[16, 32, 64, 128, 256, 512, 1024]
TileSize = Literal[4, 8, 16, 32, 64, 128, 256]


class GemvSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads
    lanes: Threads  # threads that share one row of the matrix
    rows: Literal[2, 4, 8]  # of the matrix, for each thread: they share each load of the activations
    tokens: Literal[1, 2, 4, 8]  # for each block: they share each load of the weights
    max_tokens: Positive  # a step with more takes the GEMM


class GemmSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads
    tokens: TileSize
    rows: TileSize  # of the matrix
    depth: Annotated[int, msgspec.Meta(gt=0, multiple_of=32)]  # columns; whole groups of a 4-bit matrix


class AttentionSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads
    rows: TileSize  # tokens times query heads that share each load of K and V
    keys: TileSize


class GpuSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: Threads  # for kernels without tiles
    gemv: GemvSchedule
    gemm: GemmSchedule
    prefill: AttentionSchedule
    decode: AttentionSchedule


@dataclass(frozen=True)
class Gpu:
    profile: GpuProfile
    schedule: GpuSchedule

    def threads(self, wanted: int) -> int:
        """A block's size, which is always a power of two, and whole subgroups."""
        return min(max(wanted, self.profile.subgroup_size), power_below(self.profile.max_threads_per_block))

    def shrink(
        self, tile: tuple[int, int], least: tuple[int, int], shared_bytes: Callable[[int, int], int]
    ) -> tuple[int, int]:
        """Halves the longer side until the tile fits. If even `least` does not, allocating it says so."""
        first, second = tile
        while shared_bytes(first, second) > self.profile.shared_memory_bytes:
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
