"""Sharing the KV cache's memory between groups of layers, each of which is named by its window.

Pools cannot grow. Short sequences take as many pages of a narrow group as of the widest, and long ones far
fewer, so the split is made for a length in between.
"""

import bisect
from collections.abc import Mapping, Sequence

from tvm_stack.artifact.entry_points import group_windows
from tvm_stack.runtime.batch import PageGroup, visible_pages

_TYPICAL_WINDOWS = 4  # that length, unless the context is shorter
_CROWD = 16  # sequences whose windows are not given up for a longer context


def _held(window: int, context: int, tokens: int, page_size: int) -> int:
    """The most pages that one sequence holds, in steps of so many tokens."""
    whole = -(-context // page_size)
    return min(visible_pages(window, tokens, page_size), whole) if window else whole


def whole_sequences(groups: Sequence[PageGroup], context: int, step: int, page_size: int) -> int:
    """How many sequences of the whole context fit. Only one at a time reads a prompt."""
    return min(
        (pages - _held(window, context, step, page_size)) // _held(window, context, 1, page_size) + 1
        for window, pages, _ in groups
    )


class KvPlanner:
    def __init__(self, costs: Mapping[int, int], page_size: int, step: int) -> None:
        """`costs` are the bytes of a page in each group, and `step` is the most tokens in a step."""
        self.windows = group_windows(costs)
        self._costs, self._page_size, self._step = costs, page_size, step

    def whole(self, context: int) -> int:
        return -(-context // self._page_size)

    def least(self, window: int, context: int, sequences: int = 1) -> int:
        """The pages that so many sequences of that length need."""
        reading, decoding = (_held(window, context, tokens, self._page_size) for tokens in (self._step, 1))
        return reading + (sequences - 1) * decoding

    def least_bytes(self, context: int) -> int:
        return self._bytes({window: self.least(window, context) for window in self.windows})

    def longest_context(self, most: int, room: int, caps: Mapping[int, int], sequences: int) -> int:
        """Up to `most` tokens, in `room` bytes and no more pages than `caps`. One page must fit."""
        usual = self._fill(most, room, dict.fromkeys(self.windows, 1), caps)
        crowd = {w: min(self.least(w, most, min(sequences, _CROWD)), usual[w]) for w in self.windows[1:]}

        def too_long(columns: int) -> bool:
            pages = {w: max(self.least(w, columns * self._page_size), crowd.get(w, 0)) for w in self.windows}
            return self._bytes(pages) > room or any(pages[window] > caps[window] for window in pages)

        columns = bisect.bisect_left(range(1, self.whole(most) + 1), True, key=too_long)
        return min(columns * self._page_size, most)

    def split(self, context: int, room: int, caps: Mapping[int, int]) -> dict[int, int]:
        """Each group's pages: enough for one sequence of that context, and its share of the rest."""
        return self._fill(context, room, {w: self.least(w, context) for w in self.windows}, caps)

    def _fill(
        self, context: int, room: int, floors: Mapping[int, int], caps: Mapping[int, int]
    ) -> dict[int, int]:
        held = {window: _held(window, context, 1, self._page_size) for window in self.windows}
        widest = held[self.windows[0]]

        def pages(level: int) -> dict[int, int]:
            """Where the widest group's share is `level` pages."""
            shares = {w: max(level * held[w] // widest, level // _TYPICAL_WINDOWS) for w in held}
            return {w: min(max(share, floors[w]), caps[w]) for w, share in shares.items()}

        levels = range(_TYPICAL_WINDOWS * max(caps.values()) + 1)
        return pages(bisect.bisect_right(levels, room, key=lambda level: self._bytes(pages(level))) - 1)

    def _bytes(self, pages: Mapping[int, int]) -> int:
        return sum(count * self._costs[window] for window, count in pages.items())
