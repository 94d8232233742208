"""The thread of a language model: it plans each step, runs it, and gives the requests their tokens."""

import itertools
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from tvm_stack.engine.device_thread import DeviceThread, failure
from tvm_stack.engine.media.encoding import Encoding, Hooks
from tvm_stack.engine.media.pauses import Duties, Pauses
from tvm_stack.engine.media.placement import place_media
from tvm_stack.engine.media.store import make_store
from tvm_stack.engine.request import Event, Listener, Request
from tvm_stack.engine.scheduling.pacing import NO_PROMPTS, Pacer
from tvm_stack.engine.scheduling.pools import Run
from tvm_stack.engine.scheduling.scheduler import MASK_SECONDS, Limits, Propose, Scheduler, Step
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.engine.speculation.draft_head import HeadDrafter
from tvm_stack.engine.speculation.speculator import Drafter, Speculator
from tvm_stack.errors import GenerationError
from tvm_stack.runtime.batch import Batch, MediaRunner, Result, Runner, Sampling, SamplingRunner, run_logits


class Stats(NamedTuple):
    """A glance from any thread. The first five are as of now, and the rest are totals."""

    running: int
    waiting: int
    pages_used: int  # held by requests; all three count the pages of every group of layers
    pages_cached: int  # held only by the prefix cache
    pages_total: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    encoded_items: int = 0  # pictures, sounds and sources that a tower ran for
    cached_items: int = 0  # those that needed none
    encoding_seconds: float = 0.0


@dataclass
class _Flight:
    """A step that has been submitted, and not yet read."""

    step: Step
    drawn: bool  # the device draws all its rows, so the next step need not wait for it
    deferred: bool  # the device has yet to be told how, which depends on all tokens before


