"""Integers have 32 bits, and the build's short check would not see a late overflow."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.compiler.comparing import fused_graph, open_source
from tests.models import save, tiny_model
from tvm_stack.errors import UnsupportedModelError


def test_an_integer_that_outgrows_32_bits_late_in_the_context(tmp_path, monkeypatch):
    def forward(self, x):
        return x + (torch.arange(x.shape[1]) * 2**22 % 7)[:, None]

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    fits, overflows = (
        open_source(save(tiny_model(num_hidden_layers=1, max_position_embeddings=n), tmp_path / str(n)))
        for n in (512, 513)
    )
    assert fused_graph(fits)["layers"]
    with pytest.raises(UnsupportedModelError, match=r"more than 32 bits: mul\.\w+ in model\.layers\.0\.mlp"):
        fused_graph(overflows)
