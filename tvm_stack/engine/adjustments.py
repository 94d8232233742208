"""What changes a row of logits before sampling: bias, penalties, `min_tokens` and a grammar."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.options import SamplingParams

_LARGEST = np.finfo(np.float32).max / 4  # leaves room to subtract the maximum


class Constraint(Protocol):
    """Limits an answer to a grammar. It runs on the engine thread, and may raise GenerationError."""

    def allowed(self) -> NDArray[np.bool_]:
        """[vocab_size]: the tokens that may come next, an end token among them once the answer is whole."""

    def advance(self, token: int) -> None: ...


class Adjustments:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        end_ids: frozenset[int],
        constraint: Constraint | None,
    ) -> None:
        self._params, self._constraint = params, constraint
        self._end_ids = sorted(end_ids)
        self._bias_ids = np.array(list(params.logit_bias), np.intp)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)
        self._generated = 0
        self._counts: Counter[int] = Counter()  # of the answer's tokens
        # The repetition penalty also counts the prompt, as in Transformers.
        self._seen = np.unique(prompt if params.repetition_penalty != 1 else []).astype(np.intp)
        self.always = bool(
            constraint
            or params.logit_bias
            or params.presence_penalty
            or params.frequency_penalty
            or params.repetition_penalty != 1
        )

    def apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The row itself is left as it is, for the logprobs. Forbidden tokens get -inf."""
        params = self._params
        too_short = self._generated < params.min_tokens
        if not self.always and not too_short:
            return logits
        logits = logits.copy()
        logits[self._bias_ids] += self._biases
        if params.repetition_penalty != 1:
            seen, penalty = logits[self._seen].astype(np.float64), params.repetition_penalty
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-_LARGEST, _LARGEST)
        if params.presence_penalty or params.frequency_penalty:
            ids, counts = (np.fromiter(x, np.intp) for x in (self._counts, self._counts.values()))
            logits[ids] -= params.presence_penalty + params.frequency_penalty * counts
        if self._constraint:
            logits[~self._constraint.allowed()] = -np.inf
        if too_short:
            ends = [token for token in self._end_ids if token < len(logits)]
            before, logits[ends] = logits[ends], -np.inf
            if logits.max() == -np.inf:  # the grammar allows nothing more
                logits[ends] = before
        return logits

    def advance(self, token: int) -> None:
        self._generated += 1
        if not self.always:
            return
        self._counts[token] += 1
        if self._params.repetition_penalty != 1 and self._counts[token] == 1:
            self._seen = np.append(self._seen, token)  # a repeated index assigns the same value twice
        if self._constraint:
            self._constraint.advance(token)
