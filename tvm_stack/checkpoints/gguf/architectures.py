"""The architectures of llama.cpp that can be read: each one's config, tensor names and moves."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tvm_stack.checkpoints.gguf import configs, moves
from tvm_stack.checkpoints.gguf.settings import Fields, Settings

Names = dict[str, str]
Moves = dict[str, Callable[..., torch.Tensor]]


@dataclass(frozen=True)
class Architecture:
    """`names` maps the file's names, without `blk.N.`, to Transformers', without `model.layers.N.`.

    A key without `.weight` or `.bias` stands for both. `*` cuts a stack into its experts, and tensors with
    one target are joined in this order. A move applies, in order, to each target that ends with its pattern.
    """

    config: Callable[[Settings, Fields], Fields]
    names: Names = field(default_factory=dict)
    moves: Moves = field(default_factory=dict)


def _mlp(target: str, kind: str = "", parts: str = "gate_proj up_proj down_proj") -> Names:
    roles = (f"ffn_{role}{kind}" for role in ("gate", "up", "down"))
    return {role: f"{target}.{part}" for role, part in zip(roles, parts.split(), strict=True)}


def _experts(block: str, parts: str = "gate_proj up_proj down_proj") -> Names:
    """For a checkpoint that has each expert by itself."""
    fused = {"ffn_gate_up_exps.weight": f"{block}.experts.gate_up_proj"}
    return {"ffn_gate_inp": f"{block}.gate", **fused, **_mlp(f"{block}.experts.*", "_exps", parts)}


def _stacks(experts: str, suffix: str = "weight", ending: str = "") -> Names:
    """For a checkpoint that has all experts in two tensors."""
    targets = {"gate": "gate_up", "up": "gate_up", "gate_up": "gate_up", "down": "down"}
    return {f"ffn_{role}_exps.{suffix}": f"{experts}.{x}_proj{ending}" for role, x in targets.items()}


def _attention(target: str, output: str = "o_proj", norm: str = "norm") -> Names:
    names = {f"attn_{x}": f"{target}.{x}_proj" for x in "qkv"} | {"attn_output": f"{target}.{output}"}
    return names | {f"attn_{x}_norm": f"{target}.{x}_{norm}" for x in "qk" if norm}


def _recurrent(target: str, **own: str) -> Names:
    names = {"ssm_a": "A_log", "ssm_dt.bias": "dt_bias", "ssm_conv1d": "conv1d", "ssm_norm": "norm"}
    return {role: f"{target}.{name}" for role, name in (names | {"ssm_out": "out_proj"} | own).items()}


# The tensors that are outside the layers, and those of a layer of Llama.
COMMON_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **_attention("self_attn", norm=""),
    **_mlp("mlp"),
}
_HEAD_NORMS = _attention("self_attn")
_POST_NORM = {"post_attention_norm": "post_attention_layernorm"}
_SANDWICH = _POST_NORM | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_QWEN3_MOE = _HEAD_NORMS | _experts("mlp")
_SHARED_EXPERTS = _experts("mlp") | _mlp("mlp.shared_experts", "_shexp")
_SHARED_EXPERTS["exp_probs_b.bias"] = "mlp.gate.e_score_correction_bias"
_QWEN_HYBRID = _QWEN3_MOE | _POST_NORM | _mlp("mlp.shared_expert", "_shexp")
_QWEN_HYBRID["ffn_gate_inp_shexp"] = "mlp.shared_expert_gate"
_GRANITE_MOE = {
    "ffn_gate_inp": "block_sparse_moe.router",
    **_stacks("block_sparse_moe.experts"),
    **_mlp("shared_mlp", "_shexp", "input_linear input_linear output_linear"),
}

_ROPE_PAIRS: Moves = {r"\.[qk]_proj\.\w+": moves.pairs_to_halves}
_PLUS_ONE: Moves = {r"(?<!linear_attn\.)norm\.weight": moves.less_one}
_JOINED: Moves = {r"gate_up_proj|input_linear\.weight": moves.gate_then_up}
_STATE: Moves = {"A_log": moves.log_of_rates, r"conv1d\.weight": moves.depthwise}
_MAMBA: Moves = _STATE | {r"\.D|(mamba|mixer)\.norm\.weight": moves.flat}
_QWEN_MOVES: Moves = _STATE | _PLUS_ONE | {r"shared_expert_gate\.weight": moves.one_row}

_LLAMA = Architecture(configs.llama, _experts("block_sparse_moe", "w1 w3 w2"), _ROPE_PAIRS)
_QWEN3_VL = Architecture(configs.qwen3_vl, _QWEN3_MOE)
_QWEN3_NEXT = Architecture(
    configs.qwen3_next,
    _QWEN_HYBRID
    | _recurrent(
        "linear_attn",
        ssm_ba="in_proj_ba",
        **dict.fromkeys(("ssm_in", "attn_qkv", "attn_gate"), "in_proj_qkvz"),
    ),
    {r"in_proj_qkvz\.weight": moves.by_key_head, **_QWEN_MOVES},
)
_QWEN3_5 = Architecture(
    configs.qwen3_5,
    _QWEN_HYBRID
    | _recurrent(
        "linear_attn",
        attn_qkv="in_proj_qkv",
        attn_gate="in_proj_z",
        ssm_alpha="in_proj_a",
        ssm_beta="in_proj_b",
    ),
    {
        r"(in_proj_qkv|conv1d)\.weight": moves.grouped_after_keys,
        r"in_proj_[zab]\.weight|A_log|dt_bias": moves.grouped_rows,
        r"out_proj\.weight": moves.grouped_columns,
        **_QWEN_MOVES,
    },
)
_GEMMA4 = Architecture(
    configs.gemma4,
    {
        **_SANDWICH | _HEAD_NORMS | _stacks("experts"),
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    _JOINED,
)
_GPT_OSS = Architecture(
    configs.gpt_oss,
    {
        **_POST_NORM | _stacks("mlp.experts") | _stacks("mlp.experts", "bias", "_bias"),
        "ffn_gate_inp": "mlp.router",
        "attn_sinks.weight": "self_attn.sinks",
    },
    {"gate_up_proj(_bias)?": moves.gate_between_up, r"experts\.\w+_proj": moves.inputs_first},
)
_LLAMA4 = Architecture(
    configs.llama4,
    {
        **_mlp("feed_forward") | _mlp("feed_forward.shared_expert", "_shexp"),
        **_stacks("feed_forward.experts"),
        "ffn_gate_inp": "feed_forward.router",
    },
    _JOINED | {r"experts\.\w+_proj": moves.inputs_first},
)
_LFM2 = Architecture(
    configs.lfm2,
    {
        **_attention("self_attn", "out_proj", "layernorm"),
        **_mlp("feed_forward", "", "w1 w3 w2") | _experts("feed_forward", "w1 w3 w2"),
        **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
        "token_embd_norm": "model.embedding_norm",
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
    {r"conv\.conv\.weight": moves.depthwise},
)
_GRANITE = Architecture(configs.granite, _GRANITE_MOE, _JOINED | _ROPE_PAIRS)
_GRANITE_HYBRID = Architecture(
    configs.granite_hybrid,
    {
        **_GRANITE_MOE | _mlp("shared_mlp", "", "input_linear input_linear output_linear"),
        **_recurrent("mamba", ssm_in="in_proj", ssm_d="D"),
    },
    _JOINED | _ROPE_PAIRS | _MAMBA,
)
_NEMOTRON_H = Architecture(
    configs.nemotron_h,
    {
        **_attention("mixer", norm="") | _recurrent("mixer", ssm_in="in_proj", ssm_d="D"),
        **_mlp("mixer") | _experts("mixer") | _mlp("mixer.shared_experts", "_shexp"),
        "token_embd": "model.embeddings",
        "output_norm": "model.norm_f",
        "attn_norm": "norm",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    },
    _ROPE_PAIRS | _MAMBA,
)
_DEEPSEEK2 = Architecture(
    configs.deepseek2,
    {
        **_SHARED_EXPERTS,
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b")},
        **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in ("q_a", "kv_a")},
        **dict.fromkeys(("attn_k_b", "attn_v_b"), "self_attn.kv_b_proj"),
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    },
    {r"kv_b_proj\.weight": moves.keys_then_values},
)

ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": Architecture(configs.qwen2),
    "qwen3": Architecture(configs.qwen3, _HEAD_NORMS),
    "qwen3moe": Architecture(configs.qwen3_moe, _QWEN3_MOE),
    "qwen3vl": _QWEN3_VL,
    "qwen3vlmoe": _QWEN3_VL,
    "qwen3next": _QWEN3_NEXT,
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "phi3": Architecture(configs.phi3, {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "gemma": Architecture(configs.gemma, {}, _PLUS_ONE),
    "gemma2": Architecture(configs.gemma2, _SANDWICH, _PLUS_ONE),
    "gemma3": Architecture(configs.gemma3, _SANDWICH | _HEAD_NORMS, _PLUS_ONE),
    "gemma4": _GEMMA4,
    "gpt-oss": _GPT_OSS,
    "llama4": _LLAMA4,
    "mistral3": Architecture(configs.mistral3, _LLAMA.names, _ROPE_PAIRS),
    "smollm3": Architecture(configs.smollm3, {}, _ROPE_PAIRS),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitehybrid": _GRANITE_HYBRID,
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "deepseek2": _DEEPSEEK2,
    "glm4moe": Architecture(configs.glm4_moe, _SHARED_EXPERTS | _HEAD_NORMS | _POST_NORM),
}
