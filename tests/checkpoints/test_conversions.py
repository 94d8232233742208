"""Tensors that Transformers renames, merges or splits as it loads them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.reading import assert_same_logits, read
from tests.models import save, tiny_model
from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.checkpoints import checkpoint
from tvm_stack.errors import SourceError
from tvm_stack.formats import FORMATS

EXPERTS = {"num_local_experts": 11, "num_experts_per_tok": 2}  # so that expert 10 must sort after 2


def flat(source, name, shape, transposed=False):
    weight = Weight(name, shape, FORMATS["f32"], (Part(name, shape[0], transposed),))
    return np.concatenate(list(source.slices(weight)))


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", EXPERTS),
        ("qwen3_moe", {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 20}),
        ("hrm_text", {"num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 1}),
    ],
)
def test_converted_tensors(tmp_path, kind, options, original):
    model = tiny_model(kind, **options)
    source = read(save(model, tmp_path, save_original_format=original))
    assert (set(load_file(tmp_path / "model.safetensors")) != set(model.state_dict())) == original
    for name, parameter in model.named_parameters():
        assert torch.equal(source.tensors[name].read(), parameter), name
    assert_same_logits(source, model)


def test_experts_are_read_one_at_a_time(tmp_path, monkeypatch):
    model = tiny_model("mixtral", **EXPERTS)
    source = read(save(model, tmp_path))
    monkeypatch.setattr(checkpoint, "_SLICE_ELEMENTS", 1000)
    stack, counts = torch.stack, []
    monkeypatch.setattr(torch, "stack", lambda parts, **kw: counts.append(len(parts)) or stack(parts, **kw))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    expected = model.get_parameter(name).detach().flatten(0, 1)
    np.testing.assert_array_equal(flat(source, name, expected.shape), expected)
    source.logits(np.int32([[5, 6, 7]]))
    assert set(counts) == {1}


def test_transposed_experts_and_their_biases(tmp_path):
    model = tiny_model("gpt_oss", **EXPERTS)
    experts = model.model.layers[0].mlp.experts.requires_grad_(False)
    experts.down_proj_bias.normal_()
    source, name = read(save(model, tmp_path)), "model.layers.0.mlp.experts.down_proj"
    np.testing.assert_array_equal(
        flat(source, name, (11 * 72, 172), True), experts.down_proj.mT.flatten(0, 1)
    )
    np.testing.assert_array_equal(flat(source, name + "_bias", (11 * 72,)), experts.down_proj_bias.flatten())
    assert_same_logits(source, model)


@pytest.mark.parametrize("matrix", ["w1", "w2"])
def test_a_missing_expert(tmp_path, matrix):
    path = save(tiny_model("mixtral", **EXPERTS), tmp_path) / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items() if f".4.{matrix}" not in key}
    save_file(tensors, path)
    with pytest.raises(SourceError, match=rf"experts.0.{matrix}.weight \(merged with"):
        read(tmp_path)
