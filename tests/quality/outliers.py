"""Tiny models with outlier channels, as trained models have them. Most compute what the sound model does."""

import torch

from tests.models import tiny_model

CHANNELS = [5, 40]  # one in each whole group of 32
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def scale(factor, *parameters, axis=-1, channels=CHANNELS):
    for parameter in parameters:
        parameter.data.movedim(axis, 0)[channels] *= factor


def after_norm(factor=100):
    model = tiny_model()
    for layer in model.model.layers:
        scale(factor, layer.post_attention_layernorm.weight)
        scale(1 / factor, layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight)
    return model


def large_columns():
    return after_norm(1 / 100)


def after_layer_norm():
    """With a bias, and matrices that are stored transposed."""
    model = tiny_model("gpt2", head_dim=None, num_key_value_heads=None, intermediate_size=None, n_inner=172)
    for block in model.transformer.h:
        scale(100, block.ln_1.weight, block.ln_1.bias)
        scale(1 / 100, block.attn.c_attn.weight, axis=0)
    return model


def into_down():
    model = tiny_model()
    for layer in model.model.layers:
        scale(300, layer.mlp.up_proj.weight, axis=0, channels=[5, 40, 70, 100, 130])
        scale(1 / 300, layer.mlp.down_proj.weight, channels=[5, 40, 70, 100, 130])
    return model


def values():
    """And so the input of the output projection. Each of the 2 KV heads serves 3 heads of 12."""
    model = tiny_model()
    for layer in model.model.layers:
        scale(200, layer.self_attn.v_proj.weight, axis=0, channels=[5, 17])
        scale(1 / 200, layer.self_attn.o_proj.weight, channels=list(range(5, 72, 12)))
    return model


def keys():
    """In the first layer only, and in the channels that RoPE turns most slowly."""
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    model.model.layers[0].self_attn.k_proj.bias.data[[5, 11, 23]] = torch.tensor([150.0, 400, -300])
    return model


def into_head():
    model = tiny_model()
    scale(100, model.model.norm.weight)
    scale(1 / 100, model.lm_head.weight)
    return model


def into_tied_head():
    model = tiny_model(tie_word_embeddings=True)
    scale(100, model.model.norm.weight)
    scale(1 / 100, model.lm_head.weight)
    return model


def into_experts():
    model = tiny_model("mixtral", **EXPERTS)
    for layer in model.model.layers:
        experts = layer.mlp.experts
        scale(100, layer.post_attention_layernorm.weight)
        scale(1 / 100, layer.mlp.gate.weight, experts.gate_up_proj)
        scale(100, experts.gate_up_proj, axis=1, channels=[172 + channel for channel in CHANNELS])
        scale(1 / 100, experts.down_proj)
    return model


def past_f16():
    """Its values overflow f16 pages."""
    model = tiny_model()
    model.model.layers[0].self_attn.v_proj.weight.data *= 2**17
    model.model.layers[0].self_attn.o_proj.weight.data /= 2**17
    return model
