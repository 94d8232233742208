"""What changes a row of logits before sampling: biases, penalties, the checkpoint's rules and a grammar."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.sampling.rules import Rules, force
from tvm_stack.engine.sampling.thinking_budget import ThinkingBudget

_LARGEST = np.finfo(np.float32).max / 4  # leaves room to subtract the maximum


class Constraint(Protocol):
    """Limits an answer to a grammar. It runs on the engine thread, and may raise GenerationError."""

    def allowed(self) -> NDArray[np.bool_]:
        """[vocab_size]: the tokens that may come next, an end token among them once the answer is whole."""

    def advance(self, token: int) -> None: ...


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
    ) -> None:
        self._budget = budget
        self._params, self._prompt, self._rules, self._new_constraint = params, prompt, rules, new_constraint
        self._end_ids = sorted(end_ids)
        self._generated = 0
        self._counts: Counter[int] = Counter()  # how often the answer has each token
        self._tokens: list[int] = []  # the prompt and the answer, from the first row that a rule reads
        settings = rules.settings
        least = max(settings.min_length - len(prompt), 0)
        least = least if settings.min_new_tokens is None else settings.min_new_tokens
        self._least = params.min_tokens or least
        # A grammar decides for itself where an answer may end.
        ends = settings.forced_eos_token_id and not params.ignore_eos and not new_constraint
        self._forced_end = max_tokens - 1 if ends else None
        self._always = bool(
            new_constraint
            or params.logit_bias
            or params.presence_penalty
            or params.frequency_penalty
            or params.repetition_penalty != 1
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

    def apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The row itself is left as it is, for the logprobs. Forbidden tokens get -inf."""
        params, prompt = self._params, len(self._prompt)
        if not self.change(self._generated):
            return logits
        logits = logits.copy()
        if ruled := self._rules.apply_at(prompt + self._generated, prompt):
            self._tokens = self._tokens or list(self._prompt)
            self._rules.bias(logits, self._tokens)
        if params.logit_bias:
            logits[self._biases[0]] += self._biases[1]
        if params.repetition_penalty != 1:
            seen, penalty = logits[self._seen].astype(np.float64), params.repetition_penalty
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-_LARGEST, _LARGEST)
        if params.presence_penalty or params.frequency_penalty:
            ids, counts = (np.fromiter(x, np.intp) for x in (self._counts, self._counts.values()))
            logits[ids] -= params.presence_penalty + params.frequency_penalty * counts
        if self.constraint:
            logits[~self.constraint.allowed()] = -np.inf
        if ruled or self._generated < self._least:
            logits = self._forbid(logits, ruled)
        if self._budget and (token := self._budget.forced()) is not None and logits[token] > -np.inf:
            force(logits, [token])
        if self._generated == self._forced_end:
            force(logits, self._rules.settings.forced_eos_token_id)
        return logits

    def advance(self, token: int) -> None:
        self._generated += 1
        if self._budget:
            self._budget.advance(token)
        if self._tokens:
            self._tokens.append(token)
        if not self._always:
            return
        self._counts[token] += 1
        if self._params.repetition_penalty != 1 and self._counts[token] == 1:
            self._seen = np.append(self._seen, token)  # a repeated index assigns the same value twice
        if self.constraint:
            self.constraint.advance(token)

    def _forbid(self, logits: NDArray[np.float32], ruled: bool) -> NDArray[np.float32]:
        """Where a grammar allows only what these would forbid, the grammar wins."""
        fewer = logits.copy()
        if self._generated < self._least:
            fewer[[token for token in self._end_ids if token < len(logits)]] = -np.inf
        if ruled:
            self._rules.forbid(fewer, self._tokens, len(self._prompt))
        if self.constraint:
            fewer[logits == -np.inf] = -np.inf  # a forced token, too, must fit
        return logits if self.constraint and fewer.max() == -np.inf else fewer

    @cached_property
    def constraint(self) -> Constraint | None:
        return self._new_constraint() if self._new_constraint else None

    @cached_property
    def _biases(self) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        biases = self._params.logit_bias
        return np.array(list(biases), np.intp), np.array(list(biases.values()), np.float32)

    @cached_property
    def _seen(self) -> NDArray[np.intp]:
        """The repetition penalty also counts the prompt, as in Transformers."""
        return np.unique(self._prompt).astype(np.intp)
