"""Pages behind a window are freed, and the prefix cache, preemption and draft models still work."""

import pytest

from tests.engine.fakes import FakeRunner, always_guess, greedy, hashed_logits, make_model
from tests.engine.test_prefix_cache import cached, computed_tokens
from tests.engine.test_scheduling import run_together
from tests.engine.windowed import WindowedGpu, WindowedRunner
from tvm_stack.engine.speculation.draft_model import ModelDrafter

# A window of 10 and a step of 8 take 5 pages of 4 tokens, and the context takes 32.
on_layouts = pytest.mark.parametrize("pages", [{10: 5}, {0: 32, 10: 5}], ids=["windowed", "mixed"])


@on_layouts
@pytest.mark.parametrize("kind", [WindowedRunner, WindowedGpu])
def test_each_turn_of_a_chat_computes_only_what_is_new_in_the_smallest_pool(tmp_path, kind, pages):
    with make_model(tmp_path, kind(pages, max_step_tokens=8)) as model:
        text, known = [], 0
        for turn in range(5):
            text += [turn] * 13
            done = model.complete(text, max_tokens=8 + turn)
            assert (done.token_ids, done.cached_tokens) == (greedy(text, 8 + turn), known // 4 * 4)
            text += done.token_ids
            known = len(text) - 1


def test_a_hit_ends_where_every_window_is_still_cached(tmp_path):
    text = list(range(61))
    with make_model(tmp_path, WindowedRunner({0: 99, 10: 99, 3: 6}, max_step_tokens=4)) as model:
        assert cached(model, text) == 0
        assert cached(model, [*text[:49], 0]) == 48
        assert cached(model, [*text[:21], 0]) == 0  # only the wider groups have these pages
    with make_model(tmp_path, WindowedRunner({10: 99})) as model:
        assert cached(model, text) == 0
        assert cached(model, [*text[:21], 0]) == 20
        assert cached(model, [1, *text[1:]]) == 0  # deeper layers see beyond one window


@on_layouts
def test_choices_share_a_prompt_longer_than_the_pool(tmp_path, pages):
    with make_model(tmp_path, WindowedRunner({**pages, 10: 10}, max_step_tokens=8)) as model:
        done = run_together(model, [(list(range(81)), {"max_tokens": 3})] * 4)
        assert [completion.token_ids for completion in done] == [greedy(range(81), 3)] * 4
        assert computed_tokens(model) == 80 + 4 * 3


def test_sequences_that_have_filled_their_windows_never_preempt_each_other(tmp_path):
    jobs = [([token] * (20 + token), {"max_tokens": 50}) for token in range(5)]
    with make_model(tmp_path, WindowedRunner({10: 5 + 2 * 4}, max_step_tokens=8)) as model:
        assert [done.token_ids for done in run_together(model, jobs)] == [greedy(p, 50) for p, _ in jobs]
        assert model._engine.stats().preemptions == 0
    assert max(batch.tables.shape[1] for batch in model.runner.batches) == 3


@pytest.mark.parametrize("pages", [None, {6: 5}, {0: 32, 3: 5}])
def test_a_draft_model_frees_its_own_pages(tmp_path, monkeypatch, pages):
    always_guess(monkeypatch)
    small = WindowedRunner(pages, _often_right) if pages else FakeRunner(_often_right)
    drafter = ModelDrafter(small, 261)
    with make_model(tmp_path, WindowedRunner({10: 5}, max_step_tokens=8), drafter=drafter) as model:
        assert model.complete(range(40), max_tokens=80).token_ids == greedy(range(40), 80)
        stats = model._engine.stats()
    assert 20 < stats.accepted_tokens < stats.drafted_tokens
    assert not any(group.used for group in drafter.pools.groups)


def _often_right(context):
    return hashed_logits(context) * (1 if len(context) % 5 else -1)
