"""The scheduler and the allocator under random traffic, with every page accounted for after every rule."""

import operator
import tempfile
from collections import Counter
from itertools import takewhile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine.fakes import FakeGpu, FakeRunner, greedy, make_model
from tests.engine.windowed import WindowedGpu, WindowedRunner
from tvm_stack.engine.loop import Engine
from tvm_stack.engine.scheduling.lengths import regime_end
from tvm_stack.engine.scheduling.pages import PrefixChain
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import GenerationError
from tvm_stack.runtime.batch import visible_pages

CONTEXT = 24
# Few distinct starts and few distinct tokens, so that prompts often share pages.
PROMPTS = st.builds(
    lambda start, length, rest: [start] * length + rest,
    st.integers(0, 1),
    st.integers(1, 13),
    st.lists(st.integers(0, 1), max_size=6),
)


class Guesser:
    """Guesses so many tokens right, then one wrong, whatever that costs."""

    def __init__(self):
        self.right, self.waits = None, False

    def propose(self, requests, room):
        if self.right is None:
            return [[] for _ in requests]
        most = room // len(requests)
        texts = [self._after_flight(request) for request in requests]
        return [[*greedy(text, self.right), 299][:most] for text in texts]

    def _after_flight(self, request):
        """Its text once the unread step has been judged."""
        coming = greedy(request.tokens, len(request.pending) + len(request.guesses))
        right = sum(takewhile(bool, map(operator.eq, coming, request.guesses)))
        return request.tokens + coming[: right + 1]

    def would_guess(self, step):
        return True

    def gains_by_waiting(self, step):
        return self.waits

    def record(self, *timing):
        pass

    def forget(self, request):
        pass


