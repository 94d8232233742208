"""The pause that prompts cause streams, on runners whose time is a number that they advance themselves."""

import types
from itertools import pairwise

import numpy as np
import pytest

from tests.engine.fakes import FakeGpu, FakeRunner, greedy, make_model
from tvm_stack.engine import loop
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import RequestError

# Seconds for a step, and for each of its tokens.
H100, SLOW_GPU, FAST_CPU, SLOW_CPU = (0.006, 0.00005), (0.025, 0.0016), (0.004, 0.0004), (0.3, 0.02)


class Cpu(FakeRunner):
    def submit(self, batch, draws=None):
        self.clock.now += self.seconds(batch)
        super().submit(batch)


class Gpu(FakeGpu):
    """It runs its steps in order beside the host, which waits only for a step that has rows to read."""

    def __init__(self, **options):
        super().__init__(**options)
        self.ends = [0.0]

    def submit(self, batch, draws=None):
        self.ends.append(max(self.ends[-1], self.clock.now) + self.seconds(batch))
        super().submit(batch, draws)

    def results(self):
        if len(self.queue[0][0].wanted):
            self.clock.now = max(self.clock.now, self.ends[-len(self.queue)])
        return super().results()


class Bench:
    """An engine whose thread has ended, so that the test decides when each step runs."""

    def __init__(self, folder, clock, kind, costs, step_tokens, **settings):
        self.runner = kind(max_context=20_000, max_step_tokens=step_tokens, num_pages=20_000)
        self.runner.clock, self.runner.seconds = clock, lambda batch: costs[0] + costs[1] * len(batch.tokens)
        with make_model(folder, self.runner, settings=EngineSettings(**settings)) as model:
            self.engine, self._processor = model._engine, model._processor
        self._clock, self._random = clock, np.random.default_rng(0)

    def add(self, length, max_tokens):
        prompt = self._random.integers(256, size=length).tolist()
        request = self._processor.completion(prompt, {"max_tokens": max_tokens, "temperature": 0})
        self.engine._accept(request)
        return request

    def streams(self, count, steps=4):
        requests = [self.add(20, 10_000) for _ in range(count)]
        for _ in range(steps):
            self.engine._step()
        return requests

    def prompt(self, length):
        """Its tokens in each step that had any, and the seconds between the ends of those steps."""
        request, first, times = self.add(length, 1), len(self.runner.batches), [self._clock.now]
        while not request.finished:
            self.engine._step()
            times.append(self._clock.now)
        assert request.tokens[length:] == greedy(request.prompt, 1)
        counts = [int(np.bincount(batch.sequences).max()) for batch in self.runner.batches[first:]]
        return [count for count in counts if count > 1], [b - a for a, b in pairwise(times)]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=loop.time.monotonic)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(loop, "time", clock)
    return lambda *arguments, **settings: Bench(tmp_path, clock, *arguments, **settings)


def test_an_8k_prompt_beside_streams_takes_two_steps_on_an_h100(bench):
    card = bench(Gpu, H100, 8192)
    streams = card.streams(8)
    for _ in range(2):  # before any long prompt has been timed, and after
        before = len(streams[0].tokens)
        chunks, gaps = card.prompt(8192)
        assert len(chunks) == 2 and max(gaps) < 0.25 + 0.007
        assert len(streams[0].tokens) - before == len(gaps)
    assert card.runner.overlapped >= len(card.runner.batches) - 1


def test_a_prompt_alone_takes_whole_steps(bench):
    assert bench(Gpu, SLOW_GPU, 2048, max_pause=1).prompt(5000)[0] == [2048, 2048, 904]


@pytest.mark.parametrize(
    ("kind", "costs", "step_tokens", "max_pause", "pause"),
    [
        (Gpu, SLOW_GPU, 2048, None, 0.25),
        (Gpu, H100, 8192, 20, 0.02),
        (Cpu, FAST_CPU, 512, None, 0.1),
        (Cpu, FAST_CPU, 512, 20, 0.02),
        (Cpu, SLOW_CPU, 512, 400, 0.4),
    ],
)
def test_a_prompt_fills_the_pause_and_no_more(bench, kind, costs, step_tokens, max_pause, pause):
    device = bench(kind, costs, step_tokens, max_pause=max_pause)
    device.streams(4)
    device.prompt(1500)
    chunks, gaps = device.prompt(1500)
    assert max(gaps) <= pause + costs[0] + 4 * costs[1] + 1e-9
    assert min(chunks[:-1]) * costs[1] > 0.9 * pause


def test_steps_that_nothing_waited_for_are_timed_with_the_next(bench):
    card = bench(Gpu, SLOW_GPU, 2048)
    card.prompt(3 * 2048)
    card.streams(1)
    assert 0.9 * 0.25 < card.prompt(1000)[0][0] * SLOW_GPU[1] <= 0.25


@pytest.mark.parametrize("costs", [SLOW_CPU, (0.095, 0.01)], ids=["over the pause", "near the pause"])
def test_a_slow_model_keeps_efficient_steps_by_default(bench, costs):
    processor = bench(Cpu, costs, 512)
    processor.streams(2)
    assert processor.prompt(512)[0] == [128] * 4


@pytest.mark.parametrize(("step_tokens", "max_pause", "chunk"), [(512, 1, 16), (8, None, 2)])
def test_a_prompt_always_goes_on_and_stalls_no_stream(bench, step_tokens, max_pause, chunk):
    processor = bench(Cpu, (1, 1), step_tokens, max_pause=max_pause)
    (stream,) = processor.streams(1)
    before = len(stream.tokens)
    assert processor.prompt(96)[0] == [chunk] * (96 // chunk)
    assert len(stream.tokens) == before + 96 // chunk
    assert stream.tokens[20:] == greedy(stream.prompt, len(stream.tokens) - 20)


def test_one_stall_of_the_host_is_soon_forgotten(bench):
    processor = bench(Cpu, FAST_CPU, 512)
    processor.streams(1)
    usual = processor.runner.seconds
    processor.runner.seconds = lambda batch: 5.0
    processor.engine._step()
    processor.prompt(100)
    processor.runner.seconds = usual
    chunks, gaps = processor.prompt(1000)
    assert chunks[0] == 128 and 240 < chunks[1] and max(gaps) < 0.11


def test_steps_shorten_far_into_a_prompt_where_the_device_limits_attention(bench, monkeypatch):
    monkeypatch.setattr(Gpu, "max_step_pairs", 2048 * 4096)
    chunks, _ = bench(Gpu, H100, 2048).prompt(19_000)
    assert chunks[:2] == [2048, 2048] and chunks[-2] == 512
    assert all(n == 512 or n * end <= 2048 * 4096 for n, end in zip(chunks, np.cumsum(chunks), strict=True))


@pytest.mark.parametrize(("kind", "given", "taken"), [(Cpu, None, 64), (Gpu, None, 256), (Gpu, 300, 300)])
def test_the_batch_is_the_devices_unless_it_is_given(bench, kind, given, taken):
    assert bench(kind, H100, 2048, max_batch=given).engine.max_batch == taken


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "100"])
def test_a_bad_pause_is_refused(value):
    with pytest.raises(RequestError, match="max_pause must be from 1 to"):
        EngineSettings(max_pause=value)


def test_a_slow_cpu_cuts_a_lone_prompts_steps_so_that_a_new_request_starts_soon(bench):
    counts, gaps = bench(Cpu, (0.01, 0.001), 512).prompt(2048)
    assert counts == [512, *[256] * 6]
    assert max(gaps[1:]) < 0.3
