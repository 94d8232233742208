"""Batching, paging, preemption, cancellation and failure, through the engine thread."""

import gc
import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.fakes import (
    PATIENCE,
    FakeRunner,
    greedy,
    hashed_logits,
    make_model,
    pages_in_use,
    wait_until,
)
from tvm_stack.engine.scheduling.pages import PageAllocator
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import GenerationError


def submit(model, prompt, **options):
    request, events = model._request(prompt, options, chat=False)[0], SimpleQueue()
    model._engine.submit(request, events.put)
    return request, events


def run_together(model, jobs):
    """The outcome of each job. All of them are queued before the first step ends."""
    model.runner.hold()
    queues = [submit(model, prompt, **options)[1] for prompt, options in jobs]
    model.runner.resume()
    events = [queue.get(timeout=PATIENCE) for queue in queues]
    return [event if isinstance(event, Exception) else event.completion for event in events]


def test_freed_pages_are_reused_before_new_ones_are_touched():
    pages = PageAllocator(10**12)
    first, second = pages.allocate(3), pages.allocate(2)
    assert (first, second) == ([0, 1, 2], [3, 4])
    pages.release(first)
    assert pages.allocate(4) == [0, 1, 2, 5]
    assert pages.used == 6
    with pytest.raises(RuntimeError, match="available"):
        pages.allocate(10**12)


def test_many_sequences_share_steps(tmp_path):
    prompts = [[index, index + 1] for index in range(24)]
    with make_model(tmp_path) as model:
        done = run_together(model, [(prompt, {"max_tokens": 12}) for prompt in prompts])
        assert [completion.token_ids for completion in done] == [greedy(prompt, 12) for prompt in prompts]
        assert max(batch.tables.shape[1] for batch in model.runner.batches) == 24
        assert pages_in_use(model) == 0


@pytest.mark.parametrize("max_step_tokens", [1, 5, 32])
def test_results_do_not_depend_on_the_batch_or_on_preemption(tmp_path, max_step_tokens):
    random = np.random.default_rng(max_step_tokens)
    settings = {"max_tokens": 18, "temperature": 0.9, "top_p": 0.9, "logprobs": 2, "prompt_logprobs": 1}
    jobs = [
        (random.integers(256, size=random.integers(1, 22)), {**settings, "seed": seed}) for seed in range(12)
    ]
    with make_model(tmp_path) as model:
        alone = [model.complete(prompt, **options) for prompt, options in jobs]
    with make_model(
        tmp_path, FakeRunner(max_context=40, max_step_tokens=max_step_tokens, num_pages=10)
    ) as model:
        together = run_together(model, jobs)
        assert (model._engine.scheduler.preemptions > 0) == (max_step_tokens > 1)
        assert pages_in_use(model) == 0
    for one, other in zip(alone, together, strict=True):
        assert (one.text, one.logprobs, one.prompt_logprobs) == (
            other.text,
            other.logprobs,
            other.prompt_logprobs,
        )


def test_callers_on_many_threads_reach_the_runner_from_one(tmp_path):
    with make_model(tmp_path) as model, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda token: model.complete([token], max_tokens=9).token_ids, range(32)))
    assert answers == [greedy([token], 9) for token in range(32)]
    assert len(model.runner.threads) == 1
    assert threading.get_ident() not in model.runner.threads


@pytest.mark.parametrize("steps", [1, 4], ids=["prefill", "decode"])
def test_cancelling_ends_work_after_the_step_in_progress(tmp_path, steps):
    runner = FakeRunner(max_step_tokens=8)
    with make_model(tmp_path, runner) as model:
        runner.hold()
        running, _ = submit(model, list(range(20)))
        for _ in range(steps - 1):
            runner.gate.release()
        wait_until(lambda: len(runner.batches) == steps)
        queued, _ = submit(model, [7])
        model._engine.cancel(queued)
        model._engine.cancel(running)
        runner.resume()
        assert model.complete([1], max_tokens=1).token_ids == greedy([1], 1)
        assert [batch.tokens.tolist() for batch in runner.batches[steps:]] == [[1]]
        assert pages_in_use(model) == 0


def test_dropping_a_stream_cancels_it(tmp_path):
    runner = FakeRunner(lambda context: np.eye(300, dtype=np.float32)[ord("a")])
    with make_model(tmp_path, runner) as model:
        runner.hold()
        runner.gate.release()
        stream = model.stream("x")
        assert next(stream) == "a"
        del stream
        runner.resume()
        wait_until(lambda: pages_in_use(model) == 0)
        assert len(runner.batches) <= 2


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"prompt_logprobs": 0}])
def test_non_finite_logits_fail_only_their_request(tmp_path, value, options):
    def logits_of(context):
        logits = hashed_logits(context)
        if context[0] == 13:
            logits[5] = value
        return logits

    with make_model(tmp_path, FakeRunner(logits_of)) as model:
        good = ([1], {"max_tokens": 5})
        before, bad, after = run_together(model, [good, ([13, 1, 2, 3], options), good])
        assert isinstance(bad, GenerationError)
        assert "NaN or infinite" in str(bad)
        assert before.token_ids == after.token_ids == greedy([1], 5)
        assert pages_in_use(model) == 0


