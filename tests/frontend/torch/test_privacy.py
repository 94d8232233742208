"""An artifact holds nothing of the example inputs, nor of the folders that it was built in."""

import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

import tvm_stack
from tests.command_line import in_process
from tests.frontend.onnx.graphs import Graph
from tests.frontend.torch.building import CPU, noise, randomized
from tvm_stack.selftest.tensor_answers import read_answers


class Records(nn.Module):
    """Normal noise would give it NaN, and most integers an error."""

    def __init__(self):
        super().__init__()
        self.kinds, self.mix = nn.Embedding(3, 32), nn.Linear(32, 8)

    def forward(self, amounts, kind):
        return self.mix(amounts.log() + self.kinds(kind + 1))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_artifact_is_the_same_whatever_the_examples_hold_and_still_tests_itself(tmp_path):
    module, artifacts = randomized(Records()), []
    for seed in (0, 1):
        secret = noise(2, 32, seed=seed).abs() * 1000**seed, torch.tensor([seed, -1])
        artifacts.append(
            tvm_stack.build(module, CPU, "q8", example_inputs=secret, output=tmp_path / str(seed))
        )
    assert contents(artifacts[0]) == contents(artifacts[1])
    inputs, (stored,) = read_answers(artifacts[0], "input"), read_answers(artifacts[0], "output").values()
    assert np.isfinite(stored).all() and len(np.unique(stored)) == stored.size
    np.testing.assert_array_equal(stored, module(**{k: torch.tensor(x) for k, x in inputs.items()}).detach())
    tested = json.loads(in_process("verify", artifacts[0], "--json").stdout)["self_test"]
    assert tested["problem"] is None and tested["kernels"] and 0 < tested["errors"]["output"] < 0.02


def test_a_model_that_takes_only_its_examples_is_checked_on_them_and_stores_none(tmp_path):
    class Picky(nn.Module):
        def forward(self, code):
            torch._assert_async((code == 73519).all())
            return code + 1

    with pytest.warns(UserWarning, match="no self-test.*never stored"):
        artifact = tvm_stack.build(Picky(), CPU, example_inputs=torch.tensor([73519]), output=tmp_path / "a")
    assert read_answers(artifact, "input") is None


@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_no_file_names_a_folder_of_the_build_machine(kind, tmp_path):
    (folder := tmp_path / "private-folder").mkdir()
    if kind == "onnx":
        g = Graph()
        g.output(y=g.Gather(g.normal(40, 32), g.Neg(g.input("x", 2, dtype="int64"))))
        path = g.save(folder, save_as_external_data=True, location="data")
    else:
        program = torch.export.export(Records(), (torch.ones(2, 32), torch.tensor([0, 1])))
        torch.export.save(program, path := folder / "model.pt2")
    files = contents(tvm_stack.build(path, CPU, output=folder / "a"))
    manifest = json.loads(files["manifest.json"])
    files["manifest.json"] = json.dumps(manifest | {"source": None}).encode()
    for place in (folder.name, str(tmp_path), __file__, tvm_stack.__path__[0], sys.prefix):
        assert not [name for name, data in files.items() if place.encode() in data], place
