"""Speculative decoding: how many guessed tokens are worth verifying in a step.

A guess never chooses a token. Each position is sampled from the model's own logits with the request's own
random stream, and a guess that equals the sample only saves the next step. The output is thus the same as
without speculation, token for token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from tvm_stack.engine.request import Request

MAX_DRAFT = 15
_FIRST_PRICE = 0.25
_MARGIN = 1.25  # a guess must be expected to earn this many times its price


class Drafter(Protocol):
    def chances(self, request: Request) -> Iterator[float]:
        """Yields, for each token that it can guess, the chance that it is right if those before are."""

    def draft(self, requests: list[Request], lengths: list[int]) -> list[list[int]]:
        """Guesses at most `lengths[i]` tokens for request i."""

    def forget(self, request: Request) -> None:
        """The request has ended."""


@dataclass
class HitRate:
    """The share of guesses that came true. Recent ones count most."""

    hits: float
    tries: float

    @property
    def value(self) -> float:
        return self.hits / self.tries

    def add(self, hit: bool) -> None:
        self.hits, self.tries = self.hits * 0.95 + hit, self.tries * 0.95 + 1


@dataclass
class _Cost:
    """The measured costs for one range of batch sizes."""

    seconds: float  # a plain step's time, for each sequence
    price: float = _FIRST_PRICE  # the time to make and verify one guess, in units of `seconds`


class Speculator:
    """Backs off by itself when guesses miss, or cost too much, as they do in a full batch."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self._costs: dict[int, _Cost] = {}

    def propose(self, requests: list[Request], room: int) -> list[list[int]]:
        if not (cost := self._costs.get(len(requests).bit_length())):
            return [[] for _ in requests]  # time a plain step first
        most = min(room // len(requests), MAX_DRAFT)
        lengths = [self._length(request, cost.price, min(most, request.room - 1)) for request in requests]
        return self.drafter.draft(requests, lengths)

    def record(self, sequences: int, drafted: int, draft_seconds: float, step_seconds: float) -> None:
        """Learn from a step that only decoded."""
        each = max(step_seconds / sequences, 1e-9)
        cost = self._costs.setdefault(sequences.bit_length(), _Cost(each))
        if not drafted:
            cost.seconds += 0.2 * (min(each, 2 * cost.seconds) - cost.seconds)
            cost.price += 0.002 * (_FIRST_PRICE - cost.price)  # so that it is tried again some day
            return
        cost.seconds = min(cost.seconds, each)
        price = ((draft_seconds + step_seconds) / cost.seconds - sequences) / drafted
        cost.price += 0.2 * (min(max(price, 0.02), 2.0) - cost.price)

    def _length(self, request: Request, price: float, most: int) -> int:
        """Add guesses while each raises the expected tokens for the time spent."""
        length, expected, chance = 0, 1.0, 1.0
        for step_chance in self.drafter.chances(request):
            chance *= step_chance
            if length >= most or chance * (1 + length * price) <= _MARGIN * price * expected:
                break
            length, expected = length + 1, expected + chance
        return length
