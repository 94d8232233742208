"""Rerankers against sentence-transformers' CrossEncoder, and what --task makes of a checkpoint."""

import itertools
import threading

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from sentence_transformers import CrossEncoder
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tvm_stack
from tests.frontend.torch.building import CPU
from tests.frontend.torch.test_sentence_transformers import (
    BERT,
    DECODER,
    FLAT,
    INFO,
    LONGEST,
    MODEL,
    STRUCTURED,
    WIDTH,
    WORDS,
    bert,
    edited,
    save_backbone,
)
from tests.server.tensor_fakes import make_model
from tvm_stack.artifact.tensors import TensorSpec
from tvm_stack.checkpoints.hub import Location, SourceOptions, locate
from tvm_stack.engine.tensor.pair_text import longest_first
from tvm_stack.errors import BuildError, SourceError, UnsupportedModelError
from tvm_stack.frontend.encoder import pretrained
from tvm_stack.frontend.encoder.sentence_encoder import export_encoder
from tvm_stack.frontend.kinds import identify

QUERIES = ["a b c", "", "j i h " * 4, "g f e d " * 9]
DOCUMENTS = ["c b", "", "A [SEP] b", "h i j " * 4, "a b c d e f g " * 9, "b " * 30]
TOKENIZER = "tokenizer_config.json"
TYPED = {TOKENIZER: {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}}
NO_ROLES = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """As most are published: a classifier, with none of the library's files."""
    folder = tmp_path_factory.mktemp("plain")
    save_backbone(folder / "source", bert(transformers.BertForSequenceClassification, num_labels=1))
    return edited(folder / "source", folder, TYPED)


