"""The Transformers checkpoint that a GGUF file was converted from.

The file names an architecture of llama.cpp and leaves much to it, so each needs an entry here. A setting or
a tensor that no entry accounts for is refused.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tvm_stack.checkpoints.checkpoint import Computed, LazyTensor, rearranged
from tvm_stack.checkpoints.gguf.file import GgufFile
from tvm_stack.errors import SourceError, UnsupportedModelError

Fields = dict[str, Any]

_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_SANDWICH_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTRAL_EXPERTS = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.*.w1",
    "ffn_down_exps": "block_sparse_moe.experts.*.w2",
    "ffn_up_exps": "block_sparse_moe.experts.*.w3",
}
_QWEN_EXPERTS = {"ffn_gate_inp": "mlp.gate"} | {
    f"ffn_{name}_exps": f"mlp.experts.*.{name}_proj" for name in ("gate", "up", "down")
}
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_REQUIRED = object()


class _Settings:
    """The architecture's metadata. Reading a setting takes it out, so that those left over show."""

    def __init__(self, file: GgufFile) -> None:
        self.file, prefix = file, f"{file.architecture}."
        self.left = {
            key.removeprefix(prefix): x for key, x in file.metadata.items() if key.startswith(prefix)
        }

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self.left and default is _REQUIRED:
            raise SourceError(f"{self.file.path} lacks {self.file.architecture}.{key}. Convert it again.")
        return self.left.pop(key, default)

    def has(self, tensor: str) -> bool:
        return f"blk.0.{tensor}" in self.file.tensors


