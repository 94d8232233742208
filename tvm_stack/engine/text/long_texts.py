"""Tokenizing a long text a chunk at a time, since all at once takes up to 200 times its memory."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import takewhile

import tokenizers

from tvm_stack.errors import RequestError

WHOLE_BYTES = 2**17  # a text up to this size is tokenized at once

_CHUNK, _OVERLAP, _MARGIN = 2**15, 2**11, 2**9  # characters
_WIDEST_BYTES = 2**18


def is_long(text: str) -> bool:
    return len(text) > WHOLE_BYTES // 4 and (len(text) > WHOLE_BYTES or len(text.encode()) > WHOLE_BYTES)


def encode_in_parts(backend: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """The ids that the whole text has, without the special tokens that a tokenizer puts around it.

    Chunks overlap. One takes over from the last only where both give the same tokens, away from their ends.
    """
    chunk, first = _Chunk(backend, text, 0, _CHUNK if is_long(text) else len(text)), 0
    while chunk.end < len(text):
        start = chunk.boundary_after(chunk.end - _OVERLAP)
        following = _Chunk(backend, text, start, start + _CHUNK)
        low, high = start + _MARGIN, chunk.end - _MARGIN
        (last, ours), (resumed, theirs) = chunk.between(low, high), following.between(low, high)
        # How a run of white space is split can depend on what ends it, however far away.
        if len(ours) > 1 and ours == theirs and text[ours[0][1] : ours[-1][2]].strip():
            yield chunk.ids[first:last]
            chunk, first = following, resumed
        else:
            end = 2 * chunk.end - chunk.start
            if len(text[chunk.start : end].encode()) > _WIDEST_BYTES:
                raise RequestError(
                    f"The text has about {chunk.end - chunk.start} characters with no break, such as white "
                    f"space alone, up to position {chunk.end}. That is too long to tokenize. Shorten it."
                )
            chunk = _Chunk(backend, text, chunk.start, end)
    yield chunk.ids[first:]


class _Chunk:
    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        # Only the batch form lets go of the GIL, which the engine thread needs.
        (self._encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def boundary_after(self, position: int) -> int:
        """Where a word starts soon after that position, or else a token."""
        index, tokens = self.between(position, position + _MARGIN)
        word = self._encoding.token_to_word
        words = (start for i, (_, start, _) in enumerate(tokens, index) if i and word(i) != word(i - 1))
        return next(words, tokens[0][1] if tokens else position)

    def between(self, low: int, high: int) -> tuple[int, list[tuple[int, int, int]]]:
        """The index of the first token within those positions, and each such token's id, start and end."""
        index = bisect_left(range(len(self.ids)), low, key=lambda i: self._token(i)[1])
        following = map(self._token, range(index, len(self.ids)))
        return index, list(takewhile(lambda token: token[2] <= high, following))

    def _token(self, index: int) -> tuple[int, int, int]:
        start, end = self._encoding.token_to_chars(index) or (0, 0)
        return self.ids[index], self.start + start, self.start + end
