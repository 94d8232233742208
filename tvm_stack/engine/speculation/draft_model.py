"""Guessing with a smaller model, greedily, on pages of its own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.text import TOKENIZER_FILE
from tvm_stack.engine.request import Request
from tvm_stack.engine.scheduling.pools import Pools, Run
from tvm_stack.engine.scheduling.slots import Slots, Trail, with_slots
from tvm_stack.engine.speculation.speculator import HitRate
from tvm_stack.errors import ArtifactError
from tvm_stack.runtime.batch import Batch, Draw, Runner

_HOPEFUL_RATE, _FIRST_TRIES = 0.8, 8
_LONGEST_LAG = 4  # tokens


def check_tokenizers(artifacts: Sequence[tuple[Path, Manifest]]) -> None:
    """A draft model's guesses are token ids, so the two models must mean the same by them."""

    def vocabulary(folder: Path, manifest: Manifest) -> dict[str, int]:
        if not manifest.text.has_tokenizer:
            return {}
        return tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE)).get_vocab(with_added_tokens=False)

    for draft in artifacts[1:]:
        if vocabulary(*draft) != vocabulary(*artifacts[0]):
            raise ArtifactError(
                f"The draft {draft[0]} has another tokenizer than {artifacts[0][0]}, so its guesses would be "
                "useless. Take a smaller model of the same family, or use `--draft ngram`."
            )


class TrackRecord:
    """How often guesses come true, by their place in a draft. The last place stands for all after it."""

    def __init__(self, places: int, overall: "TrackRecord | None" = None) -> None:
        values = [rate.value for rate in overall._rates] if overall else [_HOPEFUL_RATE] * places
        self._rates: list[HitRate] = [HitRate(value * _FIRST_TRIES, _FIRST_TRIES) for value in values]
        self._overall = overall

    def inherited(self) -> "TrackRecord":
        """A new request's own record, which also counts towards this one."""
        self.hope()
        return TrackRecord(len(self._rates), self)

    def hope(self) -> None:
        """Counts a hit, so that a drafter that has stopped paying is tried again some day."""
        for rate in self._rates:
            rate.add(True)

    def chances(self) -> Iterator[float]:
        values = [rate.value for rate in self._rates]
        return itertools.chain(values, itertools.repeat(values[-1]))

    def score(self, guess: list[int], actual: list[int]) -> int:
        """Learns from a draft, up to its first wrong guess. Returns how many were right."""
        if self._overall:
            self._overall.score(guess, actual)
        for place, (guessed, token) in enumerate(zip(guess, actual, strict=False)):
            self._rates[min(place, len(self._rates) - 1)].add(guessed == token)
            if guessed != token:
                return place
        return min(len(guess), len(actual))


def block_tables(sequences: list[list[Run]]) -> NDArray[np.int32]:
    """[groups, sequences, pages], from each sequence's pages in each group."""
    width = max(run.end for runs in sequences for run in runs)
    tables = np.zeros((len(sequences[0]), len(sequences), width), np.int32)
    for row, runs in enumerate(sequences):
        for table, run in zip(tables, runs, strict=True):
            table[row, run.first : run.end] = run.pages
    return tables


@dataclass
class _Sequence:
    record: TrackRecord
    runs: list[Run]
    prompt_length: int
    computed: int = 0  # tokens of the request that are in those pages
    guess: list[int] = field(default_factory=list)  # the guessed tokens that follow the computed ones
    trail: Trail | None = None  # its slots, if the draft model has recurrent layers


_Chunk = tuple[_Sequence, int, list[int]]  # with its first position, and its tokens


