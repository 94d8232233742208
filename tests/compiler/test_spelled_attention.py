"""Attention that bypasses Transformers' interface is found in the trace, and followed or refused."""

import math

import pytest
import torch
from transformers.models.llama import modeling_llama

from benchmarks import tiny_models
from tests.compiler.comparing import compare_graph, fused_graph, open_source
from tests.models import save, tiny_model
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.ir.calls import module_calls
from tvm_stack.ops import Attention

SLOPES = torch.tensor([0.5, 0.25, 0.0, 0.125, 2**-8, 0.7])


def attentions(graph):
    return [call.op for call in module_calls(graph) if isinstance(call.op, Attention)]


def test_bloom_has_alibi_and_states_no_context(tmp_path):
    model = tiny_model("bloom", head_dim=None, num_key_value_heads=None, max_position_embeddings=None)
    with pytest.warns(UserWarning, match="states no context length, so it is 2048 tokens"):
        layers = attentions(compare_graph(open_source(save(model, tmp_path)), model, 20))
    # The ALiBi paper's slopes for 4 heads, and then every other one of those for 8.
    assert [op.slopes for op in layers] == [pytest.approx([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])] * 2


def test_gpt_neo_has_no_scale_and_a_window_in_a_buffer(tmp_path):
    model = tiny_models.tiny_model(tiny_models.tiny_config("gpt_neo"))
    layers = attentions(compare_graph(open_source(save(model, tmp_path)), model, 20))
    assert [(op.scale, op.window, op.slopes) for op in layers] == [(1, 0, ()), (1, tiny_models.WINDOW, ())]


@pytest.fixture
def spelled(tmp_path, monkeypatch):
    """Opens a Llama whose attention is a function of q, k and v, with K and V repeated for each head."""
    model = tiny_model(num_hidden_layers=1)

    def use(function):
        def forward(self, hidden_states, **_):
            q, k, v = (
                project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
                for project in (self.q_proj, self.k_proj, self.v_proj)
            )
            out = function(q, modeling_llama.repeat_kv(k, 3), modeling_llama.repeat_kv(v, 3))
            return self.o_proj(out.transpose(1, 2).flatten(2)), None

        monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", forward)
        return open_source(save(model, tmp_path)), model

    return use


def scoring(change):
    """`change` takes the products, and the positions of queries and keys."""

    def attention(q, k, v):
        keys = torch.arange(q.shape[2])
        scores = change(q @ k.transpose(2, 3), keys[:, None], keys)
        return scores.masked_fill(keys > keys[:, None], -math.inf).softmax(-1) @ v

    return attention


def test_repeated_heads_are_cached_once_with_slopes_and_a_window(spelled):
    def change(products, query, key):
        return torch.where(query - key < 9, (products + SLOPES[:, None, None] * key) / 4, -math.inf)

    (op,) = attentions(compare_graph(*spelled(scoring(change)), 20))
    assert (op.q.count, op.k.count, op.scale, op.window) == (6, 2, 0.25, 9)
    assert op.slopes == pytest.approx((SLOPES / 4).tolist())


def test_a_call_of_torchs_own_attention(spelled):
    def attention(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5)

    (op,) = attentions(compare_graph(*spelled(attention), 20))
    assert (op.k.count, op.scale, op.window) == (2, 0.5, 0)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda s, query, key: s - 0.1 * (query - key).clamp(max=300), "not scaled products"),
        (lambda s, query, key: s + (0.7 * key).bfloat16(), "not scaled products"),
        (lambda s, query, key: s * (1 + query // 512), "not scaled products"),
        (lambda s, query, key: s / s.shape[-1], "not scaled products"),
        (lambda s, query, key: torch.tanh(s / 50) * 50, "not scaled products"),
        (lambda s, query, key: s - 1e9 * (key == 400), "neither causal nor"),
        (lambda s, query, key: s + s.mean(1, keepdim=True), "depends on more than positions"),
    ],
)
def test_scores_that_differ_only_far_into_the_context_or_when_large(spelled, change, pattern):
    with pytest.raises(UnsupportedModelError, match=rf"{pattern}.* in model\.layers\.0\.self_attn"):
        fused_graph(spelled(scoring(change))[0])


def test_attention_that_sees_later_tokens(spelled):
    with pytest.raises(UnsupportedModelError, match="neither causal nor"):
        fused_graph(spelled(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)[0])
