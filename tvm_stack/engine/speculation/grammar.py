"""Guessing the tokens that a grammar forces or makes likely: keys, markup, punctuation and indentation.

Forced text still leaves the model a choice of tokens that spell it, so these guesses are verified as well.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tvm_stack.engine.request import Request
from tvm_stack.engine.speculation.speculator import HitRate
from tvm_stack.engine.structured.constraints import OPEN, GrammarConstraint, offer_of

_MOST_CHOICES = 2**15  # that are remembered, in about 8 MB
_GUESS_SECONDS, _SLOW_SECONDS = (
    0.0015,
    0.005,
)  # a guess ends after the first, and all guessing after the second
# For each reason to guess a token, the chance that it is right, until answers have shown otherwise.
# "last" is the choice that the model made last time, and "usual" one that it has made twice running.
_FIRST_RATES = {"only": 0.99, "forced": 0.8, "common": 0.4, "last": 0.75, "usual": 0.92}
_LESS_FOR_A_KEY = 0.05  # each later key of a choice says less
_FIRST_TRIES = 8
_MOST_PREFIXES = 32  # tokens that one forced text may start with

_Reason = tuple[str, int]  # its name, and which of the keys found the choice


@dataclass
class _Answer:
    constraint: GrammarConstraint
    length: int  # of the text that has been learned from, and that the guess follows
    guess: list[int] = field(default_factory=list)
    options: list[list[tuple[int, _Reason]]] = field(default_factory=list)  # for each token of the guess
    slow: bool = False


class GrammarDrafter:
    """Where a grammar offers few tokens, it guesses what the model chose when it last had that offer.

    Requests share those choices only if they may share cached prefixes. A new offer gets the longest token of
    its forced text, or else its commonest one.
    """

    runs_model = False

    def __init__(self) -> None:
        self._answers: dict[Request, _Answer] = {}
        self._choices = OrderedDict[int, tuple[int, str]]()  # each with "last" or "usual"; oldest first
        self._rates: dict[_Reason, HitRate] = {}

    def chances(self, request: Request) -> Iterator[float]:
        if (answer := self._answers.get(request)) is None:
            if not isinstance(constraint := request.constraint, GrammarConstraint):
                return iter(())
            answer = self._answers[request] = _Answer(constraint, len(request.prompt))
        self._learn(request, answer)
        if not (generated := len(request.tokens) - len(request.prompt)):
            return iter(())  # its first token is still being drawn
        offers, last = answer.constraint.offers, answer.constraint.spelling(request.tokens[-1])
        in_free_text = offers[generated - 1] == OPEN and last.strip().isalnum()
        if in_free_text or answer.slow or request.mask_seconds > _GUESS_SECONDS:
            return iter(())
        return self._look_ahead(request, answer)

    def draft(self, requests: list[Request], lengths: list[int]) -> list[list[int]]:
        return [self._answers[r].guess[:length] for r, length in zip(requests, lengths, strict=True)]

    def forget(self, request: Request) -> None:
        if answer := self._answers.pop(request, None):
            self._learn(request, answer)

    def _look_ahead(self, request: Request, answer: _Answer) -> Iterator[float]:
        """Each guess costs a mask, so it is made only when its chance is asked for."""
        began, before, constraint = time.thread_time(), request.tokens[-2:], answer.constraint
        for allowed in constraint.masks_along(answer.guess):
            answer.slow = (seconds := time.thread_time() - began) > _SLOW_SECONDS
            if seconds > _GUESS_SECONDS or (offer := offer_of(allowed)) == OPEN:
                return
            if allowed[before[-1]] and constraint.spelling(before[-1]).isdigit():
                return  # a number may go on
            options = [
                (choice[0], (choice[1], level))
                for level, key in enumerate(_keys(request, offer, before))
                if (choice := self._choices.get(key)) and allowed[choice[0]]
            ]
            options += _first_guesses(np.flatnonzero(allowed).tolist(), constraint.spelling)
            if not options:
                return
            token, reason = max(options, key=lambda option: self._rate(option[1]).value)
            answer.guess.append(token)
            answer.options.append(options)
            before = [before[-1], token]
            yield self._rate(reason).value

    def _rate(self, reason: _Reason) -> HitRate:
        if reason not in self._rates:
            rate = _FIRST_RATES[reason[0]] - _LESS_FOR_A_KEY * reason[1]
            self._rates[reason] = HitRate(rate * _FIRST_TRIES, _FIRST_TRIES)
        return self._rates[reason]

    def _learn(self, request: Request, answer: _Answer) -> None:
        """Score the last guess, whether or not a step took it, and remember the choices since."""
        tokens, constraint, choices = request.tokens, answer.constraint, self._choices
        for guessed, options, actual in zip(
            answer.guess, answer.options, tokens[answer.length :], strict=False
        ):
            for token, reason in options:
                self._rate(reason).add(token == actual)
            if guessed != actual:
                break
        for position in range(answer.length, len(tokens)):
            token, offer = tokens[position], constraint.offers[position - len(request.prompt)]
            # A number is content, which no earlier answer foretells, and the end needs no guess.
            if offer == OPEN or not (spelling := constraint.spelling(token)) or spelling.isdigit():
                continue
            for key in _keys(request, offer, tokens[max(position - 2, 0) : position]):
                choices[key] = token, "usual" if choices.pop(key, (None,))[0] == token else "last"
        while len(choices) > _MOST_CHOICES:
            choices.popitem(last=False)
        answer.length, answer.guess, answer.options = len(tokens), [], []


def _keys(request: Request, offer: int, before: list[int]) -> list[int]:
    """What a choice is remembered by, the most telling first. `before` is the last two tokens."""
    salt = request.params.cache_salt
    return [
        hash((salt, *key)) for key in ((offer, *before), (offer, before[-1]), (offer,), (OPEN, before[-1]))
    ]


def _first_guesses(allowed: list[int], spelling: Callable[[int], bytes]) -> list[tuple[int, _Reason]]:
    """None or one, from the offer alone."""
    if len(allowed) == 1:
        return [(allowed[0], ("only", 0))] if spelling(allowed[0]) else []
    if len(allowed) <= _MOST_PREFIXES:
        longest = max(allowed, key=lambda token: len(spelling(token)))
        if all(spelling(longest).startswith(spelling(token) or b"\xff") for token in allowed):
            return [(longest, ("forced", 0))]
    # Tokenizers number their merges from the commonest on.
    merged = (token for token in allowed if len(text := spelling(token)) > 1 and not text.isspace())
    return [(token, ("common", 0)) for token in itertools.islice(merged, 1)]
