"""Sampling on a device, with the next step submitted before this one is read, against the host's way."""

import numpy as np
import pytest

from tests.engine.fakes import (
    PATIENCE,
    FakeGpu,
    FakeRunner,
    greedy,
    hashed_logits,
    make_model,
    pages_in_use,
    scripted,
    wait_until,
)
from tests.engine.test_scheduling import run_together, submit
from tvm_stack.engine.speculation.ngram import NgramDrafter
from tvm_stack.errors import GenerationError

ON_DEVICE = [
    {},
    {"temperature": 0.9},
    {"temperature": 1.2, "top_k": 30, "top_p": 0.8},
    {"temperature": 1, "min_p": 0.1, "stop": ["e", "a", "1"]},
]
ON_HOST = [
    {"temperature": 1, "logprobs": 1},
    {"temperature": 1, "prompt_logprobs": 0},
    {"temperature": 1, "min_tokens": 4},
    {"temperature": 1, "presence_penalty": 1},
    {"logit_bias": {5: 4}},
    {"max_tokens": 0},
]


def outcome(done):
    return done.token_ids, done.text, done.finish_reason, done.logprobs, done.prompt_logprobs


@pytest.mark.parametrize("kinds", [ON_DEVICE, ON_DEVICE + ON_HOST], ids=["device", "mixed"])
@pytest.mark.parametrize("step_tokens", [5, 32])
def test_seeds_give_the_hosts_tokens_through_preemption(tmp_path, kinds, step_tokens):
    random = np.random.default_rng(step_tokens)
    jobs = [
        (random.integers(256, size=random.integers(1, 22)), {"max_tokens": 18, "seed": seed, **options})
        for seed, options in enumerate(kinds * 3)
    ]
    with make_model(tmp_path) as model:
        expected = [outcome(model.complete(prompt, **options)) for prompt, options in jobs]
    runner = FakeGpu(max_context=40, max_step_tokens=step_tokens, num_pages=12)
    with make_model(tmp_path, runner) as model:
        assert [outcome(done) for done in run_together(model, jobs)] == expected
        assert model._engine.scheduler.preemptions and runner.overlapped and pages_in_use(model) == 0
    assert (runner.host_rows > 0) == (kinds != ON_DEVICE)


@pytest.mark.parametrize(("options", "rows"), list(zip(ON_HOST, [9, 2, 4, 9, 9, 1], strict=True)), ids=str)
def test_only_the_rows_that_need_it_go_to_the_host(tmp_path, options, rows):
    with make_model(tmp_path, FakeGpu()) as model:
        run_together(model, [([1], {"max_tokens": 20}), ([2, 3, 4], {"max_tokens": 9, **options})])
        assert model.runner.host_rows == rows


def test_every_step_but_the_first_is_submitted_early_and_none_goes_past_the_limit(tmp_path):
    with make_model(tmp_path, FakeGpu(max_step_tokens=8, max_context=30)) as model:
        assert model.complete(list(range(20))).token_ids == greedy(list(range(20)), 10)
    assert (len(model.runner.batches), model.runner.overlapped) == (3 + 9, 3 + 9 - 1)


@pytest.mark.parametrize("options", [{}, {"stop": "c"}], ids=["end token", "stop string"])
@pytest.mark.parametrize("length", [4, 5, 6, 7])
def test_the_step_after_an_ending_leaves_no_trace(tmp_path, length, options):
    found = []
    for kind in (FakeRunner, FakeGpu):
        with make_model(tmp_path, kind(scripted(length, list(b"abc")))) as model:
            done = model.complete([1] * length, **options)
            wait_until(lambda: not model._engine._flights)
            steps, cache = len(model.runner.batches), set(model._engine.scheduler.pools.groups[0]._cache)
            again = model.complete([1] * length + done.token_ids + [9], max_tokens=1)
            found.append((outcome(done), cache, again.cached_tokens, steps - (kind is FakeGpu)))
    assert found[0] == found[1]


def test_cancelling_with_a_step_in_flight_disturbs_nobody(tmp_path):
    runner = FakeGpu()
    with make_model(tmp_path, runner) as model:
        runner.hold()
        (cancelled, silence), (_, events) = submit(model, [1]), submit(model, [2], max_tokens=12)
        for _ in range(3):
            runner.gate.release()
        wait_until(lambda: len(runner.batches) == 4)
        assert len(runner.queue[0][0].tokens) == 2
        model._engine.cancel(cancelled)
        runner.resume()
        assert events.get(timeout=PATIENCE).completion.token_ids == greedy([2], 12)
        assert silence.empty() and len(cancelled.tokens) == 1 + 4 and pages_in_use(model) == 0


def test_a_row_that_is_not_finite_fails_only_its_request(tmp_path):
    def logits_of(context):
        return hashed_logits(context) * (np.nan if context[0] == 13 and len(context) == 3 else 1)

    with make_model(tmp_path, FakeGpu(logits_of)) as model:
        bad, good = run_together(model, [([13], {"temperature": 1}), ([1], {"max_tokens": 8})])
        assert "NaN or infinite logits at position 2" in str(bad)
        assert good.token_ids == greedy([1], 8) and pages_in_use(model) == 0


@pytest.mark.parametrize("max_tokens", [2, 3, 9])  # with 2, it has left the scheduler when its step fails
def test_a_step_that_fails_late_fails_its_requests_and_the_next_one_runs(tmp_path, max_tokens):
    def logits_of(context):
        if context[0] == 13 and len(context) == 2:
            raise MemoryError("no scratch")
        return hashed_logits(context)

    with make_model(tmp_path, FakeGpu(logits_of)) as model:
        with pytest.raises(GenerationError, match="no scratch"):
            model.generate([13], max_tokens=max_tokens)
        assert model.complete([1], max_tokens=3).token_ids == greedy([1], 3)
        assert pages_in_use(model) == 0


def test_closing_fails_a_request_whose_last_step_is_in_flight(tmp_path):
    model = make_model(tmp_path, FakeGpu())
    request, events = model._processor.completion([1], {"max_tokens": 2}), []
    model._engine.submit(request, lambda event: (events.append(event), model.close()), streaming=True)
    model._engine._thread.join(PATIENCE)
    assert len(events) == 2 and "closed" in str(events[1])


def test_guesses_use_up_no_random_numbers(tmp_path):
    def logits_of(context):  # few likely tokens, so that the text repeats itself
        return hashed_logits(context) / 4 + 20 * np.isin(np.arange(300), [7, 8]).astype(np.float32)

    options = {"temperature": 1, "seed": 3, "max_tokens": 100}
    with make_model(tmp_path, FakeRunner(logits_of)) as model:
        expected = model.complete([7, 8], **options).token_ids
    with make_model(tmp_path, FakeGpu(logits_of), drafter=NgramDrafter()) as model:
        model._engine._speculator.propose = lambda requests, room: [[7, 8][: r.room - 1] for r in requests]
        assert model.complete([7, 8], **options).token_ids == expected
        stats = model._engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and model.runner.host_rows == 0
