"""A checkpoint's generation_config.json, against Transformers' own `generate` over the same logits."""

import json

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM
from transformers.generation import EpsilonLogitsWarper, EtaLogitsWarper, TypicalLogitsWarper

from tests.engine.fakes import END, KNOWN, START, FakeGpu, FakeRunner, byte_tokenizer, make_model, scripted
from tvm_stack.artifact.text import TOKENIZER_FILE, TextInfo
from tvm_stack.checkpoints.generation import FOLLOWED, IDLE, REFUSED, end_token_ids, generation_settings
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.sampling.sampler import _truncate
from tvm_stack.errors import RequestError, SourceError, UnsupportedModelError
from tvm_stack.runtime.batch import Cutoffs

A, B, C, D = b"abcd"


def logits_of(context):
    """Four letters and the end compete, so that repeats and banned words come up."""
    logits = np.full(KNOWN, -50, np.float32)
    logits[[A, B, C, D, END]] = np.random.default_rng(list(context)).standard_normal(5) + 1
    logits[END] -= 0.5
    return logits - np.arange(KNOWN, dtype=np.float32) / 1000


def load(folder, settings, runner=None, file="generation_config.json"):
    (folder / file).write_text(json.dumps({"eos_token_id": END} | settings))
    byte_tokenizer().save(str(folder / TOKENIZER_FILE))
    defaults, rules = generation_settings(folder, KNOWN, end_token_ids(folder))
    runner = runner or FakeRunner(logits_of)
    runner.vocab_size = KNOWN
    text = TextInfo(True, False, (END,), {}, defaults, generation_rules=rules)
    return LanguageModel(runner, text, folder, "fake")


@pytest.fixture(scope="module")
def reference():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=KNOWN, bos_token_id=None, eos_token_id=END, **sizes))

    def replace_logits(module, args, kwargs, output):
        output.logits = torch.from_numpy(logits_of(kwargs["input_ids"][0].tolist()))[None, None]

    model.register_forward_hook(replace_logits, with_kwargs=True)
    return model


def test_every_setting_of_transformers_is_followed_idle_or_refused():
    ours = [*FOLLOWED, *IDLE, *REFUSED]
    assert len(ours) == len(set(ours))
    assert set(GenerationConfig().to_dict()) - set(ours) == set()


