"""Sampling on a device, with the next step submitted before this one is read, against the host's way."""

import math
from unittest import mock

import numpy as np
import pytest

from tests.engine.chat.templates import OPEN_THINK, QUESTION
from tests.engine.fakes import (
    KNOWN,
    PATIENCE,
    FakeGpu,
    FakeRunner,
    always_guess,
    greedy,
    hashed_logits,
    make_model,
    pages_in_use,
    scripted,
    wait_until,
)
from tests.engine.test_scheduling import run_together, submit
from tvm_stack.engine.speculation import grammar
from tvm_stack.engine.speculation.costs import StepCosts
from tvm_stack.engine.speculation.draft_model import ModelDrafter
from tvm_stack.engine.speculation.ngram import NgramDrafter
from tvm_stack.errors import FormatError, GenerationError

ON_DEVICE = [
    {},
    {"temperature": 0.9},
    {"temperature": 1.2, "top_k": 30, "top_p": 0.8},
    {"temperature": 1, "min_p": 0.1, "stop": ["e", "a", "1"]},
]
EDITED = [
    {"temperature": 1, "logprobs": 1},
    {"temperature": 1, "prompt_logprobs": 0},
    {"temperature": 1, "min_tokens": 4},
    {"temperature": 1, "presence_penalty": 1},
    {"logit_bias": {5: 4}},
    {"max_tokens": 0},
    {"temperature": 1, "repetition_penalty": 1.5, "frequency_penalty": -1, "logprobs": 3, "top_k": 9},
    {"temperature": 1, "structured_outputs": {"regex": "[a-c]{4}(DEF|D)[0-9]{30}"}},
]
CUT = [{"temperature": 1, "typical_p": 0.5}, {"temperature": 2, "epsilon_cutoff": 0.01, "eta_cutoff": 0.3}]


def outcome(done):
    return done.token_ids, done.text, done.finish_reason, done.logprobs, done.prompt_logprobs


@pytest.mark.parametrize(
    ("kinds", "lacks"),
    [
        (ON_DEVICE, "edits"),
        (ON_DEVICE + EDITED + CUT, ""),
        (ON_DEVICE + EDITED, "edits"),
        (EDITED + CUT, "cuts"),
    ],
    ids=["device", "edited", "earlier library", "mixed"],
)
@pytest.mark.parametrize("step_tokens", [5, 32])
def test_seeds_give_the_hosts_tokens_through_preemption(tmp_path, kinds, lacks, step_tokens):
    random = np.random.default_rng(step_tokens)
    jobs = [
        (random.integers(256, size=random.integers(1, 22)), {"max_tokens": 18, "seed": seed, **options})
        for seed, options in enumerate(kinds * 3)
    ]
    with make_model(tmp_path) as model:
        expected = [outcome(model.complete(prompt, **options)) for prompt, options in jobs]
    runner = FakeGpu(
        max_context=40, max_step_tokens=step_tokens, num_pages=12, edits=lacks != "edits", cuts=not lacks
    )
    with make_model(tmp_path, runner) as model:
        assert [outcome(done) for done in run_together(model, jobs)] == expected
        assert model._engine.scheduler.preemptions and runner.overlapped and pages_in_use(model) == 0
    assert (runner.host_rows > 0) == bool(lacks and kinds != ON_DEVICE)


@pytest.mark.parametrize(
    ("options", "rows"), list(zip(EDITED + CUT, [9, 2, 4, 9, 9, 1, 9, 9, 9, 9], strict=True)), ids=str
)
@pytest.mark.parametrize("edits", [True, False])
def test_only_the_rows_that_need_it_go_to_the_host(tmp_path, options, rows, edits):
    with make_model(tmp_path, runner := FakeGpu(edits=edits)) as model:
        run_together(model, [([1], {"max_tokens": 20}), ([2, 3, 4], {"max_tokens": 9, **options})])
    if edits:
        assert (runner.host_rows, runner.overlapped) == (0, len(runner.batches) - 1)
    else:
        assert runner.host_rows == rows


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


def repetitive(context):
    logits = hashed_logits(context) / 2
    logits[b"abc012"[len(context) % 6]] += 9
    return logits


