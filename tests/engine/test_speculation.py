"""Speculation changes the number of steps and nothing else. The clock is a model: no test here is timed."""

import types

import numpy as np
import pytest

from tests.engine.fakes import END, FakeGpu, FakeRunner, always_guess, hashed_logits, make_model, scripted
from tests.engine.recurrent import RecurrentRunner
from tests.engine.test_scheduling import run_together
from tvm_stack.engine import loop
from tvm_stack.engine.speculation.costs import StepCosts
from tvm_stack.engine.speculation.draft_model import ModelDrafter
from tvm_stack.engine.speculation.ngram import NgramDrafter, _History
from tvm_stack.loading import _drafters

TEXT = np.random.default_rng(0).integers(256, size=100).tolist()


@pytest.fixture
def timed(monkeypatch):
    """Makes runners whose steps take `fixed` seconds, and `each` more for a token."""
    clock = types.SimpleNamespace(now=0.0, monotonic=loop.time.monotonic)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(loop, "time", clock)

    class Timed(FakeRunner):
        def __init__(self, logits_of=hashed_logits, fixed=1.0, each=0.1, **options):
            super().__init__(logits_of, **{"max_context": 400, "max_step_tokens": 128, **options})
            self.fixed, self.each = fixed, each

        def submit(self, batch, draws=None):
            clock.now += self.fixed + self.each * len(batch.tokens)
            super().submit(batch)

    return Timed


def answer(tmp_path, runner, drafter, prompt, **options):
    with make_model(tmp_path, runner, drafter=drafter) as model:
        return model.complete(prompt, **options), model._engine.stats()


def often_repeating(context):
    logits = hashed_logits(context)
    logits[context[-3]] += 9
    return logits


def mostly_the_same(context):
    return -often_repeating(context) if sum(context) % 7 == 0 else often_repeating(context)


@pytest.mark.parametrize("kind", ["ngram", "model"])
@pytest.mark.parametrize("pages", [30, 1000])
def test_tokens_and_logprobs_are_those_of_plain_decoding(tmp_path, timed, kind, pages):
    settings = [{}, {"temperature": 0.9}, {"temperature": 1.1, "top_p": 0.9, "frequency_penalty": 0.05}]
    jobs = [
        (TEXT[: 5 + 9 * i], {"max_tokens": 60, "seed": i, "logprobs": 1, **s}) for i, s in enumerate(settings)
    ]
    small = timed(mostly_the_same, 0.02, 0, num_pages=pages, max_step_tokens=32)
    drafter = NgramDrafter() if kind == "ngram" else ModelDrafter(small, 300)
    results = []
    for each in (None, drafter):
        with make_model(tmp_path, timed(often_repeating, each=0.01, num_pages=pages), drafter=each) as model:
            results.append([(done.text, done.logprobs) for done in run_together(model, jobs)])
            stats = model._engine.stats()
    assert results[1] == results[0]
    assert 20 < stats.accepted_tokens < stats.drafted_tokens and stats.pages_used == 0
    assert kind == "ngram" or drafter.pools.groups[0].used == 0


def test_a_perfect_draft_model_is_always_right(tmp_path, timed):
    """It is so only if its own pages are kept true through each round."""
    runner, small = timed(), timed(fixed=0.02, each=0, max_step_tokens=64)
    _, stats = answer(tmp_path, runner, ModelDrafter(small, 261), TEXT, max_tokens=150)
    assert stats.accepted_tokens == stats.drafted_tokens > 100
    assert max(len(batch.tokens) for batch in small.batches) == 16  # it read the prompt in parts


def test_repeating_the_prompt_takes_few_steps_and_ends_where_it_should(tmp_path, timed):
    runner, prompt = timed(scripted(103, TEXT[:90])), [*TEXT[:90], END, *TEXT[:12]]
    done, _ = answer(tmp_path, runner, NgramDrafter(), prompt)
    assert (done.token_ids, done.finish_reason) == ([*TEXT[:90], END], "stop")
    assert len(runner.batches) < 25


def test_it_backs_off_when_guesses_miss(tmp_path, timed):
    small = timed(lambda context: -hashed_logits(context), 0.1, 0.01)
    for drafter in (NgramDrafter(), ModelDrafter(small, 300)):
        _, stats = answer(tmp_path, timed(), drafter, TEXT, max_tokens=250)
        assert stats.drafted_tokens < 60


