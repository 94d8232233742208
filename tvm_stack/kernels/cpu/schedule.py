"""The choices that a CPU file in `schedules/` makes. None of them changes a result's bits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from tvm_stack.artifact.profiles import CpuProfile, Positive
from tvm_stack.formats import Format
from tvm_stack.kernels.builder import Builder, Expr
from tvm_stack.kernels.cpu.dot import Dot
from tvm_stack.kernels.cpu.dots import DOTS


class MatmulSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    vectors: Annotated[int, msgspec.Meta(gt=0, le=8, multiple_of=2)]  # a panel's width, in vectors
    tile_rows: tuple[Annotated[int, msgspec.Meta(gt=1, le=16)], ...]  # tried in order; single rows follow
    block_bytes: Positive  # activations kept in cache while the panels stream past
    prefetch_bytes: Annotated[int, msgspec.Meta(ge=0)]  # how far ahead; 0 leaves it to the processor
    streams: Literal[1, 2, 4, 8] = 1  # places in memory that a panel is read from at once
    unroll: Literal[1, 2, 4, 8] | None = None  # steps of a tile's loop; by default what suits the registers
    # The most bytes of a panel that a block's first tile leaves unpacked for the others.
    unpacked_bytes: Annotated[int, msgspec.Meta(ge=0, le=1_000_000)] = 0
    amx: bool = False  # with AVX-512, q4 and q8 take AMX where the processor has it
    # With AVX2, q8 is multiplied in 16 bits from so many rows; 0 is never.
    widened_rows: Annotated[int, msgspec.Meta(ge=0)] = 48


class AttentionSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tile_rows: Positive  # tokens times query heads that share each load of K and V
    accumulators: Positive  # how many vectors of 16 floats fit in registers
    unroll: Literal[1, 2, 4] = 1  # elements of a head that are unrolled together


class ScanSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    vectors: Literal[2, 4, 8] = 4  # columns of a head's state that a task takes, in vectors
    unroll: Literal[1, 2, 4] = 2  # rows of the state that are unrolled together
    prefetch_bytes: Annotated[int, msgspec.Meta(ge=0)] = 1024
    conv_channels: Literal[128, 256, 512, 1024] = 512  # in a task of a convolution


class CpuSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    serial_elements: Positive  # below this, a kernel over rows is not worth waking other threads for
    q4: MatmulSchedule  # for integer levels of fewer than 8 bits
    q8: MatmulSchedule
    floats: MatmulSchedule
    attention: AttentionSchedule
    scan: ScanSchedule = ScanSchedule()


def table_of(form: Format) -> str:
    """The field of a CpuSchedule that a format's matmuls follow."""
    return "floats" if not form.integer else "q8" if form.bits == 8 else "q4"


# What `tvmstack tune` tries.
CHOICES: dict[type, dict[str, tuple[Any, ...]]] = {
    MatmulSchedule: {
        "vectors": (2, 4),
        "tile_rows": ((2,), (3, 2), (4, 2), (5, 2), (6, 4, 2), (8, 4, 2), (12, 4, 2)),
        "block_bytes": (50_000, 100_000, 200_000, 400_000, 800_000),
        "prefetch_bytes": (0, 1024, 2048, 4096, 8192),
        "streams": (1, 2, 4, 8),
        "unroll": (1, 2, 4, 8),
    },
    ScanSchedule: {
        "vectors": (2, 4, 8),
        "unroll": (1, 2, 4),
        "prefetch_bytes": (0, 1024, 4096),
        "conv_channels": (128, 256, 512, 1024),
    },
    AttentionSchedule: {
        "tile_rows": (2, 3, 4, 6, 8, 12),
        "accumulators": (3, 4, 6, 12, 24),
        "unroll": (1, 2, 4),
    },
}


@dataclass(frozen=True)
class Cpu:
    profile: CpuProfile
    schedule: CpuSchedule

    @property
    def lanes(self) -> int:
        """The number of 32-bit lanes in a vector."""
        return self.profile.vector_bits // 32

    @property
    def dot(self) -> Dot:
        return DOTS[self.profile.int8_dot]

    def each_row(self, b: Builder, rows: Expr, width: int) -> Iterator[Expr]:
        with b.when(rows <= max(self.schedule.serial_elements // width, 1)):
            yield from b.loop(rows, "row")
        with b.otherwise():
            yield from b.parallel(rows, "row")