class Traffic(RuleBasedStateMachine):
    runner_type = FakeRunner

    @initialize(
        pages=st.integers(6, 16), cache=st.integers(0, 16), tokens=st.integers(1, 20), batch=st.integers(1, 5)
    )
    def start(self, pages, cache, tokens, batch):
        self.runner = self.runner_type(max_context=CONTEXT, max_step_tokens=tokens, num_pages=pages)
        self.start_engine(batch, cache)

    def start_engine(self, batch, cache):
        self.runner.groups = [group._replace(cache_pages=cache) for group in self.runner.groups]
        self.page_tokens = {}  # by key, of every full page that a request has had
        with tempfile.TemporaryDirectory() as folder, make_model(Path(folder), self.runner) as model:
            self.processor = model._processor
        self.engine = Engine(self.runner, EngineSettings(max_batch=batch))
        self.engine.close()  # its thread; the rules take that thread's place
        self.engine._speculator = self.guesser = Guesser()
        self.scheduler, self.open = self.engine.scheduler, []

    @rule(prompt=PROMPTS, count=st.integers(1, 12), copies=st.integers(1, 3), scored=st.booleans())
    def submit(self, prompt, count, copies, scored):
        for copy in range(copies):
            request = self.processor.completion(
                prompt, {"max_tokens": count, "prompt_logprobs": 0 if scored else None}
            )
            request.leads = not copy
            request.listener = lambda event, request=request: self.finish(request, event, count)
            self.open.append(request)
            self.engine._accept(request)

    def finish(self, request, event, count):
        self.note_pages(request)
        self.open.remove(request)
        if isinstance(event, GenerationError):
            assert "planted" in str(event)
            return
        prompt = request.prompt
        assert event.completion.token_ids == greedy(prompt, min(count, CONTEXT - len(prompt)))
        assert event.completion.cached_tokens < len(prompt)
        assert len(event.completion.prompt_logprobs or prompt) == len(prompt)

    @precondition(lambda self: self.open)
    @rule(steps=st.integers(1, 6), right=st.none() | st.integers(0, 6), waits=st.booleans())
    def step(self, steps, right, waits=False):
        self.guesser.right, self.guesser.waits = right, waits
        for _ in range(steps):
            if self.open:
                self.engine._step()
                self.engine._deliver()
                self.pages_add_up()

    @precondition(lambda self: self.open)
    @rule()
    def fail_before_writing(self):
        def fail(*step):
            del self.runner.submit
            raise RuntimeError("planted")

        self.runner.submit = fail
        while "submit" in vars(self.runner) and self.open:
            self.step(1, None)
        vars(self.runner).pop("submit", None)

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 50))
    def cancel(self, index):
        request = self.open.pop(index % len(self.open))
        self.note_pages(request)
        request.cancelled = True
        self.engine._accept(request)

    @invariant()
    def pages_add_up(self):
        scheduler = self.scheduler
        assert {*self.engine._started(), *scheduler.waiting} == set(self.open)
        assert len(scheduler.running) <= self.engine.max_batch
        assert not any(request.runs for request in scheduler.waiting)
        for request in self.open:
            self.note_pages(request)
        for index, pages in enumerate(scheduler.pools.groups):
            self.group_adds_up(index, pages, self.runner.page_size)

    def note_pages(self, request):
        size = self.runner.page_size
        chain = PrefixChain(request.tokens, size, "", regime_end(None, 0))
        for page in range(len(request.tokens) // size):
            self.page_tokens[chain.key(page)] = tuple(request.tokens[page * size : (page + 1) * size])

    def group_adds_up(self, index, pages, size):
        runs = {request: request.runs[index] for request in self.scheduler.running}
        assert Counter(page for run in runs.values() for page in run.pages) == pages._references
        assert sorted([*pages._references, *pages._idle, *pages._freed]) == list(range(pages._touched))
        assert pages._touched <= pages.num_pages
        assert set(pages._idle) <= set(pages._keys) and not set(pages._freed) & set(pages._keys)
        unwritten = {  # by the step in flight
            batch.tables[index][row, position // size]
            for batch in (self.runner._resolved(batch) for batch, _ in getattr(self.runner, "queue", ()))
            for row, position in zip(batch.sequences, batch.positions, strict=True)
        }
        for key, page in pages._cache.items():
            tokens = self.page_tokens[key]
            assert min(tokens) >= 0 and (page in unwritten or self.holds(index, page, tokens))
        for request, run in runs.items():  # it will write only to pages that are its alone
            for page in run.pages[request.computed // size - run.first :]:
                assert pages._references[page] == 1 and page not in pages._keys
            if pages.window:
                assert len(run.pages) <= visible_pages(pages.window, self.runner.max_step_tokens, size)

    def holds(self, index, page, tokens):
        return self.runner._pages[page] == list(tokens)

    def teardown(self):
        for _ in range(100):
            if getattr(self, "open", None):
                self.step(50, None)
        if hasattr(self, "open"):
            assert not self.open and self.engine.stats().pages_used == 0


class GpuTraffic(Traffic):
    """With a step in flight between the rules, unless it waits to guess."""

    runner_type = FakeGpu

    @initialize(
        pages=st.integers(6, 16),
        cache=st.integers(0, 16),
        tokens=st.integers(1, 20),
        batch=st.integers(1, 5),
        speculates=st.sampled_from([False, True, True]),
    )
    def start(self, pages, cache, tokens, batch, speculates):
        Traffic.start(self, pages, cache, tokens, batch)
        if not speculates:
            self.engine._speculator = None


class WindowedTraffic(Traffic):
    """On either runner, with pools as small as the memory plan may make them."""

    @initialize(
        windows=st.sampled_from([(2,), (5,), (6,), (0, 3), (0, 8), (9, 4), (0, 7, 2)]),
        spare=st.tuples(*[st.integers(0, 6)] * 3),
        cache=st.integers(0, 16),
        tokens=st.integers(1, 12),
        batch=st.integers(1, 5),
        gpu=st.booleans(),
        speculates=st.sampled_from([False, True, True]),
    )
    def start(self, windows, spare, cache, tokens, batch, gpu, speculates):
        least = [min(visible_pages(window or CONTEXT, tokens, 4), CONTEXT // 4) for window in windows]
        pages = {window: count + more for window, count, more in zip(windows, least, spare, strict=False)}
        self.runner = (WindowedGpu if gpu else WindowedRunner)(
            pages, max_context=CONTEXT, max_step_tokens=tokens
        )
        self.start_engine(batch, cache)
        if not speculates:
            self.engine._speculator = None

    def holds(self, index, page, tokens):
        return self.runner.held[index][page, 3][-4:] == tokens


TestTraffic, TestGpuTraffic = Traffic.TestCase, GpuTraffic.TestCase
TestWindowedTraffic = WindowedTraffic.TestCase
TestTraffic.settings = TestGpuTraffic.settings = settings(
    max_examples=120, stateful_step_count=25, derandomize=True, deadline=None, database=None
)
TestWindowedTraffic.settings = settings(TestTraffic.settings, max_examples=80)
