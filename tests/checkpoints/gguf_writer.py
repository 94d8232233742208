"""A tiny model as llama.cpp's converter writes it."""

import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.models import save

ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def write_gguf(model, path, kinds=lambda name: "F32", metadata=None, tensors=None, **options):
    """`kinds` gives each matrix's type by its name in the file. `model` gets the values that were stored."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **options)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = {key: getattr(config, name, None) for key, name in SETTINGS.items()}
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    for key, value in (
        {f"{architecture}.{key}": x for key, x in settings.items()} | (metadata or {})
    ).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    with torch.no_grad():
        matrices = {name: value.clone() for name, value in model.named_parameters()}
        for name, value in _renamed(model, path.parent / "plain", architecture).items():
            kind = gguf.GGMLQuantizationType[kinds(name) if value.dim() > 1 else "F32"]
            heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
            data = gguf.quantize(value.numpy(), kind)
            for own, original in matrices.items():
                if torch.equal(original, value):
                    model.get_parameter(own).copy_(torch.tensor(gguf.dequantize(data, kind)))
            if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
                data = data.reshape(count, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
            shift = architecture.startswith("gemma") and name.endswith("norm.weight")
            if name not in (tensors or {}):
                writer.add_tensor(name, data + 1 if shift else data, raw_dtype=kind)
    for name, (data, kind) in (tensors or {}).items():
        writer.add_tensor(name, np.asarray(data), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _renamed(model, folder, architecture):
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers), {}
    for key, value in sorted(load_file(save(model, folder) / "model.safetensors").items()):
        merged = re.sub(r"experts\.\d+", "experts", key)
        merged = re.sub(r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", merged)
        found.setdefault(names.get_name(merged, try_suffixes=(".weight", ".bias")), []).append(value.clone())
    return {name: torch.stack(values) if "_exps" in name else values[0] for name, values in found.items()}
