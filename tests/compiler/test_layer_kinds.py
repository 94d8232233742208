"""Soft caps, sinks, experts and latent attention match Transformers, with no code for any family."""

import numpy as np
import pytest
import torch
from transformers.models.llama4 import modeling_llama4

from tests.compiler.comparing import build_and_compare, compare_graph, fused_graph, open_source
from tests.models import save, tiny_model
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.ir.calls import attention_layers, module_calls
from tvm_stack.ops import Attention, GroupedLinear, Linear, TopK
from tvm_stack.quant.interpreter import ExpertReader

ONE_LAYER = {"num_hidden_layers": 1}
LATENT = ONE_LAYER | {
    "num_key_value_heads": 6,
    "head_dim": None,
    "q_lora_rank": 20,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 9,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "first_k_dense_replace": 0,
}


def of_kind(ops, kind):
    return [op for op in ops if isinstance(op, kind)]


def test_gemma2_caps_its_scores_and_windows_every_other_layer(tmp_path):
    model = tiny_model("gemma2", sliding_window=7, attn_logit_softcapping=1.5, query_pre_attn_scalar=5)
    layers = of_kind(build_and_compare(model, tmp_path), Attention)
    assert [(op.softcap, op.window, op.rotary_dim) for op in layers] == [(1.5, 7, 12), (1.5, 0, 12)]


@pytest.mark.parametrize(
    ("kind", "options", "k"),
    [
        ("mixtral", {"num_local_experts": 5, **ONE_LAYER}, 2),
        (
            "qwen3_moe",
            {"num_experts": 7, "moe_intermediate_size": 44, "norm_topk_prob": True, **ONE_LAYER},
            3,
        ),
    ],
)
def test_experts_are_two_grouped_matmuls(kind, options, k, tmp_path):
    ops = build_and_compare(tiny_model(kind, num_experts_per_tok=k, **options), tmp_path)
    up, down = of_kind(ops, GroupedLinear)
    assert (up.k, up.shared_input, down.shared_input) == (k, True, False)
    assert up.linear.activation is not None
    assert [op.k for op in of_kind(ops, TopK)] == [k]


def test_gpt_oss_has_sinks_and_transposed_experts_with_biases(tmp_path):
    model = tiny_model(
        "gpt_oss", num_local_experts=5, num_experts_per_tok=2, sliding_window=7, swiglu_limit=1.0
    )
    layers = of_kind(build_and_compare(model, tmp_path), Attention)
    assert [(op.sinks, op.window, op.rotary_dim) for op in layers] == [(True, 7, 12), (True, 0, 12)]


def test_deepseek_has_latent_attention_and_groups_of_experts(tmp_path):
    model = tiny_model("deepseek_v3", **LATENT)
    model.model.layers[0].mlp.gate.e_score_correction_bias += torch.randn(9) * 0.2
    ops = build_and_compare(model, tmp_path)
    ((op,), (keys, values, *_)) = of_kind(ops, Attention), of_kind(ops, GroupedLinear)
    assert (op.head_dim, op.latent_dim, op.token_bytes) == (28 + 6, 28, 4 * (28 + 6))
    assert [(x.linear.matrix.rows, x.linear.matrix.columns) for x in (keys, values)] == [(28, 10), (9, 28)]


def test_rope_in_complex_numbers_and_values_wider_than_keys(tmp_path):
    model = tiny_model("deepseek_v2", **LATENT | {"v_head_dim": 21, "topk_method": "group_limited_greedy"})
    source = open_source(save(model, tmp_path))
    compare_graph(source, model, 20)
    assert [layer.head_dim for layer in attention_layers(fused_graph(source))] == [28 + 6]


def test_a_latent_as_wide_as_all_keys_stays_expanded(tmp_path):
    source = open_source(save(tiny_model("deepseek_v3", **LATENT | {"kv_lora_rank": 90}), tmp_path))
    assert [(layer.kv_heads, layer.head_dim) for layer in attention_layers(fused_graph(source))] == [(6, 16)]


LLAMA4 = ONE_LAYER | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size_mlp": 40}


def test_experts_that_are_written_as_running_on_every_token(tmp_path):
    """Llama 4 scales each expert's input by a score, which is zero for those that were not chosen."""
    model = tiny_model("llama4_text", **LLAMA4)
    ops = [call.op for call in module_calls(compare_graph(open_source(save(model, tmp_path)), model, 20))]
    assert [(op.experts, op.k, op.shared_input) for op in of_kind(ops, GroupedLinear)] == [(5, 2, False)] * 2


@pytest.mark.parametrize("change", [lambda x: x + 1e-9, torch.cos])
def test_experts_that_add_something_though_not_chosen(change, tmp_path, monkeypatch):
    forward = modeling_llama4.Llama4TextExperts.forward
    monkeypatch.setattr(
        modeling_llama4.Llama4TextExperts, "forward", lambda self, x: forward(self, change(x))
    )
    with pytest.raises(UnsupportedModelError, match=r"feed_forward"):
        fused_graph(open_source(save(tiny_model("llama4_text", **LLAMA4), tmp_path)))


def test_only_the_router_is_never_quantized(tmp_path):
    source = open_source(save(tiny_model("mixtral", num_local_experts=5, **ONE_LAYER), tmp_path))
    calls = [
        call
        for call in module_calls(fused_graph(source, "q4"))
        if isinstance(call.op, Linear | GroupedLinear)
    ]
    exact = [call.weight.parts[0].source for call in calls if not call.weight.format.quantized]
    assert exact == ["model.layers.0.mlp.gate.weight"]


@pytest.mark.parametrize("slice_rows", [1, 3, 4, 9, 24])
def test_the_check_finds_an_expert_however_its_weight_is_sliced(slice_rows):
    weight = np.arange(48).reshape(24, 2)
    reader = ExpertReader(iter(np.split(weight, range(slice_rows, 24, slice_rows))), 4)
    for expert in (1, 2, 5):
        np.testing.assert_array_equal(reader.read(expert), weight[4 * expert : 4 * expert + 4])
