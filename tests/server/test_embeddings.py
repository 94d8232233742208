"""Sentence encoders, from a checkpoint's folder to OpenAI's client, against NumPy on one text at a time."""

import base64
import json
import warnings

import numpy as np
import openai
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.server.serving import metrics
from tests.server.tensor_fakes import make_model, serving
from tvm_stack.artifact.tensors import Dimension, IndexRange, TensorInfo, TensorSpec
from tvm_stack.errors import GenerationError, RequestError
from tvm_stack.frontend.encoder.sentence_encoder import export_encoder

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
WIDTH, LONGEST = 6, 40
TABLE, POSITIONS, WEIGHT = np.random.default_rng(0).standard_normal((3, 64, WIDTH), np.float32)
TEXTS = ["a b c d e f g", "j", "", "b a " * 15, "c c a", "h i " * 9]
MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}


def info_of(shape=("batch", "tokens"), names=("input_ids", "attention_mask", "token_type_ids")):
    return TensorInfo(
        "bert",
        0,
        inputs=tuple(TensorSpec(name, "int64", shape) for name in names),
        outputs=(TensorSpec("last_hidden_state", "float32", (*shape, WIDTH)),),
        dimensions=(Dimension("batch"), Dimension("tokens", 1, 64)),
        batched=shape[0] == "batch",
        indices=(IndexRange("input_ids", 0, len(WORDS) - 1),),
    )


def attend(ids, mask=None, types=0):
    states = TABLE[ids] + POSITIONS[: ids.shape[1]] + np.asarray(types, np.float32)[..., None]
    scores = np.exp(np.einsum("bqd,bkd->bqk", states, states) / 8)
    scores = scores if mask is None else scores * mask[:, None].astype(np.float32)
    return [np.einsum("bqk,bkd->bqd", scores / scores.sum(-1, keepdims=True), states)]


def convolve(*inputs):
    """Each token also sees the next, masked or not."""
    (states,) = attend(*inputs)
    states[:, :-1] += states[:, 1:].copy()
    return [states]


def ids_of(text):
    return [2, *map(WORDS.index, text.split()), 3]


def states_of(text, function=attend):
    return function(np.array([ids_of(text)]))[0][0]


def unit(vector):
    return vector / np.linalg.norm(vector)


def expected(texts, function=attend):
    return [unit(states_of(text, function).mean(0)) for text in texts]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def checkpoint(folder, modules=("Transformer", "Pooling", "Normalize"), files=None):
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(8)  # as published files have them
    tokenizer.enable_padding(length=8)
    contents = {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {"model_max_length": LONGEST, "pad_token": "[PAD]"},
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
        "modules.json": [
            {"path": MODULES.get(kind, ""), "type": f"sentence_transformers.models.{kind}"}
            for kind in modules
        ],
    } | (files or {})
    for name, value in contents.items():
        if value:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(value))
    return folder


def encoder(source, info=None, function=attend, **settings):
    info, out = info or info_of(), source / "artifact"
    found = export_encoder(source, out, info)
    assert sorted(path.name for path in out.iterdir()) == sorted(found.files)
    return make_model(replace(info, encoder=found), function, out, **settings)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(*encoder(checkpoint(tmp_path_factory.mktemp("encoder")))) as found:
        yield found


def test_texts_of_like_length_share_a_padded_step(tmp_path):
    model, step = encoder(checkpoint(tmp_path))
    with model:
        assert_close(model.embed("a b"), expected(["a b"])[0])
        step.shapes.clear()
        assert_close(model.embed(TEXTS), expected(TEXTS))
        assert step.shapes == [(1, 32), (1, 20), (4, 9)]
        assert_close(model.embed([np.array(ids_of("j")), "a"] * 150), expected(["j", "a"] * 150))
        assert max(step.shapes)[0] == 64
        assert model.embed([]).shape == (0, WIDTH)
        with pytest.raises(RequestError, match="lone surrogate"):
            model.embed("\ud800")
        step.function = lambda *inputs: [attend(*inputs)[0] * np.nan]
        with pytest.raises(GenerationError, match="not finite"):
            model.embed("a")


