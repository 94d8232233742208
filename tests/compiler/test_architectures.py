"""Families that the importer has no code for match Transformers, and get the fusions that apply to them."""

from collections import Counter

import pytest

from tests.compiler.comparing import build_and_compare
from tests.models import tiny_model
from tvm_stack.ops import Attention, Linear, Norm

MHA = {"num_key_value_heads": None, "head_dim": None}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Options; then, for one layer, the matmuls left, the norms, and the rotary size fused into the page write.
FAMILIES = {
    "llama": ({"rope_parameters": LLAMA3_ROPE, "mlp_bias": True, "head_dim": 256}, 4, 2, 256),
    "qwen2": ({"hidden_size": 112, "num_attention_heads": 14, "head_dim": 8}, 4, 2, 8),
    "qwen3": ({}, 4, 4, 12),
    "mistral": ({"sliding_window": 40}, 4, 2, 12),
    "gemma3_text": ({"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}, 4, 6, 12),
    "phi3": ({"partial_rotary_factor": 0.5}, 4, 2, 6),
    "gpt2": ({**MHA, "intermediate_size": None}, 4, 2, 0),
    "gpt_neox": ({**MHA, "rotary_pct": 0.5}, 4, 2, 6),
    "opt": ({**MHA, "ffn_dim": 172, "word_embed_proj_dim": 72, "init_std": 0.1}, 4, 2, 0),
    # Its interleaved RoPE is not ours, so it runs on the default schedule.
    "cohere": ({}, 4, 1, 0),
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_family_matches_transformers(kind, tmp_path):
    options, matmuls, norms, rotary_dim = FAMILIES[kind]
    ops = build_and_compare(tiny_model(kind, **options), tmp_path)
    counts = Counter(map(type, ops))
    assert counts[Linear] == 2 * matmuls + 1
    assert counts[Norm] == 2 * norms + 1
    assert [op.rotary_dim for op in ops if isinstance(op, Attention)] == [rotary_dim] * 2
    assert sum(op.activation is not None for op in ops if isinstance(op, Linear)) >= 2
