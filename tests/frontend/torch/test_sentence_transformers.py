"""Sentence encoders against the real sentence-transformers, on folders that it saves or once saved."""

import inspect
import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import transformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.modules import pooling
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tvm_stack
from tests.frontend.torch.building import CPU, randomized, stored_ops
from tests.server.tensor_fakes import make_model
from tvm_stack.artifact.tensors import Dimension, TensorInfo, TensorSpec
from tvm_stack.checkpoints.hub import locate
from tvm_stack.errors import RequestError
from tvm_stack.frontend.encoder import pretrained, sentence_files
from tvm_stack.frontend.encoder.sentence_encoder import export_encoder
from tvm_stack.ops import BiasAxes, DenseAttention

SPECIAL = {"unk_token": "[UNK]", "pad_token": "[PAD]", "bos_token": "[CLS]", "eos_token": "[SEP]"}
WORDS = [*SPECIAL.values(), "user", "system", "assistant", "A", *"abcdefghij01234"]
WIDTH, LONGEST = 32, 24
TEXTS = ["a b c d e", "j", "A [SEP] b", " c c ", "h i j " * 5, "a b c d e f g " * 9]
SIZES = {"vocab_size": len(WORDS), "hidden_size": WIDTH, "num_attention_heads": 2, "intermediate_size": 32}
BERT, MODEL, POOLING = "sentence_bert_config.json", sentence_files.MODEL_FILE, "1_Pooling/config.json"
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }} {{ m.role }} {{ CONTENT }} {{ eos_token }} {% endfor %}"
    "{{ mark }}{% if add_generation_prompt %} assistant{% endif %}"
)
FLAT, STRUCTURED = (TEMPLATE.replace("CONTENT", x) for x in ("m.content | trim", "m.content[0].text"))
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
PROMPT = {"prompts": {"query": "j i ", "document": None}, "default_prompt_name": "query"}
SHAPE = ("batch", "tokens")
INFO = TensorInfo(
    "bert",
    0,
    tuple(TensorSpec(name, "int64", SHAPE) for name in ("input_ids", "attention_mask")),
    (TensorSpec("last_hidden_state", "float32", (*SHAPE, WIDTH)),),
    (Dimension("batch"), Dimension("tokens", 1, 40)),
    batched=True,
)


def save_backbone(folder, model):
    randomized(model).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, model_max_length=LONGEST, **SPECIAL)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_encoder(folder, model, mode, *rest, **options):
    first = modules.Transformer(save_backbone(folder / "backbone", model))
    SentenceTransformer(modules=[first, modules.Pooling(WIDTH, mode), *rest], device="cpu").save(
        str(folder / "encoder"), create_model_card=False, **options
    )
    return folder / "encoder"


def bert(kind=transformers.BertModel, **options):
    return kind(transformers.BertConfig(**SIZES, num_hidden_layers=1, max_position_embeddings=40, **options))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("saved"), bert(), "mean", modules.Normalize())


def edited(saved, tmp_path, changes):
    """A dict is merged into a file, and a 1-tuple replaces it. None removes it."""
    folder = shutil.copytree(saved, tmp_path / "edited")
    for name, change in changes.items():
        path = folder / name
        if change is None:
            path.unlink()
        elif isinstance(change, str):
            path.write_text(change)
        else:
            merged = change[0] if isinstance(change, tuple) else json.loads(path.read_text()) | change
            path.write_text(json.dumps(merged))
    return folder


def uncompiled(folder, out):
    """Our encoder around the PyTorch model that a build would compile."""
    backbone = pretrained._load(locate(str(folder)))

    @torch.no_grad()
    def run(ids, mask):
        return [backbone(torch.tensor(ids), torch.tensor(mask)).last_hidden_state.numpy()]

    return make_model(replace(INFO, encoder=export_encoder(folder, out, INFO)), run, out)[0]


def assert_agrees(model, folder):
    reference = SentenceTransformer(str(folder), device="cpu")
    wanted = reference.encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(model.embed(TEXTS, truncate=True), wanted, atol=2e-5, strict=True)
    return reference


def assert_unpadded(model):
    """Texts of all lengths share one step, in which each has the bits that it has alone."""
    steps = model._engine.steps
    together = model.embed(TEXTS, truncate=True)
    assert model._engine.steps == steps + 1
    np.testing.assert_array_equal(together, [model.embed(text, truncate=True) for text in TEXTS])


def chat(template, form, **settings):
    config = {"modality_config": {"text": FORWARD, "message": FORWARD | {"format": form}}}
    return {"chat_template.jinja": template, BERT: config | settings}


