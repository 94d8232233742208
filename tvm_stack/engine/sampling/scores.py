"""A sequence's logprobs, packed. As objects they would take twelve times the memory."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from tvm_stack.engine.results import TokenLogprob

SCORE_BYTES = 8  # the size of a token or an alternative


class Scores(Sequence[Any]):
    """A list of `TokenLogprob` that only grows, so another thread may read what it was told of."""

    def __init__(self, unscored: int = 0) -> None:
        """The first `unscored` entries are None."""
        self._ids, self._logprobs = array("i"), array("f")
        self._unscored = unscored
        self._width = 1  # a token and its alternatives

    def append(self, entry: TokenLogprob) -> None:
        self._width = 1 + len(entry.top)
        self._ids.extend((entry.token_id, *entry.top))
        self._logprobs.extend((entry.logprob, *entry.top.values()))

    def between(self, start: int, end: int) -> Iterator[Any]:
        return map(self.__getitem__, range(start, end))

    def __len__(self) -> int:
        return self._unscored + len(self._logprobs) // self._width

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if (start := (range(len(self))[index] - self._unscored) * self._width) < 0:
            return None
        ids, logprobs = self._ids[start : start + self._width], self._logprobs[start : start + self._width]
        return TokenLogprob(ids[0], logprobs[0], dict(zip(ids[1:], logprobs[1:], strict=True)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
