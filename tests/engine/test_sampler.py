import numpy as np
import pytest

from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.sampling.sampler import Sampler, _draw, score


def expected_probabilities(logits, temperature, top_k=0, top_p=1.0):
    order = np.argsort(-logits)[: top_k if top_k > 0 else None]
    weights = np.exp((logits[order] - logits.max()).astype(np.float64) / temperature)
    weights /= weights.sum()
    weights[1:][weights.cumsum()[:-1] >= top_p] = 0
    probabilities = np.zeros(len(logits))
    probabilities[order] = weights / weights.sum()
    return probabilities


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": -1},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 1.0, "top_k": 10_000},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.5},
    ],
    ids=str,
)
def test_samples_follow_the_distribution(settings):
    logits = 3 * np.random.default_rng(0).standard_normal(777, np.float32)
    sampler, draws = Sampler(SamplingParams(seed=1, **settings), slice(None)), 5000
    counts = np.bincount([sampler.sample(logits) for _ in range(draws)], minlength=len(logits))
    expected = draws * expected_probabilities(logits, **settings)
    assert counts[expected == 0].sum() == 0
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected) + 3)


@pytest.mark.parametrize("allowed", [slice(3), np.array([1, 4, 6])], ids=["tail", "holes"])
def test_only_allowed_ids_are_sampled(allowed):
    logits = np.full(8, 50, np.float32)
    logits[allowed] = [0, 0.5, 0]
    ids = np.arange(8)[allowed].tolist()
    sampler = Sampler(SamplingParams(temperature=1, seed=0), allowed)
    assert {sampler.sample(logits) for _ in range(100)} == set(ids)
    assert Sampler(SamplingParams(temperature=1e-30), allowed).sample(logits) == ids[1]


@pytest.mark.parametrize("uniform", [0.0, 0.5, 1 - 2**-53])
def test_a_token_without_weight_is_never_drawn(uniform):
    weights = np.zeros(1000, np.float32)
    weights[300:600:7] = np.random.default_rng(0).random(43)
    assert weights[_draw(weights, uniform)] > 0


@pytest.mark.parametrize("vocab_size", [3, 257, 49_153])
def test_alternatives_are_the_likeliest_tokens_in_order(vocab_size):
    logits = np.random.default_rng(0).standard_normal(vocab_size, np.float32).round(1)  # with ties
    assert list(score(logits, 0, 20).top) == np.argsort(-logits, kind="stable")[:20].tolist()