def test_it_backs_off_when_a_guess_costs_a_whole_step(tmp_path, timed):
    _, stats = answer(tmp_path, timed(scripted(100, TEXT * 3), fixed=0), NgramDrafter(), TEXT, max_tokens=290)
    assert 0 < stats.drafted_tokens < 100


def test_a_full_batch_searches_for_no_guess(tmp_path, timed):
    drafter, asked = NgramDrafter(), []
    drafter.chances = lambda request: asked.append(len(runner.batches[-1].tables[0])) or iter(())
    with make_model(tmp_path, runner := timed(), drafter=drafter) as model:
        run_together(model, [([token], {"max_tokens": 5 + token // 15 * 9}) for token in range(16)])
    assert 0 < len(asked) < 12


def test_a_count_of_guesses_that_fills_a_tile_is_known_as_cheap():
    costs, seconds = StepCosts(on_gpu=False), {0: 10, 1: 11, 2: 20, 3: 21}
    for guesses in [0, 1, 2, 3] * 3:
        costs.record(1, guesses, seconds[guesses], 0, 0)
    costs.record(1, 1, 500, 0, 0)  # a stall
    assert [costs.of_verifying(1, guesses) for guesses in seconds] == pytest.approx([0, 0.1, 1, 1.1])


def test_guesses_that_were_dear_are_tried_again():
    costs = StepCosts(on_gpu=False)
    for guesses in [0, 1, 2, 3] * 5:
        costs.record(1, guesses, 1 + 2 * guesses, 0, 0)
    assert costs.cheapest_guess(1) >= 1
    for _ in range(1300):
        costs.record(1, 0, 1, 0, 0)
    assert costs.cheapest_guess(1) == 0.25


class CountedReads(list):
    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


@pytest.mark.parametrize("length", [200, 16_000])
def test_a_passage_is_found_anywhere_for_work_that_does_not_grow(length):
    text = np.random.default_rng(0).integers(2000, size=length).tolist()
    history = _History(tokens := CountedReads(text))
    history.update()
    tokens.reads = 0
    for start in range(0, length, length // 8):
        for token in text[start : start + 8]:
            tokens.append(token)
            history.update()
        assert history.guess == text[start + 8 : start + 23]
    assert tokens.reads < 100 * 8 * 8


def test_a_copy_goes_on_after_a_replaced_word():
    source = [*range(10, 40), 7, 21, 8]  # 21 also occurs later, where another token follows it
    history = _History(tokens := list(source))
    for token in [*range(10, 20), 99, 21]:
        tokens.append(token)
        history.update()
    assert history.guess[:3] == [22, 23, 24]


def test_a_gpu_overlaps_steps_until_a_guess_would_pay(tmp_path):
    answer_ids = [*range(100, 140), *TEXT[:60]]
    runner = FakeGpu(scripted(60, answer_ids), max_context=200)
    done, stats = answer(tmp_path, runner, NgramDrafter(), TEXT[:60])
    assert done.token_ids == [*answer_ids, END]
    assert runner.overlapped > 25 and stats.accepted_tokens > 0


def test_guesses_leave_snapshots_in_the_cache(tmp_path, monkeypatch):
    always_guess(monkeypatch, 15)
    with make_model(tmp_path, RecurrentRunner(8, None, often_repeating), drafter=NgramDrafter()) as model:
        model.complete(TEXT[:30], max_tokens=1)
        model.complete([1, 2, 3], max_tokens=40)
        assert model._engine.stats().accepted_tokens > 10
        assert model.complete(TEXT[:30], max_tokens=1).cached_tokens == 20


@pytest.mark.parametrize(
    ("draft", "on_gpu", "deterministic", "expected"),
    [
        (None, False, True, "Grammar Ngram"),
        ("none", False, True, ""),
        ("grammar", False, True, "Grammar"),
        (None, True, False, ""),
        (None, True, True, "Grammar"),
        ("ngram", True, False, "Grammar Ngram"),
    ],
)
def test_the_default_guesses_only_where_no_bit_changes(draft, on_gpu, deterministic, expected):
    drafters = _drafters(
        draft, types.SimpleNamespace(on_gpu=on_gpu, deterministic=deterministic, draft_head=None), []
    )
    assert [type(each).__name__.removesuffix("Drafter") for each in drafters] == expected.split()
