"""Speculation changes the number of steps and nothing else. The clock is a model: no test here is timed."""

import types

import numpy as np
import pytest

from tests.engine.fakes import END, FakeRunner, hashed_logits, make_model, scripted
from tests.engine.test_scheduling import run_together
from tvm_stack.engine import loop
from tvm_stack.engine.speculation.draft_model import ModelDrafter
from tvm_stack.engine.speculation.ngram import NgramDrafter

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
