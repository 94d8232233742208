"""Chunked, latent and indexed attention match Transformers in the engine."""

import numpy as np
import pytest

import tvm_stack
from tests.compiler.comparing import compare_graph, open_source
from tests.compiler.test_layer_kinds import LATENT, LLAMA4
from tests.engine.test_windowed_model import SAMPLED, TEXT, assert_like_transformers, tightest
from tests.models import BEST_VARIANT, expected_logits, save, tiny_model
from tvm_stack.ir.calls import attention_layers, module_weights


def test_chunks_far_past_a_pool_that_cannot_hold_them_all(tmp_path):
    source = tiny_model("llama4_text", **LLAMA4, attention_chunk_size=20, moe_layers=[])
    artifact = tvm_stack.build(save(source, tmp_path / "model"), BEST_VARIANT, "f32", output=tmp_path / "out")
    with tvm_stack.load(artifact, "cpu", step_tokens=16, **tightest(artifact, "cpu", 300, 1)) as model:
        (group,) = model.runner.groups
        first, again = (model.complete(TEXT, max_tokens=n, logprobs=0, **SAMPLED) for n in (1, 30))
    assert group.pages * 16 < len(TEXT) and again.cached_tokens == 192
    assert_like_transformers(source, first)
    assert_like_transformers(source, again)


def test_an_indexer_limits_the_context_to_its_budget(tmp_path):
    sizes = {"index_topk": 21, "index_n_heads": 2, "index_head_dim": 8, "first_k_dense_replace": 1}
    model = tiny_model("deepseek_v32", **LATENT | sizes)
    source = open_source(save(model, tmp_path))
    with pytest.warns(UserWarning, match="context is 21 tokens, not 700.*indexer"):
        graph = compare_graph(source, model, 21)
    assert source.max_context == 21 and attention_layers(graph)[0].latent_dim == 28
    assert not [weight for weight in module_weights(graph) if "indexer" in weight.name]

    # One token more, and the indexer matters.
    chosen = expected_logits(model, TEXT[:22])
    model.model.layers[0].self_attn.indexer.index_topk = 22
    differences = np.abs(expected_logits(model, TEXT[:22]) - chosen).max(axis=1)
    assert differences[:21].max() < 1e-6 < 1e-3 < differences[21]
