"""Merged adapters beside PEFT's own unmerged forward pass."""

import contextlib
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.reading import assert_same_logits, edit_config, read, stored
from tests.checkpoints.test_quantized import DOWN, GPTQ, quantized_checkpoint
from tests.engine.test_text import sentencepiece_checkpoint
from tests.models import save, tiny_model
from tvm_stack.checkpoints.adapter_config import require_its_base
from tvm_stack.checkpoints.tokenizer import export_source_text
from tvm_stack.errors import SourceError, UnsupportedModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::PendingDeprecationWarning:peft")

TIED = {"tie_word_embeddings": True}
GPT2 = {"kind": "gpt2", "head_dim": None}


def adapt(model, folder, saving=None, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | options)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.1
    adapted.save_pretrained(folder, **saving or {})
    return adapted


CASES = {
    "plain": ({}, {}),
    "patterns": (
        {},
        {"rank_pattern": {"0.mlp.down_proj": 2}, "alpha_pattern": {"q_proj": 20, r"1\..*proj": 1}},
    ),
    "rslora": ({}, {"use_rslora": True, "target_modules": "all-linear"}),
    "some layers": ({}, {"layers_to_transform": [1]}),
    "named layers": ({}, {"layers_to_transform": 0, "layers_pattern": "layers"}),
    "regex": ({}, {"target_modules": r".*mlp\..*_proj", "exclude_modules": ["0.mlp.up_proj"]}),
    "dora": ({"mlp_bias": True}, {"use_dora": True}),
    "biases": ({"mlp_bias": True, "attention_bias": True}, {"bias": "all"}),
    "lora_bias": ({"mlp_bias": True}, {"lora_bias": True, "target_modules": ["up_proj"]}),
    "conv1d": (GPT2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d dora": (GPT2, {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "embeddings dora": ({}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "scaled embeddings": ({"kind": "gemma"}, {"target_modules": ["embed_tokens"]}),
    "tied head": (TIED, {"target_modules": ["lm_head"]}),
    "tied together": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved head": (TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "saved embeddings": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved together": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.mark.parametrize(("base", "options"), CASES.values(), ids=CASES)
def test_merged_adapter(tmp_path, base, options):
    model = tiny_model(**base)
    save(model, tmp_path / "base")
    adapted = adapt(model, tmp_path / "lora", **options)
    assert_same_logits(read(tmp_path / "base", lora=str(tmp_path / "lora")), adapted)


def test_a_pickled_adapter_that_adds_tokens_and_brings_its_tokenizer(tmp_path):
    model = tiny_model(**TIED)
    save(model, tmp_path / "base")
    model.resize_token_embeddings(300, mean_resizing=False)
    lora = sentencepiece_checkpoint(tmp_path / "lora")
    (lora / "config.json").unlink(missing_ok=True)
    adapted = adapt(model, lora, {"save_embedding_layers": True, "safe_serialization": False})
    source = read(tmp_path / "base", lora=str(lora))
    assert_same_logits(source, adapted)
    assert export_source_text(source.location, tmp_path / "out", 300).has_tokenizer


def test_an_adapter_of_one_expert_under_the_checkpoints_name(tmp_path):
    model, lora = tiny_model("mixtral", num_local_experts=3), tmp_path / "lora"
    save(model, tmp_path / "base")
    peft.LoraConfig(r=2, lora_alpha=4).save_pretrained(lora)
    down, up = torch.randn(2, 72), torch.randn(172, 2)
    name = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3.lora_{}.weight"
    save_file({name.format("A"): down, name.format("B"): up}, lora / "adapter_model.safetensors")
    name = "model.layers.1.mlp.experts.gate_up_proj"
    expected = model.get_parameter(name).detach()
    expected[2, 172:] += 2 * up @ down
    torch.testing.assert_close(read(tmp_path / "base", lora=str(lora)).tensors[name].read(), expected)


def test_an_adapter_on_a_quantized_base_is_requantized(tmp_path):
    adapted = adapt(quantized_checkpoint(tmp_path / "base", GPTQ), tmp_path / "lora")
    source = read(tmp_path / "base", lora=str(tmp_path / "lora"))
    assert_same_logits(source, adapted)
    found, kept = stored(source, [f"{DOWN}.weight", "model.layers.0.mlp.up_proj.weight"])
    assert [form for form, _ in found.values()] == ["q8", "q4"]
    assert "1 from GPTQ with an adapter to q8" in kept.notice


@pytest.mark.parametrize(
    ("base", "pattern"),
    [
        ({"intermediate_size": 100}, r"down_proj is \[72, 100\] there"),
        ({"num_hidden_layers": 1}, "it adapts model.layers.1"),
        ({"num_hidden_layers": 3}, "it targets model.layers.2"),
        (GPT2, "which that model lacks"),
    ],
)
def test_the_wrong_base(tmp_path, base, pattern):
    adapt(tiny_model(), tmp_path / "lora")
    with pytest.raises(SourceError, match=f"does not fit this base model.*{pattern}"):
        read(save(tiny_model(**base), tmp_path / "base"), lora=str(tmp_path / "lora"))


@pytest.mark.parametrize(
    ("changes", "error", "pattern"),
    [
        ({"peft_type": "IA3"}, UnsupportedModelError, "IA3 adapter"),
        ({"init_lora_weights": "pissa"}, UnsupportedModelError, "init_lora_weights=pissa"),
        ({"alora_invocation_tokens": [5]}, UnsupportedModelError, "alora_invocation_tokens"),
        ({"use_invented": True}, UnsupportedModelError, "use_invented"),
        ({"lora_alpha": "16"}, SourceError, "bad rank, alpha"),
        ({"r": 8}, SourceError, "factors of rank 8"),
        ({"use_dora": True}, SourceError, "lacks .*magnitude_vector"),
        ({"arrow_config": {}}, UnsupportedModelError, "arrow_config"),
        ({"target_modules": "("}, SourceError, "bad rank, alpha or pattern"),
        ({"target_modules": ["q_proj"]}, SourceError, "down_proj.* target_modules, .* leaves that out"),
        ({"exclude_modules": ".*q_proj"}, SourceError, "q_proj.* leaves that out"),
        ({"layers_to_transform": [0]}, SourceError, "layers.1.* leaves that out"),
    ],
)
def test_adapters_that_cannot_be_merged(llama, tmp_path, changes, error, pattern):
    adapt(tiny_model(), tmp_path)
    edit_config(tmp_path, "adapter_config.json", **changes)
    with pytest.raises(error, match=pattern):
        read(llama[1], lora=str(tmp_path))


def test_lengths_that_the_config_turns_off(llama, tmp_path):
    adapt(tiny_model(), tmp_path, use_dora=True)
    edit_config(tmp_path, "adapter_config.json", use_dora=False)
    with pytest.raises(SourceError, match=r"magnitude_vector.* use_dora in its"):
        read(llama[1], lora=str(tmp_path))


@pytest.mark.parametrize(
    ("trained", "given", "same"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit", "meta-llama/Llama-3.1-8B-Instruct", True),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", True),
        ("Qwen/Qwen3-4B", "someone/Qwen_Qwen3-4B-GGUF/Qwen3-4B-Q4_0.gguf", True),
        ("google/gemma-2-2b-it", "someone/gemma-2-2b-it-quantized.w4a16", True),
        ("/data/base", "Qwen/Qwen3-4B", True),  # a folder's name proves nothing
        ("Qwen/Qwen3-4B", "/models/mine", True),
        ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B-Base", False),
        ("mistralai/Mistral-7B-v0.1", "someone/Mistral-7B-v0.2-AWQ", False),
        ("Qwen/Qwen2.5-7B", "someone/Qwen2.5-7B-Instruct-GGUF/a.gguf", False),
        ("/hub/models--Qwen--Qwen3-4B/snapshots/a", "/hub/models--Qwen--Qwen3-4B-Base/snapshots/b", False),
    ],
)
def test_a_base_of_the_same_shapes(tmp_path, trained, given, same):
    (path := tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": trained}))
    with contextlib.nullcontext() if same else pytest.raises(SourceError, match="was trained on"):
        require_its_base(path, given)


def test_an_adapter_beside_the_weights(tmp_path):
    model = tiny_model()
    save(model, tmp_path)
    adapt(model, tmp_path)
    with pytest.warns(UserWarning, match="holds a PEFT adapter"):
        source = read(tmp_path)
    assert_same_logits(source, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    adapt(tiny_model(), tmp_path / "other")
    with pytest.raises(UnsupportedModelError, match="only one can be merged"):
        read(tmp_path, lora=str(tmp_path / "other"))
    (tmp_path / "adapter_model.safetensors").unlink()
    assert_same_logits(read(tmp_path), tiny_model())


def test_folders_in_the_wrong_places(llama, tmp_path):
    adapt(tiny_model(), tmp_path)
    with pytest.raises(SourceError, match=r"is a PEFT adapter. Build .* with `--lora"):
        read(tmp_path)
    with pytest.raises(SourceError, match=r"has no adapter_config.json"):
        read(llama[1], lora=str(llama[1]))
    path = tmp_path / "adapter_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if "lora_A" in key}, path)
    with pytest.raises(SourceError, match=r"lacks .*lora_B.weight"):
        read(llama[1], lora=str(tmp_path))