FOLLOWED = {
    "as saved": {},
    "truncate_dim": {MODEL: {"truncate_dim": 16}},
    "truncate_dim past the width": {MODEL: {"truncate_dim": 99}},
    "prompt": {MODEL: PROMPT},
    "null prompt": {MODEL: PROMPT | {"default_prompt_name": "document"}},
    "all poolings": {POOLING: {"pooling_mode": list(pooling.Pooling.POOLING_MODES)[::-1]}},
    "all poolings past a prompt": {
        MODEL: PROMPT,
        POOLING: {"pooling_mode": list(pooling.Pooling.POOLING_MODES), "include_prompt": False},
    },
    "one old flag": {POOLING: ({"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": True},)},
    "all old flags": {
        POOLING: (
            {"embedding_dimension": WIDTH} | dict.fromkeys(sorted(pooling._LEGACY_POOLING_MODE_KWARGS), 1),
        )
    },
    "an old file": {
        BERT: None,
        "sentence_roberta_config.json": ({"max_seq_length": 9, "do_lower_case": True},),
    },
    "tokenizer_args": {
        BERT: {"max_seq_length": 9, "tokenizer_args": {"model_max_length": 12, "truncation_side": "left"}}
    },
    "processor_kwargs": {BERT: {"processor_kwargs": {"add_bos_token": False, "add_eos_token": True}}},
    "config_args": {BERT: {"config_args": {"hidden_act": "relu", "layer_norm_eps": 0.1}}},
    "model_args": {BERT: {"model_args": {"attn_implementation": "eager", "trust_remote_code": True}}},
    "processing_kwargs": {
        BERT: {
            "processing_kwargs": {
                "text": {"max_length": 7, "add_special_tokens": False},
                "common": {"max_length": 30},
                "image": {"size": 3},
            }
        }
    },
    "keys of tasks": {BERT: {"query_length": 4, "document_length": 4, "unpad_inputs": False}},
    "an unused template": {"chat_template.jinja": FLAT},
    "template": chat(FLAT, "flat"),
    "template cut on the left": chat(FLAT, "flat", tokenizer_args={"truncation_side": "left"}),
    "template with parts, a prompt and variables": chat(
        STRUCTURED,
        "structured",
        processing_kwargs={
            "chat_template": {"add_generation_prompt": True, "mark": "g"},
            "text": {"max_length": 20},
            "common": {"max_length": 30},
        },
    )
    | {MODEL: PROMPT, POOLING: {"include_prompt": False}},
}


@pytest.mark.filterwarnings("error:The model will take tensors only")
@pytest.mark.parametrize("changes", FOLLOWED.values(), ids=FOLLOWED)
def test_a_setting_is_followed(saved, tmp_path, changes):
    folder = edited(saved, tmp_path, changes)
    with uncompiled(folder, tmp_path / "artifact") as model:
        assert_agrees(model, folder)


def test_ids_must_have_the_chat_templates_framing(saved, tmp_path):
    folder = edited(saved, tmp_path, chat(FLAT, "flat", processing_kwargs={"chat_template": {"mark": "g"}}))
    with uncompiled(folder, tmp_path / "artifact") as model:
        ids = assert_agrees(model, folder).preprocess(["a b"])["input_ids"].numpy()
        np.testing.assert_array_equal(model.embed(ids), model.embed(["a b"]))
        with pytest.raises(RequestError, match=r"end with \[3, 14\]"):
            model.embed(ids[:, :-1])


