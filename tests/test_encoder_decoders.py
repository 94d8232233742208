"""Encoder-decoders beside Transformers: their graphs, and the shared tiny builds as users meet them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from transformers.models.t5.modeling_t5 import T5Attention

import tvm_stack
from tests.command_line import in_process
from tests.compiler.comparing import assert_close, fused_graph, open_source
from tests.encoder_decoders import VOCABULARY, built, tiny_encoder_decoder
from tests.models import BEST_VARIANT, save
from tests.server.serving import serving_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.building.check import StepInterpreter
from tvm_stack.checkpoints.generation import decoder_start, generation_settings
from tvm_stack.checkpoints.hub import locate
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.errors import BuildError, ContextLengthError, RequestError, SourceError, UnsupportedModelError
from tvm_stack.frontend.encoder.pretrained_kind import is_tensor_model

TEXT = "The harbour froze, and so nobody sailed until March. Most of the crew found other work."


@pytest.fixture(scope="module")
def t5():
    reference, _, artifact = built("t5")
    with tvm_stack.load(artifact, memory="50MB") as model:
        yield reference, model


def logits_of(reference, source, tokens):
    with torch.no_grad():
        return reference(
            torch.tensor([source]), decoder_input_ids=torch.tensor([tokens]), use_cache=False
        ).logits[0]


def greedy(reference, source, **settings):
    return reference.generate(torch.tensor([source]), **settings)[0, 1:].tolist()


@pytest.mark.parametrize("kind", ["bart", "marian"])
def test_a_graph_reads_a_source_of_another_length(kind, tmp_path):
    """Marian's checkpoint lacks its table of positions."""
    reference = tiny_encoder_decoder(kind, decoder_layers=1, decoder_vocab_size=VOCABULARY)
    source, rng = open_source(save(reference, tmp_path)), np.random.default_rng(0)
    prompts, answers = (rng.integers(VOCABULARY, size=(2, count), dtype=np.int32) for count in (37, 20))
    rows = source.encoded(np.pad(prompts, [(0, 0), (1, 0)]))
    ours = StepInterpreter(source).logits(fused_graph(source), answers, (20, 20), rows)
    for logits, prompt, answer in zip(ours, prompts.tolist(), answers.tolist(), strict=True):
        assert_close(logits, logits_of(reference, prompt, answer).numpy())


