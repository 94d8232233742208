"""GGUF files beside the Transformers models that they were written from."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import pre_tokenizers

from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.reading import assert_same_logits, read, stored
from tests.checkpoints.test_files import SENTENCES, train_sentencepiece
from tests.models import tiny_model
from tvm_stack.checkpoints.hub import locate
from tvm_stack.checkpoints.tokenizer import export_source_text
from tvm_stack.errors import SourceError, UnsupportedModelError

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4}
WINDOW = {"sliding_window": 4, "query_pre_attn_scalar": 16}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


CASES = {
    "llama": ("llama", {"attention_bias": True, "head_dim": 8, **rope("linear", factor=2.0)}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "qwen2": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=175)),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3moe": (
        "qwen3_moe",
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "phi3": ("phi3", {"sliding_window": 4}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", WINDOW | {"num_hidden_layers": 6}),
}


@pytest.mark.parametrize(("kind", "options"), CASES.values(), ids=CASES)
def test_architectures(tmp_path, kind, options):
    model = tiny_model(kind, **SIZES | options)
    assert_same_logits(read(write_gguf(model, tmp_path / "a.gguf")), model)


def test_llama_3_scaling_comes_as_a_tensor(tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = tiny_model(**SIZES | rope("llama3", original_max_position_embeddings=32, **scaling))
    divisors = 500.0 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq
    path = write_gguf(model, tmp_path / "a.gguf", tensors={"rope_freqs.weight": (divisors, "F32")})
    assert_same_logits(read(path), model)


def test_each_tensor_keeps_its_format(tmp_path):
    kinds = {"attn_q": "Q4_0", "attn_k": "Q8_0", "attn_v": "Q5_0", "ffn_up": "Q4_1", "output": "BF16"}
    kinds["token_embd"] = "F16"
    model = tiny_model(**SIZES, num_hidden_layers=1).requires_grad_(False)
    source = read(write_gguf(model, tmp_path / "a.gguf", lambda name: kinds.get(name.split(".")[-2], "Q4_0")))
    assert_same_logits(source, model)
    found, kept = stored(source, [name for name, x in model.named_parameters() if x.dim() == 2])
    assert [form for form, _ in found.values()] == ["f16", "q4", "q8", "q5", "q4", "q4", "q4_1", "q4", "bf16"]
    assert kept.quant == "q4" and not kept.requantized
    for name, (_, values) in found.items():
        assert np.array_equal(values, model.get_parameter(name))


def test_a_file_in_parts(tmp_path):
    model = tiny_model(**SIZES)
    write_gguf(model, tmp_path / "à b.gguf", split_max_tensors=12)
    first, second = sorted(tmp_path.glob("*.gguf"))
    source = read(first)
    assert source.location.name == "à b"
    assert_same_logits(source, model)
    second.unlink()
    with pytest.raises(SourceError, match=f"{second.name} must be beside it"):
        read(first)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"metadata": {"llama.logit_scale": 0.5}}, "llama.logit_scale = 0.5"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "rope.dimension_count = 8"),
        ({"metadata": {"general.architecture": "rwkv7"}}, "architecture 'rwkv7'.*llama, qwen2"),
        ({"metadata": {"general.type": "adapter"}}, "type 'adapter'"),
        ({"tensors": {"blk.0.attn_sinks.weight": (np.float32([1]), "F32")}}, "tensor blk.0.attn_sinks"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, options, pattern):
    with pytest.raises(UnsupportedModelError, match=pattern):
        read(write_gguf(tiny_model(**SIZES), tmp_path / "a.gguf", **options))


def test_damaged_files(tmp_path):
    path = write_gguf(tiny_model(**SIZES), tmp_path / "a.gguf")
    whole = path.read_bytes()
    for content, pattern in [
        (whole[:-100], "not a whole GGUF"),
        (whole[:100], "not a whole GGUF"),
        (b"<html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SourceError, match=pattern):
            read(path)
    with pytest.raises(SourceError, match=r"one GGUF file, as .*/a\.gguf"):
        read(tmp_path)
    with pytest.raises(SourceError, match="There is no file"):
        read(tmp_path / "b.gguf")


def exported(tmp_path, **fields):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    metadata |= {"tokenizer.chat_template": "{{ messages[0].content }}", "general.sampling.temp": 0.6}
    path = write_gguf(tiny_model(**SIZES), tmp_path / "a.gguf", metadata=metadata)
    info = export_source_text(locate(str(path)), tmp_path / "out", 1000)
    return info, tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))


def test_a_byte_level_tokenizer(tmp_path):
    original = tokenizers.Tokenizer(tokenizers.models.BPE())
    original.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["</s>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    original.train_from_iterator([*SENTENCES, "12345 " * 50], trainer)
    original.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), original.pre_tokenizer])
    state = json.loads(original.to_str())["model"]
    fields = {
        "model": "gpt2",
        "tokens": sorted(state["vocab"], key=state["vocab"].get),
        "merges": [" ".join(pair) for pair in state["merges"]],
        "token_type": [3, 3] + [1] * (len(state["vocab"]) - 2),
        "eos_token_id": 0,
    }
    info, found = exported(tmp_path, pre="smollm", **fields)
    assert info.end_token_ids == (0, 1) and info.has_chat_template
    assert info.generation_defaults == {"temperature": 0.6}
    assert found.get_vocab() == original.get_vocab()
    for text in (*SENTENCES, " 12345<|im_end|>\n你好"):
        assert found.encode(text).ids == original.encode(text).ids
        assert found.decode(found.encode(text).ids, skip_special_tokens=False) == text
    with pytest.raises(UnsupportedModelError, match="'invented'"):
        exported(tmp_path, pre="invented", **fields)


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_tokenizer(tmp_path, prefix):
    original = train_sentencepiece(tmp_path, add_dummy_prefix=prefix)
    ids, kinds = range(len(original)), gguf.TokenType
    _, found = exported(
        tmp_path,
        model="llama",
        tokens=[original.id_to_piece(n) for n in ids],
        scores=[original.get_score(n) for n in ids],
        token_type=[int(kinds.CONTROL if n < 3 else kinds.BYTE if n < 259 else kinds.NORMAL) for n in ids],
        bos_token_id=1,
        eos_token_id=2,
        add_space_prefix=prefix,
    )
    for text in (*SENTENCES, "  two spaces\n你好"):
        assert found.encode(text).ids == original.encode(text, add_bos=True)
        assert found.decode(found.encode(text).ids) == text
