"""Models with many small ops in a layer, on CUDA: their launches, and their logits."""

import json
from functools import partial

import msgspec
import numpy as np
import pytest
import torch
from msgspec.structs import replace

import tvm_stack
from tests.backends.cuda.harness import EAGER
from tests.compiler.test_layer_kinds import LATENT
from tests.emulator import selftest, stepping
from tests.emulator.process import emulate
from tests.models import expected_logits, save, tiny_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.kernels.gpu import chain

PROFILE = replace(EAGER["ordinary"], cubins=(), max_step_tokens=24, max_head_rows=24)  # it folds launches
SELF_TEST = partial(selftest.run, max_context=64)
GEMMA4 = {"vocab_size_per_layer_input": 259, "hidden_size_per_layer_input": 0, "global_head_dim": 12}
MODELS = {  # each with the launches of a layer: for many sequences, and for one
    "gemma4_text": (GEMMA4 | {"layer_types": ["full_attention"] * 2}, (9, 5)),
    "deepseek_v3": (LATENT | {"num_hidden_layers": 2}, (25, 17)),
}


def build(model, folder):
    profile, fields = folder / "one-chip.toml", msgspec.to_builtins(PROFILE)
    profile.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
    return tvm_stack.build(save(model, folder / "model"), str(profile), "f32", output=folder / "out")


@pytest.mark.parametrize("kind", MODELS)
def test_few_launches_give_the_logits_of_transformers(kind, tmp_path):
    options, counts = MODELS[kind]
    model = tiny_model(kind, **options)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += torch.rand_like(buffer) * 0.3
    artifact, text = build(model, tmp_path), np.random.default_rng(0).integers(3, 259, 12)
    (library,) = read_manifest(artifact).libraries
    assert (library.launches.layer, library.launches.fewest_layer) == counts
    expected = expected_logits(model, text)
    logits = emulate(PROFILE, stepping.logits, artifact, text, [9, 2, 1])
    np.testing.assert_allclose(logits, expected, atol=2e-4 * expected.std())
    found = emulate(PROFILE, SELF_TEST, artifact, "cuda")
    assert found.passed and found.kernels == len(library.kernel_specs), found.problem


def test_the_self_test_names_a_wrong_link_of_a_chain(tmp_path, monkeypatch):
    def first_columns(b, op, scores, out, token, rows):
        for row, place in b.spread(rows, op.k):
            out[token * rows + row, place] = place

    monkeypatch.setattr(chain, "top_k_in_block", first_columns)
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_hidden_layers": 1}
    artifact = build(tiny_model("qwen3_moe", **sizes), tmp_path)
    found = emulate(PROFILE, SELF_TEST, artifact, "cuda").disagreement
    assert found.kernel == "chain_softmax_top_k" and found.detail.startswith("in top_k, row")
