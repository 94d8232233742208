"""Tiny random models that take pictures or sound, each with its processor, and one shared build."""

import transformers

import tvm_stack
from benchmarks.tiny_models import tiny_model
from tests.models import BEST_VARIANT, SIZES
from tests.pictures.test_recipes import AYA, GLM
from tests.processors import VOCAB_SIZE, template_of, write_processor
from tests.shared import made_once
from tests.sounds import audio_processor
from tvm_stack.frontend.decoder.classes import AUTO_CLASSES

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TILE = _TOWER | {"image_size": 32, "patch_size": 8}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": SIZES["hidden_size"]}
_QWEN3 = _QWEN | {"num_position_embeddings": 36}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7}
# Each type's processor, and its config. The text's fields go beside the usual sizes.
WRAPPERS = {
    "idefics3": ("idefics3", {"vision_config": _TILE, "scale_factor": 2, "text": {"model_type": "llama"}}),
    "smolvlm": ("smolvlm", {"vision_config": _TILE, "scale_factor": 2, "text": {"model_type": "llama"}}),
    "llava": ("llava", {"vision_config": _TILE | {"model_type": "clip_vision_model"}}),
    "internvl": ("internvl", {"vision_config": _TILE, "image_seq_length": 4}),
    "gemma3": ("gemma3", {"vision_config": _TILE, "mm_tokens_per_image": 4, "text": _SLIDING}),
    "gemma4": (
        "gemma4",
        {
            "vision_config": _TOWER
            | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2}
            | {"position_embedding_size": 144},
            "text": _SLIDING
            | {"use_bidirectional_attention": "vision", "global_head_dim": 12}
            | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE},
        },
    ),
    "mistral3": (
        "pixtral",
        {
            "vision_config": _TOWER
            | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 16}
        },
    ),
    "qwen2_vl": (
        "qwen2_vl",
        {"vision_config": _QWEN | {"embed_dim": 32, "hidden_size": SIZES["hidden_size"]}, "text": _AXES},
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        {"vision_config": _QWEN | {"window_size": 24, "fullatt_block_indexes": [1]}, "text": _AXES},
    ),
    "qwen3_vl": ("qwen3_vl", {"vision_config": _QWEN3 | {"deepstack_visual_indexes": [0, 1]}, "text": _AXES}),
    "qwen3_5": (
        "qwen3_vl",
        {
            "vision_config": _QWEN3,
            "text": {"rope_parameters": _AXES["rope_parameters"] | {"partial_rotary_factor": 1.0}}
            | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
            | {"linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 20},
        },
    ),
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
WRAPPERS |= {
    "vipllava": ("llava", WRAPPERS["llava"][1] | {"vision_feature_layers": [-2, -1]}),
    "qwen3_vl_moe": ("qwen3_vl", WRAPPERS["qwen3_vl"][1] | {"text": _AXES | _EXPERTS}),
    "aya_vision": (
        AYA,
        {"vision_config": _TOWER | {"image_size": 16, "patch_size": 4}, "alignment_intermediate_size": 48},
    ),
    "glm4v": (
        GLM,
        {
            "vision_config": _QWEN | {"image_size": 24},
            "text": _AXES | {"rope_parameters": _AXES["rope_parameters"] | {"partial_rotary_factor": 1.0}},
        },
    ),
}
_WHISPER = {"num_mel_bins": 16, "max_source_positions": 100}
LISTENERS = {
    "qwen2_audio": _WHISPER
    | {"d_model": 32, "encoder_ffn_dim": 48, "encoder_layers": 2, "encoder_attention_heads": 2},
    "audioflamingo3": _WHISPER | _TOWER,
    "glmasr": _TOWER | {"num_mel_bins": 16, "intermediate_size": 128, "num_key_value_heads": 2},
    "gemma4": _TOWER
    | {"num_hidden_layers": 1, "output_proj_dims": 24, "subsampling_conv_channels": [128, 4]},
}


def write_wrapper(kind, folder, **changes):
    """Saves a checkpoint, and returns the model and its processor. `changes` are for the top config."""
    family, fields = WRAPPERS[kind]
    processor = write_processor(family, folder)
    model = wrapper_model(kind, fields | {"image_token_id": processor.image_token_ids[0]} | changes)
    model.save_pretrained(folder)
    return model, processor


def write_listener(kind, folder):
    """As `write_wrapper`, for a type in LISTENERS. Gemma 4 also takes pictures."""
    if kind == "gemma4":
        processor, fields = write_processor(kind, folder), WRAPPERS[kind][1]
        fields = fields | {"image_token_id": processor.image_token_ids[0]}
    else:
        processor, fields = audio_processor(kind), {}
        processor.save_pretrained(folder)
    part = "{% elif part.type == 'audio' %}" + processor.audio_token + "{% else %}{{ part.text }}"
    template = template_of(getattr(processor, "image_token", "")).replace("{% else %}{{ part.text }}", part)
    (folder / "chat_template.jinja").write_text(template)
    model = wrapper_model(
        kind, fields | {"audio_config": LISTENERS[kind], "audio_token_id": processor.audio_token_id}
    )
    model.save_pretrained(folder)
    return model, processor


def wrapper_model(kind, fields):
    fields, ids = dict(fields), {"bos_token_id": 257, "eos_token_id": 258, "pad_token_id": 260}
    text = SIZES | {"vocab_size": VOCAB_SIZE} | ids | fields.pop("text", {})
    config = transformers.AutoConfig.for_model(kind, text_config=text, **fields)
    config.architectures = [AUTO_CLASSES["AutoModelForMultimodalLM"].get(kind, "")]
    return tiny_model(config)


def built_wrapper(kind="idefics3"):
    """A checkpoint's folder, and its artifact at f32 for this CPU. Each kind costs a build, so share one."""

    def build(folder):
        write_wrapper(kind, folder / "checkpoint")
        tvm_stack.build(folder / "checkpoint", BEST_VARIANT, "f32", output=folder / "artifact")

    folder = made_once(f"wrapper-{kind}", build)
    return folder / "checkpoint", folder / "artifact"