def _llama(get: _Settings, fields: Fields) -> Fields:
    if experts := get("expert_count", 0):
        chosen = get("expert_used_count")
        return {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": chosen}
    return {
        "model_type": "llama",
        "attention_bias": get.has("attn_q.bias"),
        "mlp_bias": get.has("ffn_up.bias"),
    }


def _qwen2(get: _Settings, fields: Fields) -> Fields:
    return {"model_type": "qwen2"}


def _qwen3(get: _Settings, fields: Fields) -> Fields:
    return {"model_type": "qwen3", "attention_bias": get.has("attn_q.bias")}


def _qwen3_moe(get: _Settings, fields: Fields) -> Fields:
    get("expert_shared_feed_forward_length", 0)  # written, although there is no shared expert
    return _qwen3(get, fields) | {
        "model_type": "qwen3_moe",
        "num_experts": get("expert_count"),
        "num_experts_per_tok": get("expert_used_count"),
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _phi3(get: _Settings, fields: Fields) -> Fields:
    return {
        "model_type": "phi3",
        "sliding_window": get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": fields["rope_parameters"].get(
            "original_max_position_embeddings", fields["max_position_embeddings"]
        ),
    }


def _gemma(get: _Settings, fields: Fields) -> Fields:
    return {"model_type": "gemma"}


def _query_scalar(fields: Fields, layers_at_27b: int) -> int:
    """No file states it. llama.cpp knows the one size that differs by its depth."""
    if fields["num_hidden_layers"] == layers_at_27b:
        return fields["hidden_size"] // fields["num_attention_heads"]
    return fields["head_dim"]


def _gemma2(get: _Settings, fields: Fields) -> Fields:
    return {
        "model_type": "gemma2",
        "sliding_window": get("attention.sliding_window", 4096),
        "attn_logit_softcapping": get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": get("final_logit_softcapping", 30.0),
        "query_pre_attn_scalar": _query_scalar(fields, 46),
    }


def _gemma3(get: _Settings, fields: Fields) -> Fields:
    window, layers = get("attention.sliding_window", 0), range(fields["num_hidden_layers"])
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 1e4)}
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or fields["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and n % 6 < 5 else "full_attention" for n in layers],
        "rope_parameters": {"full_attention": fields["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": get("final_logit_softcapping", 0) or None,
        "query_pre_attn_scalar": _query_scalar(fields, 62),
    }


# Each architecture's own config fields, and its own names for a layer's tensors.
ARCHITECTURES: dict[str, tuple[Callable[[_Settings, Fields], Fields], dict[str, str]]] = {
    "llama": (_llama, _MIXTRAL_EXPERTS),
    "qwen2": (_qwen2, {}),
    "qwen3": (_qwen3, _HEAD_NORMS),
    "qwen3moe": (_qwen3_moe, _HEAD_NORMS | _QWEN_EXPERTS),
    "phi3": (_phi3, {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "gemma": (_gemma, {}),
    "gemma2": (_gemma2, _SANDWICH_NORMS),
    "gemma3": (_gemma3, _SANDWICH_NORMS | _HEAD_NORMS),
}


def gguf_config(file: GgufFile) -> Fields:
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise UnsupportedModelError(f"{file.path} is a GGUF file of the type {kind!r}. Give the model's own.")
    if file.architecture not in ARCHITECTURES:
        raise _refusal(file, f"the architecture {file.architecture!r} (it takes {', '.join(ARCHITECTURES)})")
    if "token_embd.weight" not in file.tensors:
        raise SourceError(f"{file.path} lacks the tensor token_embd.weight. Give a file that holds weights.")
    get = _Settings(file)
    width, heads, context = get("embedding_length"), get("attention.head_count"), get("context_length")
    if not all(isinstance(size, int) and size > 0 for size in (width, heads, context)):
        raise _refusal(file, f"{heads} heads, a width of {width} and a context of {context}")
    head_dim = get("attention.key_length", width // heads)
    fields = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": get("feed_forward_length"),
        "num_hidden_layers": get("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": context,
        "rope_parameters": _rope(get, head_dim, context),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **{
            f"{name}_token_id": file.metadata.get(f"tokenizer.ggml.{name}_token_id")
            for name in ("bos", "eos")
        },
        "pad_token_id": None,
    }
    fields |= ARCHITECTURES[file.architecture][0](get, fields)
    get("vocab_size", 0)
    neutral = {"attention.value_length": head_dim, "attention.causal": True, "expert_used_count": 0}
    for key, value in get.left.items():
        if value != neutral.get(key):
            raise _refusal(file, f"the setting {file.architecture}.{key} = {value}")
    return fields


def _rope(get: _Settings, head_dim: int, context: int) -> Fields:
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", 1e4)}
    if get.file.architecture == "phi3":  # the others' Transformers code turns the whole head
        rope["partial_rotary_factor"] = get("rope.dimension_count", head_dim) / head_dim
    elif get.left.get("rope.dimension_count") == head_dim:
        get("rope.dimension_count")
    kind, factor = get("rope.scaling.type", "linear"), get("rope.scaling.factor", get("rope.scale_linear", 0))
    original = get("rope.scaling.original_context_length", context)
    get("rope.scaling.finetuned", False)
    fixed, short, long = (get.file.tensors.get(name) for name in _ROPE_TENSORS)
    short, long, scaled = fixed or short, fixed or long, kind != "none" and factor not in (0, 1)
    if (
        short and long and not scaled
    ):  # a divisor for each frequency, which is how Llama 3's scaling comes too
        return rope | {
            "rope_type": "longrope",
            "short_factor": short.read().tolist(),
            "long_factor": long.read().tolist(),
            "factor": context / original,
            "attention_factor": get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    if short or long or kind not in ("none", "linear", "yarn"):
        raise _refusal(get.file, f"this {kind} RoPE scaling")
    if scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if scaled and kind == "yarn":
        rope["original_max_position_embeddings"] = original
        rope["beta_fast"] = get("rope.scaling.yarn_beta_fast", 32.0)
        rope["beta_slow"] = get("rope.scaling.yarn_beta_slow", 1.0)
    return rope


def gguf_tensors(file: GgufFile) -> dict[str, LazyTensor]:
    fields, layer_names = gguf_config(file), _LAYER_NAMES | ARCHITECTURES[file.architecture][1]
    tensors: dict[str, LazyTensor] = {}
    for key, stored in file.tensors.items():
        if key in _ROPE_TENSORS:
            continue
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", key)
        if not match or match[2] not in (layer_names if match[1] else _NAMES):
            raise _refusal(file, f"the tensor {key}")
        layer, role, suffix = match.groups()
        name = f"model.layers.{layer}.{layer_names[role]}.{suffix}" if layer else f"{_NAMES[role]}.{suffix}"
        if "*" in name:
            tensors |= {name.replace("*", str(n)): stored.member(n) for n in range(stored.shape[0])}
        elif file.architecture == "llama" and role in ("attn_q", "attn_k"):
            if stored.shape[0] % fields["head_dim"] or fields["head_dim"] % 2:
                raise _refusal(file, f"a {key} of {stored.shape[0]} rows with heads of {fields['head_dim']}")
            tensors[name] = rearranged(stored, partial(_pairs_to_halves, head_dim=fields["head_dim"]))
        elif file.architecture.startswith("gemma") and role.endswith("norm"):
            tensors[name] = _less_one(stored)
        else:
            tensors[name] = stored
    return tensors


def _pairs_to_halves(rows: torch.Tensor, head_dim: int) -> torch.Tensor:
    """llama.cpp turns neighbours within a head, and Transformers its two halves."""
    return rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _less_one(norm: LazyTensor) -> LazyTensor:
    """Gemma multiplies by 1 + weight, and the file has that sum."""
    return Computed(norm.file, norm.key, norm.shape, "F32", lambda rows: norm.read(rows).float() - 1)


def _refusal(file: GgufFile, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{file.path} has {what}, which the GGUF importer cannot reproduce. "
        "Build from the model's Hugging Face checkpoint."
    )
