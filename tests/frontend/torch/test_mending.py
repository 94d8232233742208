"""A build measures what its formats lose, mends what loses too much, and holds its self-test to the rest."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import tvm_stack
from tests.command_line import in_process
from tests.frontend.torch.building import CPU, expected, noise, randomized, stored_ops
from tests.frontend.torch.running import run
from tvm_stack.building.tensor import driver as build
from tvm_stack.ops import Linear
from tvm_stack.selftest.tensor_answers import difference


class Layers(nn.Module):
    """Whatever its scales, it is the same function."""

    def __init__(self, before=1.0, between=1.0):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        randomized(self)
        self.before = before
        self.first.weight.data /= before
        self.second.weight.data *= between
        self.second.bias.data *= between
        self.third.weight.data /= between

    def forward(self, x):
        return self.third(self.second(self.first(x * self.before).tanh()).relu())


def outliers(size):
    return torch.ones(64).index_fill(0, torch.tensor([5, 40]), size)


def built(module, quant, folder, scale=1.0):
    """The formats of its matrices, and its loss on other inputs than the build saw."""
    example, inputs = noise(16, 64) * scale, {"x": noise(16, 64, seed=5) * scale}
    tvm_stack.build(module, CPU, quant, example_inputs=example, dynamic_shapes=False, output=folder)
    loss = difference(run(folder, [inputs])[0]["output"], expected(module, inputs)["output"], largest=False)
    return [op.matrix.format.name for op in stored_ops(folder)[0] if isinstance(op, Linear)], loss


def verdict(folder):
    return json.loads(in_process("verify", folder, "--json").stdout)


def test_outlier_channels_move_into_the_weights_and_cost_nothing(tmp_path):
    formats, loss = built(Layers(outliers(100)), "q8", tmp_path / "a")
    assert formats == ["q8"] * 3 and loss < 0.015
    tested = verdict(tmp_path / "a")["self_test"]
    assert tested["problem"] is None and tested["limit"] < 4 * tested["errors"]["output"]


def test_outliers_that_only_the_examples_show_widen_the_one_matrix(tmp_path):
    module = Layers()
    module.first.weight.data[:, [5, 40]] = 0
    formats, loss = built(module, "q8", tmp_path / "a", scale=outliers(1000))
    assert formats == ["f16", "q8", "q8"] and loss < 0.015


@pytest.mark.parametrize(
    ("module", "wanted"),
    [(Layers(before=1e-7), ["f32", "f16", "f16"]), (Layers(between=3e4), ["f16", "f16", "f32"])],
    ids=["weights", "activations"],
)
def test_what_overflows_f16_is_kept_in_f32(module, wanted, tmp_path):
    formats, loss = built(module, "f16", tmp_path / "a")
    assert formats == wanted and loss < 0.001


def test_the_self_test_fails_a_model_that_loses_more_than_its_build_measured(tmp_path, monkeypatch):
    """Every kernel is right here, and the loss is within what some sound q8 model has."""
    usual = build.store_weights

    def store(weights, encode, *rest):
        def shrunk(weight):
            runs = encode(weight)
            return ([run[0], run[1] * np.float16(0.97)] for run in runs) if weight.format.quantized else runs

        usual(weights, shrunk, *rest)

    monkeypatch.setattr(build, "store_weights", store)
    formats, loss = built(Layers(), "q8", tmp_path / "a")
    assert formats == ["q8"] * 3 and loss < 0.08
    assert "of its size from its source's" in verdict(tmp_path / "a")["self_test"]["problem"]
