"""Outlier channels, as trained models have them, planted in tiny ones. Most leave the logits as they were."""

import contextlib
from unittest import mock

import torch

from tests.models import tiny_model
from tvm_stack.quant import mending

CHANNELS = [5, 40]  # one in each whole group of 32
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@contextlib.contextmanager
def unmended():
    """Within it, a build measures its loss, and neither mends nor refuses."""
    with mock.patch.object(mending._Mender, "run"), mock.patch.object(mending.Meter, "refuse_over"):
        yield


def planted(*plants, kind="llama", **options):
    """Its logits are twice as far apart as usual, which is nearer to a trained model's."""
    model = tiny_model(kind, **options)
    model.lm_head.weight.data *= 2
    for plant in plants:
        plant(model)
    return model


def scale(factor, *parameters, axis=-1, channels=CHANNELS):
    for parameter in parameters:
        parameter.data.movedim(axis, 0)[channels] *= factor


def after_norm(model):
    for layer in model.model.layers:
        scale(100, layer.post_attention_layernorm.weight)
        scale(1 / 100, layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight)


def large_columns(model):
    """The other way round: the inputs are small, and the weights large."""
    layer = model.model.layers[0]
    scale(1 / 100, layer.input_layernorm.weight)
    scale(100, layer.self_attn.q_proj.weight, layer.self_attn.k_proj.weight, layer.self_attn.v_proj.weight)


def after_layer_norm(model):
    """Of GPT-2, which has a bias there, and stores its matrices transposed."""
    for block in model.transformer.h:
        scale(300, block.ln_1.weight, block.ln_1.bias)
        scale(1 / 300, block.attn.c_attn.weight, axis=0)


def into_down(model):
    mlp, channels = model.model.layers[0].mlp, [5, 40, 70, 100, 130]
    scale(300, mlp.up_proj.weight, axis=0, channels=channels)
    scale(1 / 300, mlp.down_proj.weight, channels=channels)


def values(model):
    """And so the input of the output projection. Each of the 2 KV heads serves 3 heads of 12."""
    attention = model.model.layers[1].self_attn
    scale(200, attention.v_proj.weight, axis=0, channels=[5, 17])
    scale(1 / 200, attention.o_proj.weight, channels=list(range(5, 72, 12)))


def keys(model):
    """Of Qwen2, in the channels that RoPE turns most slowly."""
    model.model.layers[0].self_attn.k_proj.bias.data[[5, 11, 23]] = torch.tensor([150.0, 400, -300])


def into_head(model):
    scale(100, model.model.norm.weight)
    scale(1 / 100, model.lm_head.weight)


def into_experts(model):
    """Of Mixtral. The router reads the same norm."""
    for layer in model.model.layers:
        experts = layer.mlp.experts
        scale(100, layer.post_attention_layernorm.weight)
        scale(1 / 100, layer.mlp.gate.weight, experts.gate_up_proj)
        scale(100, experts.gate_up_proj, axis=1, channels=[172 + channel for channel in CHANNELS])
        scale(1 / 100, experts.down_proj)


def past_f16(model):
    """Values that overflow f16 pages."""
    model.model.layers[0].self_attn.v_proj.weight.data *= 2**17
    model.model.layers[0].self_attn.o_proj.weight.data /= 2**17
