"""Recurrent state, through the prefix cache, preemption, choices and speculation. Pages have 4 tokens."""

import random

import pytest

from tests.engine.fakes import END, FakeRunner, always_guess, greedy, hashed_logits, make_model
from tests.engine.recurrent import RecurrentGpu, RecurrentRunner
from tests.engine.test_overlap import repetitive
from tests.engine.test_prefix_cache import cached, computed_tokens
from tests.engine.test_scheduling import run_together
from tests.engine.test_windows import _often_right
from tvm_stack.engine.speculation.draft_model import ModelDrafter
from tvm_stack.engine.speculation.ngram import NgramDrafter
from tvm_stack.errors import GenerationError

on_kinds = pytest.mark.parametrize("kind", [RecurrentRunner, RecurrentGpu])


def slots_of(model):
    return model._engine.scheduler.snapshots.slots


@on_kinds
@pytest.mark.parametrize("pages", [{0: 32}, {0: 32, 10: 5}])
def test_each_turn_of_a_chat_goes_on_from_the_last_answer(tmp_path, kind, pages):
    with make_model(tmp_path, kind(3, pages, max_step_tokens=8)) as model:
        text, known = [], 0
        for turn in range(5):
            text += [turn] * 13
            done = model.complete(text, max_tokens=8 + turn)
            assert (done.token_ids, done.cached_tokens) == (greedy(text, 8 + turn), known // 4 * 4)
            text += done.token_ids
            known = len(text) - 1


def test_a_turn_that_rewrites_the_end_of_the_last_prompt_goes_on_from_just_before(tmp_path):
    prompt = list(range(90))
    with make_model(tmp_path, RecurrentRunner(4)) as model:
        model.complete(prompt, max_tokens=30)
        assert cached(model, [*prompt[:86], *[7] * 20]) == 80


def test_a_shared_start_is_a_hit_for_the_second_request_and_whole_for_the_third(tmp_path):
    start = list(range(58))
    with make_model(tmp_path, RecurrentRunner(20)) as model:
        assert [cached(model, [*start, *[token] * 30]) for token in range(3)] == [0, 48, 56]
        assert [cached(model, [*start[1:], END, *[token] * 30]) for token in range(2)] == [0, 56]


def test_spare_snapshots_evict_no_others(tmp_path):
    chats = [[token] * 100 for token in range(3)]
    with make_model(tmp_path, RecurrentRunner(6)) as model:
        assert [cached(model, [*chat, 9]) for chat in chats * 2] == [0, 0, 0, 92, 92, 92]


def test_a_long_answer_leaves_one_snapshot(tmp_path):
    with make_model(tmp_path, RecurrentRunner(50)) as model:
        model.complete([1, 2], max_tokens=100)
        assert (slots_of(model).used, slots_of(model).cached) == (0, 1)
        assert max(batch.slots.max() for batch in model.runner.batches) <= 3


def test_choices_share_their_prompt(tmp_path):
    with make_model(tmp_path, RecurrentRunner(12, max_step_tokens=128)) as model:
        done = run_together(model, [(list(range(81)), {"max_tokens": 3})] * 4)
        assert [completion.token_ids for completion in done] == [greedy(range(81), 3)] * 4
        assert computed_tokens(model) == 72 + 4 * (9 + 2)


def test_salts_share_no_snapshot(tmp_path):
    with make_model(tmp_path, RecurrentRunner(20)) as model:
        counts = [model.complete(range(50), max_tokens=1, cache_salt=salt).cached_tokens for salt in "aba"]
        assert counts == [0, 0, 40]


def test_a_failed_step_leaves_no_snapshot(tmp_path):
    failures = [RuntimeError("lost")]

    def logits_of(context):
        if failures:
            raise failures.pop()
        return hashed_logits(context)

    with make_model(tmp_path, RecurrentRunner(8, None, logits_of)) as model:
        with pytest.raises(GenerationError, match="lost"):
            model.complete(range(30), max_tokens=2)
        assert cached(model, list(range(30))) == 0


@pytest.mark.parametrize(("slots", "pages"), [(8, 1024), (14, 24), (14, 1024), (80, 1024)])
def test_a_step_behind_guesses_goes_on_from_the_last_right_one(tmp_path, monkeypatch, slots, pages):
    """The runner checks each state, and so the snapshots from which the second turn starts."""
    always_guess(monkeypatch)
    jobs = [
        (
            list(b"abc012abc")[: 6 + i],
            {"max_tokens": 25 + i, "seed": i, "temperature": 1.4, "stop": "xyz"[i:]},
        )
        for i in range(3)
    ]
    found = []
    for runner in (RecurrentRunner(80, None, repetitive), RecurrentGpu(slots, {0: pages}, repetitive, 80)):
        with make_model(tmp_path, runner, drafter=NgramDrafter() if runner.on_gpu else None) as model:
            first = run_together(model, jobs)
            turns = [(p + done.token_ids + [9], own) for (p, own), done in zip(jobs, first, strict=True)]
            second = run_together(model, turns)
            found.append(([done.token_ids for done in first + second], [x.cached_tokens for x in second]))
    assert found[0][0] == found[1][0] and not slots_of(model).used
    assert {0, 1} <= {right for right, _ in runner.judged}
    if slots == 80:
        assert found[0][1] == found[1][1] and runner.overlapped == len(runner.batches) - 2
        assert {(3, 0), (2, 1), (1, 2), (0, 3)} <= set(runner.judged)


@on_kinds
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_gives_each_its_own_answer(tmp_path, monkeypatch, kind, seed):
    """Few slots and pages make for waiting, eviction and preemption. The runner checks each state."""
    always_guess(monkeypatch)
    rng = random.Random(seed)
    pages = rng.choice([{0: 32}, {0: 50}, {0: 1024}, {0: 60, 10: 14}])
    runner = kind(
        rng.choice([2, 3, 7, 40]), pages, max_step_tokens=rng.choice([8, 32]), idle=rng.choice([0, 9])
    )
    small = [None, FakeRunner(_often_right), RecurrentRunner(rng.choice([2, 5, 40]), None, _often_right)][
        seed % 3
    ]
    drafter, texts = small and ModelDrafter(small, 261), [[1], [2] * 30]
    with make_model(tmp_path, runner, drafter=drafter) as model:
        for _ in range(3):
            starts = [text[: rng.choice([70, rng.randint(1, 70)])] for text in rng.choices(texts, k=6)]
            jobs = [(start + [3] * rng.randrange(20), {"max_tokens": rng.randint(1, 30)}) for start in starts]
            for (prompt, options), done in zip(jobs, run_together(model, jobs), strict=True):
                assert done.token_ids == greedy(prompt, options["max_tokens"])
                texts.append(prompt + done.token_ids)
        stats = model._engine.stats()
    assert not slots_of(model).used and not stats.pages_used
    assert not drafter or (stats.accepted_tokens and not (drafter.slots and drafter.slots.used))
