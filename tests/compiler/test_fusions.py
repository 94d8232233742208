"""Spellings of norms and activations that a decoder's own code may use."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.compiler.comparing import build_and_compare, compare_graph, fused_graph, open_source
from tests.models import save, tiny_model
from tvm_stack.ir.calls import module_calls
from tvm_stack.ops import Linear, Norm

SHIFT = torch.linspace(-1, 1, 72)


def fused_ops(folder, kind):
    model = tiny_model(num_hidden_layers=1)
    compare_graph(source := open_source(save(model, folder)), model, 20)
    return [call.op for call in module_calls(fused_graph(source)) if isinstance(call.op, kind)]


def test_a_spelled_layer_norm_is_one_kernel_with_its_weight_and_bias(monkeypatch, tmp_path):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return self.weight * ((x - mean) / torch.sqrt(variance + 1e-3)) + SHIFT

    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", forward)
    norms = [op for op in build_and_compare(tiny_model(num_hidden_layers=1), tmp_path) if type(op) is Norm]
    assert norms == [Norm(72, pytest.approx(1e-3), centered=True, weight=True, bias=True)] * 3


def test_a_centered_value_over_the_plain_root_mean_square_is_no_norm(monkeypatch, tmp_path):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)

    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", forward)
    assert fused_ops(tmp_path, Norm) == []


@pytest.mark.parametrize(
    ("activation", "paired"),
    [
        (lambda x: torch.nn.functional.leaky_relu(x, 0.2), True),
        (lambda x: torch.nn.functional.hardtanh(x, -0.1, 0.3), True),
        (lambda x: x.clamp(min=-torch.inf, max=0.2), False),  # the stored graph's JSON has no infinity
        (lambda x: x * 0 + x.tanh(), False),  # the product must stay, for NaN and infinity
    ],
    ids=["leaky", "hardtanh", "infinite", "zero"],
)
def test_an_activation_joins_gate_and_up_where_a_formula_can_hold_it(
    monkeypatch, tmp_path, activation, paired
):
    def forward(self, x):
        return self.down_proj(activation(self.gate_proj(x)) * self.up_proj(x))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    assert any(op.matrix.paired for op in fused_ops(tmp_path, Linear)) == paired
