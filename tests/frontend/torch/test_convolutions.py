"""What a CPU's library makes of residual blocks."""

import json

import msgspec
import numpy as np
import torch
from torch import nn

import tvm_stack
from tests.command_line import in_process
from tests.frontend.torch.building import CPU, assert_same, expected, noise, randomized
from tests.frontend.torch.running import run
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.ops import AnyOp, Linear, Winograd


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.square, self.point = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 1)
        self.counting = nn.Conv2d(16, 16, 3, bias=False)

    def forward(self, x):
        y = (self.square(x) + x).relu()
        y = nn.functional.hardswish(self.point(y) + y)
        shown = self.point(y) + x
        return {"y": y, "shown": shown, "rectified": shown.relu(), "counts": self.counting(x)}


def test_blocks_are_fused_and_whole_weights_still_give_exact_sums(tmp_path):
    module = randomized(Blocks())
    module.counting.weight.data = (module.counting.weight.data * 50).round()
    inputs = {"x": (noise(3, 16, 14, 13) * 3).round()}
    artifact = tvm_stack.build(module, CPU, example_inputs=inputs, output=tmp_path / "a")
    specs = dict(read_manifest(artifact).libraries[0].kernel_specs).values()
    ops = [msgspec.json.decode(spec, type=AnyOp) for spec in specs if spec]
    (fast,) = (op for op in ops if isinstance(op, Winograd))
    assert fast.tile == 4 and fast.linear.after
    assert sorted(bool(op.after) for op in ops if isinstance(op, Linear) and op.residual) == [False, True]
    (outputs,), wanted = run(artifact, [inputs]), expected(module, inputs)
    assert_same(outputs, wanted)
    exact = torch.conv2d(inputs["x"].double(), module.counting.weight.detach().double())
    np.testing.assert_array_equal(outputs["counts"], exact)
    assert json.loads(in_process("verify", artifact, "--json").stdout)["agrees"]
