"""Tiny models of the current families, whose weights follow from their names."""

import copy
import zlib

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEADS = {"head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1}
ROUTED |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}


def rope(kind="default", **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


def yarn(**fields):
    return rope(
        "yarn", factor=8.0, original_max_position_embeddings=8, beta_fast=2.0, beta_slow=0.25, **fields
    )


DELTA = HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
DELTA_MOE = DELTA | EXPERTS | {"shared_expert_intermediate_size": 64}
AXES = rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
GEMMA4 = HEADS | {"global_head_dim": 32, "sliding_window": 4, "final_logit_softcapping": 3.0}
LFM2 = {"layer_types": ["conv", "full_attention"]}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7}
GRANITE |= {"logits_scaling": 2.0}
GRANITE4 = GRANITE | {"mamba_n_heads": 4, "mamba_d_state": 8, "shared_intermediate_size": 64}
GRANITE4 |= {"num_local_experts": 0, "num_experts_per_tok": 0}
GRANITE4_H = GRANITE4 | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
NEMOTRON = HEADS | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2}
NEMOTRON |= {"num_hidden_layers": 3}
LATENT = ROUTED | {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 32}

# Each file's model type and config fields.
CASES = {
    "mistral3": ("ministral3", HEADS | yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)),
    "mistral3-small": ("mistral", HEADS | {"sliding_window": None}),
    "qwen3vl": ("qwen3", HEADS),
    "qwen3vlmoe": ("qwen3_moe", HEADS | EXPERTS | {"norm_topk_prob": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "llama4": (
        "llama4_text",
        HEADS
        | LOCAL_EXPERTS
        | {"num_hidden_layers": 4, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
        | {"intermediate_size_mlp": 64}
        | rope(
            "llama3",
            factor=16.0,
            low_freq_factor=1.0,
            high_freq_factor=2.0,
            original_max_position_embeddings=32,
        ),
    ),
    "gpt-oss": ("gpt_oss", HEADS | LOCAL_EXPERTS | yarn(truncate=False) | {"sliding_window": 4}),
    "qwen3next": ("qwen3_next", DELTA_MOE),
    "qwen35": ("qwen3_5_text", DELTA | AXES | {"tie_word_embeddings": True}),
    "qwen35moe": ("qwen3_5_moe_text", DELTA_MOE | AXES),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "intermediate_size": 32}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 40},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 32}),
    "lfm2moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "granite": ("granite", GRANITE),
    "granite-4": (
        "granitemoehybrid",
        GRANITE4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "granitemoe": ("granitemoe", GRANITE | LOCAL_EXPERTS),
    "granitehybrid": ("granitemoehybrid", GRANITE4_H),
    "granitehybrid-moe": ("granitemoehybrid", GRANITE4_H | LOCAL_EXPERTS),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*"}),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON
        | ROUTED
        | {"hybrid_override_pattern": "ME*", "moe_shared_expert_intermediate_size": 64}
        | {"moe_latent_size": 16, "n_group": 1, "topk_group": 1},
    ),
    "deepseek2": (
        "deepseek_v2",
        LATENT
        | yarn(mscale=0.707, mscale_all_dim=0.707)
        | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    ),
    "deepseek2-v3": (
        "deepseek_v3",
        LATENT | yarn(mscale=1.0, mscale_all_dim=1.0) | {"scoring_func": "sigmoid"},
    ),
    "deepseek2-glm": ("glm4_moe_lite", LATENT | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0}),
    "glm4moe": ("glm4_moe", HEADS | ROUTED | {"attention_bias": True, "use_qk_norm": True}),
}


def original(name):
    """Its matrices have few values, which f16 holds exactly, and which compress well."""
    kind, fields = CASES[name]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | fields))
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    for key, value in model.state_dict().items():
        rng = np.random.default_rng(zlib.crc32(key.encode()))
        drawn = (
            rng.integers(-2, 3, value.shape) / 8 if value.dim() > 1 else rng.integers(4, 16, value.shape) / 16
        )
        value.copy_(torch.from_numpy(drawn))
    return model.requires_grad_(False)
