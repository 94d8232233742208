"""Matmuls that share their input become one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tvm_stack
from tests.frontend.torch.building import CPU, assert_same, expected, noise, randomized, stored_ops
from tests.frontend.torch.running import run
from tvm_stack.ops import Linear

CASES = [{"x": noise(2, 5, 12), "y": noise(2, 7, 12, seed=1)}, {"x": noise(1, 1, 12), "y": noise(1, 3, 12)}]


def attend(q, k, v):
    q, k, v = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in (q, k, v))
    return ((q @ k.transpose(-1, -2) / 2).softmax(-1) @ v).transpose(1, 2).flatten(2)


class Attentions(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (
            nn.ModuleList(nn.Linear(12, width, bias) for _ in range(3))
            for width, bias in ((8, True), (8, False), (6, True))
        )

    def forward(self, x, y):
        q, k, v = self.q, self.k, self.v
        keys = k[2](x)
        return {
            "own": attend(q[0](x), k[0](x), v[0](x)),
            "cross": attend(q[1](x), k[1](y), v[1](y)),
            "cached": attend(q[2](x), keys, v[2](x)),
            "keys": keys,
        }


class Gates(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.both = nn.Linear(12, 9), nn.Linear(12, 9, bias=False), nn.Linear(12, 10)
        self.left, self.right, self.shown, self.other = (nn.Linear(12, 3) for _ in range(4))

    def forward(self, x, y):
        first, second = self.both(y).chunk(2, -1)
        shown = self.shown(x)
        return {
            "two matmuls": F.silu(self.gate(x)) * self.up(x),
            "halves": F.gelu(second) * first,
            "two inputs": self.left(x).sigmoid() * self.right(x.cos()),
            "one is needed": shown * self.other(x),
            "shown": shown,
        }


@pytest.mark.parametrize(
    ("kind", "matrices"),
    [
        (Attentions, [(8, False)] * 2 + [(14, False)] * 2 + [(22, False)]),
        (Gates, [(3, False)] * 4 + [(10, True), (18, True)]),
    ],
)
def test_only_matmuls_whose_results_nothing_else_needs_are_stacked(kind, matrices, tmp_path):
    module, batch = randomized(kind()), torch.export.Dim("batch")
    sizes = {name: {0: batch, 1: torch.export.Dim(f"{name}_tokens")} for name in "xy"}
    artifact = tvm_stack.build(
        module, CPU, example_inputs=CASES[0], dynamic_shapes=sizes, output=tmp_path / "a"
    )
    found = [(op.matrix.rows, op.matrix.paired) for op in stored_ops(artifact)[0] if isinstance(op, Linear)]
    assert sorted(found) == matrices
    for inputs, outputs in zip(CASES, run(artifact, CASES), strict=True):
        assert_same(outputs, expected(module, inputs))
