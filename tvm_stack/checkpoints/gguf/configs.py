"""Each architecture's own config fields. A function gets the file's settings and the common fields.

Where a file leaves something to llama.cpp's code, the value here is that of the published models.
"""

from tvm_stack.checkpoints.gguf.settings import Fields, Settings, refusal

_KV_HEADS, _MLP = "attention.head_count_kv", "feed_forward_length"
_EPSILON, _WINDOW = "attention.layer_norm_rms_epsilon", "attention.sliding_window"
_EXPERT_MLP, _SHARED_MLP = "expert_feed_forward_length", "expert_shared_feed_forward_length"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_SOFTMAX, _SIGMOID = 1, 2  # the values of expert_gating_func
_UNTURNED = 1e29  # a divisor above this stops a frequency of RoPE


def _plain(get: Settings, fields: Fields, model_type: str) -> Fields:
    """The sizes of a model whose layers are all alike."""
    for key in (_MLP, _KV_HEADS):
        if len(set(get.by_layer(key, 0))) > 1:
            raise get.refusal(key)
    return _mixed(get, fields, model_type)


def _mixed(get: Settings, fields: Fields, model_type: str) -> Fields:
    """The same, where some layers have no attention. A model that has only experts may state no MLP."""
    mlp = get.shared(_MLP, get.by_layer(_MLP, 0) if get.has("ffn_gate_inp.weight") else None)
    kv_heads = get.shared(_KV_HEADS, get.by_layer(_KV_HEADS, fields["num_attention_heads"]))
    return {
        "model_type": model_type,
        "num_key_value_heads": kv_heads or fields["num_attention_heads"],
        "rms_norm_eps": get(_EPSILON),
        **({"intermediate_size": mlp} if mlp else {}),
    }


def _experts(get: Settings, count: str = "num_local_experts") -> Fields:
    return get.fields(**{count: "expert_count"}, num_experts_per_tok="expert_used_count")


def _biases(get: Settings) -> Fields:
    return {"attention_bias": get.has("attn_q.bias"), "mlp_bias": get.has("ffn_up.bias")}


def _with_rope(fields: Fields, **parameters: object) -> Fields:
    return {"rope_parameters": fields["rope_parameters"] | parameters}


def _partial_rope(get: Settings, fields: Fields) -> Fields:
    share = get("rope.dimension_count", fields["head_dim"]) / fields["head_dim"]
    return _with_rope(fields, partial_rotary_factor=share)


def _attending(get: Settings, otherwise: str) -> list[str]:
    """Each layer's type, where one without attention has no KV heads."""
    return ["full_attention" if heads else otherwise for heads in get.by_layer(_KV_HEADS)]


def llama(get: Settings, fields: Fields) -> Fields:
    if get("expert_count", 0):
        return _plain(get, fields, "mixtral") | _experts(get)
    return _plain(get, fields, "llama") | _biases(get)


def smollm3(get: Settings, fields: Fields) -> Fields:
    return _plain(get, fields, "smollm3") | _biases(get) | {"no_rope_layer_interval": 4}


def mistral3(get: Settings, fields: Fields) -> Fields:
    fields = fields | _with_rope(fields)
    if (rope := fields["rope_parameters"])["rope_type"] == "yarn":
        rope |= {"mscale": 1.0, "mscale_all_dim": get(_LOG_MULTIPLIER, 0.0)}
        if beta := get("attention.temperature_scale", 0):
            return _plain(get, fields, "ministral3") | _with_rope(fields, llama_4_scaling_beta=beta)
    return llama(get, fields) | _with_rope(fields)


def llama4(get: Settings, fields: Fields) -> Fields:
    """A window of 0 stands for a model that has RoPE in every layer, and no chunks."""
    get.expect(_WINDOW, None, 0)
    own, step = _plain(get, fields, "llama4_text"), get("interleave_moe_layer_step")
    if get(_WINDOW, None) == 0:
        own |= {"attention_chunk_size": None, "no_rope_layers": [1] * get.layers}
    return own | {
        **_experts(get),
        "intermediate_size": get(_EXPERT_MLP),
        "intermediate_size_mlp": own["intermediate_size"],
        "moe_layers": list(range(step - 1, get.layers, step)) if step else [],
        "use_qk_norm": get("expert_count") != 128,  # which llama.cpp knows Maverick by
    }