def test_attention_that_the_op_cannot_follow_is_refused(tmp_path, monkeypatch):
    """This bias goes wrong only far into the context, where no check reaches."""
    with pytest.raises(
        UnsupportedModelError, match="does not read the encoder through plain cross-attention"
    ):
        fused_graph(open_source(save(tiny_encoder_decoder("mvp", decoder_layers=1), tmp_path / "mvp")))
    bucket = T5Attention._relative_position_bucket

    def by_position(distances, **options):
        return bucket(distances - torch.arange(distances.shape[0])[:, None] // 80, **options)

    monkeypatch.setattr(T5Attention, "_relative_position_bucket", staticmethod(by_position))
    with pytest.raises(UnsupportedModelError, match="bias is not a stored number for each head and distance"):
        fused_graph(open_source(save(tiny_encoder_decoder("t5", num_decoder_layers=1), tmp_path / "t5")))


@pytest.mark.parametrize(
    ("kind", "options", "pattern"),
    [
        ("t5", {"tensor_parallel": 2}, "cannot be split among ranks"),
        ("t5", {"draft_head": "head"}, "draft head cannot follow"),
        ("whisper", {"calibrate": True, "quant": "q4"}, "this model reads sound"),
    ],
)
def test_options_that_do_not_apply_are_refused(kind, options, pattern, tmp_path):
    with pytest.raises(BuildError, match=pattern):
        tvm_stack.build(built(kind)[1], BEST_VARIANT, output=tmp_path / "out", **options)


def test_a_classifier_or_example_inputs_make_a_tensor_model(tmp_path):
    transformers.BartConfig(architectures=["BartForSequenceClassification"]).save_pretrained(tmp_path)
    generator = locate(str(built("t5")[1]))
    assert is_tensor_model(locate(str(tmp_path))) and is_tensor_model(generator, has_examples=True)
    assert not is_tensor_model(generator)


def test_settings_come_from_the_files_or_else_the_class(tmp_path):
    config = transformers.BartConfig()
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": 0, "num_beams": 4}))
    with pytest.warns(UserWarning, match="4 beams"):
        defaults, rules = generation_settings(tmp_path, 10, [2], config)
    assert (defaults, rules.forced_eos_token_id) == ({"temperature": 0}, (2,))
    assert decoder_start(tmp_path, config, 10) == 2
    (path := tmp_path / "generation_config.json").write_text(json.dumps({"bos_token_id": 5}))
    assert decoder_start(tmp_path, config, 10) == 5
    path.write_text("{}")
    with pytest.raises(SourceError, match="decoder_start_token_id"):
        decoder_start(tmp_path, config, 10)


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_verify_compares_both_halves(kind):
    done = in_process("verify", built(kind)[2], "--json", "--tokens", 40)
    report = json.loads(done.stdout)
    assert report["agrees"] and report["max_logprob_gap"] < 1e-3 and report["self_test"]["divergence"] < 1e-6
    assert read_manifest(built(kind)[2]).rounding.loss < 1e-9


def test_answers_to_sources_of_any_length_share_steps(t5):
    reference, model = t5
    rng = np.random.default_rng(0)
    sources = [rng.integers(VOCABULARY, size=count).tolist() for count in (1, 2, 16, 17, 90)]
    answer = [1, *rng.integers(VOCABULARY, size=60).tolist()]  # past the last bucket of distances
    with ThreadPoolExecutor(len(sources)) as pool:
        found = list(pool.map(lambda source: model.logprobs(answer, source), sources))
    for source, logprobs in zip(sources, found, strict=True):
        np.testing.assert_allclose(logprobs, logits_of(reference, source, answer).log_softmax(-1), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2, "max_length": 25},
        {"encoder_no_repeat_ngram_size": 3, "repetition_penalty": 1.02, "max_new_tokens": 25},
        {"sequence_bias": [[[2], 9.0]], "min_length": 7, "max_length": 25},
    ],
)
def test_generation_settings_apply_to_the_answer_and_not_the_source(t5, settings, tmp_path, monkeypatch):
    (reference, model), artifact = t5, built("t5")[2]
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    defaults, rules = generation_settings(tmp_path, VOCABULARY, [2], reference.config)
    text = replace(read_manifest(artifact).text, generation_defaults=defaults, generation_rules=rules)
    source = model.tokenize(TEXT[:40])
    source += greedy(reference, source, max_new_tokens=8)  # which it would write again
    monkeypatch.setattr(model, "_processor", InputProcessor(text, artifact, VOCABULARY, 90, max_source=90))
    expected = greedy(reference, source, **settings)
    assert model.complete(source).token_ids == expected != greedy(reference, source, max_length=25)


def test_the_source_and_the_answer_each_have_their_own_limit(t5):
    _, model = t5
    done = model.complete([5] * 90, ignore_eos=True)
    assert (len(done.prompt_token_ids), len(done.token_ids), done.finish_reason) == (90, 89, "length")
    with pytest.raises(ContextLengthError, match=r"91 tokens.*is 90 tokens\. Shorten"):
        model.generate([5] * 91)
    cut = model.complete("a" * 200, truncate_prompt_tokens=-1, max_tokens=80).prompt_token_ids
    assert cut == model.tokenize("a" * 88)
    with pytest.raises(RequestError, match="needs `source`"):
        model.logprobs([1, 2])


def test_completions_and_a_chat_with_a_template(tmp_path):
    reference, _, artifact = built("t5")
    (template := tmp_path / "template.jinja").write_text("<s>{{ messages[-1].content }}</s>")
    with (
        tvm_stack.load(artifact, memory="50MB", chat_template=template) as model,
        serving_model(model) as server,
    ):
        client, model.runner.resume = server.http, lambda: None  # as a stand-in runner has
        source, asked = model.tokenize(TEXT), {"model": model.name, "max_tokens": 6}
        text = "".join(model._processor.detokenize(greedy(reference, source, max_new_tokens=6)))
        plain = client.post("/v1/completions", json=asked | {"prompt": TEXT, "n": 2}).json()
        chat = client.post(
            "/v1/chat/completions", json=asked | {"messages": [{"role": "user", "content": TEXT}]}
        ).json()
        scored = client.post("/v1/completions", json=asked | {"prompt": TEXT, "echo": True, "logprobs": 1})
    assert [choice["text"] for choice in plain["choices"]] == [text, text]
    assert chat["choices"][0]["message"]["content"] == text
    assert (plain["usage"]["prompt_tokens"], plain["usage"]["completion_tokens"]) == (len(source), 12)
    assert chat["usage"]["total_tokens"] == len(source) + 6
    assert scored.status_code == 400 and "have no logprobs" in scored.text