def test_a_failed_step_fails_its_requests_and_the_next_one_runs(tmp_path):
    def logits_of(context):
        if context[0] == 13:
            raise MemoryError("no scratch")
        return hashed_logits(context)

    with make_model(tmp_path, FakeRunner(logits_of)) as model:
        with pytest.raises(GenerationError, match="no scratch"):
            model.generate([13])
        assert model.complete([1], max_tokens=3).token_ids == greedy([1], 3)
        assert pages_in_use(model) == 0


def test_a_lost_device_fails_every_request(tmp_path):
    def logits_of(context):
        raise RuntimeError("device lost")

    with make_model(tmp_path, FakeRunner(logits_of)) as model:
        assert ["device lost" in str(error) for error in run_together(model, [([1], {})] * 3)] == [True] * 3
        with pytest.raises(GenerationError, match=r"stopped.*device lost"):
            model.generate([1])


def test_closing_fails_unfinished_and_later_requests(tmp_path):
    model = make_model(tmp_path)
    model.runner.hold()
    _, events = submit(model, [1])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.close)
        wait_until(lambda: model._engine.stopped)
        model.runner.resume()
    assert "closed" in str(events.get_nowait())
    with pytest.raises(GenerationError, match="closed"):
        model.generate([1])


def test_a_dropped_model_stops_its_thread(tmp_path):
    model = make_model(tmp_path)
    model.generate([1], max_tokens=1)
    thread = model._engine._thread
    del model
    gc.collect()
    assert not thread.is_alive()


def test_a_process_exits_cleanly_in_the_middle_of_an_answer(tmp_path):
    script = (
        "import pathlib, sys; from tests.engine.fakes import *\n"
        "model = make_model(pathlib.Path(sys.argv[1]), FakeRunner(max_context=10**6, num_pages=10**6))\n"
        "stream = model.stream('x'); next(stream)\n"
        "assert not {'tvm', 'torch', 'transformers'} & set(sys.modules)"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def order_of_ends(tmp_path, jobs, runner, max_batch=None):
    """The jobs' indices as they finish, and the steps until then. All but the first come during a step."""
    ends, requests = [], []
    with make_model(tmp_path, runner, settings=EngineSettings(max_batch=max_batch)) as model:
        runner.hold()
        for index, (prompt, count, leads, after) in enumerate(jobs):
            while len(runner.batches) < after:
                steps = len(runner.batches)
                if steps:
                    runner.gate.release()
                wait_until(lambda steps=steps: len(runner.batches) > steps)
            requests.append(request := model._processor.completion(prompt, {"max_tokens": count}))
            request.leads = leads
            model._engine.submit(request, lambda _, index=index: ends.append((index, len(runner.batches))))
        runner.resume()
        wait_until(lambda: len(ends) == len(jobs))
    for request, (prompt, count, *_) in zip(requests, jobs, strict=True):
        assert request.tokens == prompt + greedy(prompt, count)
    return dict(ends)


LONG = [[token] * 100 for token in range(1, 6)]


@pytest.mark.parametrize(
    ("ahead", "count", "options"),
    [
        ([(prompt, 1, True) for prompt in LONG], 1, {}),
        ([([token], 100, True) for token in range(6)], 1, {"max_batch": 3}),
        ([([1], 100, not choice) for choice in range(6)], 30, {"max_batch": 3}),
        ([([token] * 20, 8, not token) for token in range(6)], 1, {"num_pages": 12}),
    ],
    ids=["long prompts", "a full batch", "many choices", "no pages"],
)
def test_a_short_request_overtakes_what_would_hold_it_up(tmp_path, ahead, count, options):
    jobs = [(*job, min(index, 1)) for index, job in enumerate(ahead)] + [([9, 9], count, True, 2)]
    runner = FakeRunner(num_pages=options.get("num_pages", 1024))
    assert order_of_ends(tmp_path, jobs, runner, options.get("max_batch"))[len(ahead)] == 2 + count


def test_a_flood_of_short_requests_takes_at_most_half_from_a_long_one(tmp_path):
    flood = [([token, *[7] * 15], 1, True, 1) for token in range(100)]
    runner = FakeRunner(max_context=1024)
    ends = order_of_ends(tmp_path, [([200] * 1000, 1, True, 0), *flood], runner)
    assert sum(len(batch.tokens) for batch in runner.batches[: ends[0]]) < 2 * 1000 + 5 * 32
    assert [index for index in ends if index] == list(range(1, 101))


def test_slow_grammars_take_turns_and_hold_up_no_other_request(tmp_path, monkeypatch):
    """By this clock each mask takes 0.06 s, so three of them fit in a step once they have been timed."""
    clock = itertools.count(step=0.06)
    times = SimpleNamespace(thread_time=lambda: next(clock), perf_counter=time.perf_counter)
    monkeypatch.setattr("tvm_stack.engine.request.time", times)
    runner, form = FakeRunner(), {"type": "json_schema", "json_schema": {"schema": {"const": "abcdefgh"}}}
    with make_model(tmp_path, runner) as model:
        runner.hold()
        submit(model, [1], max_tokens=1)
        wait_until(lambda: runner.batches)
        slow = [SimpleQueue() for _ in range(12)]
        for events in slow:
            model._engine.submit(model._processor.completion([2], {}, form), events.put)
        submit(model, [3, 3], max_tokens=1)
        runner.resume()
        answers = [events.get(timeout=PATIENCE).completion.text.strip() for events in slow]
    assert answers == ['"abcdefgh"'] * 12
    assert 3 in runner.batches[1].tokens
    assert max(len(batch.wanted) for batch in runner.batches[2:]) == 3 + 1  # one overtakes, untimed
