"""Choosing the tokens of one window, by Whisper's rules."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_stack.artifact.sound import SpeechInfo
from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.sampling.logits_processor import LogitsProcessor
from tvm_stack.engine.sampling.sampler import Row, Sampler


class SpeechSampler(Sampler):
    """Follows a prompt that ends with the start token, whose logits tell the language and any silence.

    One rule for timestamps depends on the logits, so all rows come to the host.
    """

    def __init__(
        self,
        params: SamplingParams,
        info: SpeechInfo,
        opening: Sequence[int | None],
        rules: LogitsProcessor,
    ) -> None:
        """The answer starts with `opening`, where None is the likeliest language. `rules` apply after it."""
        super().__init__(params, slice(None))
        self.no_speech_prob = math.nan
        self.opening: list[int] = []
        self.tokens: list[int] = []  # after the opening, with any end token
        self.logprob = 0.0  # their sum, under the rules and at temperature 1
        self._info, self._forced, self._rules = info, opening, rules
        self._timed = info.no_timestamps not in opening
        self._latest: int | None = None  # timestamp token

    def is_plain(self, index: int) -> bool:
        return False

    def samplings(self, guess: Sequence[int], vocab_size: int) -> list[Any]:
        """None asks a device for a row's logits."""
        return [None] * (1 + len(guess))

    def sample(self, logits: Row) -> int:
        info = self._info
        if not self.opening and not self.tokens:
            self.no_speech_prob = math.exp(logits[info.no_timestamps - 1] - _log_total(logits))
        if len(self.opening) < len(self._forced):
            token = self._forced[len(self.opening)]
            self.opening.append(max(info.languages.values(), key=logits.item) if token is None else token)
            return self.opening[-1]
        edits = self._rules.edits(len(logits))
        logits = edits.applied(logits) if edits else logits.copy()
        if self._timed:
            self._keep_time(logits)
        self.tokens.append(token := super().sample(logits))
        self._rules.advance(token)
        self.logprob += float(logits[token]) - _log_total(logits)
        if token > info.no_timestamps:
            self._latest = token
        return token

    def _keep_time(self, logits: Row) -> None:
        """A segment is a timestamp, text and a later timestamp. The next starts no earlier than that."""
        info, tokens, first = self._info, self.tokens, self._info.no_timestamps + 1
        logits[info.no_timestamps] = -np.inf
        if self._latest is None:
            logits[:first] = -np.inf
            if info.max_initial_timestamp_index is not None:
                logits[first + info.max_initial_timestamp_index + 1 :] = -np.inf
        elif tokens[-1] < first:
            logits[first : self._latest + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= first:
            logits[first:] = -np.inf
        else:
            logits[: info.end] = logits[first : self._latest] = -np.inf
        if _log_total(logits[first:]) > logits[:first].max():  # all timestamps together outweigh any word
            logits[:first] = -np.inf


def _log_total(logits: Row) -> float:
    if (largest := logits.max()) == -np.inf:
        return -math.inf
    return float(largest) + math.log(np.exp(logits - largest).sum())
