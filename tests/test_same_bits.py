"""Same request, same bits: the engine on the real CPU kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_stack
from tests.engine.fakes import always_guess
from tests.models import BEST_VARIANT
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.runtime.memory import byte_size

SHARED = np.random.default_rng(0).integers(3, 259, 70).tolist()
OPTIONS = {"max_tokens": 50, "temperature": 0.7, "top_p": 0.9, "logprobs": 3, "ignore_eos": True}
JOBS = [(SHARED[: 20 + 7 * seed] + [3 + seed] * seed, seed) for seed in range(8)]


@pytest.fixture(scope="module")
def int8_cache(llama, tmp_path_factory):
    return tvm_stack.build(llama[1], BEST_VARIANT, kv="q8", output=tmp_path_factory.mktemp("kv") / "out")


@pytest.fixture(params=["artifact", "int8_cache"])
def built(request):
    return request.getfixturevalue(request.param)


def run(model, job):
    return model.complete(job[0], seed=job[1], **OPTIONS)


def together(model):
    with ThreadPoolExecutor(len(JOBS)) as pool:
        return list(pool.map(lambda job: run(model, job), JOBS))


def test_alone_batched_cached_preempted_drafted_and_at_any_thread_count(built, artifact, monkeypatch):
    alone = []
    for job in JOBS:
        with tvm_stack.load(built, threads=1, draft="none") as model:
            alone.append(run(model, job).logprobs)

    def same(completions):
        return [done.logprobs for done in completions] == alone

    with tvm_stack.load(built, threads=3, step_tokens=13, max_batch=8, batch_wait=2000) as model:
        assert same(together(model))
        warm = together(model)
        assert same(warm) and all(done.cached_tokens >= 16 for done in warm)
        plan = model.runner.plan

    tight = plan.weight_bytes + plan.scratch_bytes // 32 + 12 * plan.kv_bytes // plan.groups[0].pages
    with tvm_stack.load(built, memory=tight, max_batch=8, batch_wait=2000) as model:
        assert same(together(model)) and model._engine.stats().preemptions > 0

    always_guess(monkeypatch)
    for draft in ("ngram", artifact):
        with tvm_stack.load(built, draft=draft) as model:
            assert same(together(model)) and model._engine.stats().drafted_tokens > 0
    assert model._engine.stats().accepted_tokens > 0


def test_the_int8_cache_is_smaller_and_close(int8_cache, artifact):
    small, large = (sum(map(byte_size, read_manifest(a).libraries[0].pools)) for a in (int8_cache, artifact))
    assert small <= 0.6 * large
    with tvm_stack.load(int8_cache) as rounded, tvm_stack.load(artifact) as model:
        assert 0 < np.abs(rounded.logprobs(SHARED) - model.logprobs(SHARED)).mean() < 0.03
