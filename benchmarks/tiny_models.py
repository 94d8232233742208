"""A tiny random model of any Transformers type, with every kind of layer that its default config has.

Fields are shrunk by name, since families share most names. No width is a multiple of 32.
"""

import copy
import dataclasses
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from tvm_stack.frontend.decoder.classes import AUTO_CLASSES, auto_class, optional_towers

VOCABULARY, CONTEXT, WINDOW = 131, 96, 7
_BUDGET = 48  # an indexer's keys. It limits the context, so it is just over the survey's texts.
_HIDDEN, _HEADS, _HEAD_DIM = 80, 4, 20
_LARGEST_IN_TOWER = 200_000  # elements

_LAYER_COUNTS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"),
    *("num_decoder_layers", "num_encoder_layers", "num_layers_per_stack"),
)
# Each value, with the fields that take it.
_SIZES: list[tuple[Any, str]] = [
    (VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (VOCABULARY, "shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab"),
    (CONTEXT, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length"),
    (_HIDDEN, "hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim hidden_size_global"),
    (_HIDDEN, "adapter_in_dim adapter_out_dim adapter_input_size"),
    (_HEADS, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (_HEADS, "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"),
    (_HEADS, "swa_num_attention_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads"),
    (_HEAD_DIM, "head_dim kv_channels dim_head d_head swa_head_dim attention_head_size"),
    (108, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner dff d_inner"),
    (108, "dim_ff intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"),
    (108, "prefix_dense_intermediate_size mlp_only_intermediate_size feed_forward_size"),
    (44, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size"),
    (44, "shared_intermediate_size shared_experts_intermediate_size moe_shared_expert_intermediate_size"),
    (28, "embedding_size input_embedding_size output_embedding_size shape_embed_dim pronunciation_embed_dim"),
    (28, "q_lora_rank kv_lora_rank hidden_size_per_layer_input laurel_rank hc_lowrank o_lora_rank"),
    (12, "qk_nope_head_dim v_head_dim"),
    (8, "qk_rope_head_dim rotary_dim"),
    # Recurrent layers
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (12, "linear_key_head_dim linear_head_dim"),
    (20, "linear_value_head_dim"),
    # The towers of a wrapper
    (2, "depth num_global_layers"),
    (_HIDDEN, "embed_dim out_hidden_size text_hidden_size audio_hidden_size"),
    # Experts
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_top_k moe_topk top_k_experts zero_expert_num n_group"),
    (1, "topk_group n_shared_experts num_shared_experts moe_num_shared_experts"),
    # Which layers are of which kind
    (1, "first_k_dense_replace num_dense_layers num_dense_blocks max_window_layers moe_layer_start_index"),
    (1, "n_input_layers n_recurrent_layers n_output_layers H_cycles attn_layer_offset"),
    (2, "sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers L_cycles"),
    (2, "no_rope_layer_interval attn_layer_period layer_group_size"),
    (-1, "moe_layer_end_index"),
    (0, "num_mtp_layers num_nextn_predict_layers"),  # layers that only a speculating decoder runs
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (WINDOW, "keep_window_size floor_scale"),
    (_BUDGET, "index_topk indexer_budget"),
    (2 * WINDOW, "local_attention"),
    (True, "use_sliding_window is_decoder enable_moe_block"),
]
_VALUES = {name: value for value, names in _SIZES for name in names.split()}
_TWO_KINDS = ["sliding_attention", "full_attention"]
_SHARED_KEYS = {"layer_types": _TWO_KINDS * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_GEMMA4 = _SHARED_KEYS | {"global_head_dim": 40}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": _HEAD_DIM,
    "indexer_budget": _BUDGET,
}
# For configs whose fields must agree in ways of their own, or whose defaults leave a kind of layer out.
_BY_TYPE: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 116},
    "apertus1p5_vision_tokenizer": {"codebook_size": 16},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1, "IMGIMGBZ": 100, "IMGIMGCZ": 101}},
    "cohere_compass_text": {
        "layer_types": _TWO_KINDS,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 4]}
            for kind in _TWO_KINDS
        },
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": [*_TWO_KINDS, "sliding_attention"],
        "initializer_range": 1.0,
    },
    "dots3_note_text": {
        "swa_num_attention_heads": 6,
        "swa_num_key_value_heads": 6,
        "swa_q_lora_rank": 28,
        "swa_kv_lora_rank": 36,
        "swa_head_dim": 24,
        "swa_qk_nope_head_dim": 16,
        "swa_v_head_dim": 12,
        "index_n_heads": 2,
    },
    "emu3": {"vocabulary_map": {}},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [44, 28],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 4]},
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 2 * _HIDDEN},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": _HIDDEN, "intermediate_size": _HIDDEN // 4}},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 108, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "kv_source_layers": None},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "state_size": 8},
    "mistral_large4_text": {"index_n_heads": 2},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "moshi": {"sliding_window": CONTEXT},  # only its cache has a window, so a shorter one limits the context
    "muse_spark_text": {"moe_hidden_size": 28},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": _HEAD_DIM, "ssm_state_size": 8, "n_groups": 2},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 4},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_text": {"sliding_window": None},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 4, "position_id_per_seconds": 13},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "qwen4_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": (40, 40), "axial_pos_shape": (8, 12)},
    "timm_wrapper": {"hidden_size": _HIDDEN, "model_args": {"embed_dim": _HIDDEN}},
    "unlimited_ocr_text": {"num_key_value_heads": _HEADS, "sliding_window": CONTEXT},  # as Moshi
    "wavtokenizer_encoder": {"codebook_size": 8, "codebook_dim": _HIDDEN},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "layers_block_type": None},
    "zaya": {"num_experts_per_tok": 1},
}
# Wrappers whose towers have fields that must agree, and so keep their sizes.
_WHOLE_TOWERS = {"molmo2", "molmo3", "nemo_speechlm", "nemotron_h_omni"}


