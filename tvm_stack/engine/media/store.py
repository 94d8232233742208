"""What the towers have made, in pages that requests share and that stay cached after them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.media.placement import Entry, Placement
from tvm_stack.engine.scheduling.pages import PageAllocator
from tvm_stack.engine.scheduling.scheduler import Step
from tvm_stack.runtime.batch import Batch, MediaRunner, PageGroup


class Store(ABC):
    """An item counts as cached only while all its pages are."""

    def __init__(self, runner: MediaRunner, group: PageGroup) -> None:
        self.pages = PageAllocator(group.pages, group.cache_pages)
        self._runner, self._size = runner, runner.page_size

    def has(self, entry: Entry) -> bool:
        return bool(len(entry.pages)) or all(map(self.pages.has, reversed(self._keys(entry))))

    def has_room(self, entry: Entry) -> bool:
        return -(-entry.item.rows // self._size) <= self.pages.available

    def hold(self, entry: Entry) -> None:
        if not len(entry.pages):
            entry.pages = np.array(list(map(self.pages.share, self._keys(entry))), np.int32)

    def release(self, entry: Entry) -> None:
        self.pages.release(entry.pages.tolist())
        entry.pages = entry.pages[:0]

    def add(
        self, entry: Entry, encode: Callable[[], NDArray[np.float32]], pause: Callable[[], object]
    ) -> None:
        """Its pages are taken first, since requests that start meanwhile may hold what is idle now."""
        keys = self._keys(entry)
        for key in keys:  # what an eviction has left of it
            self.pages.forget(key)
        pages = self.pages.allocate(len(keys))
        try:
            self._write(encode(), np.array(pages, np.int32), pause)
            for page, key in zip(pages, keys, strict=True):
                self.pages.publish(page, key)
        finally:
            self.pages.release(pages)

    @abstractmethod
    def filled(self, step: Step) -> Batch:
        """The step's batch, with all that its tokens read of their items."""

    @abstractmethod
    def _write(
        self, rows: NDArray[np.float32], pages: NDArray[np.int32], pause: Callable[[], object]
    ) -> None:
        """`pause` may run steps."""

    def _keys(self, entry: Entry) -> list[bytes]:
        return [entry.key + page.to_bytes(4) for page in range(-(-entry.item.rows // self._size))]


class RowStore(Store):
    """Rows that stand in for tokens. They stay on the host, and a step carries those that it reads."""

    def __init__(self, runner: MediaRunner, group: PageGroup) -> None:
        super().__init__(runner, group)
        self._rows = np.empty((group.pages * self._size, runner.media_width), np.float32)

    def filled(self, step: Step) -> Batch:
        batch, runner = step.batch, self._runner
        placements = {
            index: request.placement for index, request in enumerate(step.requests) if request.placement
        }
        if not placements:
            return batch
        tokens, ends, taken = batch.tokens.copy(), batch.positions.copy(), list[int]()
        rotary = batch.positions[:, None].repeat(runner.rotary_axes, axis=1)
        firsts = batch.sequences.searchsorted(np.arange(len(step.requests) + 1)).tolist()
        for index, placement in placements.items():
            own = slice(firsts[index], firsts[index + 1])
            if runner.rotary_axes:
                rotary[own] = placement.rotary(batch.positions[own])
            if (start := int(batch.positions[own.start])) < len(step.requests[index].prompt):
                self._place(placement, start, tokens[own], ends[own], taken)
        return replace(batch, tokens=tokens, rotary=rotary, ends=ends, media=self._rows[taken])

    def _place(
        self,
        placement: Placement,
        start: int,
        tokens: NDArray[np.int32],
        ends: NDArray[np.int32],
        taken: list[int],
    ) -> None:
        """Sets the tokens and ends of one sequence's run, and adds its rows to those that the step takes."""
        end = start + len(tokens)
        for entry in placement.entries:
            places = entry.item.places
            assert places is not None
            rows = np.arange(*places.searchsorted([start, end]))
            tokens[places[rows] - start] = self._runner.input_vocab_size + len(taken) + np.arange(len(rows))
            taken += self._indices(entry.pages, rows).tolist()
            if not entry.is_read_from(end):
                self.release(entry)
        for span in placement.spans:
            ends[max(span.start - start, 0) : max(span.stop - start, 0)] = span.stop - 1

    def _write(
        self, rows: NDArray[np.float32], pages: NDArray[np.int32], pause: Callable[[], object]
    ) -> None:
        self._rows[self._indices(pages, np.arange(len(rows)))] = rows

    def _indices(self, pages: NDArray[np.int32], rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return pages[rows // self._size] * self._size + rows % self._size


class SourceStore(Store):
    """The keys and values of cross-attention. A request holds its source's until it ends."""

    def __init__(self, runner: MediaRunner, group: PageGroup, rows_at_once: Callable[[], int | None]) -> None:
        super().__init__(runner, group)
        self._rows_at_once = rows_at_once

    def filled(self, step: Step) -> Batch:
        batch = step.batch
        sources = [request.placement.entries[0] for request in step.requests if request.placement]
        groups, count, width = batch.tables.shape
        tables = np.zeros((groups + 1, count, max(width, *(len(each.pages) for each in sources))), np.int32)
        tables[:groups, :, :width] = batch.tables
        for row, source in zip(tables[groups], sources, strict=True):
            row[: len(source.pages)] = source.pages
        ends = np.array([source.item.rows - 1 for source in sources], np.int32)
        return replace(batch, tables=tables, cross_ends=ends[batch.sequences])

    def _write(
        self, rows: NDArray[np.float32], pages: NDArray[np.int32], pause: Callable[[], object]
    ) -> None:
        count = max((self._rows_at_once() or self._runner.max_step_tokens) // self._size, 1)
        for first in range(0, len(pages), count):
            pause()
            part = slice(first * self._size, (first + count) * self._size)
            self._runner.write_cross(rows[part], pages[first : first + count])


def make_store(runner: MediaRunner, rows_at_once: Callable[[], int | None]) -> Store:
    """`rows_at_once` gives how many a step's pause has time for, or None if nothing waits."""
    if runner.cross:
        return SourceStore(runner, runner.cross, rows_at_once)
    assert runner.row_pages
    return RowStore(runner, runner.row_pages)
