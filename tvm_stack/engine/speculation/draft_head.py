"""Guessing with the model's own draft head, greedily, on the requests' own pages.

The head's key at a position is made from the model's hidden state there and the next token. It goes to the
model's page for that position, and so is cached and preempted along with that. It is written only once a
guess needs it or the page is full, so a head that does not pay costs little.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.request import Request
from tvm_stack.engine.scheduling.scheduler import Step
from tvm_stack.engine.speculation.draft_model import TrackRecord, block_tables
from tvm_stack.runtime.batch import Batch, HeadRunner

_PLACES = 4  # a head's later guesses build on its own hidden states, and are right less often
_LATEST, _RARE_SHARE = 32, 0.25  # tokens, and the share of them past which a shortlist misses too much
_RETRY_STEPS = 64  # without a guess; the text may then have turned to what the head knows better


@dataclass
class _Sequence:
    record: TrackRecord
    states: list[NDArray[np.float32]] = field(default_factory=list)  # the model's, for its latest positions
    end: int = 0  # the position after those
    written: bool = False  # their keys are in the pages, and only the last is kept, for a guess
    known: int = 0  # tokens that the request had at its last guess
    guess: list[int] = field(default_factory=list)
    idle: int = 0  # steps since then


class HeadDrafter:
    runs_model = True

    def __init__(self, head: HeadRunner, vocab_size: int, page_size: int) -> None:
        self._head, self._vocab_size, self._page_size = head, vocab_size, page_size
        self._overall = TrackRecord(_PLACES)
        self._sequences: dict[Request, _Sequence] = {}
        self._ended: list[Request] = []  # their last step may still have filled a page

    def follow(self, step: Step) -> None:
        """Takes the hidden states of a step that has just been read, but for the rows of wrong guesses."""
        batch, states, full, held = step.batch, self._head.model_states(), [], 0
        firsts = batch.sequences.searchsorted(np.arange(len(step.requests) + 1)).tolist()
        for index, request in enumerate(step.requests):
            sequence, first = self._sequence(request), firsts[index]
            start = int(batch.positions[first])
            end = min(start + firsts[index + 1] - first, len(request.tokens) - 1)
            if sequence.written or sequence.end != start:  # the second, after a preemption
                sequence.states, sequence.written = [], False
            sequence.states += list(states[first : first + end - start].copy())
            sequence.end, held = end, held + len(sequence.states)
            if start // self._page_size < end // self._page_size:
                full.append(index)
        if held > self._head.max_step_tokens:  # so that one step of the head can catch up with them all
            full = list(range(len(step.requests)))
        if full:
            self._write([step.requests[index] for index in full], batch.tables[:, full])
        while self._ended:
            self._sequences.pop(self._ended.pop(), None)

    def chances(self, request: Request) -> Iterator[float]:
        sequence = self._sequence(request)
        if sequence.guess:
            sequence.record.score(sequence.guess, request.tokens[sequence.known :])
        sequence.guess, sequence.idle = [], sequence.idle + 1
        if sequence.idle % _RETRY_STEPS == 0:
            sequence.record.hope()
        # Each guess but the last is read back in, at the position before its own, which must have a page.
        ready = sequence.states and sequence.end == len(request.tokens) - 1
        most = request.reach - len(request.tokens) + 2 if ready else 0
        return itertools.islice(sequence.record.chances(), most)

    def draft(self, requests: list[Request], lengths: list[int]) -> list[list[int]]:
        wanted = [(request, length) for request, length in zip(requests, lengths, strict=True) if length]
        if wanted:
            tables = block_tables([request.runs for request, _ in wanted])
            rows = self._write([request for request, _ in wanted], tables)
        short = not any(self._needs_rare_tokens(request) for request, _ in wanted)
        while wanted:
            going, states = [], []
            for (request, length), (logits, hidden) in zip(
                wanted, self._head.predict(rows, short), strict=True
            ):
                sequence = self._sequences[request]
                sequence.known, sequence.idle = len(request.tokens), 0
                sequence.guess.append(int(logits[: self._vocab_size].argmax()))
                if len(sequence.guess) < length:
                    going.append((request, length))
                    states.append(hidden)
            wanted, rows = going, np.arange(len(going), dtype=np.int32)
            if wanted:
                own = [self._sequences[request] for request, _ in wanted]
                tokens = np.array([each.guess[-1] for each in own], np.int32)
                positions = np.array([each.known + len(each.guess) - 2 for each in own], np.int32)
                tables = block_tables([request.runs for request, _ in wanted])
                self._head.extend(Batch(tokens, positions, rows, tables, rows), np.stack(states))
        return [self._sequences[request].guess for request in requests]

    def forget(self, request: Request) -> None:
        self._ended.append(request)

    def _sequence(self, request: Request) -> _Sequence:
        if request not in self._sequences:
            self._sequences[request] = _Sequence(self._overall.inherited())
        return self._sequences[request]

    def _write(self, requests: list[Request], tables: NDArray[np.int32]) -> NDArray[np.int32]:
        """Runs the head on their held states. Gives the last row of each."""
        tokens: list[int] = []
        positions: list[int] = []
        states, counts = [], []
        for request in requests:
            sequence = self._sequences[request]
            start = sequence.end - len(sequence.states)
            tokens += request.tokens[start + 1 : sequence.end + 1]
            positions += range(start, sequence.end)
            states += sequence.states
            counts.append(len(sequence.states))
            sequence.states, sequence.written = [each.copy() for each in sequence.states[-1:]], True
        sequences, last = (
            np.arange(len(counts), dtype=np.int32).repeat(counts),
            np.cumsum(counts, dtype=np.int32) - 1,
        )
        batch = Batch(np.array(tokens, np.int32), np.array(positions, np.int32), sequences, tables, last)
        self._head.follow(batch, np.stack(states))
        return last

    def _needs_rare_tokens(self, request: Request) -> bool:
        """Whether its text often leaves the shortlist, as one in another script does."""
        latest, shortlist = request.tokens[-_LATEST:], self._head.shortlist
        return sum(token >= shortlist for token in latest) > _RARE_SHARE * len(latest)
