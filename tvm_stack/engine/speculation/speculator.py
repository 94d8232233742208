"""Speculative decoding: how many guessed tokens are worth verifying in a step.

A guess never chooses a token. Each position is sampled from the model's own logits with the request's own
random stream, and a guess that equals the sample only saves the next step. The output is thus the same as
without speculation, token for token.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tvm_stack.engine.request import Request
from tvm_stack.engine.scheduling.scheduler import Step
from tvm_stack.engine.speculation.costs import StepCosts

MAX_DRAFT = 15
_MARGIN = 1.25  # guesses must be expected to earn this many times their cost
_DEAREST = 0.75  # of a sequence's share of a step; past it, a guess could not repay the search for it


class Drafter(Protocol):
    runs_model: bool  # its guesses take the device's time

    def chances(self, request: Request) -> Iterator[float]:
        """Yields, for each token that it can guess, the chance that it is right if those before are.

        Not every step calls it.
        """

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


class _Offer(NamedTuple):
    worth: float  # the tokens that it is expected to gain, less its cost in tokens
    drafter: Drafter
    chances: list[float]  # for each guess, that it and all before it are right


class Speculator:
    """Gives each request to the drafter that promises most, and takes the guesses that pay in this step."""

    def __init__(self, drafters: Sequence[Drafter], on_gpu: bool) -> None:
        self.drafters = drafters
        self._costs = StepCosts(on_gpu)
        self._made = 0  # guesses that a model made for the latest step

    def propose(self, requests: list[Request], room: int) -> list[list[int]]:
        """At most `room` guesses in all."""
        drafts: list[list[int]] = [[] for _ in requests]
        self._made = 0
        for drafter, lengths in ({} if self._costs.needs_plain_step else self._plan(requests, room)).items():
            guesses = drafter.draft([requests[index] for index in lengths], list(lengths.values()))
            for index, guess in zip(lengths, guesses, strict=True):
                drafts[index] = guess
                self._made += len(guess) * drafter.runs_model
        return drafts

    def would_guess(self, step: Step) -> bool:
        """Whether the next step should wait for this one's tokens, which a guess needs."""
        if step.drafted or any(drafter.runs_model for drafter in self.drafters):
            return True
        requests = [request for request in step.requests if not request.finished]
        return step.decode_only and bool(requests and self._plan(requests, MAX_DRAFT))

    def record(self, step: Step, draft_seconds: float, step_seconds: float) -> None:
        if step.decode_only:
            self._costs.record(len(step.requests), step.drafted, step_seconds, self._made, draft_seconds)
        else:
            self._costs.prompts_came()

    def forget(self, request: Request) -> None:
        for drafter in self.drafters:
            drafter.forget(request)

    def _plan(self, requests: list[Request], room: int) -> dict[Drafter, dict[int, int]]:
        """How many guesses each drafter makes, by the request's index, for the most tokens a second."""
        costs, count = self._costs, len(requests)
        if (price := count * costs.cheapest_guess(count)) > _DEAREST:
            return {}
        guesses = []
        for index, request in enumerate(requests):
            if offer := self._best_offer(request, price, count):
                guesses += [(chance, index, offer.drafter) for chance in offer.chances]
        if not guesses:
            return {}
        # A request's own chances only fall, so its guesses stay in order.
        guesses.sort(key=lambda guess: guess[0], reverse=True)
        each_made = costs.of_making(count)
        tokens, making, best, taken = float(count), 0.0, float(count), 0
        for rows, (chance, _, drafter) in enumerate(guesses[:room], 1):
            tokens += chance
            making += each_made * drafter.runs_model
            if (speed := tokens / (1 + _MARGIN * (making + costs.of_verifying(count, rows)))) > best:
                best, taken = speed, rows
        plan: dict[Drafter, dict[int, int]] = {}
        for _, index, drafter in guesses[:taken]:
            lengths = plan.setdefault(drafter, {})
            lengths[index] = lengths.get(index, 0) + 1
        return plan

    def _best_offer(self, request: Request, price: float, sequences: int) -> _Offer | None:
        """`price` is the least that verifying a guess costs, in tokens."""
        best, most = None, min(MAX_DRAFT, request.room - 1)
        for drafter in self.drafters:
            if best and not drafter.runs_model:
                continue  # of those that cost nothing, the earlier knows better
            cost = price + sequences * self._costs.of_making(sequences) if drafter.runs_model else price
            chances, chance = [], 1.0
            for factor in itertools.islice(drafter.chances(request), most):
                if (chance := chance * factor) <= _MARGIN * cost:
                    break
                chances.append(chance)
            if (worth := sum(chances) - cost * len(chances)) > (best.worth if best else 0):
                best = _Offer(worth, drafter, chances)
        return best