@pytest.mark.parametrize("safetensors", [True, False])
def test_dense_modules_in_either_file(tmp_path, safetensors):
    torch.manual_seed(0)
    rest = modules.Dropout(0.5), modules.Dense(2 * WIDTH, 9), modules.Dense(9, 5, False, None)
    folder = save_encoder(tmp_path, bert(), ["cls", "mean"], *rest, safe_serialization=safetensors)
    assert (folder / "3_Dense/pytorch_model.bin").exists() != safetensors
    with uncompiled(folder, tmp_path / "artifact") as model:
        assert_agrees(model, folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        *(({name: {"later": 1}}, "later") for name in (BERT, MODEL, POOLING)),
        ({"2_Normalize/config.json": ({"module_input_name": "token_embeddings"},)}, "module_input_name"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "model_type"),
        ({MODEL: {"truncate_dim": "16"}}, "truncate_dim"),
        ({MODEL: {"default_prompt_name": "absent"}}, "absent"),
        ({BERT: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
        ({BERT: {"model_args": {"variant": "ema"}}}, "variant"),
        ({BERT: {"model_args": []}}, "model_kwargs"),
        ({BERT: {"tokenizer_args": {"split_special_tokens": True}}}, "split_special_tokens"),
        ({BERT: {"modality_config": {"text": FORWARD | {"method_output_name": "pooler_output"}}}}, "pooler"),
        ({BERT: {"modality_config": {"text": FORWARD, "image": FORWARD}}}, "image"),
        ({BERT: {"processing_kwargs": {"text": {"padding": "max_length"}}}}, "padding"),
        (
            chat(FLAT, "flat", processing_kwargs={"chat_template": {"restore_suffix": False}}),
            "restore_suffix",
        ),
        (chat("{{ raise_exception('needs a query') }}", "flat"), "needs a query"),
        ({BERT: chat(FLAT, "flat")[BERT]}, "it has none"),
    ],
)
def test_a_setting_is_refused_by_name(saved, tmp_path, changes, words):
    with pytest.warns(UserWarning, match=f"no text embeddings.*{words}"):
        assert export_encoder(edited(saved, tmp_path, changes), tmp_path / "artifact", INFO) is None


def test_config_args_cannot_change_an_export(saved, tmp_path):
    with pytest.warns(UserWarning, match="config_args set hidden_act"):
        folder = edited(saved, tmp_path, FOLLOWED["config_args"])
        assert export_encoder(folder, tmp_path / "artifact", replace(INFO, model_type="onnx")) is None


def test_the_library_has_no_key_that_we_do_not_know():
    """When this fails, find what the new key does, and enter it in the tables of sentence_files.py."""

    def parameters(function):
        return set(inspect.signature(function).parameters) - {"self", "kwargs", "model_name_or_path"}

    def quoted(pattern, *functions):
        return set(re.findall(pattern, "".join(map(inspect.getsource, functions))))

    for kind, keys in sentence_files.MODULE_KEYS.items():
        module = getattr(modules, kind)
        assert {*parameters(module.__init__), *module.config_keys, *module.config_key_renames} <= {*keys}
    flags = {flag: mode for mode, (_, flag) in sentence_files.POOLING_MODES.items()}
    assert list(flags.items()) == list(pooling._LEGACY_POOLING_MODE_KWARGS.items())
    assert set(sentence_files.POOLING_MODES) == set(modules.Pooling.POOLING_MODES)
    assert set(sentence_files.PROCESSING_KEYS) == modules.Transformer._VALID_PROCESSING_KWARGS_KEYS
    assert set(sentence_files.MODALITY_KEYS) == set(transformer.ModalityParams.__annotations__)
    assert parameters(transformers.TokenizersBackend.apply_chat_template) <= {*sentence_files.TEMPLATE_KEYS}
    assert quoted(r'chat_template_kwargs\.(?:get|pop)\(\s*"(\w+)"', modules.Transformer) == {
        "restore_suffix",
        "truncation",
        "max_length",
    }
    files = quoted(r'"(sentence_[\w-]+\.json)"', modules.Transformer.load_config)
    assert files == set(sentence_files.TRANSFORMER_FILES)
    read = quoted(r'model_config(?:\.get\(|\[)\s*"(\w+)"', BaseModel, SentenceTransformer)
    assert read | {"model_type"} == set(sentence_files.MODEL_KEYS)
    entries = quoted(r'module_config(?:\.get\(|\[)\s*"(\w+)"', BaseModel._load_config_modules)
    assert entries == {"type", "path", "name", "kwargs"}


DECODER = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
BACKBONES = {
    "qwen3": (lambda: transformers.Qwen3Model(transformers.Qwen3Config(**DECODER)), "lasttoken"),
    "gemma3": (
        lambda: transformers.Gemma3TextModel(
            transformers.Gemma3TextConfig(
                **DECODER,
                use_bidirectional_attention=True,
                sliding_window=24,  # which only the longer texts exceed
                layer_types=["sliding_attention", "full_attention"],
            )
        ),
        "mean",
    ),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_a_language_models_backbone_builds_as_an_encoder(tmp_path, name):
    make, mode = BACKBONES[name]
    folder = save_encoder(tmp_path, make(), mode, modules.Normalize())
    if name == "qwen3":  # as Qwen3-Embedding is published
        folder = edited(folder, tmp_path, {"config.json": {"architectures": ["Qwen3ForCausalLM"]}})
    with tvm_stack.load(tvm_stack.build(folder, CPU, "f32", output=tmp_path / "artifact")) as model:
        assert_agrees(model, folder)
        assert_unpadded(model)
        # Attention needs each token's hidden state several times over, and a mask for each pair of tokens.
        buffers = [model._engine.memory.step_bytes(((1, n),) * 2) for n in (100, 200, 300)]
        assert buffers[0] > 5 * 100 * 4 * WIDTH and np.diff(buffers, 2) >= 2 * 100**2


def test_a_bert_runs_texts_without_their_padding(saved, tmp_path):
    artifact = tvm_stack.build(saved, CPU, "f32", output=tmp_path / "artifact")
    attentions = [op for op in stored_ops(artifact)[0] if isinstance(op, DenseAttention)]
    assert [op.bias for op in attentions] == [BiasAxes(batch=True, heads=False, queries=False)]
    with tvm_stack.load(artifact) as model:
        assert_agrees(model, saved)
        assert_unpadded(model)


def test_only_the_encoder_of_t5_is_loaded(tmp_path):
    config = transformers.T5Config(vocab_size=len(WORDS), d_model=WIDTH, d_kv=16, d_ff=32, num_layers=1)
    folder = save_encoder(tmp_path, transformers.T5EncoderModel(config), "mean")
    with uncompiled(folder, tmp_path / "artifact") as model:
        assert_agrees(model, folder)


def published(folder, backbone, kinds, files):
    """A checkpoint with the files, and only the keys, that sentence-transformers 4 and 5 wrote."""
    save_backbone(folder, backbone)
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds, 1))]
    listed = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (path, kind) in enumerate(zip(paths, ["Transformer", *kinds], strict=True))
    ]
    for name, value in ({"modules.json": listed} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value))
    return folder


