"""Many ops in a few modules, each as an output of its own, at sizes other than those traced."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tvm_stack
from tests.frontend.torch.building import CPU, assert_same, expected, noise, randomized
from tests.frontend.torch.running import run


class Pointwise(nn.Module):
    def forward(self, x, n):
        return {
            "promoted": n / 4 + (n > 1.5) + (x > 0) * 2 + (n == x.round()),
            "integers": torch.stack(
                [n // 3, n % -3, n.fmod(3), n.div(3, rounding_mode="trunc"), n**2, n & 5]
            ),
            "floors": torch.stack([x // 0.7, x % -0.7, x.fmod(0.7), (n / 2).round(), x.trunc(), x.sign()]),
            "bools": ((x > 0) ^ (n > 0)) | ~(x < 1) & torch.logical_or(n, x > 1),
            "curves": F.softplus(x) + F.elu(x) + F.hardswish(x) + F.mish(x) + F.gelu(x, approximate="tanh"),
            "small": torch.log1p(x.abs() * 1e-9) * 1e9 + torch.expm1(x * 1e-9) * 1e9 + x.abs().log2(),
            "powers": 2**x + x.abs() ** 1.5 + (3 - x).clamp(min=n) + torch.add(x, n, alpha=2),
            "masked": x.masked_fill(n > 0, -torch.inf).isinf() | x.log().isnan(),
            "sized": x / x.shape[1] + x * x.shape[1] ** -0.5 + torch.arange(2, 2 + 3 * x.shape[1], 3),
            "casts": (x * 3).int() + x.bool(),
            "wide": n * 2**40 + 1,
        }


class Moves(nn.Module):
    def forward(self, x, n):
        written = x.clone()
        written[:, 1::2] = 7
        written[:, -1] += x[:, 0]
        written[x < -1] = 0
        rows = torch.arange(x.shape[0])[:, None]
        return {
            "slices": torch.cat(
                [x[:, 1:], x[:, :-2], x[:, -3:], x[:, ::2], x[:, :4], x.flip(1), x.roll(2, 1)], 1
            ),
            "padded": F.pad(x, (2, -1, 0, 1), value=3.0),
            "reflected": F.pad(x, (2, 1), mode="reflect"),
            "repeated": x.repeat(2, 3).t(),
            "emptied": torch.cat([x[:, None], x[:, :0].reshape(x.shape[0], 1, 0)], 2),
            "written": written,
            "indexed": x[rows, n % 7 - 3] + x.gather(1, n.abs() % 3) + x[:, [0, -1]].sum(1, keepdim=True),
            "scattered": torch.zeros_like(x).scatter_add(1, n.abs() % 3, x) + F.one_hot(n % 4, 4).sum(-1),
            "triangle": (x[:, :, None] * x[:, None]).tril(1),
            "reduced": torch.stack([x.sum(1), x.amax(1), x.std(1), x.logsumexp(1), x.norm(dim=1), x.prod(1)]),
            "places": torch.stack([x.argmax(1), x.min(1).indices, (n > 0).sum(1), (n > 8).any(1).long()]),
            "scanned": x.cumsum(1) + x.softmax(0) + x.log_softmax(1) + x.sort(1, descending=True).values,
            "best": x.topk(2).indices,
            "total": x.mean(),
        }


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.strided = nn.Conv2d(6, 5, (3, 2), (2, 1), (1, 0), (1, 2))
        self.same = nn.Conv2d(6, 6, 2, padding="same", groups=2)
        self.up = nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1)
        self.line = nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 3, 3, padding=2))
        self.groups, self.instances, self.rms = nn.GroupNorm(2, 6), nn.InstanceNorm2d(6), nn.RMSNorm(7)
        self.mix = nn.Parameter(torch.empty(4, 9))

    def forward(self, x):
        return {
            "strided": F.leaky_relu(self.strided(x), 0.1),
            "same": F.relu6(self.same(x)),
            "up": self.up(x),
            "line": self.line(x.flatten(2)),
            "normed": self.groups(x) + self.instances(x) + self.rms(x),
            "pooled": F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(x, 3, 2, 1, True, False),
            "adaptive": F.adaptive_avg_pool2d(x, (4, 3)),
            "resized": F.interpolate(x, scale_factor=2) + F.interpolate(x, (18, 14), mode="bilinear"),
            "left": self.mix @ x,
            "products": torch.einsum("bchw,bcgw->bhg", x, x) + (x[:, 0] @ x[0, 0, 0])[..., None],
            "causal": F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:4], is_causal=True, enable_gqa=True),
            "empty": F.scaled_dot_product_attention(x, x, x, x[:, :1, :, :1] > 0),
        }


def matrices(rows, columns):
    whole = torch.randint(-9, 10, (rows, columns), generator=torch.Generator().manual_seed(1))
    return {"x": noise(rows, columns), "n": whole}


@pytest.mark.filterwarnings(
    "error:.*takes only the sizes", "error:.*does not match", "ignore:Using padding='same'"
)
@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        (Pointwise, [matrices(3, 8), matrices(1, 37)]),
        (Moves, [matrices(3, 8), matrices(5, 21)]),
        (Layers, [{"x": noise(2, 6, 9, 7)}, {"x": noise(3, 6, 9, 7)}]),
    ],
)
def test_ops_match_pytorch(kind, cases, tmp_path):
    module = randomized(kind())
    artifact = tvm_stack.build(module, CPU, example_inputs=cases[0], output=tmp_path / "a")
    for inputs, outputs in zip(cases, run(artifact, cases), strict=True):
        assert_same(outputs, expected(module, inputs))


class Edges(nn.Module):
    def forward(self, x, y, n, u):
        pairs = torch.stack([x, y], 1)
        return {
            "sign": x.sign(),
            "floor_divide": x // y,
            "remainder": x % y,
            "times zero": torch.stack([x * 0, x.add(y, alpha=0), F.leaky_relu(x, 0.0)]),
            "count": pairs.norm(0, 1),
            "max_pool": F.max_pool1d(pairs, 2, 1, 1),
            "bf16": x.bfloat16().float(),
            "wrapped": torch.stack([n * 3 % 3, (n + 1 > n).long()]),
            "unsigned": torch.stack([u.sign(), -u, u[:, None].any(1)]),
        }


def test_ops_match_pytorch_on_nan_infinities_and_the_ends_of_integers(tmp_path):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 1, -1, 0.1, -2.5, 1e6])
    x, y = torch.cartesian_prod(values, values).T
    inputs = {
        "x": x,
        "y": y,
        "n": torch.tensor([2**63 - 1, -(2**63), 5]),
        "u": torch.tensor([0, 1, 200]).byte(),
    }
    artifact = tvm_stack.build(
        Edges(), CPU, example_inputs=inputs, dynamic_shapes=False, output=tmp_path / "a"
    )
    assert_same(run(artifact, [inputs])[0], expected(Edges(), inputs), 1e-7)
