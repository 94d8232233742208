"""ALiBi's slopes and chunked attention match Transformers."""

import torch
from transformers import masking_utils
from transformers.models.llama import modeling_llama

from tests.compiler.comparing import build_and_compare
from tests.models import tiny_model
from tvm_stack.ops import Attention

SLOPES = (0.5, 0.25, 0.125, 0.0625, 0.03125, 0.015625)


def test_slopes_and_chunks(tmp_path, monkeypatch):
    """On a Llama that is given Llama 4's mask, and BLOOM's bias by the key's position."""
    forward, eager = modeling_llama.LlamaAttention.forward, modeling_llama.eager_attention_forward

    def biased(module, query, key, value, mask, *, slopes, **options):
        bias = torch.tensor(slopes)[:, None, None] * torch.arange(key.shape[2])
        return eager(module, query, key, value, mask + bias, **options)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", masking_utils.create_chunked_causal_mask)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", biased)
    monkeypatch.setattr(
        modeling_llama.LlamaAttention,
        "forward",
        lambda *args, **named: forward(*args, **named, slopes=SLOPES),
    )
    ops = build_and_compare(tiny_model(num_hidden_layers=1, attention_chunk_size=20), tmp_path)
    (op,) = (op for op in ops if isinstance(op, Attention))
    assert (op.window, op.chunked, op.slopes) == (20, True, SLOPES)
