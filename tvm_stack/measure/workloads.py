"""Random inputs for an op, with the reference's results. A batch is an array of indices of those inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tvm_stack.measure.compare import Array, Expected
from tvm_stack.measure.device import Kernel, Launch
from tvm_stack.measure.subjects import Bucket, Effort

_MOST_COPIES = 512
LAYOUTS = 4  # a workload keeps the arrays of this many at once


@dataclass(frozen=True)
class Kernels:
    """What one variant has for one op."""

    main: Kernel
    layout: Kernel | None  # writes what `main` streams: pack, or write_pages
    embeds: tuple[Kernel, ...] = ()
    quantize: Kernel | None = None  # makes the input of `main`, if that is int8
    switches: tuple[int, ...] = ()  # the row counts at which `main` goes over to another GPU kernel


@dataclass(frozen=True)
class Trial:
    """A variant with memory of its own."""

    run: Callable[[Array, bool], Array]  # maps a batch and `deterministic` to the output
    finish: Callable[[], None]  # checks what stayed on the device


class Workload(Protocol):
    size: int  # the number of inputs
    sampled: Array  # sorted indices of the inputs that `expected` has rows for
    expected: Expected

    def start(self, kernels: Kernels) -> Trial: ...

    def in_order(self) -> list[Array]:
        """Batches that hold each input once."""

    def ragged(self, counts: Sequence[int]) -> list[Array]:
        """Batches of those sizes, and of each bucket's."""

    def launches(self, kernels: Kernels, bucket: Bucket, deterministic: bool) -> list[Launch]:
        """Taken in turn, these launches find their weights or pages in memory and not in a cache."""

    def release(self) -> None:
        """Frees the large arrays that it can make again."""


def copy_count(cold_bytes: int, size: int) -> int:
    return int(np.clip(-(-cold_bytes // size), 1, _MOST_COPIES))


def row_counts(most: int, effort: Effort) -> list[int]:
    """Counts near the heights of tiles and blocks. Together, 7, 11 and 23 take tiles of every height."""
    counts = {1, 2, 7, 11, 23}
    if effort != "quick":
        counts |= {*range(1, 10), 13, 17, 31, 67, 131, most - 1, most}
    if effort == "thorough":
        counts |= {*range(1, 41), *(size + off for size in (48, 64, 96, 128, 256) for off in (-1, 0, 1))}
    return sorted(count for count in counts if 0 < count <= most)