class Engine(DeviceThread[Request]):
    """The inbox takes new requests, and cancelled ones."""

    def __init__(self, runner: Runner, settings: EngineSettings, drafters: Sequence[Drafter] = ()) -> None:
        super().__init__()
        step_tokens = min(settings.step_tokens or runner.max_step_tokens, runner.max_step_tokens)
        self.max_batch = min(settings.max_batch or runner.max_batch, step_tokens)
        self._head = next((each for each in drafters if isinstance(each, HeadDrafter)), None)
        limits = Limits(
            runner.page_size,
            runner.max_context,
            self.max_batch,
            step_tokens,
            runner.max_step_pairs,
            runner.length_rule,
            lookahead=1 if self._head else 0,
        )
        pause = None if settings.max_pause is None else settings.max_pause / 1000
        self._pacer = Pacer(step_tokens, runner.on_gpu, pause)
        self._encoding = self._with_towers(cast(MediaRunner, runner)) if runner.towers else None
        hold = self._encoding.hold if self._encoding else None
        self.scheduler = Scheduler(runner.groups, limits, runner.slots, hold)
        self._stepped_at = 0.0  # when the last step ended
        self._timed_from: float | None = None  # when the device began the work that has not been timed yet
        self._untimed_tokens = 0  # prompt tokens in that work
        self._batch_wait = settings.batch_wait / 1000  # seconds
        self._speculator = Speculator(drafters, runner.on_gpu) if drafters else None
        self._drafted = self._accepted = 0
        self._runner = runner
        self._device = cast(SamplingRunner, runner) if runner.samples else None
        self._flights: list[_Flight] = []  # oldest first; between steps there is at most one
        self._outbox: list[tuple[Request, Event]] = []
        runner.watch(self._stop)
        self._thread.start()

    def check(self, request: Request) -> None:
        """Raises a RequestError if this model cannot read its media, or needs some. `submit` does so too."""
        if not request.placement and (request.media or self._runner.towers):
            given = request.media, len(request.prompt), request.params.cache_salt
            request.placement = place_media(
                *given, cast(MediaRunner, self._runner), self.scheduler.limits.step_tokens
            )

    def submit(self, request: Request, listener: Listener, streaming: bool = False) -> None:
        """Start a request. `listener` runs on the engine thread, so it must neither block nor raise.

        It gets an error or the last delta, and the earlier deltas only if `streaming`: waking another
        thread for each token takes a core from the kernels.
        """
        self.check(request)
        request.listener, request.streaming = listener, streaming
        request.submitted_at = time.perf_counter()
        self._post(request)

    def cancel(self, request: Request) -> None:
        """Drop a request before the next step, unless it has finished."""
        if not request.finished and not request.cancelled:
            request.cancelled = True
            self._inbox.put(request)

    def stats(self) -> Stats:
        scheduler, groups = self.scheduler, self.scheduler.pools.groups
        used, cached, total = map(sum, zip(*((g.used, g.cached, g.num_pages) for g in groups), strict=True))
        counts = len(scheduler.running), len(scheduler.waiting), used, cached, total
        stats = Stats(*counts, scheduler.preemptions, self._drafted, self._accepted)
        if not (media := self._encoding):
            return stats
        waiting = stats.waiting + len(media.waiting)
        return stats._replace(
            waiting=waiting,
            encoded_items=media.encoded,
            cached_items=media.hits,
            encoding_seconds=media.seconds,
        )

    def _with_towers(self, runner: MediaRunner) -> Encoding:
        """Nothing in it keeps the engine, whose model's memory must go with the last reference to it."""
        engine, inbox = weakref.proxy(self), self._inbox
        store = make_store(runner, lambda: engine._pacer.prompt_tokens if engine._has_steps() else None)
        duties = Duties(
            lambda: engine._attend(),
            lambda: engine._stepped_at if engine._has_steps() else None,
            lambda: engine._step_within_tower(),
        )
        hooks = Hooks(
            lambda request: engine.scheduler.resume(request),
            lambda *failed: engine._fail(*failed),
            lambda _: inbox.put(None),
        )
        return Encoding(runner, store, hooks, Pauses(self._pacer.pause, duties))

    def _has_steps(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._flights)

    def _work(self) -> None:
        encoding = self._encoding
        entry = encoding.due() if encoding else None
        if encoding and entry and not self._flights:
            encoding.encode(entry)
            self._restart_timing(None)
            if self._streams() and time.perf_counter() - self._stepped_at > self._pacer.pause / 2:
                self._step(overlap=False, prompts=False)  # or they would wait for its prompt too
        elif self._has_steps():
            self._step(overlap=not entry)
        else:
            self._gather()
        self._deliver()

    def _attend(self) -> bool:
        """Between a tower's kernels, does what comes between steps. Says if there was anything to do."""
        waited, had_messages = self.turn.waited, not self._inbox.empty()
        self.turn.offer()
        self._read_inbox()
        if self.stopped is not None:
            raise GenerationError(self.stopped)
        return had_messages or self.turn.waited != waited

    def _streams(self) -> int:
        return sum(len(r.prompt) <= r.computed == len(r.tokens) - 1 for r in self.scheduler.running)

    def _step_within_tower(self) -> None:
        """Streams have had their pause, so prompts get a step of their own after them."""
        others = (streams := self._streams()) < len(self.scheduler.running) or self.scheduler.waiting
        for prompts in [False] * bool(streams) + [True] * bool(others):
            self._restart_timing(None)
            self._step(overlap=False, prompts=prompts)
            self._deliver()

    def _shut_down(self, reason: str, cause: BaseException | None) -> None:
        encoding = self._encoding.waiting if self._encoding else ()
        for request in dict.fromkeys([*self._started(), *self.scheduler.waiting, *encoding]):
            self._fail(request, reason, cause)
        self._deliver()
        if self._encoding:
            self._encoding.close()
        self._runner.close()

    def _gather(self) -> None:
        """Sleep until a request comes, then give others `batch_wait` to join it."""
        self._restart_timing(None)
        self._wait()
        deadline = time.monotonic() + self._batch_wait
        while 0 < len(self.scheduler.waiting) < self.max_batch and self.stopped is None:
            if (seconds := deadline - time.monotonic()) <= 0:
                return
            self._wait(seconds)

    def _accept(self, request: Request) -> None:
        if request.cancelled:
            request.finished = True  # a step in flight may still have a row for it
            self._remove(request)
        else:
            self.scheduler.add(request)

    def _remove(self, request: Request) -> None:
        self.scheduler.remove(request)
        if self._encoding:
            self._encoding.remove(request)
        if self._speculator:
            self._speculator.forget(request)

    def _started(self) -> list[Request]:
        """The running requests, and those that have left the scheduler while a step works for them."""
        flying = [request for flight in self._flights for request in flight.step.requests]
        return [r for r in dict.fromkeys([*flying, *self.scheduler.running]) if not r.finished]

    def _step(self, overlap: bool = True, prompts: bool = True) -> None:
        speculator, began = self._speculator, time.perf_counter()
        submitted = None  # stays so for a step that was queued behind the last one
        waited = 0.0
        try:
            if not self._flights:
                budget = self._pacer.budget if prompts else NO_PROMPTS
                if not (step := self.scheduler.schedule(budget, speculator.propose if speculator else None)):
                    return
                submitted = time.perf_counter()
                if self._timed_from is None:
                    self._timed_from = submitted
                self._submit(step)
                self._take_up(self._flights[0])
            step, drawn = self._flights[0].step, self._flights[0].drawn
            if (
                drawn and overlap and self._runner.overlaps and not self._head
            ):  # a head reads each step's states
                self._look_ahead(step)
            asked = time.perf_counter()
            rows: Iterable[Result] = self._runner.results()
            if drawn:
                rows, waited = list(rows), time.perf_counter() - asked
            self._read(step, rows)
            if self._head:
                self._head.follow(step)
            del self._flights[0]
            self._stepped_at = ended = time.perf_counter()
            if self._flights:
                self._take_up(self._flights[0])
        except Exception as error:
            if not self._flights and not self.scheduler.running:
                raise
            reason = str(error) if isinstance(error, GenerationError) else f"{error!r}."
            for request in self._started():
                self._fail(request, f"A step of the model failed: {reason}", error)
            self._flights.clear()
            self._restart_timing(None)
            self.scheduler.clear_cache()  # it lists pages that the step may not have written
            self._probe()
            return
        self._drafted += step.drafted
        if speculator and (start := self._timed_from if submitted is None else submitted) is not None:
            planning, seconds = 0 if submitted is None else submitted - began, ended - start
            speculator.record(step, planning, seconds, (ended - began - waited) / max(seconds, 1e-9))
        self._time(step, ended)

    def _time(self, step: Step, now: float) -> None:
        """Tell the pacer of a step that has just been read."""
        self._untimed_tokens += step.prompt_tokens
        if not step.readers and self._runner.on_gpu:
            return  # nothing has waited for a GPU to finish it, so it is timed together with the next one
        assert self._timed_from is not None
        if not step.drafted:
            self._pacer.record(self._untimed_tokens, now - self._timed_from)
        # A step that was queued behind this one starts on the device now, and not when it was submitted.
        self._restart_timing(now if self._flights else None)

    def _restart_timing(self, start: float | None) -> None:
        self._timed_from, self._untimed_tokens = start, 0

    def _submit(self, step: Step) -> None:
        """Rows that take only a draw go with their step, unless their positions depend on unread guesses."""
        batch, draws = self._encoding.filled(step) if self._encoding else step.batch, None
        if self._device and not len(batch.guesses):
            positions = batch.positions[batch.wanted].tolist()
            draws = list(filter(None, map(Request.draw, step.readers, positions)))
            draws = draws if len(draws) == len(step.readers) else None
        self._flights.append(_Flight(step, draws is not None, bool(self._device) and draws is None))
        self._runner.submit(batch, draws)

    def _take_up(self, flight: _Flight) -> None:
        """A step has become the oldest, so all tokens before it are known. Its layers are running."""
        step = flight.step
        if step.drafted:
            for request, draft in zip(step.requests, step.drafts, strict=True):
                request.guesses = list(draft)
        if not flight.deferred:
            return
        assert self._device
        rows: list[Sampling | None] = []
        mask_seconds = 0.0
        for request, count in Counter(step.readers).items():
            own: list[Sampling | None] = []
            if request.mask_seconds and mask_seconds > MASK_SECONDS:
                request.guesses = []  # their masks would hold up every stream
            try:
                if not request.finished:
                    own = request.samplings(count, self._device)
            except GenerationError as error:
                self._fail(request, str(error), None, type(error))
            mask_seconds += request.mask_seconds * sum(row is not None for row in own)
            rows += own + [Sampling()] * (count - len(own))
        flight.drawn = all(rows)
        self._device.sample(rows)

    def _look_ahead(self, step: Step) -> None:
        """Submit the next step, unless its guesses need this one's tokens."""
        speculator, device = self._speculator, self._device
        if not speculator or not speculator.would_guess(step):
            self._submit_after(step, None)
        elif device and device.judges and not speculator.gains_by_waiting(step):
            self._submit_after(step, speculator.propose)

    def _submit_after(self, step: Step, propose: Propose | None) -> None:
        """Queue the next step behind this unread one, as if none of its tokens ended an answer."""
        scheduler, ends = self.scheduler, itertools.accumulate((counts := Counter(step.readers)).values())
        for (request, count), end in zip(counts.items(), ends, strict=True):
            request.unread = 1 if step.drafted else count
            if not request.finished and request.next_row + request.unread == len(request.tokens):
                request.pending = [~(end - count + request.unread - 1)]
                if request.room <= 1:  # except at a limit, which is known now
                    scheduler.remove(request)
        try:
            if following := scheduler.schedule(self._pacer.budget, propose):
                self._submit(following)
        finally:
            for request in counts:
                request.pending, request.unread = [], 0

    def _read(self, step: Step, rows: Iterable[Result]) -> None:
        mask_seconds, last = 0.0, None
        for request, row in zip(step.readers, rows, strict=True):
            guessed, last = step.drafted and request is last, request
            if request.finished:  # by an ending or a failure
                continue
            if guessed:
                # Slow grammars lose their right guesses too, whose masks would hold up every stream.
                slow = request.mask_seconds and mask_seconds > MASK_SECONDS and isinstance(row, np.ndarray)
                if slow or request.guesses[:1] != request.tokens[-1:]:
                    request.guesses = []
                    continue
                del request.guesses[0]
                request.computed += 1  # a right guess: its keys and values are good
                self._accepted += 1
            try:
                delta = request.consume(row)
            except GenerationError as error:
                self._fail(request, str(error), None, type(error))
                continue
            mask_seconds += request.mask_seconds
            if request.finished:
                request.computed = min(request.computed, request.next_row)  # cache nothing of the next step
                self._remove(request)
            if delta is not None and (request.streaming or request.finished):
                self._outbox.append((request, delta))

    def _probe(self) -> None:
        """Run one token after a failed step. If the device is lost, this raises and the engine stops."""
        self._runner.reset()
        zero, pools = np.zeros(1, np.int32), self.scheduler.pools
        # The failed requests have just given up theirs.
        runs = [Run(0, group.allocate(1)) for group in pools.groups]
        tables = np.array([[run.pages] for run in runs], np.int32)
        try:
            run_logits(self._runner, Batch(zero, zero, zero, tables, zero))  # no slot is in use now
        finally:
            pools.release(runs)

    def _fail(
        self,
        request: Request,
        message: str,
        cause: BaseException | None,
        kind: type[GenerationError] = GenerationError,
    ) -> None:
        request.finished = True
        self._remove(request)
        self._outbox.append((request, failure(message, cause, kind)))

    def _deliver(self) -> None:
        # After the step, so that woken threads do not compete with sampling for the GIL.
        outbox, self._outbox = self._outbox, []
        for request, event in outbox:
            request.listener(event)
