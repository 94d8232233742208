"""Requests share pages only if their salts are equal."""

import pytest

from tests.engine.fakes import FakeGpu, FakeRunner, greedy, make_model
from tests.engine.test_prefix_cache import computed_tokens
from tests.engine.test_scheduling import run_together
from tests.engine.windowed import WindowedRunner

PROMPT = list(range(21))
on_runners = pytest.mark.parametrize(
    "runner",
    [FakeRunner, FakeGpu, lambda: WindowedRunner({10: 99}), lambda: WindowedRunner({0: 99, 10: 99, 3: 99})],
    ids=["full", "gpu", "windowed", "mixed"],
)


@on_runners
def test_a_later_request_finds_only_its_own_salts_prefix(tmp_path, runner):
    salts = ["a", "", "b", "\ud800", "a", "", "b", "\ud800"]
    with make_model(tmp_path, runner()) as model:
        done = [model.complete(PROMPT, max_tokens=2, cache_salt=salt) for salt in salts]
    assert [each.cached_tokens for each in done] == [0] * 4 + [20] * 4
    assert [each.token_ids for each in done] == [greedy(PROMPT, 2)] * 8


@on_runners
def test_requests_in_flight_share_within_a_salt(tmp_path, runner):
    with make_model(tmp_path, runner()) as model:
        done = run_together(model, [(PROMPT, {"max_tokens": 1, "cache_salt": salt}) for salt in "abab"])
        assert [each.cached_tokens for each in done] == [0, 0, 20, 20]
        assert computed_tokens(model) == 2 * 20 + 4


def test_a_preempted_request_keeps_its_salt(tmp_path):
    jobs = [(PROMPT, {"max_tokens": 20, "cache_salt": salt}) for salt in "ab"]
    with make_model(tmp_path, FakeRunner(num_pages=18)) as model:
        assert [each.token_ids for each in run_together(model, jobs)] == [greedy(PROMPT, 20)] * 2
        assert model._engine.stats().preemptions
        assert model.complete(PROMPT, max_tokens=1).cached_tokens == 0


def test_many_salts_leave_no_more_behind_than_the_pages_hold(tmp_path):
    with make_model(tmp_path, FakeRunner(num_pages=12)) as model:
        for salt in range(50):
            model.complete(PROMPT, max_tokens=1, cache_salt=str(salt))
        assert len(model._engine.scheduler.pools.groups[0]._cache) <= 12