@pytest.mark.parametrize(
    ("info", "function"),
    [
        (info_of(), convolve),
        (info_of(names=["input_ids"]), attend),
        (info_of((2, 36)), attend),
        (info_of(("batch", 36)), attend),
        (replace(info_of(), dimensions=(Dimension("batch", 2, 3), Dimension("tokens", 4, 36))), attend),
    ],
    ids=["sees padding", "no mask", "fixed", "fixed length", "ranges"],
)
def test_a_vector_does_not_depend_on_its_neighbours(tmp_path, info, function):
    with encoder(checkpoint(tmp_path), info, function)[0] as model:
        assert_close(model.embed([*TEXTS, "a", "b"]), expected([*TEXTS, "a", "b"], function))


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}, lambda states: states.max(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_the_checkpoint_chooses_pooling_case_prompt_and_length(tmp_path, config, pool):
    files = {
        "1_Pooling/config.json": config,
        "sentence_bert_config.json": {"max_seq_length": 35, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"query": "j "}, "default_prompt_name": "query"},
    }
    (checkpoint(tmp_path, ["Transformer", "Pooling"], files) / "onnx").mkdir()
    with encoder(tmp_path / "onnx")[0] as model:
        assert model.info.encoder.max_tokens == 35
        assert_close(model.embed([t.upper() for t in TEXTS]), [pool(states_of(f"j {t}")) for t in TEXTS])