@pytest.mark.parametrize("runner", [FakeRunner, FakeGpu])
@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 2},
        {"max_length": 5, "max_new_tokens": None},
        {"min_new_tokens": 11},
        {"min_length": 13},
        {"suppress_tokens": [A, END, 9999]},
        {"begin_suppress_tokens": [A, B, C]},
        {"bad_words_ids": [[A], [B, C], [D, D, B], [END]]},
        {"sequence_bias": [[[A], -1.0], [[B, C], 2.0], [[C, C], -np.inf]], "repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"encoder_no_repeat_ngram_size": 2},
        {"forced_bos_token_id": START, "begin_suppress_tokens": [A, B]},
        {"forced_eos_token_id": END, "max_new_tokens": 3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, reference, settings, runner):
    settings = {"max_new_tokens": 12, "do_sample": False} | settings
    differs = False
    with load(tmp_path, settings, runner(logits_of)) as model:
        config = GenerationConfig.from_pretrained(tmp_path, use_cache=False, pad_token_id=0)
        for prompt in ([A], [B], [A, B, C], [D, D], [C, A, D, B], [B, B, A], [C, D, A]):
            expected = reference.generate(torch.tensor([prompt]), generation_config=config)[0].tolist()
            assert prompt + model.complete(prompt).token_ids == expected
            free = model.complete(prompt, checkpoint_settings=False, max_tokens=settings["max_new_tokens"])
            differs |= prompt + free.token_ids != expected
    assert differs or len(settings) == 2  # the limit alone is given to both


@pytest.mark.parametrize("seed", range(20))
def test_truncation_by_entropy_keeps_transformers_tokens(seed):
    chance = np.random.default_rng(seed)
    logits = chance.standard_normal(300, np.float32) * chance.uniform(0.5, 4)
    typical, epsilon, eta = chance.uniform(0.1, 0.99), chance.uniform(1e-4, 0.02), chance.uniform(1e-3, 0.2)
    scores = torch.from_numpy(logits)[None]
    for warper in (TypicalLogitsWarper(typical), EpsilonLogitsWarper(epsilon), EtaLogitsWarper(eta)):
        scores = warper(None, scores)
    weights = np.exp(logits - logits.max())
    _truncate(weights, Cutoffs(typical, epsilon, eta))
    assert np.array_equal(weights > 0, scores[0].isfinite().numpy())


def test_a_gpu_follows_a_checkpoints_typical_sampling(tmp_path):
    settings, answers = {"do_sample": True, "typical_p": 0.3, "min_new_tokens": 0, "max_new_tokens": 30}, []
    for runner, options in ((FakeRunner, {}), (FakeGpu, {}), (FakeGpu, {"typical_p": 1})):
        with load(tmp_path, settings, runner(logits_of)) as model:
            answers.append(model.generate([A], seed=1, **options))
    assert answers[0] == answers[1] != answers[2]


def test_stop_strings_join_the_requests_own(tmp_path):
    def runner():
        return FakeRunner(lambda context: scripted(1, b"one two three")(context)[:KNOWN])

    with load(tmp_path, {"stop_strings": "thr"}, runner()) as model:
        answers = [model.generate("x", stop=stop) for stop in (None, "zz", "tw")]
        assert answers == ["one two ", "one two ", "one "]
        assert model.generate("x", checkpoint_settings=False) == "one two three"


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<start>", "b"),
        ("b<start>c", ""),
        ("<start>x", "bcde"),
        ("start", "bcde"),
        ("cd", "b"),
        ("e<end>", "bcd"),
    ],
)
def test_a_stop_string_may_spell_a_special_token(tmp_path, stop, text):
    with make_model(tmp_path, FakeRunner(scripted(1, [B, START, *b"cde"]))) as model:
        assert model.generate("x", stop=stop) == "".join(model.stream("x", stop=stop)) == text


def test_a_seed_of_minus_one_is_random(tmp_path):
    with make_model(tmp_path) as model:
        answers = [model.generate("x", temperature=5, seed=seed, max_tokens=20) for seed in (-1, -1, -2, -2)]
    assert answers[0] != answers[1] and answers[2] == answers[3]


def test_without_their_own_file_the_settings_come_from_the_config(tmp_path):
    config = {"max_length": 20, "top_p": 0.5, "text_config": {"suppress_tokens": [A], "top_p": 0.1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    defaults, rules = generation_settings(tmp_path, KNOWN, ())
    assert (defaults, rules.banned, rules.max_length) == ({"top_p": 0.5}, ((A,),), 0)


def test_a_prompt_past_max_length_needs_max_tokens(tmp_path):
    with load(tmp_path, {"max_length": 3}) as model:
        with pytest.raises(RequestError, match=r"max_length.*Give max_tokens"):
            model.generate("abc")
        assert model.complete("abc", max_tokens=1).token_ids


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_engine_lacks_is_refused_by_name(tmp_path, name):
    with pytest.raises(UnsupportedModelError, match=name):
        load(tmp_path, {name: 4})
    for neutral in (None, *REFUSED[name]):
        load(tmp_path, {name: neutral}).close()


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": "false"},
        {"do_sample": 0},
        {"eos_token_id": True},
        {"temperature": "0.5"},
        {"temperature": 10**400},
        {"bad_words_ids": [[9999]]},
        {"bad_words_ids": [[]]},
        {"bad_words_ids": [1]},
        {"sequence_bias": [[[1], float("nan")]]},
        {"stop_strings": [""]},
        {"max_new_tokens": -1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_bad_value_is_refused(tmp_path, settings):
    with pytest.raises(SourceError, match=r"generation_config\.json"):
        load(tmp_path, settings)
