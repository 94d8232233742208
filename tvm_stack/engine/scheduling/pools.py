"""Which pages a sequence holds in each group of layers: all of its own, or only those within a window."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tvm_stack.engine.scheduling.pages import PageAllocator, PrefixChain
from tvm_stack.runtime.batch import PageGroup, visible_pages


@dataclass
class Run:
    """A sequence's pages in one group: the columns of its block table from `first` to `end`."""

    first: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class Pools:
    """A sequence has one `Run` for each allocator. That of full layers, if there are any, comes first."""

    def __init__(self, groups: Sequence[PageGroup], page_size: int, max_context: int) -> None:
        self.groups = [PageAllocator(group.pages, group.cache_pages, group.window) for group in groups]
        self.windowed = any(group.window for group in groups)
        self._size, self._width = page_size, -(-max_context // page_size)

    def new_runs(self) -> list[Run]:
        return [Run() for _ in self.groups]

    def first_seen(self, group: PageAllocator, position: int) -> int:
        """The first column that the token at this position, or any later one, attends to."""
        return max(position + 1 - group.window, 0) // self._size if group.window else 0

    def cached_pages(self, chain: PrefixChain, most: int) -> int:
        """The longest prefix, in pages, for which every group has cached all that the next token sees."""
        count, first = most, self.groups[0]
        if not first.window:
            count = next((page for page in range(most) if not first.has(chain.key(page))), most)
        windowed = [group for group in self.groups if group.window]
        for page in reversed(range(count)):
            needing = [group for group in windowed if page >= self.first_seen(group, count * self._size)]
            if not needing:
                break
            if not all(group.has(chain.key(page)) for group in needing):
                count = page
        return count

    def share(self, chain: PrefixChain, count: int) -> list[Run]:
        """Hold what the token after so many `cached_pages` sees."""
        firsts = [self.first_seen(group, count * self._size) for group in self.groups]
        return [
            Run(first, [group.share(chain.key(page)) for page in range(first, count)])
            for group, first in zip(self.groups, firsts, strict=True)
        ]

    def publish(self, runs: list[Run], chain: PrefixChain, page: int) -> None:
        key = chain.key(page)
        for group, run in zip(self.groups, runs, strict=True):
            group.publish(run.pages[page - run.first], key)

    def fit(self, runs: list[Run], start: int, length: int, step: int) -> bool:
        """Takes pages for positions `start` to `length`, up to `step` at once. False if too few are free.

        A full group takes pages for them all. A windowed one first releases those that `start` cannot
        see, and takes enough for one step.
        """
        missing = []
        for group, run in zip(self.groups, runs, strict=True):
            end = -(-length // self._size)
            if group.window:
                first = self.first_seen(group, start)
                group.release(run.pages[: first - run.first][::-1])  # so that the oldest is evicted first
                del run.pages[: first - run.first]
                run.first = first
                end = min(end, first + visible_pages(group.window, step, self._size))
                if first:  # it keeps the most that decoding needs, or others would take it and be preempted
                    end = max(end, min(first + visible_pages(group.window, 1, self._size), self._width))
            missing.append(max(end - run.end, 0))
        if any(count > group.available for group, count in zip(self.groups, missing, strict=True)):
            return False
        for group, run, count in zip(self.groups, runs, missing, strict=True):
            run.pages += group.allocate(count)
        return True

    def reach(self, runs: list[Run]) -> int:
        """The length up to which a sequence needs no new page, and leaves none behind."""
        return min(
            min(run.end * self._size, (run.first + 1) * self._size + group.window - 1)
            if group.window
            else run.end * self._size
            for group, run in zip(self.groups, runs, strict=True)
        )

    def release(self, runs: list[Run]) -> None:
        for group, run in zip(self.groups, runs, strict=True):
            group.release(run.pages)