def old_pooling(mode):
    flags = {flag: flag == mode for flag in pooling._LEGACY_POOLING_MODE_KWARGS}
    return {"word_embedding_dimension": WIDTH, **flags, "include_prompt": True}


def qwen3_embedding(folder):
    """It has no sentence_bert_config.json, pads on the left, and keeps the chat template of its base."""
    prompts = {"prompts": {"query": "a b ", "document": ""}, "default_prompt_name": None}
    files = {
        POOLING: old_pooling("pooling_mode_lasttoken"),
        MODEL: prompts | {"similarity_fn_name": "cosine"},
    }
    source = published(folder / "source", BACKBONES["qwen3"][0](), ["Pooling", "Normalize"], files)
    changes = {
        "config.json": {"architectures": ["Qwen3ForCausalLM"]},
        "tokenizer_config.json": {"padding_side": "left", "chat_template": FLAT},
    }
    return edited(source, folder, changes)


def embedding_gemma(folder):
    files = {
        POOLING: old_pooling("pooling_mode_mean_tokens"),
        BERT: {"max_seq_length": LONGEST, "do_lower_case": False},
        MODEL: {
            "model_type": "SentenceTransformer",
            "prompts": {"query": "j i ", "document": "h ", "STS": "c"},
        },
    }
    published(folder, BACKBONES["gemma3"][0](), ["Pooling", "Dense", "Dense", "Normalize"], files)
    for place, sizes in ((2, (WIDTH, 48)), (3, (48, WIDTH))):
        (folder / f"{place}_Dense").mkdir()
        modules.Dense(*sizes, False, torch.nn.Identity()).save(str(folder / f"{place}_Dense"))
    return folder


@pytest.mark.parametrize("make", [qwen3_embedding, embedding_gemma])
def test_embedders_on_decoders_as_they_are_published(tmp_path, make):
    folder = make(tmp_path / "made")
    with uncompiled(folder, tmp_path / "artifact") as model:
        reference = assert_agrees(model, folder)
        for name in ("query", "document"):
            wanted = reference.encode(TEXTS, prompt_name=name, batch_size=1)
            np.testing.assert_allclose(model.embed(TEXTS, truncate=True, prompt_name=name), wanted, atol=2e-5)
        assert model.tokenize(TEXTS[0]) == reference.preprocess(TEXTS[:1])["input_ids"][0].tolist()
        for texts, name in ((TEXTS, "passage"), ([model.tokenize("a")], "query")):
            with pytest.raises(RequestError, match="prompt"):
                model.embed(texts, prompt_name=name)


@pytest.mark.parametrize(
    "changes",
    [FOLLOWED["all poolings past a prompt"], FOLLOWED["template with parts, a prompt and variables"]],
)
def test_a_named_prompt_is_followed_or_refused(saved, tmp_path, changes):
    folder = edited(saved, tmp_path, changes)
    with uncompiled(folder, tmp_path / "artifact") as model:
        if BERT in changes:
            wanted = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, "document", batch_size=1)
            np.testing.assert_allclose(
                model.embed(TEXTS, truncate=True, prompt_name="document"), wanted, atol=2e-5
            )
        else:
            with pytest.raises(RequestError, match="none that a request can choose"):
                model.embed("a", prompt_name="document")
