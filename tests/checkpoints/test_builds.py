"""A whole build from a quantized source with an adapter."""

import json
import shlex

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import tvm_stack
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.test_gguf import SIZES
from tests.checkpoints.test_lora import adapt
from tests.command_line import in_process
from tests.models import BEST_VARIANT, expected_logits, tiny_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.rebuilding import rebuild_command
from tvm_stack.formats import dequantize


def test_a_gguf_file_of_mixed_formats_with_an_adapter(tmp_path):
    kinds = {"attn_v": "Q8_0", "token_embd": "F16"}
    model = tiny_model(**SIZES, num_hidden_layers=1)
    path = write_gguf(model, tmp_path / "à b.gguf", lambda name: kinds.get(name.split(".")[-2], "Q4_0"))
    original = {name: value.clone() for name, value in model.state_dict().items()}
    adapted = adapt(model, tmp_path / "lora", target_modules=["down_proj"])
    with pytest.warns(UserWarning, match="1 from Q4_0 with an adapter to q8"):
        artifact = tvm_stack.build(path, BEST_VARIANT, output=tmp_path / "out", lora=tmp_path / "lora")

    manifest, arrays = read_manifest(artifact), load_file(artifact / "weights-000.safetensors")
    assert manifest.quant == "q4" and manifest.requantized == ("model.layers.0.mlp.down_proj.weight",)
    assert {weight.format.name for weight in manifest.weights} == {"q4", "q8", "f16", "f32"}
    for weight in manifest.weights:
        values = dequantize([arrays[name] for name in weight.arrays], weight.format, weight.shape[-1])
        expected = torch.cat([original[part.source] for part in weight.parts])
        assert np.array_equal(values, expected) != (weight.name in manifest.requantized)
    hint = shlex.split(rebuild_command(manifest, artifact))
    assert hint[2:-2] == [
        str(path),
        "--lora",
        str(tmp_path / "lora"),
        "--variants",
        "none",
        "--target",
        BEST_VARIANT,
    ]

    tokens = np.random.default_rng(0).integers(259, size=40)
    with tvm_stack.load(artifact) as loaded:
        expected = torch.tensor(expected_logits(adapted, tokens)).log_softmax(-1)
        np.testing.assert_allclose(loaded.logprobs(tokens), expected, atol=0.1)
    report = json.loads(in_process("verify", artifact, "--tokens", 40, "--json").stdout)
    assert report["agrees"] and report["mean_kl"] < 1e-3
