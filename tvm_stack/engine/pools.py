"""Which pages a sequence holds in each group of layers: all of its own, or only those within a window."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from tvm_stack.engine.pages import PageAllocator
from tvm_stack.runtime.batch import Runner, WindowedRunner, visible_pages


@dataclass
class Run:
    """A sequence's pages in one group: the columns of its block table from `first` to `end`."""

    first: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


def allocators(runner: Runner) -> list[PageAllocator]:
    """One for each of the runner's block tables."""
    if isinstance(runner, WindowedRunner):
        return [PageAllocator(group.pages, group.cache_pages, group.window) for group in runner.groups]
    return [PageAllocator(runner.num_pages, runner.cache_pages)]


def empty_prefix(salt: str, regime: int) -> int:
    """The name from which a request's prefixes descend, so that only equal salts and regimes share pages.

    It is not a SHA-256, or a salt could be chosen to spell one of the names that `extend_digests` makes.
    """
    return int.from_bytes(hashlib.blake2s(f"{regime} {salt}".encode(errors="surrogatepass")).digest())


def extend_digests(digests: list[int], tokens: Sequence[int], pages: int, page_size: int) -> None:
    """Item i names the first i pages of tokens, as a chain of SHA-256. Adds items up to number `pages`.

    The allocator's own names last only while all the pages before are cached, and a window's are not.
    """
    for end in range(len(digests) * page_size, pages * page_size + 1, page_size):
        text = digests[-1].to_bytes(32) + struct.pack(f"{page_size}i", *tokens[end - page_size : end])
        digests.append(int.from_bytes(hashlib.sha256(text).digest()))


class Pools:
    """A sequence has one `Run` for each allocator. That of full layers, if there are any, comes first."""

    def __init__(self, groups: Sequence[PageAllocator], page_size: int, max_context: int) -> None:
        self.groups = groups
        self.windowed = any(group.window for group in groups)
        self._size, self._width = page_size, -(-max_context // page_size)

    def new_runs(self) -> list[Run]:
        return [Run() for _ in self.groups]

    def first_seen(self, group: PageAllocator, position: int) -> int:
        """The first column that the token at this position, or any later one, attends to."""
        return max(position + 1 - group.window, 0) // self._size if group.window else 0

    def fit(self, runs: list[Run], start: int, length: int, step: int) -> bool:
        """For computing positions `start` to `length`, up to `step` at once. False if pages are short.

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