@pytest.fixture(scope="module")
def saved(plain, tmp_path_factory):
    CrossEncoder(str(plain), device="cpu").save(
        str(folder := tmp_path_factory.mktemp("saved")), create_model_card=False
    )
    return folder


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A language model with a cap on its logits, whose tokens 0 and 1 are yes and no."""
    folder = tmp_path_factory.mktemp("decoder")
    config = transformers.Gemma2Config(**DECODER, final_logit_softcapping=3.0, tie_word_embeddings=True)
    save_backbone(folder, transformers.Gemma2ForCausalLM(config))
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"3":', '"yes":').replace('"4":', '"no":'))
    (folder / "chat_template.jinja").write_text(FLAT + " assistant g")
    return folder


def uncompiled(folder, out, task=None):
    """Our reranker around the PyTorch model that a build would compile."""
    location = locate(str(folder))
    model = pretrained._load(location, task)
    examples = pretrained._examples(model, location)

    @torch.no_grad()
    def run(*inputs):
        return [model(**dict(zip(examples, map(torch.tensor, inputs), strict=True)))[0].numpy()]

    shape = run(*(x.numpy() for x in examples.values()))[0].shape
    info = replace(
        INFO,
        inputs=tuple(TensorSpec(name, "int64", ("batch", "tokens")) for name in examples),
        outputs=(TensorSpec("logits", "float32", (*("batch", "tokens")[: len(shape) - 1], shape[-1])),),
    )
    return make_model(replace(info, encoder=export_encoder(folder, out, info, task=task)), run, out)[0]


def assert_agrees(model, folder):
    reference = CrossEncoder(str(folder), device="cpu")
    for query in QUERIES:
        wanted = reference.predict([(query, document) for document in DOCUMENTS], batch_size=1)
        ranked = model.rerank(query, DOCUMENTS)
        assert [each.score for each in ranked] == sorted((each.score for each in ranked), reverse=True)
        np.testing.assert_allclose([each.score for each in sorted(ranked)], wanted, atol=2e-5)
        assert np.ptp(wanted) > 1e-3 or query != QUERIES[0]


IDENTITY = "torch.nn.modules.linear.Identity"
AS_PUBLISHED = {
    "with a sigmoid": {},
    "no types": {TOKENIZER: {"model_input_names": ["input_ids", "attention_mask"]}},
    "the old key": {"config.json": {"sbert_ce_default_activation_function": IDENTITY}},
    "the newer key": {"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}},
    "cut on the left, with even room": {
        TOKENIZER: {"truncation_side": "left", "model_max_length": LONGEST - 1}
    },
    "a template": {"chat_template.jinja": FLAT},
}
AS_SAVED = {
    "as saved": {},
    "activation": {MODEL: {"activation_fn": IDENTITY}},
    "prompt": {MODEL: {"prompts": {"query": "j i "}, "default_prompt_name": "query"}},
    "length and case": {BERT: {"max_seq_length": 12, "do_lower_case": True}},
    "config_args": {BERT: {"config_args": {"hidden_act": "relu"}}},
    "an unused template": {"chat_template.jinja": FLAT},
}


@pytest.mark.filterwarnings("error:The model will take tensors only")
@pytest.mark.parametrize("case", [*AS_PUBLISHED, *AS_SAVED])
def test_a_setting_is_followed(plain, saved, tmp_path, case):
    folder = edited(plain if case in AS_PUBLISHED else saved, tmp_path, (AS_PUBLISHED | AS_SAVED)[case])
    with uncompiled(folder, tmp_path / "artifact") as model:
        assert_agrees(model, folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({MODEL: {"activation_fn": "torch.nn.GELU"}}, "GELU"),
        ({MODEL: {"later": 1}}, "later"),
        ({BERT: {"processing_kwargs": {"text": {"truncation": "only_second"}}}}, "only_second"),
        (
            {"modules.json": ([{"type": "sentence_transformers.models.Transformer"}, {"type": "own.Head"}],)},
            "own.Head",
        ),
    ],
)
def test_a_setting_is_refused_by_name(saved, tmp_path, changes, words):
    folder = edited(saved, tmp_path, changes)
    with (
        pytest.warns(UserWarning, match=f"rank no documents.*{words}"),
        uncompiled(folder, tmp_path / "a") as model,
    ):
        assert model.info.encoder is None
    with pytest.raises(UnsupportedModelError, match=f"--task rerank.*{words}"):
        uncompiled(folder, tmp_path / "b", "rerank")


def test_pairs_are_cut_as_the_tokenizers_library_cuts_them():
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    words.pre_tokenizer, words.post_processor = pre_tokenizers.WhitespaceSplit(), processors.ByteLevel()
    for query, document, room in itertools.product(range(9), range(9), range(2, 9)):
        words.enable_truncation(room)
        ids = words.encode("a " * query, "b " * document).ids
        assert longest_first(query, document, room) == (ids.count(0), ids.count(1)), (query, document, room)


@pytest.mark.parametrize("template", [FLAT, STRUCTURED])
def test_a_language_model_ranks_by_yes_and_no(decoder, tmp_path, template):
    folder = edited(decoder, tmp_path, {"chat_template.jinja": template + " assistant g"})
    with uncompiled(folder, tmp_path / "artifact", "rerank") as model:
        assert_agrees(model, folder)


@pytest.mark.parametrize("no", [WORDS.index("b"), None])
def test_a_saved_one_needs_no_task(decoder, tmp_path, no):
    """As Qwen3-Reranker is published: its instruction is a prompt, and a module names its tokens."""
    prompts = {"prompts": {"query": "j i"}, "default_prompt_name": "query"}
    CrossEncoder(str(decoder), device="cpu", **prompts).save(str(tmp_path / "saved"), create_model_card=False)
    folder = edited(tmp_path / "saved", tmp_path, {"1_LogitScore/config.json": {"false_token_id": no}})
    assert not isinstance(identify(folder, None, SourceOptions()), Location)
    with uncompiled(folder, tmp_path / "artifact") as model:
        assert_agrees(model, folder)


def test_a_language_model_that_cannot_rank_says_why(decoder, tmp_path):
    with pytest.raises(UnsupportedModelError, match="roles query and document"):
        uncompiled(
            edited(decoder, tmp_path / "a", {"chat_template.jinja": NO_ROLES}), tmp_path / "out", "rerank"
        )
    text = (decoder / "tokenizer.json").read_text().replace('"yes":', '"ja":')
    with pytest.raises(SourceError, match="yes and no"):
        uncompiled(edited(decoder, tmp_path / "b", {"tokenizer.json": text}), tmp_path / "out", "rerank")


def test_a_task_overrides_the_files(decoder, saved, tmp_path):
    def generates(folder, task):
        return isinstance(identify(folder, None, SourceOptions(), task=task), Location)

    assert [generates(decoder, task) for task in (None, "embed", "rerank", "tensor")] == [True, *[False] * 3]
    assert generates(saved, "generate") and not generates(saved, None)
    assert type(pretrained._load(locate(str(decoder)), "embed")) is transformers.Gemma2Model
    with uncompiled(saved, tmp_path / "artifact", "tensor") as model:
        assert model.info.encoder is None
    with pytest.raises(UnsupportedModelError, match="--task embed needs a model that"):
        export_encoder(None, tmp_path, INFO, task="embed")
    with pytest.raises(BuildError, match="must be one of generate, embed"):
        generates(decoder, "classify")
    with pytest.raises(BuildError, match="--task generate does not apply"):
        generates(torch.nn.ReLU(), "generate")

    config = transformers.T5Config(vocab_size=len(WORDS), d_model=WIDTH, d_kv=16, d_ff=32, num_layers=1)
    location = locate(save_backbone(tmp_path / "t5", transformers.T5ForConditionalGeneration(config)))
    model = pretrained._load(location, "tensor")
    assert model(**pretrained._examples(model, location, "tensor")).logits.shape == (2, 5, len(WORDS))


@pytest.fixture(scope="module")
def built(plain, tmp_path_factory):
    return tvm_stack.build(plain, CPU, "f32", output=tmp_path_factory.mktemp("built") / "artifact")


def test_a_build_scores_pairs_without_their_padding(plain, built):
    with tvm_stack.load(built) as model:
        assert model.info.encoder.pairs.typed
        assert_agrees(model, plain)
        steps, together = model._engine.steps, model.rerank(QUERIES[0], DOCUMENTS)
        assert model._engine.steps == steps + 1 and model._reranker._packs
        for each in together:
            assert model.rerank(QUERIES[0], [DOCUMENTS[each.index]])[0].score == each.score


def test_models_on_one_cpu_have_one_set_of_workers(built):
    def workers():
        return {thread for thread in threading.enumerate() if thread.name == "tvmstack-worker"}

    before = workers()
    one, other = tvm_stack.load([built, built], "cpu", threads=3)
    with one, other:
        assert one.rerank("a", DOCUMENTS) == other.rerank("a", DOCUMENTS)
        assert len(workers() - before) == 2