class ModelDrafter:
    runs_model = True

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        """`vocab_size` is the large model's. Either may be padded beyond their common tokenizer."""
        self.pools = Pools(runner.groups, runner.page_size, runner.max_context)
        self.slots = runner.slots and Slots(runner.slots, runner.page_size)
        self._runner = runner
        self._vocab_size = min(vocab_size, runner.vocab_size)
        runner.allow(slice(self._vocab_size))
        self._sequences: dict[Request, _Sequence] = {}
        self._overall = TrackRecord(1)

    def chances(self, request: Request) -> Iterator[float]:
        if request not in self._sequences:
            record = self._overall.inherited()
            self._sequences[request] = _Sequence(record, self.pools.new_runs(), len(request.prompt))
        sequence = self._sequences[request]
        guess, sequence.guess = sequence.guess, []
        if guess and (right := sequence.record.score(guess, request.tokens[sequence.computed :])):
            # The last guess was never fed back in, and the newest token's logits are needed again.
            sequence.computed += min(right, len(guess) - 1, len(request.tokens) - 1 - sequence.computed)
        if self.slots and sequence.trail:
            self.slots.settle(sequence.trail, sequence.computed)
        return sequence.record.chances()

    def draft(self, requests: list[Request], lengths: list[int]) -> list[list[int]]:
        # A long prompt is read a part in each step, so that it stalls no stream.
        budget = max(self._runner.max_step_tokens // 4, 1)
        chunks: list[_Chunk] = []
        wanted: list[tuple[_Sequence, int]] = []
        unfinished = []
        for request, length in zip(requests, lengths, strict=True):
            sequence = self._sequences[request]
            if length and budget and (length := self._reserve(sequence, len(request.tokens), length, budget)):
                # Catching up is paid once, so it gets a step of its own, and stays out of a guess's price.
                behind = len(request.tokens) - sequence.computed > _LONGEST_LAG
                tokens = request.tokens[sequence.computed : -1 if behind else None][:budget]
                chunk = sequence, sequence.computed, [min(token, self._vocab_size - 1) for token in tokens]
                sequence.computed += len(tokens)
                budget -= len(tokens)
                if sequence.computed == len(request.tokens):
                    chunks.append(chunk)
                    wanted.append((sequence, length))
                else:
                    unfinished.append(chunk)
        if chunks or unfinished:
            self._guess(chunks + unfinished, wanted)
        return [self._sequences[request].guess for request in requests]

    def forget(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self.pools.release(sequence.runs)
            if self.slots and sequence.trail:
                self.slots.finish(sequence.trail)

    def _reserve(self, sequence: _Sequence, known: int, guesses: int, budget: int) -> int:
        """How many guesses it has room for. Up to `budget` known tokens are computed before the next call."""
        length, ahead = known + guesses, budget + guesses
        if length > self._runner.max_context or not self.pools.fit(
            sequence.runs, sequence.computed, length, ahead
        ):
            return 0
        if not self.slots:
            return guesses
        sequence.trail = sequence.trail or self.slots.start()
        # The last guess is not fed back in, so it needs no slot.
        return 1 + self.slots.keep(sequence.trail, range(known + 1, length)) if sequence.trail else 0

    def _guess(self, chunks: list[_Chunk], wanted: list[tuple[_Sequence, int]]) -> None:
        """The first chunks make so many guesses each. A GPU feeds each step's tokens to the next itself."""
        feeds = self._runner.samples and self._runner.overlaps
        self._submit(chunks, len(wanted))
        for made in itertools.count(1):
            going = [(row, own) for row, (own, length) in enumerate(wanted) if made < length]
            if going and feeds:
                self._submit([(own, own.computed + made - 1, [~row]) for row, own in going], len(going))
            for (own, _), result in zip(wanted, self._runner.results(), strict=True):
                # Any guess will do for a NaN.
                token = result[: self._vocab_size].argmax() if isinstance(result, np.ndarray) else result
                own.guess.append(max(int(cast(int, token)), 0))
            if not going:
                return
            if not feeds:
                self._submit([(own, own.computed + made - 1, own.guess[-1:]) for _, own in going], len(going))
            wanted = [wanted[row] for row, _ in going]

    def _submit(self, chunks: list[_Chunk], rows: int) -> None:
        """Asks for the next token of the first `rows`."""
        counts = [len(tokens) for _, _, tokens in chunks]
        positions = np.array([start + i for _, start, tokens in chunks for i in range(len(tokens))], np.int32)
        prompts = np.array([sequence.prompt_length for sequence, _, _ in chunks], np.int32).repeat(counts)
        batch = Batch(
            np.array([token for _, _, tokens in chunks for token in tokens], np.int32),
            positions,
            np.arange(len(chunks), dtype=np.int32).repeat(counts),
            block_tables([sequence.runs for sequence, _, _ in chunks]),
            np.cumsum(counts[:rows], dtype=np.int32) - 1,
            np.maximum(positions + 1, prompts),
        )
        if self.slots:
            runs = [
                self.slots.plan(sequence.trail, start, sequence.computed, start + len(tokens))
                for sequence, start, tokens in chunks
                if sequence.trail
            ]
            batch = with_slots(batch, runs)
        self._runner.submit(batch, [Draw()] * rows)
