"""What changes a row of logits before sampling: biases, penalties, the checkpoint's rules and a grammar.

None of them depends on the logits, so they are worked out as `Edits`, which the host or a device then makes.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.sampling.rules import Rules, as_addition, force
from tvm_stack.engine.sampling.thinking_budget import ThinkingBudget
from tvm_stack.runtime.edits import Change, Edits, Operation

Mask = NDArray[np.bool_]  # [vocab_size]


class Constraint(Protocol):
    """Limits an answer to a grammar. It runs on the engine thread, and may raise GenerationError."""

    def allowed(self) -> Mask:
        """The tokens that may come next, an end token among them once the answer is whole."""

    def allowed_after(self, guess: Sequence[int]) -> Iterator[Mask]:
        """Follows `allowed`, with the mask after each token of a guess that it allows. It may end early."""

    def advance(self, token: int) -> None: ...


class _Tally:
    """How often each token has come. It is kept in arrays, since every step reads them whole."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self._places = {token: place for place, token in enumerate(dict.fromkeys(tokens))}
        self._ids, self._counts = array("i", self._places), array("i", [1]) * len(self._places)

    def add(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self._ids))) == len(self._ids):
            self._ids.append(token)
            self._counts.append(0)
        self._counts[place] += 1

    def after(self, guess: Sequence[int]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The ids and their counts, as if those tokens had been added."""
        new = [token for token in dict.fromkeys(guess) if token not in self._places]
        ids, counts = self._ids + array("i", new), self._counts + array("i", [0]) * len(new)
        for token in guess:
            counts[self._places[token] if token in self._places else new.index(token) - len(new)] += 1
        return np.frombuffer(ids, np.int32), np.frombuffer(counts, np.int32)


class LogitsProcessor:
    """Its arrays are made at the first row of logits, so a request that waits holds none of them."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        max_tokens: int,
        end_ids: frozenset[int],
        rules: Rules,
        new_constraint: Callable[[], Constraint] | None,
        budget: ThinkingBudget | None = None,
        source: Sequence[int] = (),
    ) -> None:
        self._budget, self._source = budget, source
        self._params, self._prompt, self._rules, self._new_constraint = params, prompt, rules, new_constraint
        self._end_ids = end_ids
        self._generated = 0
        self._tokens: list[int] = []  # the prompt and the answer, from the first row that a rule reads
        settings = rules.settings
        least = max(settings.min_length - len(prompt), 0)
        least = least if settings.min_new_tokens is None else settings.min_new_tokens
        self._least = params.min_tokens or least
        # A grammar decides for itself where an answer may end.
        ends = settings.forced_eos_token_id and not params.ignore_eos and not new_constraint
        self._forced_end = max_tokens - 1 if ends else None
        self._answer = _Tally() if params.presence_penalty or params.frequency_penalty else None
        self._always = bool(
            new_constraint or params.logit_bias or self._answer or params.repetition_penalty != 1
        )

    def change(self, index: int) -> bool:
        """Whether the logits of the answer's token of that index are changed."""
        prompt = len(self._prompt)
        return (
            self._always
            or index < self._least
            or index == self._forced_end
            or self._rules.apply_at(prompt + index, prompt)
            or (self._budget is not None and self._budget.may_force(index))
        )

    def edits(self, vocab_size: int) -> Edits | None:
        """Those for the next token."""
        if not self.change(self._generated):
            return None
        return self._edits([], self.constraint.allowed() if self.constraint else None, vocab_size)

    def edits_after(self, guess: Sequence[int], vocab_size: int) -> Iterator[Edits | None]:
        """Follows `edits`, with those after each token of a guess, for as long as they can be foreseen."""
        masks = self.constraint.allowed_after(guess) if self.constraint else [None] * len(guess)
        for count, allowed in enumerate(masks, 1):
            index = self._generated + count
            if self._budget and self._budget.may_force(index):  # its parser cannot go back
                return
            yield self._edits(list(guess[:count]), allowed, vocab_size) if self.change(index) else None

    def advance(self, token: int) -> None:
        self._generated += 1
        if self._budget:
            self._budget.advance(token)
        if self._tokens:
            self._tokens.append(token)
        if not self._always:
            return
        if self._answer:
            self._answer.add(token)
        if self._params.repetition_penalty != 1:
            self._seen.add(token)
        if self.constraint:
            self.constraint.advance(token)

    def _edits(self, guess: list[int], allowed: Mask | None, vocab_size: int) -> Edits:
        """For the token after a guess, which may be empty. `allowed` is the grammar's mask there."""
        prompt, index, tokens = len(self._prompt), self._generated + len(guess), None
        if self._rules.apply_at(prompt + index, prompt):
            self._tokens = self._tokens or list(self._prompt)
            tokens = self._tokens + guess if guess else self._tokens
        if index == self._forced_end:
            ends = np.unique(self._rules.settings.forced_eos_token_id)
            return Edits([Change(Operation.SET, ends, np.zeros(1))], _only(ends.tolist(), vocab_size))
        if tokens or index < self._least:
            fewer = self._not_forbidden(index, tokens, allowed, vocab_size)
            # Where a grammar allows only what these would forbid, the grammar wins.
            allowed = fewer if allowed is None or fewer.any() else allowed
        forced = self._budget.forced() if self._budget and not guess else None
        if forced is not None and (allowed is None or allowed[forced]):
            allowed = _only([forced], vocab_size)
        return Edits([change for change in self._changes(guess, tokens) if len(change.ids)], allowed)

    def _changes(self, guess: list[int], tokens: list[int] | None) -> Iterator[Change]:
        params = self._params
        if tokens:
            yield self._rules.bias(tokens)
        if params.logit_bias:
            yield self._biases
        if params.repetition_penalty != 1:
            ids, _ = self._seen.after(guess)
            yield Change(Operation.PENALIZE, ids, np.array([params.repetition_penalty], np.float64))
        if self._answer:
            ids, counts = self._answer.after(guess)
            penalties = counts * float(params.frequency_penalty) + float(params.presence_penalty)
            yield Change(Operation.ADD, ids, -penalties)

    def _not_forbidden(self, index: int, tokens: list[int] | None, allowed: Mask | None, size: int) -> Mask:
        fewer = _all_but(self._end_ids if index < self._least else frozenset(), size)
        if tokens:
            self._rules.forbid(fewer := fewer.copy(), tokens, len(self._prompt), self._source)
        return fewer if allowed is None else fewer & allowed  # a forced token, too, must fit a grammar

    @cached_property
    def constraint(self) -> Constraint | None:
        return self._new_constraint() if self._new_constraint else None

    @cached_property
    def _biases(self) -> Change:
        return as_addition(self._params.logit_bias)

    @cached_property
    def _seen(self) -> _Tally:
        """The repetition penalty also counts the prompt, as in Transformers."""
        return _Tally(self._prompt)


@lru_cache(16)
def _all_but(tokens: frozenset[int], vocab_size: int) -> Mask:
    """Requests share it, so that a device is sent it once in a step."""
    allowed = np.ones(vocab_size, np.bool_)
    allowed[[token for token in tokens if token < vocab_size]] = False
    allowed.flags.writeable = False
    return allowed


def _only(tokens: Sequence[int], vocab_size: int) -> Mask:
    force(allowed := np.empty(vocab_size, np.bool_), tokens)
    return allowed
