"""One sequence in flight: its tokens, its pages, and the answer so far."""

import io
import time
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.placement import Placement
from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.results import Completion, FinishReason
from tvm_stack.engine.sampling.logits_processor import Constraint
from tvm_stack.engine.sampling.sampler import Sampler, is_finite, log_softmax, score
from tvm_stack.engine.sampling.scores import Scores
from tvm_stack.engine.scheduling.pages import PrefixChain
from tvm_stack.engine.scheduling.pools import Run
from tvm_stack.engine.scheduling.slots import Trail
from tvm_stack.engine.text.detokenizer import Detokenizer, StopMatcher, Stops
from tvm_stack.errors import GenerationError
from tvm_stack.runtime.batch import NOT_FINITE, Draw, Result, Sampling, SamplingRunner, TokenLogprob

FIRST_MASK_SECONDS = 0.02  # assumed until a request's first token
_LEAST_MASK_SECONDS = 1e-6


class Delta(NamedTuple):
    text: str  # new since the last delta; may be empty
    generated: int  # tokens so far
    completion: Completion | None  # set on the last delta


Event = Delta | GenerationError
Listener = Callable[[Event], None]


class Request:
    """Once submitted, only the engine thread changes it.

    `logprobs`, `prompt_logprobs` and `text_offsets` only grow, so another thread may read as much of
    them as a delta has announced.
    """

    listener: Listener  # set on submission

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        end_ids: frozenset[int],
        sampler: Sampler,
        detokenizer: Detokenizer,
        stops: Stops,
        media: Sequence[Media] = (),
    ) -> None:
        self.prompt = prompt
        self.given = prompt  # what usage counts, which for an encoder-decoder of text is its source
        self.media = media  # in the order of their places, or else the one source
        self.placement: Placement | None = None  # of those, once an engine has checked them
        self.params = params
        self.tokens = list(prompt)  # the prompt, then the answer
        self.streaming = False
        self.leads = True  # it is no further choice or prompt of a client's request
        self.submitted_at = 0.0
        self.mask_seconds = 0.0  # what a token of its grammar takes of the engine thread; 0 without one
        self.cancelled = False
        self.finished = False

        self.row: int | None = None  # its row of the scheduler's block table, while it runs
        self.runs: list[Run] = []  # its pages in each group of layers, while it runs
        self.trail: Trail | None = None  # its slots while it runs, if the model has recurrent layers
        self.reach = 0  # the length up to which `runs` need not change
        self.computed = 0  # tokens whose keys and values are in those pages
        self.least_length = len(prompt)  # RoPE takes each of its tokens as part of a text at least this long
        self.published = 0  # pages that are known to the prefix cache
        self.chain: PrefixChain | None = None  # the keys of its pages there, once it has tried to start
        self.cached_tokens: int | None = None  # set when it first runs
        # The first position whose logits are still needed. Preemption keeps it, so no row is seen twice.
        self.next_row = len(prompt) - 1 if params.prompt_logprobs is None else 0
        self.guesses: list[int] = []  # in the oldest unread step, those that count if they prove right
        # While the step after an unread one is planned: its rows in that one, but for those of guesses, and
        # what stands for the token that the device is drawing.
        self.unread = 0
        self.pending: list[int] = []

        self.logprobs = Scores()
        self.prompt_logprobs = Scores(unscored=1)
        self.text_offsets = array("i")  # where each generated token starts in the text

        self._max_length = len(prompt) + max_tokens
        self._end_ids = end_ids
        self._sampler = sampler
        self._detokenizer = detokenizer
        self._stops = StopMatcher(stops)
        self._text = io.StringIO(newline="")
        self._first_token_at = 0.0
        self._distributions: NDArray[np.float32] | None = None

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self._max_length - len(self.tokens)

    @property
    def room_for_guesses(self) -> int:
        """In the step being planned, even if all guesses in flight prove right."""
        return max(self.room - 1 - len(self.pending) - len(self.guesses), 0)

    @property
    def constraint(self) -> Constraint | None:
        """Its place in its grammar, if it has one and has not finished."""
        return self._sampler.constraint

    def first_turn(self) -> int:
        """The tokens before the prompt's first end token. In a chat, that is usually the system prompt."""
        return next((index for index, token in enumerate(self.prompt) if token in self._end_ids), 0)

    def record_distributions(self, out: NDArray[np.float32]) -> None:
        """Have the logprobs after each prompt token written to `out`, [prompt tokens, vocab_size]."""
        self._distributions = out
        self.next_row = 0

    def draw(self, position: int) -> Draw | None:
        """How a device samples that position's row, or None if it takes more than a draw."""
        last = len(self.prompt) - 1
        scored = position < last or self.params.logprobs is not None or self._distributions is not None
        if scored or not self.room or not self._sampler.is_plain(position - last):
            return None
        return self._sampler.draw(position - max(self.next_row, last))

    def samplings(self, count: int, device: SamplingRunner) -> list[Sampling | None]:
        """For its next rows, once all before them are read. None asks for a row's logits.

        Guesses whose rows it leaves out no longer count.
        """
        prompt, first = self.prompt, self.next_row
        if not device.edits or (self._sampler.cutoffs and not device.cuts) or self._distributions is not None:
            return [Sampling(draw) if draw else None for draw in map(self.draw, range(first, first + count))]
        known = prompt[first + 1 : first + 1 + count]
        rows: list[Sampling | None] = [Sampling(logprobs=self.params.prompt_logprobs, token=t) for t in known]
        if len(rows) == count or not self.room:
            return rows
        began = time.thread_time() if self.mask_seconds else 0
        found = self._sampler.samplings(self.guesses, device.vocab_size)
        self._time_masks(began, len(found))
        del self.guesses[len(found) - 1 :]
        return [*rows, *found]

    def consume(self, row: Result) -> Delta | None:
        """Take the result for position `next_row`. Rows inside the prompt give no delta."""
        position, prompt, params = self.next_row, self.prompt, self.params
        self.next_row += 1
        if not is_finite(row) if isinstance(row, np.ndarray) else row == NOT_FINITE:
            raise GenerationError(
                f"The model gave NaN or infinite logits at position {position}. Its activations overflowed "
                "or its weights are damaged: compare it with its source by `tvmstack verify`, "
                "or rebuild with `--quant f32`."
            )
        if position < len(prompt):
            if self._distributions is not None:
                assert isinstance(row, np.ndarray)
                self._distributions[position] = log_softmax(row)
            if position + 1 < len(prompt):
                if params.prompt_logprobs is not None:
                    self.prompt_logprobs.append(_scored(row, prompt[position + 1], params.prompt_logprobs))
                return None
            self._first_token_at = time.perf_counter()
            if len(prompt) == self._max_length:
                return self._finish("", "length")
        if isinstance(row, np.ndarray):
            began = time.thread_time() if self.mask_seconds else 0
            token = self._sampler.sample(row)
            self._time_masks(began, 1)
        else:
            token = self._sampler.accept(row if isinstance(row, int) else row.token_id)
        if params.logprobs is not None:
            self.logprobs.append(_scored(row, token, params.logprobs))
        return self._generate(token)

    def _time_masks(self, began: float, count: int) -> None:
        if self.mask_seconds:
            self.mask_seconds = max((time.thread_time() - began) / count, _LEAST_MASK_SECONDS)

    def _generate(self, token: int) -> Delta:
        self.tokens.append(token)
        self.text_offsets.append(self._detokenizer.length)
        text = self._detokenizer.push(token)

        asked = token in self.params.stop_token_ids
        ended = asked or (token in self._end_ids and not self.params.ignore_eos)
        final = ended or len(self.tokens) == self._max_length
        text += self._detokenizer.flush() if final else ""
        text = self._stops.push(token, text, final, may_stop=len(self.text_offsets) > self.params.min_tokens)
        self._text.write(text)
        if ended or self._stops.stopped:
            return self._finish(text, "stop", token if asked else self._stops.stopped)
        if final:
            return self._finish(text, "length")
        return Delta(text, len(self.text_offsets), None)

    def _finish(self, text: str, reason: FinishReason, stop: str | int | None = None) -> Delta:
        self.finished = True
        self._sampler.release()
        completion = Completion(
            text=self._text.getvalue(),
            token_ids=self.tokens[len(self.prompt) :],
            finish_reason=reason,
            prompt_token_ids=self.given,
            logprobs=None if self.params.logprobs is None else self.logprobs,
            prompt_logprobs=None if self.params.prompt_logprobs is None else self.prompt_logprobs,
            cached_tokens=self.cached_tokens or 0,
            prefill_seconds=self._first_token_at - self.submitted_at,
            decode_seconds=time.perf_counter() - self._first_token_at,
            stop_reason=stop,
        )
        return Delta(text, len(completion.token_ids), completion)


def _scored(row: Result, token: int, alternatives: int) -> TokenLogprob:
    assert not isinstance(row, int)
    return row if isinstance(row, TokenLogprob) else score(row, token, alternatives)