def test_a_dense_module_is_applied(tmp_path):
    config = {"out_features": 4, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
    checkpoint(tmp_path, MODULES, {"2_Dense/config.json": config})
    weight, bias = WEIGHT[:4], WEIGHT[4, :4]
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    with encoder(tmp_path)[0] as model:
        assert_close(model.embed(TEXTS), [unit(np.tanh(weight @ states_of(t).mean(0) + bias)) for t in TEXTS])


def test_an_export_that_holds_its_modules_is_not_pooled_again(tmp_path):
    info = info_of()
    info = replace(info, outputs=(*info.outputs, TensorSpec("sentence_embedding", "float32", ("batch", 2))))

    def whole(*inputs):
        return [*attend(*inputs), attend(*inputs)[0][:, 0, :2]]

    with encoder(checkpoint(tmp_path, MODULES), info, whole)[0] as model:
        assert_close(model.embed(TEXTS), [unit(states_of(text)[0, :2]) for text in TEXTS])


def test_an_export_may_hold_modules_of_any_kind_and_needs_no_list_of_them(tmp_path):
    info = replace(info_of(), outputs=(TensorSpec("sentence_embedding", "float32", ("batch", WIDTH)),))
    for name, modules in (("listed", ["Transformer", "Pooling", "LayerNorm"]), ("bare", [])):
        source = checkpoint(tmp_path / name, modules)
        with encoder(source, info, lambda *inputs: [attend(*inputs)[0][:, 0]])[0] as model:
            assert_close(model.embed(TEXTS), [states_of(text)[0] for text in TEXTS])


@pytest.mark.filterwarnings("ignore:The model has no modules.json")
def test_a_pooling_that_the_checkpoint_does_not_state_is_never_guessed(tmp_path):
    source = checkpoint(tmp_path / "bare", modules=[])
    with pytest.warns(UserWarning, match="serve it with the --pooling"), serving(*encoder(source)) as server:
        with pytest.raises(openai.NotFoundError, match=r"no modules.json.*Give --pooling"):
            server.client.embeddings.create(model="any", input="a")
        with pytest.raises(RequestError, match="Give --pooling"):
            server.model.embed("a")
    for pooling, pool in (("mean", lambda states: states.mean(0)), ("cls", lambda states: states[0])):
        with encoder(source, pooling=pooling)[0] as model:
            assert_close(model.embed(TEXTS), [unit(pool(states_of(text))) for text in TEXTS])
    with pytest.raises(RequestError, match="has its own pooling, mean, so --pooling does not apply"):
        encoder(checkpoint(tmp_path / "stated"), pooling="cls")
    with pytest.raises(RequestError, match="is no sentence encoder, so --pooling"):
        make_model(pooling="mean")


@pytest.mark.parametrize("file", ["tokenizer.json", "vocab.txt"])
def test_transformers_settles_what_the_file_alone_would_get_wrong(tmp_path, file):
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": True, "model_max_length": LONGEST}
    checkpoint(tmp_path, files={"tokenizer_config.json": config})
    if file == "vocab.txt":
        (tmp_path / "tokenizer.json").unlink()
        (tmp_path / file).write_text("\n".join(WORDS))
    with encoder(tmp_path)[0] as model:
        assert_close(model.embed(["A b"]), expected(["a b"]))


@pytest.mark.parametrize(
    ("settings", "info", "words"),
    [
        ({"modules": ["Transformer", "Pooling", "LayerNorm"]}, info_of(), "LayerNorm"),
        ({"modules": ["Transformer", "Pooling", "Normalize", "Dense"]}, info_of(), "in that order"),
        ({"modules": MODULES, "files": {"2_Dense/config.json": {"bias": True}}}, info_of(), "safetensors"),
        (
            {"modules": MODULES, "files": {"2_Dense/config.json": {"activation_function": "torch.nn.GELU"}}},
            info_of(),
            "GELU",
        ),
        ({"files": {"1_Pooling/config.json": None}}, info_of(), "1_Pooling"),
        ({"files": {"1_Pooling/config.json": {"pooling_mode": "median"}}}, info_of(), "median"),
        ({"files": {"modules.json": [{"type": "a", "path": "../a"}]}}, info_of(), "outside the model"),
        ({"files": {"modules.json": {"not": "a list"}}}, info_of(), "modules.json"),
        ({"files": {"tokenizer.json": {"not": "a tokenizer"}}}, info_of(), "tokenizer.json"),
        ({}, info_of(names=["input_ids", "task_id"]), "task_id"),
        ({}, info_of(names=["input_ids", "position_ids"]), "position_ids"),
        ({}, info_of((1, 8), ["input_ids"]), "exactly 8 tokens"),
    ],
)
def test_what_cannot_be_reproduced_gives_a_warning_and_no_encoder(tmp_path, settings, info, words):
    with pytest.warns(UserWarning, match=f"no text embeddings.*{words}"):
        assert export_encoder(checkpoint(tmp_path, **settings), tmp_path / "artifact", info) is None
    assert not (tmp_path / "artifact").exists()


def test_other_models_are_no_encoders(tmp_path):
    source = checkpoint(tmp_path / "source", [], {"config.json": {"hidden_size": WIDTH}})
    cases = [(None, info_of()), (tmp_path / "empty", info_of()), (source, info_of(names=["pixel_values"]))]
    for shape in (("batch", 2), ("batch", "tokens", WIDTH)):
        cases.append((source, replace(info_of(), outputs=(TensorSpec("logits", "float32", shape),))))
    with warnings.catch_warnings(action="error"):
        assert not any(export_encoder(folder, tmp_path / "artifact", info) for folder, info in cases)


def test_the_openai_client(server):
    def embed(texts, **fields):
        reply = server.client.embeddings.create(model="any", input=texts, **fields)
        assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
        return [entry.embedding for entry in reply.data], reply.usage

    vectors, usage = embed(TEXTS)
    assert_close(vectors, expected(TEXTS))
    assert usage.prompt_tokens == usage.total_tokens == sum(len(ids_of(text)) for text in TEXTS)
    assert metrics(server.http)["prompt_tokens_total"] >= usage.prompt_tokens
    assert embed(TEXTS, encoding_format="float")[0] == embed(list(map(ids_of, TEXTS)))[0] == vectors
    for one in ("a b", ids_of("a b")):
        assert_close(embed(one)[0], expected(["a b"]))
    assert_close(embed("a b", dimensions=3)[0], [unit(expected(["a b"])[0][:3])])
    (packed,), _ = embed("a b", encoding_format="base64")
    assert_close(np.frombuffer(base64.b64decode(packed), "<f4"), expected(["a b"])[0])
    assert_close(embed(["j", "a"] * 500)[0], expected(["j", "a"]) * 500)  # more than the queue has places
    assert server.client.models.retrieve("tiny").max_model_len == LONGEST


def test_a_long_text_is_cut_only_on_request(server):
    def embed(text, **fields):
        reply = server.client.embeddings.create(model="any", input=["a", text], extra_body=fields)
        return reply.data[1].embedding

    fits = "b " * (LONGEST - 2)
    assert_close(embed(fits), expected([fits])[0])
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 41 tokens.* at most 40"):
        embed(f"{fits}c")
    for fields in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert embed(f"{fits}c", **fields) == embed(fits)
    assert embed(fits + "c " * 40_000, truncate=True) == embed(fits)
    assert_close(embed(fits, truncate_prompt_tokens=4), expected(["b b"])[0])
    assert_close(server.model.embed(f"{fits}c", truncate=True), embed(fits))
    assert embed(ids_of(f"{fits}c"), truncate=True) == embed(fits)  # the last id stays
    for text in (f"c {fits}", ids_of(f"c {fits}"), "c " * 40_000 + fits):
        assert embed(text, truncate=True, truncation_side="left") == embed(fits)


@pytest.mark.parametrize("ids", [[5, 6, 7], [2, 5, 6], [5, 6, 3], [2], [3]])
def test_ids_without_the_framing_are_refused(server, ids):
    words = r"do not begin with \[2\] \(.+CLS.+ and end with \[3\].*check_embedding_ctx_length=False"
    for fields in ({}, {"truncate": True}):
        with pytest.raises(openai.BadRequestError, match=words):  # as LangChain sends them
            server.client.embeddings.create(model="any", input=[ids], extra_body=fields)
    with pytest.raises(RequestError, match=words):
        server.model.embed([ids])


@pytest.mark.parametrize("template", ["$A", "[CLS] $A"])
def test_a_server_takes_no_ids_that_it_could_not_tell_from_others(tmp_path, template):
    """2 is `#` in OpenAI's tokenizers, so any heading would pass for a text that begins with [CLS]."""
    tokenizer = Tokenizer.from_file(str(checkpoint(tmp_path) / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("[CLS]", 2)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = ids_of("a b")[template == "$A" : -1]
    with serving(*encoder(tmp_path)) as server:
        with pytest.raises(openai.BadRequestError, match=r"no special tokens that would tell.*Send text"):
            server.client.embeddings.create(model="any", input=[ids])
        assert_close(server.model.embed([ids, "a b"]), [unit(attend(np.array([ids]))[0][0].mean(0))] * 2)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a " * 40_000}, "input"),
        ({"input": [2, len(WORDS), 3]}, "input"),
        ({"input": [2, "a", 3]}, "input"),
        ({"input": [[2, 3], [2, -1, 3]]}, "input[1]"),
        ({"input": [[2, 3], []]}, "input[1]"),
        ({"input": [2, *[5] * LONGEST, 3]}, "input"),
        ({"truncation_side": "left", "truncation_direction": "Right"}, "truncation_side"),
        ({"input": ["a", None]}, "input[1]"),
        ({"dimensions": WIDTH + 1}, "dimensions"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"input_type": "query"}, "input_type"),
        ({"normalize": False}, "normalize"),
        ({"truncate_prompt_tokens": LONGEST + 1}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 2}, "input"),
        ({"add_special_tokens": False}, "add_special_tokens"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    response = server.http.post("/v1/embeddings", json={"input": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