def tiny_config(kind: str, **changes: Any) -> Any:
    """`changes` are for the top config. A type that has a wrapper is published as that, so it names it."""
    config = _shrunk(transformers.CONFIG_MAPPING[kind](), changes)
    if kind in AUTO_CLASSES["AutoModelForCausalLM"]:  # BART and its like are tried as decoders
        config.is_encoder_decoder = False
    if wrapper := AUTO_CLASSES["AutoModelForMultimodalLM"].get(kind):
        config.architectures = [wrapper]
    return config


def _shrunk(default: Any, changes: dict[str, Any]) -> Any:
    given = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    fields = {name: _VALUES[name] for name in given if name in _VALUES}
    if "kv_lora_rank" in fields:  # latent attention gives each head its own key
        fields["num_key_value_heads"] = _HEADS
        fields.pop("head_dim", None)
    for name, value in given.items():
        if name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            fields[name] = value if value < VOCABULARY else VOCABULARY - 1 - len(fields) % 8
        elif isinstance(value, transformers.PreTrainedConfig):
            whole = default.model_type in _WHOLE_TOWERS and name != "text_config"
            fields[name] = value if whole else _shrunk(value, {})
    fields |= _fewer_layers(given, getattr(default, "num_hidden_layers", 0))
    if given.get("rope_parameters"):
        fields["rope_parameters"] = _shorter_rope(copy.deepcopy(given["rope_parameters"]))
        if _has_axes(default):
            _set_axes(
                fields["rope_parameters"],
                fields.get("qk_rope_head_dim", _HEAD_DIM),
                given.get("partial_rotary_factor"),
            )
    if "original_max_position_embeddings" in given:
        fields["original_max_position_embeddings"] = CONTEXT
    return type(default)(**fields | copy.deepcopy(_BY_TYPE.get(default.model_type, {})) | changes)


def _fewer_layers(given: dict[str, Any], count: int) -> dict[str, Any]:
    """Keep the first layer of each kind, and the last layer. A list of one kind is left to the config."""
    lists = {
        name: value
        for name, value in given.items()
        if isinstance(value, list | tuple) and len(value) == count and list(value) != list(range(count))
    }
    kinds = [repr([value[layer] for value in lists.values()]) for layer in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    if len(kept) < 2:
        return {name: 2 for name in given if name in _LAYER_COUNTS}
    if kinds[kept[-1]] != kinds[-1]:
        kept.append(count - 1)
    fields: dict[str, Any] = {name: [value[layer] for layer in kept] for name, value in lists.items()}
    return fields | {name: len(kept) for name in given if name in _LAYER_COUNTS}


def _shorter_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    """So that a short text goes past the original context."""
    for value in parameters.values():
        if isinstance(value, dict):
            _shorter_rope(value)
    if "original_max_position_embeddings" in parameters:
        parameters |= {"original_max_position_embeddings": CONTEXT // 4, "factor": 4.0}
    if "partial_rotary_factor" in parameters and parameters["partial_rotary_factor"] < 1:
        parameters["partial_rotary_factor"] = 0.4  # an even number of each head's elements
    return parameters


def _has_axes(config: Any) -> bool:
    """Whether its RoPE has an axis each for time, height and width. Only the model's code may say so."""
    code = Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    return any("mrope_section" in file.read_text("utf-8") for file in code)


def _set_axes(parameters: dict[str, Any], rotated: int, partial: float | None) -> None:
    if "rope_type" in parameters and parameters["rope_type"] != "axial":
        pairs = int(rotated * parameters.get("partial_rotary_factor", partial or 1)) // 2
        parameters["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def untrained_model(config: Any) -> Any:
    """A wrapper's large parameters are meta tensors. They are a tower's, whose fields need no shrinking."""

    def leave_out(_module: Any, _name: str, value: Any) -> Any:
        large = config.get_text_config() is not config and value.numel() > _LARGEST_IN_TOWER
        return torch.nn.Parameter(value.to("meta")) if large and not value.is_meta else value

    with (
        optional_towers(config),
        torch.nn.modules.module.register_module_parameter_registration_hook(leave_out),
    ):
        return auto_class(config).from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )


def tiny_model(config: Any) -> Any:
    """Norm weights, biases and stored buffers are random too, so that dropping one shows."""
    torch.manual_seed(0)
    model = untrained_model(config).eval()
    stored = model.state_dict()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.dim() > 1:
                parameter.normal_(std=0.12)
            elif parameter.dim() <= 1:
                parameter += torch.randn_like(parameter) * 0.2
        for name, buffer in model.named_buffers():
            if name in stored and buffer.is_floating_point() and buffer.dim() <= 1:
                buffer += torch.randn_like(buffer) * 0.1
    for module in model.modules():  # a model takes its device from its first parameter
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                setattr(module, name, torch.nn.Parameter(torch.zeros(()).expand(parameter.shape)))
    return model


def save_tiny(model: Any, folder: Path) -> Path:
    """Without the tensors of a tower that were too large to make."""
    model.save_pretrained(
        folder, state_dict={key: x for key, x in model.state_dict().items() if not x.dim() or any(x.stride())}
    )
    return folder
