"""Guessing that the text goes on as it did after an earlier place that ends as it does now."""

import bisect
import itertools
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from tvm_stack.engine.request import Request
from tvm_stack.engine.speculation.speculator import MAX_DRAFT, HitRate

_ORDERS = (1, 2, 3, 6)  # lengths of the endings that are indexed
_FEWEST_SLOTS, _MOST_SLOTS, _SLOTS_FOR_A_TOKEN = 2**15, 2**18, 16
_MULTIPLIER = 1_000_003
_MANY_TOKENS = 32  # past this many, NumPy indexes them faster
# By the length of a match, the chance of a right guess after it. A request's own record soon outweighs these.
_LENGTHS = (1, 2, 3, 4, 6, 9, 16, 32)
_FIRST_RATES = (0.1, 0.22, 0.4, 0.55, 0.75, 0.85, 0.93, 0.97)
_FIRST_TRIES = 3
_COPYING = 16  # after a match of so many tokens, no better one is searched for


class _Index:
    """Where each ending last occurred, in a hash table of bounded size in which newer endings win."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._size = min(max(_SLOTS_FOR_A_TOKEN * len(tokens), _FEWEST_SLOTS), _MOST_SLOTS) | 1
        self._ends = array("i", [0]) * self._size
        self._indexed = 0  # the endings of the text up to this length are in it

    def matches(self) -> list[int]:
        """The ends of earlier texts that may end as this one does, for the shortest ending first."""
        tokens, ends, length, longest = self._tokens, self._ends, len(self._tokens), _ORDERS[-1]
        if length - self._indexed > _MANY_TOKENS:
            first = max(self._indexed + 1, longest)
            text, places = np.array(tokens[first - longest :]), np.arange(first, length)
            for slots in self._slots(text, places - first + longest):
                np.frombuffer(ends, np.int32)[slots] = places
            self._indexed = length - 1
        found = []
        for end in range(self._indexed + 1, length + 1):
            slots = self._slots(tokens, end)
            found = [ends[slot] for slot in slots]
            for slot in slots:
                ends[slot] = end
        self._indexed = length
        return found

    def _slots(self, tokens: Any, end: Any) -> list[Any]:
        """For each order, the slot of the ending before `end`. Arrays give arrays."""
        slot, slots = 1, []
        for order in range(1, min(_ORDERS[-1], len(tokens)) + 1):
            slot = (slot * _MULTIPLIER + tokens[end - order]) % self._size
            if order in _ORDERS:
                slots.append(slot)
        return slots


class _History:
    """One request's guess, and its record. The work for a token does not grow with the context."""

    def __init__(self, tokens: list[int]) -> None:
        self.guess: list[int] = []
        self._tokens, self._index = tokens, _Index(tokens)
        self._length = 0  # of the text that the guess follows
        self._source = self._matched = 0  # where the guess is copied from, and the equal tokens before that
        self._rates = [HitRate(rate * _FIRST_TRIES, _FIRST_TRIES) for rate in _FIRST_RATES]

    def rate(self, index: int) -> HitRate:
        """Each token of a guess that comes true lengthens the match."""
        return self._rates[bisect.bisect_right(_LENGTHS, self._matched + index) - 1]

    def update(self) -> None:
        tokens = self._tokens
        if not (new := len(tokens) - self._length):
            return
        onward = self._source + new if self._source else 0
        if self._learn() == new and self._matched + new >= _COPYING:
            self._source, self._matched = onward, self._matched + new
        else:
            # The last source comes first, so that a copy goes on after a word that was replaced.
            self._take_longest([onward, *reversed(self._index.matches())])
        self._length = len(tokens)
        copied = tokens[self._source : self._source + MAX_DRAFT] if self._matched else []
        # A match close to the end is a loop, which goes round again.
        self.guess = list(itertools.islice(itertools.cycle(copied), MAX_DRAFT))

    def _learn(self) -> int:
        """Gives how many guesses came true. They count even if no step took them, so learning is free."""
        actual = self._tokens[self._length : self._length + len(self.guess)]
        for index, token in enumerate(actual):
            self.rate(index).add(hit := token == self.guess[index])
            if not hit:
                return index
        return len(actual)

    def _take_longest(self, ends: list[int]) -> None:
        tokens, self._source, self._matched = self._tokens, ends[0], 0
        for end in dict.fromkeys(ends):
            matched, most = 0, min(end, _LENGTHS[-1])
            while matched < most and tokens[end - matched - 1] == tokens[-matched - 1]:
                matched += 1
            if matched > self._matched:
                self._source, self._matched = end, matched


class NgramDrafter:
    runs_model = False

    def __init__(self) -> None:
        self._histories: dict[Request, _History] = {}

    def chances(self, request: Request) -> Iterator[float]:
        if (history := self._histories.get(request)) is None:
            history = self._histories[request] = _History(request.tokens)
        history.update()
        return (history.rate(index).value for index in range(len(history.guess)))

    def draft(self, requests: list[Request], lengths: list[int]) -> list[list[int]]:
        return [self._histories[r].guess[:length] for r, length in zip(requests, lengths, strict=True)]

    def forget(self, request: Request) -> None:
        self._histories.pop(request, None)
