import numpy as np
import pytest

from tests.engine.fakes import END, KNOWN, FakeRunner, hashed_logits, make_model, reference_logprobs, scripted
from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.sampling.sampler import Sampler
from tvm_stack.errors import RequestError


def narrow(context):
    """Few likely tokens, so that answers repeat them."""
    logits = hashed_logits(context) / 4
    logits[12:] -= 5
    return logits


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.4},
        {"frequency_penalty": -0.4},
        {"repetition_penalty": 1.8},
        {"logit_bias": {3: -100, 40: 5.5}, "presence_penalty": 0.3, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_penalties_and_bias_follow_their_definitions(tmp_path, options):
    prompt, answer = [1, 2, 2, 5], []
    for _ in range(40):
        logits = narrow(prompt + answer)[:KNOWN]
        for token in range(KNOWN):
            logits[token] += options.get("logit_bias", {}).get(token, 0)
            if token in prompt + answer:
                logits[token] *= options.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
            logits[token] -= options.get("presence_penalty", 0) * (token in answer)
            logits[token] -= options.get("frequency_penalty", 0) * answer.count(token)
        answer.append(int(logits.argmax()))
    with make_model(tmp_path, FakeRunner(narrow)) as model:
        assert model.complete(prompt, max_tokens=40, **options).token_ids == answer
        assert model.complete(prompt, max_tokens=40).token_ids != answer


def test_logprobs_are_the_models_own(tmp_path):
    with make_model(tmp_path) as model:
        (entry,) = model.complete([1], max_tokens=1, logit_bias={9: 100}, logprobs=0).logprobs
    assert (entry.token_id, entry.logprob) == (9, pytest.approx(reference_logprobs([1])[9], abs=1e-5))


def test_min_p_keeps_tokens_near_the_likeliest():
    logits = np.log(np.float32([0.5, 0.3, 0.11, 0.09]))
    sampler = Sampler(SamplingParams(temperature=1, min_p=0.2, seed=0), slice(None))
    counts = np.bincount([sampler.sample(logits) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, np.array([0.5, 0.3, 0.11, 0]) / 0.91, atol=0.025)
    assert counts[3] == 0


def test_min_tokens_holds_off_end_tokens_and_stop_strings(tmp_path):
    with make_model(tmp_path, FakeRunner(scripted(1, list(b"a.b.c.d")))) as model:
        assert model.generate([1], stop=".", min_tokens=4) == "a.b.c"
        ids = model.complete([1], min_tokens=10).token_ids
        assert len(ids) == 11 and ids.index(END) == 10


def test_the_checkpoints_settings_apply_unless_overridden(tmp_path):
    with make_model(tmp_path, FakeRunner(narrow)) as model:
        plain, penalized = (model.generate([1], max_tokens=30, repetition_penalty=p) for p in (1, 1.8))
    with make_model(tmp_path, FakeRunner(narrow), repetition_penalty=1.8) as model:
        assert model.generate([1], max_tokens=30) == penalized != plain
        assert model.generate([1], max_tokens=30, repetition_penalty=1) == plain


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 1.5},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"min_tokens": 5, "max_tokens": 4},
        {"logit_bias": {300: 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: 101}},
        {"logit_bias": [1]},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(tmp_path, options):
    with make_model(tmp_path) as model, pytest.raises(RequestError) as raised:
        model.generate([1], **options)
    assert raised.value.field == next(iter(options))
