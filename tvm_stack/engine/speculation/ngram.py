"""Guessing that the text goes on as it did the last time that its ending occurred."""

import bisect
import itertools
from collections.abc import Iterator

from tvm_stack.engine.request import Request
from tvm_stack.engine.speculation.speculator import MAX_DRAFT, HitRate

_LENGTHS = (1, 2, 3, 4, 8, 16)  # lengths of the endings that are searched for
_FIRST_RATES = (0.1, 0.25, 0.4, 0.55, 0.75, 0.9)  # a request's own record soon outweighs these
_FIRST_TRIES = 3
_CODE_POINTS = 0x110000


class _History:
    """One request's tokens as a string, which Python searches at C's speed."""

    def __init__(self) -> None:
        self.text = ""
        self.guess: list[int] = []
        self._matched = 0  # the length of the ending that the guess follows
        self._rates = [HitRate(rate * _FIRST_TRIES, _FIRST_TRIES) for rate in _FIRST_RATES]

    def rate(self, index: int) -> HitRate:
        """Each token of a guess that comes true lengthens the match."""
        return self._rates[bisect.bisect_right(_LENGTHS, self._matched + index) - 1]

    def update(self, tokens: list[int]) -> None:
        new = tokens[len(self.text) :]
        # The last guess is scored whether or not it was used, so rates are learned at no cost.
        for index, (guessed, actual) in enumerate(zip(self.guess, new, strict=False)):
            self.rate(index).add(guessed == actual)
            if guessed != actual:
                break
        self.text += "".join([chr(token % _CODE_POINTS) for token in new])
        self.guess, text, end = [], self.text, len(self.text) - 1
        for length in _LENGTHS:
            if length > end or (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            self._matched, end = length, start + length
            self.guess = tokens[end : end + MAX_DRAFT]
        # A match close to the end is a loop, which goes round again.
        self.guess = list(itertools.islice(itertools.cycle(self.guess), MAX_DRAFT))


class NgramDrafter:
    runs_model = False

    def __init__(self) -> None:
        self._histories: dict[Request, _History] = {}

    def chances(self, request: Request) -> Iterator[float]:
        history = self._histories.get(request) or self._histories.setdefault(request, _History())
        history.update(request.tokens)
        return (history.rate(index).value for index in range(len(history.guess)))

    def draft(self, requests: list[Request], lengths: list[int]) -> list[list[int]]:
        return [self._histories[r].guess[:length] for r, length in zip(requests, lengths, strict=True)]

    def forget(self, request: Request) -> None:
        self._histories.pop(request, None)
