"""A checkpoint's own rules for the logits, with the meaning that Transformers gives them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.text import GenerationRules

_Table = dict[tuple[int, ...], tuple[NDArray[np.intp], NDArray[np.float32]]]


class Rules:
    """One instance serves every request, as it keeps nothing of a sequence."""

    def __init__(self, settings: GenerationRules) -> None:
        self.settings = settings
        self.always = bool(
            settings.sequence_bias
            or settings.banned
            or settings.no_repeat_ngram_size
            or settings.encoder_no_repeat_ngram_size
        )
        self._biases = _by_prefix(dict(settings.sequence_bias))
        self._bans = _by_prefix(dict.fromkeys(settings.banned, -np.inf))
        self._lengths = sorted({len(prefix) for prefix in (*self._biases, *self._bans)})

    def apply_at(self, length: int, prompt: int) -> bool:
        """Whether any rule applies after `length` tokens, of which `prompt` are the prompt's."""
        settings = self.settings
        return (
            self.always
            or (length == 1 and settings.forced_bos_token_id is not None)
            or (length == self._beginning(prompt) and bool(settings.begin_suppress_tokens))
        )

    def bias(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> None:
        self._add(self._biases, logits, tokens)

    def forbid(self, logits: NDArray[np.float32], tokens: Sequence[int], prompt: int) -> None:
        settings = self.settings
        self._add(self._bans, logits, tokens)
        if size := settings.no_repeat_ngram_size:
            logits[_followers(tokens, tokens, size)] = -np.inf
        if size := settings.encoder_no_repeat_ngram_size:
            logits[_followers(tokens[:prompt], tokens, size)] = -np.inf
        if len(tokens) == 1 and settings.forced_bos_token_id is not None:
            force(logits, [settings.forced_bos_token_id])
        if len(tokens) == self._beginning(prompt):
            logits[list(settings.begin_suppress_tokens)] = -np.inf

    def _beginning(self, prompt: int) -> int:
        return prompt + (prompt == 1 and self.settings.forced_bos_token_id is not None)

    def _add(self, table: _Table, logits: NDArray[np.float32], tokens: Sequence[int]) -> None:
        for length in self._lengths:
            if length <= len(tokens) and (found := table.get(tuple(tokens[len(tokens) - length :]))):
                logits[found[0]] += found[1]


def force(logits: NDArray[np.float32], tokens: Sequence[int]) -> None:
    logits[:] = -np.inf
    logits[list(tokens)] = 0


def _by_prefix(biases: dict[tuple[int, ...], float]) -> _Table:
    """Maps the tokens before a word's last one to the last tokens and their biases."""
    groups: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
    for word, bias in biases.items():
        groups[word[:-1]][word[-1]] = bias
    return {
        prefix: (np.array(list(group), np.intp), np.array(list(group.values()), np.float32))
        for prefix, group in groups.items()
    }


def _followers(text: Sequence[int], tokens: Sequence[int], size: int) -> NDArray[np.intp]:
    """The tokens that, after `tokens`, would complete a run of that size which `text` has."""
    if len(text) < size:
        return np.empty(0, np.intp)
    runs = np.lib.stride_tricks.sliding_window_view(np.array(text, np.intp), size)
    return runs[(runs[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1), -1]
