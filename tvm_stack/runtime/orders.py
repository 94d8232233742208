"""How to sample rows whose step has begun, as one array of int32 for `kernels/gpu/logits.py`.

For each call of the head there are the records of its rows, as in a packet, and tables of what they ask for.
The changes come in turns, since a row's must be made in order: first each row's first, and so on.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvm_stack.errors import RequestError
from tvm_stack.runtime.batch import MAX_TOP_LOGPROBS, NOT_FINITE, Sampling, TokenLogprob
from tvm_stack.runtime.edits import MOST_CHANGES, Change
from tvm_stack.runtime.packet import ENTRY, RECORD, SCORE_HEAD, bits_of, needs_search, records_of

Rows = Sequence[Sampling | None]


class Table(NamedTuple):
    start: int
    entries: int


class Chunk(NamedTuple):
    """The rows of one call of the head."""

    first: int  # among the step's
    size: int
    records: int  # where they start
    drawn: bool  # any of them is
    search: bool
    turns: list[tuple[Table, int]]  # each with the distance from an id to its value
    masks: Table
    scored: Table
    cut: Table
    typical: bool  # any of those has a `typical_p`


def check_rows(rows: Rows, vocab_size: int, edits: bool, cuts: bool) -> None:
    """Kernels trust these. The ids of changes are checked as they are written."""
    for _, own, logprobs, token, cutoffs in filter(None, rows):
        if (own or logprobs is not None) and not edits:
            raise RequestError("This library can neither edit nor score logits: ask for the logits instead.")
        if cutoffs and not cuts:
            raise RequestError("This library cannot apply cutoffs: ask for the logits instead.")
        if not (0 <= (logprobs or 0) <= MAX_TOP_LOGPROBS and 0 <= (token or 0) < vocab_size):
            raise RequestError(
                f"A row asks for the token {token} and {logprobs} others, which is out of range."
            )
        if own and (
            len(own.changes) > MOST_CHANGES
            or not all(
                len(values) in (1, len(ids)) and len(ids) <= vocab_size for _, ids, values in own.changes
            )
            or not (own.allowed is None or own.allowed.shape == (vocab_size,))
        ):
            raise RequestError(
                f"A row may have {MOST_CHANGES} changes, each with one value or one for each id, "
                f"and a mask of {vocab_size} tokens."
            )


def part_sizes(rows: Rows, room: int) -> list[int]:
    """Cuts the rows into runs whose orders each fit in so many numbers. One is usually enough."""
    sizes, used = list[int](), room
    for row in rows:
        need = RECORD
        if row:
            need += ENTRY * ((row.logprobs is not None) + (row.cutoffs is not None))
        if row and row.edits:
            need += sum([ENTRY + 2 * len(change.ids) for change in row.edits.changes])
            need += 0 if row.edits.allowed is None else ENTRY + -(-len(row.edits.allowed) // 32)
        if used + need > room:
            sizes, used = [*sizes, 0], 0
        sizes[-1], used = sizes[-1] + 1, used + need
    return sizes


def score_places(rows: Rows, vocab_size: int) -> list[int]:
    """Where each row's scores start, and last where they all end."""
    sizes = [
        0 if row is None or row.logprobs is None else SCORE_HEAD + 2 * min(row.logprobs, vocab_size)
        for row in rows
    ]
    return [0, *itertools.accumulate(sizes)]


def drawn_result(row: Sampling, token: int, scores: NDArray[np.int32]) -> int | TokenLogprob:
    """`scores` are the row's own, which the kernels `score` and `pick` wrote."""
    if row.logprobs is None or token == NOT_FINITE:
        return token
    peak, total, own, *rest = scores.view(np.float32).tolist()
    log_total, ids = math.log(total) if total > 0 else math.nan, scores[SCORE_HEAD::2].tolist()
    top = {each: logit - peak - log_total for each, logit in zip(ids, rest[1::2], strict=True)}
    return TokenLogprob(token if row.token is None else row.token, own - peak - log_total, top)


class Writer:
    """Fills `out` up to `end`, with chunks of a step's rows. `wanted` has their indices among its tokens."""

    def __init__(self, wanted: NDArray[np.int32], rows: Rows, vocab_size: int) -> None:
        self._wanted, self._rows, self._vocab_size = wanted, rows, vocab_size
        self.places = score_places(rows, vocab_size)

    def write(self, out: NDArray[np.int32], first: int, end: int, head_rows: int) -> tuple[list[Chunk], int]:
        """Returns the chunks of the rows from `first` to `end`, and the length of what it wrote."""
        self._out, self._end = out, 0
        chunks = [self._chunk(start, min(start + head_rows, end)) for start in range(first, end, head_rows)]
        return chunks, self._end

    def _chunk(self, first: int, end: int) -> Chunk:
        rows, places = self._rows[first:end], self.places[first : end + 1]
        draws = [row.draw if row else None for row in rows]
        records = self._put(records_of(self._wanted[first:end], draws))
        turns: list[list[tuple[int, Change]]] = [[] for _ in range(MOST_CHANGES)]
        masks, scored, sent = [], [], dict[int, int]()  # the last has where each mask is, by its identity
        for index, row in enumerate(rows):
            if row and row.edits:
                for turn, change in zip(turns, row.edits.changes, strict=False):
                    turn.append((index, change))
                if (allowed := row.edits.allowed) is not None:
                    if id(allowed) not in sent:
                        sent[id(allowed)] = self._put(bits_of(allowed))
                    masks.append((index, sent[id(allowed)], 0, 0))
            if row and row.logprobs is not None:
                alternatives = (places[index + 1] - places[index] - SCORE_HEAD) // 2
                scored.append((index, alternatives, -1 if row.token is None else row.token, places[index]))
        cutoffs = {index: row.cutoffs for index, row in enumerate(rows) if row and row.cutoffs}
        cut = [(index, *np.array(own, np.float32).view(np.int32)) for index, own in cutoffs.items()]
        typical = any(own.typical_p < 1 for own in cutoffs.values())
        changes = [self._turn(turn) for turn in turns if turn]
        tables = self._table(masks), self._table(scored), self._table(cut)
        return Chunk(first, len(rows), records, any(draws), needs_search(draws), changes, *tables, typical)

    def _turn(self, changes: list[tuple[int, Change]]) -> tuple[Table, int]:
        first, count, entries = self._end, sum([len(change.ids) for _, change in changes]), []
        values = self._out[count:].view(np.float32)
        for row, change in changes:
            start = self._put(change.ids)
            values[start : self._end] = change.values
            entries.append((row, int(change.operation), start, len(change.ids)))
        if self._out[first : self._end].view(np.uint32).max(initial=0) >= self._vocab_size:
            raise RequestError(f"A change names a token that is not from 0 to {self._vocab_size - 1}.")
        self._end += count
        return self._table(entries), count

    def _table(self, entries: Sequence[tuple[int, ...]]) -> Table:
        return Table(self._put(np.array(entries, np.int32)), len(entries))

    def _put(self, numbers: NDArray[Any]) -> int:
        start, self._end = self._end, self._end + numbers.size
        self._out[start : self._end] = numbers.ravel()
        return start