def phi3(get: Settings, fields: Fields) -> Fields:
    context = fields["max_position_embeddings"]
    return _plain(get, fields, "phi3") | {
        **_partial_rope(get, fields),
        "sliding_window": get(_WINDOW, 0) or None,
        "original_max_position_embeddings": fields["rope_parameters"].get(
            "original_max_position_embeddings", context
        ),
    }


def gpt_oss(get: Settings, fields: Fields) -> Fields:
    yarn = fields["rope_parameters"]["rope_type"] == "yarn"
    return _plain(get, fields, "gpt_oss") | {
        **_experts(get),
        **get.fields(intermediate_size=_EXPERT_MLP, sliding_window=_WINDOW),
        **(_with_rope(fields, truncate=False) if yarn else {}),
    }


def qwen2(get: Settings, fields: Fields) -> Fields:
    return _plain(get, fields, "qwen2")


def qwen3(get: Settings, fields: Fields) -> Fields:
    return _plain(get, fields, "qwen3") | {"attention_bias": get.has("attn_q.bias")}


def qwen3_moe(get: Settings, fields: Fields) -> Fields:
    get.ignore(_SHARED_MLP)  # written, although there is no shared expert
    return qwen3(get, fields) | _qwen_experts(get) | {"model_type": "qwen3_moe"}


def _qwen_experts(get: Settings) -> Fields:
    return _experts(get, "num_experts") | {"moe_intermediate_size": get(_EXPERT_MLP), "norm_topk_prob": True}


def qwen3_vl(get: Settings, fields: Fields) -> Fields:
    """The two settings say where images come in. A text has one position on all of RoPE's axes."""
    get.ignore("n_deepstack_layers", "rope.dimension_sections")
    return (qwen3_moe if get("expert_count", 0) else qwen3)(get, fields)


def qwen3_next(get: Settings, fields: Fields) -> Fields:
    interval, value_heads = get("full_attention_interval", 4), get("ssm.time_step_rank")
    recurrent = get.by_layer("attention.recurrent_layers", [(n + 1) % interval for n in range(get.layers)])
    own = _plain(get, fields, "qwen3_next") | _partial_rope(get, fields)
    if get("expert_count", 0):
        own |= _qwen_experts(get) | {"shared_expert_intermediate_size": get(_SHARED_MLP)}
    return own | {
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in recurrent],
        "linear_conv_kernel_dim": get("ssm.conv_kernel"),
        "linear_key_head_dim": get("ssm.state_size"),
        "linear_num_key_heads": get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": get("ssm.inner_size") // value_heads,
    }


def qwen3_5(get: Settings, fields: Fields) -> Fields:
    own = qwen3_next(get, fields)
    own |= _with_rope(own, mrope_section=get("rope.dimension_sections")[:3], mrope_interleaved=True)
    return own | {"model_type": "qwen3_5_moe_text" if "num_experts" in own else "qwen3_5_text"}


def gemma(get: Settings, fields: Fields) -> Fields:
    return _plain(get, fields, "gemma")


def _query_scalar(fields: Fields, layers_at_27b: int) -> int:
    """No file states it. llama.cpp knows the one size that differs by its depth."""
    if fields["num_hidden_layers"] == layers_at_27b:
        return int(fields["hidden_size"] // fields["num_attention_heads"])
    return int(fields["head_dim"])


def gemma2(get: Settings, fields: Fields) -> Fields:
    return _plain(get, fields, "gemma2") | {
        "sliding_window": get(_WINDOW, 4096),
        "attn_logit_softcapping": get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": get("final_logit_softcapping", 30.0),
        "query_pre_attn_scalar": _query_scalar(fields, 46),
    }


def _windowed(get: Settings, sliding: list[bool], full_rope: Fields) -> Fields:
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 1e4)}
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": local},
        "final_logit_softcapping": get("final_logit_softcapping", 0) or None,
    }


def gemma3(get: Settings, fields: Fields) -> Fields:
    window = get(_WINDOW, 0)
    return _plain(get, fields, "gemma3_text") | {
        **_windowed(get, [window and n % 6 < 5 for n in range(get.layers)], fields["rope_parameters"]),
        "sliding_window": window or fields["max_position_embeddings"],
        "query_pre_attn_scalar": _query_scalar(fields, 62),
    }


