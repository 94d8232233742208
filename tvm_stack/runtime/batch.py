"""The contract between the engine and a device: one kind of step, in NumPy arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import LengthRule

_NO_TABLES, _NO_LENGTHS = np.zeros((0, 0, 0), np.int32), np.zeros(0, np.int32)


@dataclass(frozen=True)
class Batch:
    """A flat run of tokens from many sequences, prefill and decode mixed.

    A sequence's tokens are adjacent and have consecutive positions. The token at position p is
    written to page `block_table[sequence, p // page_size]`, and attends to positions 0 to p.

    For a `WindowedRunner`, `block_table` is that of the first group and `other_tables` has the rest. Without
    those, it serves every group. A column that no token's window reaches may name any page, and is not read.
    """

    tokens: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    sequences: NDArray[np.int32]  # [tokens], each token's row of the block table
    block_table: NDArray[np.int32]  # [sequences, pages]; pad short rows with 0
    wanted: NDArray[np.int32]  # [rows], indices of the tokens whose logits are needed; may be empty
    # [groups - 1, sequences, pages]
    other_tables: NDArray[np.int32] = field(default_factory=lambda: _NO_TABLES)
    # [tokens], the length of text for which each token is rotated. Only a runner with a `length_rule` reads
    # them, and without them it takes each token for the last of its text.
    lengths: NDArray[np.int32] = field(default_factory=lambda: _NO_LENGTHS)

    @property
    def tables(self) -> list[NDArray[np.int32]]:
        return [self.block_table, *self.other_tables] if len(self.other_tables) else [self.block_table]


class PageGroup(NamedTuple):
    """Layers with the same window share a block table, and so their pools have as many pages."""

    window: int  # 0 means the whole context
    pages: int
    cache_pages: int  # the most that are kept idle for their prefixes


def group_windows(windows: Iterable[int]) -> list[int]:
    """Each group's window, given each layer's: full attention first, and then from wide to narrow."""
    return sorted(set(windows) or {0}, key=lambda window: (window > 0, -window))


def visible_pages(window: int, tokens: int, page_size: int) -> int:
    """The most pages that so many consecutive tokens see through a window."""
    return -(-(window + tokens - 2) // page_size) + 1


class Runner(Protocol):
    """A loaded model. One thread makes all the calls, since each calling thread gets its own workers."""

    vocab_size: int  # width of the logits; the tokenizer may know fewer tokens
    max_context: int  # positions stay below this; the engine can always fit one such sequence in the pages
    max_step_tokens: int
    max_batch: int  # the sequences in a step that its memory was planned for
    max_step_pairs: int | None  # prompt tokens times keys that a long step should keep within
    length_rule: LengthRule | None  # if RoPE depends on the length of the text
    on_gpu: bool
    page_size: int  # tokens
    num_pages: int  # a page costs no memory until it is first written
    cache_pages: int  # how many idle pages are worth keeping for their prefixes, at the price of that memory

    @property
    def summary(self) -> str:
        """For people: the device that was chosen and why, and the memory plan."""

    def submit(self, batch: Batch) -> None:
        """Start a step."""

    def collect(self) -> Iterator[NDArray[np.float32]]:
        """Finish the step: the wanted rows' logits in order, in chunks of [some rows, vocab_size].

        The caller owns each chunk, and drains the iterator before the next `submit`.
        """


@runtime_checkable
class WindowedRunner(Runner, Protocol):
    """A runner with a block table for each group of layers. `num_pages` is that of the smallest group.

    Each group has pages for a whole context, or for its window and a step.
    """

    groups: Sequence[PageGroup]  # in the order of `group_windows`


@runtime_checkable
class GroupRunner(Runner, Protocol):
    """A runner that works with other processes."""

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """It is called on any thread, with the reason, if one of them is lost."""

    def close(self) -> None:
        """Ends them. No step may follow."""


class Draw(NamedTuple):
    """How to sample one row of logits. The defaults are greedy."""

    inverse_temperature: float = 0.0  # 0: the likeliest token, whatever the other fields say
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number, from 0 to 1


NOT_FINITE = -1  # in place of a token: the row has a NaN or an infinity


@runtime_checkable
class SamplingRunner(Runner, Protocol):
    """A runner that samples on its device, and can take a step before the last one has finished."""

    def allow(self, ids: slice | NDArray[np.intp]) -> None:
        """Draw only these ids from now on."""

    def submit(self, batch: Batch, draws: Sequence[Draw | None] | None = None) -> None:
        """Start a step. Each wanted row has a draw, or None if its logits are needed on the host.

        If it draws all its rows, one more step may be submitted before its results are read. In that
        step, the token `~row` stands for the one drawn for that wanted row.
        """

    def results(self) -> Iterator[int | NDArray[np.float32]]:
        """Finish the oldest step: for each wanted row its token, or its logits. The caller drains it."""

    def reset(self) -> None:
        """After a failure: wait for the device, and forget the steps that were not read."""