@pytest.mark.parametrize("pages", [22, 400])
def test_guesses_are_judged_behind_the_hosts_back_with_every_kind_of_edit(tmp_path, monkeypatch, pages):
    always_guess(monkeypatch)
    monkeypatch.setattr(grammar, "_GUESS_SECONDS", math.inf)
    jobs = [
        (list(b"abc012abc")[: 6 + seed % 4], {"max_tokens": 40, "seed": seed, **options})
        for seed, options in enumerate(ON_DEVICE[:3] + EDITED + CUT)
    ]
    with make_model(tmp_path, FakeRunner(repetitive)) as model:
        expected = [outcome(model.complete(prompt, **options)) for prompt, options in jobs]
    runner = FakeGpu(repetitive, max_context=64, max_step_tokens=64, num_pages=pages)
    with make_model(tmp_path, runner, drafter=[grammar.GrammarDrafter(), NgramDrafter()]) as model:
        assert [outcome(done) for done in run_together(model, jobs)] == expected
        wait_until(lambda: not model._engine._flights)
        assert bool(model._engine.scheduler.preemptions) == (pages == 22) and pages_in_use(model) == 0
    assert {(3, 0), (2, 1), (1, 2), (0, 3)} <= set(runner.judged) and runner.host_rows == 0
    assert pages == 22 or runner.overlapped == len(runner.batches) - 1


def test_a_draft_model_feeds_itself_and_is_waited_for_only_when_it_guesses(tmp_path, monkeypatch):
    jobs = [([token], {"max_tokens": 9 + 4 * token}) for token in range(3)]
    expected = [greedy(prompt, options["max_tokens"]) for prompt, options in jobs]
    for guesses in (0, 4):
        always_guess(monkeypatch, guesses)
        large, small = FakeGpu(), FakeGpu(max_step_tokens=128)
        with make_model(tmp_path, large, drafter=ModelDrafter(small, KNOWN)) as model:
            assert [done.token_ids for done in run_together(model, jobs)] == expected
            stats = model._engine.stats()
        assert stats.accepted_tokens == stats.drafted_tokens and bool(stats.drafted_tokens) == bool(guesses)
        rounds = sum(len(batch.wanted) > batch.tables.shape[1] for batch in large.batches)
        # The device stands idle twice in a round, and not once for each guess.
        assert len(small.batches) - small.overlapped == rounds == (3 if guesses else 0)
        assert len(small.batches) == guesses * rounds and len(large.batches) - large.overlapped == 1 + rounds


def test_guesses_leave_a_thinking_budget_as_it_is(tmp_path, monkeypatch):
    always_guess(monkeypatch)
    options, answers = {"thinking_token_budget": 21, "max_tokens": 50, "temperature": 0}, []
    for runner, drafter in ((FakeRunner(repetitive), None), (FakeGpu(repetitive), NgramDrafter())):
        with make_model(tmp_path, runner, OPEN_THINK, drafter=drafter) as model:
            answers.append(model.complete(QUESTION, **options).token_ids)
    assert answers[0] == answers[1] and bytes(answers[0][21:29]) == b"</think>" and runner.judged


@pytest.mark.parametrize(
    ("neighbours", "host_share", "waits"), [(0, 0.1, True), (0, 0.9, False), (40, 0.1, False)]
)
def test_a_step_waits_for_guesses_only_if_that_gains_more_than_it_costs(
    tmp_path, monkeypatch, neighbours, host_share, waits
):
    monkeypatch.setattr(StepCosts, "of_waiting", lambda *_: host_share)
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)
    monkeypatch.setattr(StepCosts, "needs_plain_step", False)
    text = list(range(60))
    copying = scripted(62, text[2:])
    runner = FakeGpu(lambda c: copying(c) if c[0] == 0 else hashed_logits(c), max_step_tokens=128)
    others = [([100 + index], {"max_tokens": 20}) for index in range(neighbours)]
    with make_model(tmp_path, runner, drafter=NgramDrafter()) as model:
        done, *_ = run_together(model, [*others, ([*text, 0, 1], {"max_tokens": 40})])[::-1]
        assert done.token_ids == text[2:42] and model._engine.stats().accepted_tokens > 20
    assert (runner.overlapped < len(runner.batches) - 2) == waits


def test_a_grammar_that_leaves_no_token_fails_only_its_request(tmp_path):
    with make_model(tmp_path, FakeGpu()) as model:
        only_unknown = np.arange(300) > 280
        with mock.patch.object(grammar.GrammarConstraint, "allowed", return_value=only_unknown):
            bad, good = run_together(model, [([2], EDITED[-1]), ([1], {"max_tokens": 8})])
        assert isinstance(bad, FormatError) and "No token of this model" in str(bad)
        assert good.token_ids == greedy([1], 8) and pages_in_use(model) == 0
