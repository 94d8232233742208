"""Speculative decoding: how many guessed tokens are worth verifying in a step.

A guess never chooses a token. Each position is sampled from the model's own logits with the request's own
random stream, and a guess that equals the sample only saves the next step. The output is thus the same as
without speculation, token for token.

A step that is queued behind an unread one can guess only by also foreseeing how that one turns out.
"""

import itertools
import math
import operator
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
    foreseen: float  # the chance, within those, that a step in flight turns out as the drafter expects


class Speculator:
    """Gives each request to the drafter that promises most, and takes the guesses that pay in this step."""

    def __init__(self, drafters: Sequence[Drafter], on_gpu: bool) -> None:
        self.drafters = drafters
        self._runs_model = any(drafter.runs_model for drafter in drafters)
        self._costs = StepCosts(on_gpu)
        self._made = 0  # guesses that a model made for the latest step
        self._at_stake = 0.0  # the share of the latest plan's tokens that not waiting for a step would lose

    def propose(self, requests: list[Request], room: int) -> list[list[int]]:
        """At most `room` guesses in all."""
        drafts: list[list[int]] = [[] for _ in requests]
        self._made = 0
        for drafter, lengths in ({} if self._costs.needs_plain_step else self._plan(requests, room)).items():
            own = [requests[index] for index in lengths]
            in_flight = [len(request.pending) + len(request.guesses) for request in own]
            guesses = drafter.draft(own, list(map(operator.add, in_flight, lengths.values())))
            for (index, length), guess in zip(lengths.items(), guesses, strict=True):
                drafts[index] = guess[_in_flight(requests[index], guess) :][:length]
                self._made += len(guess) * drafter.runs_model
        return drafts

    def would_guess(self, step: Step) -> bool:
        """Whether the step after this unread one is likely to have guesses."""
        if step.drafted:
            return True
        requests = [request for request in step.requests if not request.finished]
        return step.decode_only and bool(requests and self._plan(requests, MAX_DRAFT))

    def gains_by_waiting(self, step: Step) -> bool:
        """Follows `would_guess`: whether to read the step first, though the device is then idle a while.

        A model's guesses take the device's time even when they come to nothing, so it always waits.
        """
        return self._runs_model or self._at_stake > self._costs.of_waiting(len(step.requests))

    def record(self, step: Step, draft_seconds: float, step_seconds: float, host_share: float) -> None:
        """`host_share` is the part of the step's time in which the host did not wait for the device."""
        if step.decode_only:
            self._costs.record(len(step.requests), step.drafted, step_seconds, self._made, draft_seconds)
            self._costs.record_host(len(step.requests), host_share)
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
        guesses, offers = [], {}
        for index, request in enumerate(requests):
            if offer := self._best_offer(request, price, count):
                offers[index] = offer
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
        gains = [
            [chance / offers[index].foreseen for chance in offers[index].chances[:length]]
            for lengths in plan.values()
            for index, length in lengths.items()
        ]
        # Guesses like these come to nothing unless all of the last ones were right.
        self._at_stake = sum(sum(own) * (1 - own[-1]) for own in gains) / (count + sum(map(sum, gains)))
        return plan

    def _best_offer(self, request: Request, price: float, sequences: int) -> _Offer | None:
        """`price` is the least that verifying a guess costs, in tokens."""
        best, most = None, min(MAX_DRAFT, request.room_for_guesses)
        for drafter in self.drafters:
            if best and not drafter.runs_model:
                continue  # of those that cost nothing, the earlier knows better
            cost = price + sequences * self._costs.of_making(sequences) if drafter.runs_model else price
            foreseen, factors = _past_flight(drafter, request)
            chances, chance = [], foreseen
            for factor in itertools.islice(factors, most):
                if (chance := chance * factor) <= _MARGIN * cost:
                    break
                chances.append(chance)
            if (worth := sum(chances) - cost * len(chances)) > (best.worth if best else 0):
                best = _Offer(worth, drafter, chances, foreseen)
        return best


def _in_flight(request: Request, guess: list[int]) -> int:
    """How many tokens of a guess the unread step will give, if the guess is right."""
    if not request.pending:
        return 0
    return 1 + sum(itertools.takewhile(bool, map(operator.eq, guess, request.guesses)))


def _past_flight(drafter: Drafter, request: Request) -> tuple[float, Iterator[float]]:
    """The chance that a drafter foresees what the unread step gives, and its chances for what follows."""
    factors = drafter.chances(request)
    if not request.pending:
        return 1.0, factors
    first = list(itertools.islice(factors, 1 + len(request.guesses)))
    count = _in_flight(request, drafter.draft([request], [len(first)])[0]) if first else 1
    return math.prod(first[:count]), itertools.chain(first[count:], factors)
