"""Checkpoint folders as people hold them."""

import json
import os
import shutil

import pytest
import sentencepiece
import tokenizers
import torch

from tests.checkpoints.reading import assert_same_logits, edit_config, read
from tests.checkpoints.texts import export_text
from tests.models import save, tiny_model
from tvm_stack.checkpoints import checkpoint
from tvm_stack.checkpoints.hub import locate_again
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.decoder.reference import source_logits

SENTENCES = (
    "The quick brown fox jumps over the lazy dog.",
    "A naïve reader reads the whole of the other one",
)


def train_sentencepiece(folder, **options):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES * 5),
            model_writer=file,
            model_type="bpe",
            vocab_size=330,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.fixture
def pickled(llama, tmp_path):
    llama[0].config.save_pretrained(tmp_path)
    return tmp_path / "pytorch_model.bin"


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights(llama, pickled, zipped):
    torch.save(llama[0].state_dict(), pickled, _use_new_zipfile_serialization=zipped)
    source = read(pickled.parent)
    assert_same_logits(source, llama[0])
    assert source.module.lm_head.weight is source.module.model.embed_tokens.weight


def test_pickled_shards(llama, pickled, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MAPPED_BYTES", 100_000)
    tensors = llama[0].state_dict()
    files = {key: f"pytorch_model-{n % 2}.bin" for n, key in enumerate(tensors)}
    for name in set(files.values()):
        torch.save({key: x for key, x in tensors.items() if files[key] == name}, pickled.with_name(name))
    pickled.with_suffix(".bin.index.json").write_text(json.dumps({"weight_map": files}), "utf-16")
    assert_same_logits(read(pickled.parent), llama[0])
    pickled.with_name("pytorch_model-1.bin").unlink()
    with pytest.raises(SourceError, match=r"lacks pytorch_model-1.bin"):
        read(pickled.parent)


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_never_runs_code(pickled):
    torch.save({"weight": Intruder(pickled.with_name("ran"))}, pickled)
    with pytest.raises(SourceError, match="could run code"):
        read(pickled.parent)
    assert not pickled.with_name("ran").exists()


def test_files_that_are_not_the_weights(llama, pickled):
    with pytest.raises(SourceError, match=r"lacks model.safetensors or pytorch_model.bin"):
        read(pickled.parent)
    torch.save({"epoch": 3, "model": llama[0].state_dict()}, pickled)
    for content, pattern in [
        (pickled.read_bytes(), "not a state dict"),
        (pickled.read_bytes()[:-1000], "Download"),
        (b"", "not a whole PyTorch file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        pickled.write_bytes(content)
        with pytest.raises(SourceError, match=pattern):
            read(pickled.parent)


def test_a_config_that_transformers_amends(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    model = tiny_model("ministral", layer_types=kinds, sliding_window=3)
    edit_config(save(model, tmp_path), model_type="mistral")
    assert_same_logits(read(tmp_path), model)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_weights_that_the_config_names(tmp_path, shard_size):
    save(tiny_model(initializer_range=0.3), tmp_path)
    (tmp_path / "model.safetensors").rename(decoy := tmp_path / "decoy")
    save(model := tiny_model(), tmp_path, max_shard_size=shard_size)
    (stated,) = tmp_path.glob("model.safetensors*")
    stated.rename(tmp_path / f"own-{stated.name}")
    decoy.rename(tmp_path / "model.safetensors")
    edit_config(tmp_path, transformers_weights=f"own-{stated.name}")
    assert_same_logits(read(tmp_path), model)
    edit_config(tmp_path, transformers_weights="../model.safetensors")
    with pytest.raises(SourceError, match=r"transformers_weights .* must name a safetensors file"):
        read(tmp_path)
    edit_config(tmp_path, configuration_files=["config.4.0.0.json"])
    with pytest.raises(UnsupportedModelError, match="configuration_files"):
        read(tmp_path)


def test_a_tokenizer_that_is_only_sentencepiece(tmp_path):
    folder = tmp_path / "modèle à moi"
    tiny_model().config.save_pretrained(folder)
    original = train_sentencepiece(folder)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1), "utf-16", newline="\r\n")
    for _ in ("with its config", "without"):
        assert export_text(folder, tmp_path / "out", 330).end_token_ids == (2,)
        found = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
        for text in (*SENTENCES, "two  spaces\n你好"):
            assert found.encode(text, add_special_tokens=False).ids == original.encode(text)
        (folder / "tokenizer_config.json").unlink(missing_ok=True)


OWN_CODE = """
import pathlib
import transformers

pathlib.Path({mark!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig


class OwnTokenizer(transformers.LlamaTokenizer):
    pass
"""


@pytest.fixture
def with_code(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(llama[1], tmp_path / "modèle à moi")
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran")), "utf-8")
    edit_config(folder, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})
    return folder


def test_a_checkpoints_code_runs_only_with_leave(llama, with_code, tmp_path):
    assert type(read(with_code).module).__name__ == "LlamaForCausalLM"  # a known type needs none
    edit_config(with_code, model_type="own")
    train_sentencepiece(with_code)
    settings = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    (with_code / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UnsupportedModelError, match=r"own.OwnConfig.*only with --trust-remote-code"):
        read(with_code)
    with pytest.raises(UnsupportedModelError, match=r"OwnTokenizer.*only with --trust-remote-code"):
        export_text(with_code, tmp_path / "out", 330)
    assert not (tmp_path / "ran").exists()

    source = read(with_code, trust_remote_code=True)
    assert type(source.module).__name__ == "OwnModel" and (tmp_path / "ran").exists()
    assert_same_logits(source, llama[0])
    assert export_text(with_code, tmp_path / "out", 330, trust_remote_code=True).has_tokenizer

    record = source.location.source
    with pytest.raises(SourceError, match="--trust-remote-code"):
        source_logits(locate_again(record), [3, 4])
    assert source_logits(locate_again(record, trust_remote_code=True), [3, 4]).shape == (2, 259)