def gemma4(get: Settings, fields: Fields) -> Fields:
    sliding, local_dim = get.by_layer(f"{_WINDOW}_pattern"), get("attention.key_length_swa")
    if sliding[-1]:  # Transformers would change it
        raise get.refusal(f"{_WINDOW}_pattern")
    for key in ("attention.value_length", "rope.dimension_count"):
        get.expect(key, fields["head_dim"])
        get.expect(f"{key}_swa", local_dim)
    heads, mlps, sharing = get.by_layer(_KV_HEADS), get.by_layer(_MLP), get("attention.shared_kv_layers", 0)
    local, full = ([n for n, s in zip(heads, sliding, strict=True) if s == kind] for kind in (True, False))
    doubled = mlps != mlps[:1] * get.layers  # in the layers that share keys and values
    own = _windowed(get, sliding, _proportional_rope(get, fields["rope_parameters"]))
    if get("expert_count", 0):
        own |= get.fields(num_experts="expert_count", top_k_experts="expert_used_count")
    return own | {
        "model_type": "gemma4_text",
        **get.fields(rms_norm_eps=_EPSILON, sliding_window=_WINDOW),
        "head_dim": local_dim,
        "global_head_dim": fields["head_dim"],
        "num_key_value_heads": get.shared(_KV_HEADS, local or full),
        "num_global_key_value_heads": get.shared(_KV_HEADS, full),
        "attention_k_eq_v": f"blk.{sliding.index(False)}.attn_v.weight" not in get.file.tensors,
        "num_kv_shared_layers": sharing,
        "intermediate_size": mlps[0],
        "use_double_wide_mlp": doubled,
        "hidden_size_per_layer_input": get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": fields["vocab_size"],
        "enable_moe_block": "num_experts" in own,
        "moe_intermediate_size": get(_EXPERT_MLP, None),
    }


