"""A tiny Qwen3 on CUDA: its logits, and its launches in decode."""

import json

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

import tvm_stack
from tests.emulator import stepping
from tests.emulator.process import emulate
from tests.gpu.harness import PROFILES
from tests.models import expected_logits, save, tiny_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.cli.inspect import inspect

PROFILE = PROFILES["ordinary"]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("qwen3"), tiny_model("qwen3", head_dim=16)
    profile, fields = folder / "one-chip.toml", msgspec.to_builtins(PROFILE)
    profile.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items()))
    return model, tvm_stack.build(save(model, folder / "model"), str(profile), "f32", output=folder / "out")


def test_fused_head_norms_match_transformers(qwen3):
    model, artifact = qwen3
    text = np.random.default_rng(0).integers(3, 259, 21)
    logits = emulate(PROFILE, stepping.logits, artifact, text, [19, 1, 1])
    expected = expected_logits(model, text)
    np.testing.assert_allclose(logits, expected, atol=2e-4 * expected.std())


def test_a_layer_takes_at_most_ten_launches_and_inspect_says_so(qwen3):
    (library,) = read_manifest(qwen3[1]).libraries
    layer, step = library.launches.layer, library.launches.step
    assert layer <= 10
    assert not [k.name for k in library.kernels if k.name.startswith(("reshape", "strided_slice"))]
    shown = CliRunner().invoke(inspect, [str(qwen3[1]), "--kernels"]).stdout
    assert f"Launches in decode: at most {layer} a layer and {step} a step" in shown
    report = json.loads(CliRunner().invoke(inspect, [str(qwen3[1]), "--kernels", "--json"]).stdout)
    assert report["libraries"][0]["launches"] == {"layer": layer, "step": step}
