"""A checkpoint's own rules for the logits, with the meaning that Transformers gives them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.text import GenerationRules
from tvm_stack.runtime.edits import Change, Operation

_Table = dict[tuple[int, ...], Change]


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

    def bias(self, tokens: Sequence[int]) -> Change:
        """The sum of the biases for what may follow those tokens."""
        found = list(self._matches(self._biases, tokens))
        if len(found) == 1:
            return found[0]
        sums: dict[int, float] = defaultdict(float)
        for _, ids, values in found:
            for token, value in zip(ids.tolist(), values.tolist(), strict=True):
                sums[token] += value
        return as_addition(sums)

    def forbid(
        self, allowed: NDArray[np.bool_], tokens: Sequence[int], prompt: int, source: Sequence[int] = ()
    ) -> None:
        """`source` is what an encoder read. A decoder's own prompt stands for it."""
        settings = self.settings
        for ban in self._matches(self._bans, tokens):
            allowed[ban.ids] = False
        if size := settings.no_repeat_ngram_size:
            allowed[_followers(tokens, tokens, size)] = False
        if size := settings.encoder_no_repeat_ngram_size:
            allowed[_followers(source or tokens[:prompt], tokens, size)] = False
        if len(tokens) == 1 and settings.forced_bos_token_id is not None:
            force(allowed, [settings.forced_bos_token_id])
        if len(tokens) == self._beginning(prompt):
            allowed[list(settings.begin_suppress_tokens)] = False

    def _beginning(self, prompt: int) -> int:
        return prompt + (prompt == 1 and self.settings.forced_bos_token_id is not None)

    def _matches(self, table: _Table, tokens: Sequence[int]) -> Iterator[Change]:
        for length in self._lengths:
            if length <= len(tokens) and (found := table.get(tuple(tokens[len(tokens) - length :]))):
                yield found


def force(allowed: NDArray[np.bool_], tokens: Sequence[int]) -> None:
    allowed[:] = False
    allowed[list(tokens)] = True


def as_addition(biases: Mapping[int, float]) -> Change:
    return Change(Operation.ADD, np.array(list(biases), np.intp), np.array(list(biases.values()), np.float32))


def _by_prefix(biases: dict[tuple[int, ...], float]) -> _Table:
    """Maps the tokens before a word's last one to the last tokens and their biases."""
    groups: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
    for word, bias in biases.items():
        groups[word[:-1]][word[-1]] = bias
    return {prefix: as_addition(group) for prefix, group in groups.items()}


def _followers(text: Sequence[int], tokens: Sequence[int], size: int) -> NDArray[np.intp]:
    """The tokens that, after `tokens`, would complete a run of that size which `text` has."""
    if len(text) < size or len(tokens) < size - 1:
        return np.empty(0, np.intp)
    runs = np.lib.stride_tricks.sliding_window_view(np.array(text, np.intp), size)
    return runs[(runs[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1), -1]