def _proportional_rope(get: Settings, rope: Fields) -> Fields:
    """The file has it as a divisor for each frequency: 1 for those that turn, and then a huge one."""
    if not (divisors := rope.get("short_factor")):
        return rope
    turning = divisors.count(1)
    if min(divisors[turning:], default=_UNTURNED) < _UNTURNED or rope["attention_factor"] != 1:
        raise refusal(get.file, "these RoPE factors")
    share = turning / len(divisors)
    return {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": share}


def lfm2(get: Settings, fields: Fields) -> Fields:
    own = _mixed(get, fields, "lfm2") | get.fields(norm_eps=_EPSILON, conv_L_cache="shortconv.l_cache")
    own |= {"layer_types": _attending(get, "conv"), "block_auto_adjust_ff_dim": False}
    if not get("expert_count", 0):
        return own
    get.expect("expert_gating_func", _SIGMOID)
    return own | {
        **_qwen_experts(get),
        "model_type": "lfm2_moe",
        "num_dense_layers": get("leading_dense_block_count", 0),
        "use_expert_bias": get.has("exp_probs_b.bias"),
    }


def granite(get: Settings, fields: Fields) -> Fields:
    """For files without Mamba layers. Granite 4's state the sizes of those all the same."""
    get.ignore(
        *(f"ssm.{key}" for key in "conv_kernel state_size group_count inner_size time_step_rank".split())
    )
    get.expect("rope.scaling.finetuned", True)
    own = _granite(get, fields)
    kind = "granitemoeshared" if get.has("ffn_up_shexp.weight") else "granitemoe"
    return own | _plain(get, fields, kind if own["num_local_experts"] else "granite")


def _granite(get: Settings, fields: Fields) -> Fields:
    return _biases(get) | {
        "attention_multiplier": get("attention.scale", 0) or fields["head_dim"] ** -0.5,
        "embedding_multiplier": get("embedding_scale", 0) or 1.0,
        "residual_multiplier": get("residual_scale", 0) or 1.0,
        "logits_scaling": get("logit_scale", 0) or 1.0,
        "num_local_experts": get("expert_count", 0),
        "num_experts_per_tok": get("expert_used_count", 0),
        "shared_intermediate_size": get(_SHARED_MLP, 0) or get.shared(_MLP),
    }


def granite_hybrid(get: Settings, fields: Fields) -> Fields:
    inner, heads = get("ssm.inner_size"), get("ssm.time_step_rank")
    return _mixed(get, fields, "granitemoehybrid") | {
        **_granite(get, fields),
        **get.fields(mamba_d_conv="ssm.conv_kernel", mamba_d_state="ssm.state_size"),
        "layer_types": _attending(get, "linear_attention"),
        "position_embedding_type": "rope" if get("rope.scaling.finetuned", True) else "nope",
        "mamba_n_groups": get("ssm.group_count"),
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_expand": inner // fields["hidden_size"],
        "mamba_conv_bias": get.has("ssm_conv1d.bias"),
    }


def nemotron_h(get: Settings, fields: Fields) -> Fields:
    """A layer is attention, an MLP or Mamba, and none has RoPE."""
    get.ignore("rope.dimension_count")
    experts, heads, mlps = get("expert_count", 0), get("ssm.time_step_rank"), get.by_layer(_MLP)
    epsilon = get(_EPSILON, get("attention.layer_norm_epsilon", None)) or get(_EPSILON)
    kinds = _attending(get, "linear_attention")
    own = {
        "model_type": "nemotron_h",
        "layers_block_type": [
            ("moe" if experts else "mlp") if n else x for n, x in zip(mlps, kinds, strict=True)
        ],
        "num_key_value_heads": get.shared(_KV_HEADS),
        "intermediate_size": get.shared(_MLP),
        "layer_norm_epsilon": epsilon,
        "mamba_num_heads": heads,
        "mamba_head_dim": get("ssm.inner_size") // heads,
        "use_conv_bias": get.has("ssm_conv1d.bias"),
        **get.fields(
            conv_kernel="ssm.conv_kernel", ssm_state_size="ssm.state_size", n_groups="ssm.group_count"
        ),
        **_biases(get),
    }
    if experts:
        own |= _routed(get) | {"moe_shared_expert_intermediate_size": get(_SHARED_MLP)}
        own["moe_latent_size"] = get("moe_latent_size", None)
    return own


def _routed(get: Settings) -> Fields:
    """Experts as DeepSeek has them: in groups, and with shared ones beside them."""
    return _experts(get, "n_routed_experts") | {
        "moe_intermediate_size": get.shared(_EXPERT_MLP),
        "n_shared_experts": get("expert_shared_count"),
        "n_group": get("expert_group_count", 1) or 1,
        "topk_group": get("expert_group_used_count", 1) or 1,
        "routed_scaling_factor": get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": get("expert_weights_norm", False),
    }


def glm4_moe(get: Settings, fields: Fields) -> Fields:
    get.expect("expert_gating_func", _SIGMOID)
    return _plain(get, fields, "glm4_moe") | {
        **_routed(get),
        **_partial_rope(get, fields),
        "first_k_dense_replace": get("leading_dense_block_count", 0),
        "attention_bias": get.has("attn_q.bias"),
        "use_qk_norm": get.has("attn_q_norm.weight"),
    }


def deepseek2(get: Settings, fields: Fields) -> Fields:
    """The third version's router has a sigmoid and a bias. Some files show it by the bias alone."""
    third = get("expert_gating_func", _SIGMOID if get.has("exp_probs_b.bias") else _SOFTMAX) == _SIGMOID
    own = _plain(get, fields, "deepseek_v3" if third else "deepseek_v2") | _routed(get)
    if not third:
        get.expect("expert_gating_func", _SOFTMAX)
        get.expect("expert_weights_norm", False)
        own["topk_method"] = "group_limited_greedy" if own["n_group"] > 1 else "greedy"
    if mscale := round(10 * get(_LOG_MULTIPLIER, 0), 6):
        yarn = fields["rope_parameters"]["rope_type"] == "yarn"
        own |= _with_rope(fields, mscale=mscale, mscale_all_dim=mscale) if yarn else {}
    turned = get("rope.dimension_count")
    # Newer files give the latent's sizes as a head's, and the head's own under these keys.
    return own | {
        "qk_nope_head_dim": get("attention.key_length_mla", fields["head_dim"]) - turned,
        "v_head_dim": get("attention.value_length_mla", get("attention.value_length")),
        "qk_rope_head_dim": turned,
        "head_dim": turned,
        "num_key_value_heads": fields["num_attention_heads"],
        "q_lora_rank": get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": get("attention.kv_lora_rank"),
        "first_k_dense_replace": get("leading_dense_block_count", 0),
    }
