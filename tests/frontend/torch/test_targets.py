"""An encoder and a convolutional network go through our kernels, on each kind of target."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tvm_stack
from tests.autotune import planted
from tests.backends.vulkan.building import with_tools
from tests.backends.vulkan.lavapipe import on_lavapipe
from tests.command_line import in_process
from tests.dumps import passes_only_in
from tests.emulator.process import emulate, environment, scratch
from tests.frontend.torch.building import CPU, assert_same, expected, noise, randomized, stored_ops
from tests.frontend.torch.running import outcomes, run
from tests.models import tvmstack
from tools.emulator import hip
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import RequestError
from tvm_stack.ops import DenseAttention, Embed, GroupedConv, Linear, Norm, Patches


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(50, 36), nn.LayerNorm(36)
        self.q, self.k, self.v, self.out = (nn.Linear(36, 36) for _ in range(4))
        self.gate, self.up = nn.Linear(36, 36), nn.Linear(36, 36)
        self.stem = nn.Sequential(nn.Conv2d(3, 36, 3, 2, 1), nn.BatchNorm2d(36), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise, self.pointwise = nn.Conv2d(36, 36, 3, padding=1, groups=36), nn.Conv2d(36, 36, 1)

    def forward(self, ids, mask, image):
        x = self.norm(self.words(ids))
        q, k, v = (f(x).unflatten(-1, (3, 12)).transpose(1, 2) for f in (self.q, self.k, self.v))
        scores = (q @ k.transpose(-1, -2) / 12**0.5).masked_fill(mask[:, None, None] == 0, -torch.inf)
        text = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        text = nn.functional.silu(self.gate(text)) * self.up(text)
        y = self.stem(image)
        y = y + self.pointwise(nn.functional.silu(self.depthwise(y)))
        return {
            "text": text,
            "picture": y.mean((2, 3)),
            "count": mask.gather(1, mask.sum(1, keepdim=True) - 1),
        }


def batch(rows, tokens):
    ids = torch.randint(50, (rows, tokens), generator=torch.Generator().manual_seed(tokens))
    mask = (torch.arange(tokens) <= torch.arange(rows)[:, None] * 5 + 2).long()
    return {"ids": ids, "mask": mask, "image": noise(rows, 3, 13, 11)}


CASES = [batch(1, 1), batch(3, 19)]


@pytest.fixture(scope="module")
def module():
    return randomized(Both())


@pytest.fixture(scope="module")
def built(module, tmp_path_factory):
    return tvm_stack.build(
        module, CPU, example_inputs=batch(1, 6), output=tmp_path_factory.mktemp("both") / "a"
    )


def test_the_heavy_ops_are_ours_with_their_epilogues_fused(built):
    ours, others = stored_ops(built)
    kinds = [Embed, Norm, Linear, DenseAttention, Linear, Linear, Patches, Linear, GroupedConv, Linear]
    assert [type(op) for op in ours] == kinds
    assert ours[1].weight and ours[1].bias and ours[7].activation and ours[8].activation
    assert all(op.bias for op in ours if isinstance(op, Linear)) and ours[4].residual and ours[9].residual
    assert ours[2].matrix.rows == 3 * 36 and ours[5].matrix.paired
    assert not others.keys() & {"matmul", "nn.softmax", "nn.conv2d", "add", "multiply"}
    assert others["permute_dims"] == 1  # of the image, to channels last


def test_it_matches_at_other_sizes_and_may_be_batched(module, built):
    manifest = read_manifest(built)
    assert manifest.quant == "f32" and manifest.tensors.batched and manifest.check_error < 1e-4
    for inputs, outputs in zip(CASES, run(built, CASES), strict=True):
        assert_same(outputs, expected(module, inputs))


def test_an_index_outside_its_table_is_refused(built):
    with pytest.raises(RequestError, match=r"ids.*49"):
        run(built, [CASES[0] | {"ids": np.array([[2**32]])}])


def operand_types(artifact):
    """Of the attention, by target."""
    return {
        library.target: json.loads(spec).get("operand_dtype", "float32")
        for library in read_manifest(artifact).libraries
        for name, spec in library.kernel_specs
        if name.startswith("dense_attention")
    }


@pytest.mark.parametrize("target", ["cuda-sm80", "rocm-gfx1030", "vulkan-baseline"])
def test_a_gpu_target_is_added_without_the_source_and_matches(module, built, target, tmp_path):
    with with_tools(), passes_only_in():
        artifact = tvm_stack.build(built, target, output=tmp_path / "a", dump=tmp_path / "dump")
    assert operand_types(artifact)[target] == "float32"
    kind, cases = target.partition("-")[0], [{name: x.numpy() for name, x in case.items()} for case in CASES]
    cases = [cases[1] | {"mask": cases[1]["mask"] * factor} for factor in (0, 2)] + cases
    if kind == "vulkan":
        results = on_lavapipe(outcomes, artifact, cases, kind)
    else:
        hip.register_dump(scratch(), tmp_path / "dump")
        results = emulate(resolve_target(target)[0], outcomes, artifact, cases, kind)
    for index, error in zip((-1, 25), results, strict=False):
        assert f"gather in the top module got the index {index}, which must be from 0 to 18" in error
    for inputs, outputs in zip(CASES, results[2:], strict=True):
        assert_same(outputs, expected(module, inputs))


def test_the_commands_take_a_tensor_model(built):
    assert "float32 [batch, ids_1, 36]" in in_process("inspect", built).stdout
    assert json.loads(in_process("verify", built, "--json").stdout)["agrees"]
    timing = json.loads(in_process("bench", built, "--size", "batch=5", "--repeat", "1", "--json").stdout)
    assert timing["shapes"]["image"] == [5, 3, 13, 11]
    refused = in_process("run", built, "hello")
    assert refused.returncode == 1 and "is a tensor model" in refused.stderr


def test_a_quantized_encoder_from_a_checkpoint(tmp_path):
    """RoBERTa's positions come from its ids, by a running sum."""
    config = transformers.RobertaConfig(
        vocab_size=50,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=40,
        max_position_embeddings=30,
        type_vocab_size=1,
    )
    model = randomized(transformers.RobertaModel(config))
    model.save_pretrained(tmp_path / "source")
    artifact = tvm_stack.build(tmp_path / "source", CPU, "q8", output=tmp_path / "a")
    assert {op.matrix.format.name for op in stored_ops(artifact)[0] if hasattr(op, "matrix")} == {"q8"}
    inputs = {"input_ids": CASES[1]["ids"], "attention_mask": CASES[1]["mask"]}
    (outputs,), wanted = run(artifact, [inputs]), expected(model, inputs)
    assert_same(outputs, wanted, 0.1)
    assert 1e-4 < np.abs(outputs["last_hidden_state"] - wanted["last_hidden_state"]).mean() < 0.02


class Sharp(nn.Module):
    """Its scores are so large that the softmax magnifies rounding past a fixed tolerance."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = (each[:, None] for each in self.qkv(x).chunk(3, -1))
        return nn.functional.scaled_dot_product_attention(q, k, v, scale=30.0)


def test_a_16_bit_model_attends_on_the_matrix_unit_and_passes_its_self_test(tmp_path):
    profile, inputs = planted.profile_with("cuda-sm80", tmp_path, {}, cubins=[]), {"x": noise(2, 40, 16)}
    artifact = tvm_stack.build(
        randomized(Sharp()), profile, "f16", example_inputs=inputs, output=tmp_path / "a"
    )
    assert operand_types(artifact) == {"cuda-sm80": "float16"}
    arguments = "verify", artifact, "--self-test", "--device", "cuda"
    done = tvmstack(*arguments, env=environment(resolve_target("cuda-sm80")[0]))
    assert done.returncode == 0 and "passes" in done.stdout, done.stderr
