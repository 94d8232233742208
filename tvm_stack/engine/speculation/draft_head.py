"""Guessing with the model's own draft head, greedily, on the requests' own pages.

The head's key at a position is made from the model's hidden state there and the next token. It is written
right after the model's, to the same page, so it is cached, preempted and overwritten along with that.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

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
    known: int = 0  # tokens that the request had at its last guess
    guess: list[int] = field(default_factory=list)
    idle: int = 0  # steps since then


class HeadDrafter:
    runs_model = True

    def __init__(self, head: HeadRunner, vocab_size: int) -> None:
        self._head, self._vocab_size = head, vocab_size
        self._overall = TrackRecord(_PLACES)
        self._sequences: dict[Request, _Sequence] = {}
        self._rows: dict[Request, int] = {}  # in the head's last step, of those that read their newest token

    def follow(self, step: Step) -> None:
        """Runs the head over a step that has just been read, but for the rows of wrong guesses."""
        batch, self._rows = step.batch, {}
        firsts = np.searchsorted(batch.sequences, range(len(step.requests) + 1)).tolist()
        tokens: list[int] = []
        rows: list[int] = []
        for request, (first, end) in zip(step.requests, itertools.pairwise(firsts), strict=True):
            start = int(batch.positions[first]) + 1
            following = request.tokens[start : start + end - first]
            tokens += following
            rows += range(first, first + len(following))
            if start + len(following) == len(request.tokens) and following and not request.finished:
                self._rows[request] = len(rows) - 1
        if rows:
            taken = np.array(rows, np.int32)
            own = np.array(tokens, np.int32), batch.positions[taken], batch.sequences[taken], batch.tables
            self._head.follow(Batch(*own, wanted=taken))

    def chances(self, request: Request) -> Iterator[float]:
        if request not in self._sequences:
            self._sequences[request] = _Sequence(self._overall.inherited())
        sequence = self._sequences[request]
        sequence.record.score(sequence.guess, request.tokens[sequence.known :] if sequence.guess else [])
        sequence.guess, sequence.idle = [], sequence.idle + 1
        if sequence.idle % _RETRY_STEPS == 0:
            sequence.record.hope()
        # Each guess but the last is read back in, at the position before its own, which must have a page.
        most = request.reach - len(request.tokens) + 2 if request in self._rows else 0
        return itertools.islice(sequence.record.chances(), most)

    def draft(self, requests: list[Request], lengths: list[int]) -> list[list[int]]:
        wanted = [(request, length) for request, length in zip(requests, lengths, strict=True) if length]
        rows = np.array([self._rows[request] for request, _ in wanted], np.int32)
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
        self._sequences.pop(request, None)
        self._rows.pop(request, None)

    def _needs_rare_tokens(self, request: Request) -> bool:
        """Whether its text often leaves the shortlist, as one in another script does."""
        latest, shortlist = request.tokens[-_LATEST:], self._head.shortlist
        return sum(token >= shortlist for token in latest) > _RARE_SHARE * len(latest)
