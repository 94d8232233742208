"""Settings under which Transformers generates something other than its pass over a whole text."""

import pytest
import torch

from benchmarks import tiny_models
from tests.checkpoints.reading import read
from tests.compiler.comparing import fused_graph
from tests.models import save, tiny_model
from tvm_stack.errors import UnsupportedModelError


def agreeing_tokens(model, prompt=3, count=9):
    """The length up to which `generate` gives the logits of a pass without a cache."""
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    with torch.no_grad():
        made = model.generate(torch.arange(5, 5 + prompt)[None], max_new_tokens=count, **options)
        whole = model(made.sequences[:, :-1], use_cache=False).logits[0, prompt - 1 :]
    close = (torch.cat(made.logits) - whole).abs().amax(1) < 1e-3 * whole.std()
    return prompt - 1 + int(close.cumprod(0).sum())


def test_a_cache_that_only_the_last_loop_writes(tmp_path):
    model = tiny_models.tiny_model(tiny_models.tiny_config("dory", recurrent_kv_cache_mode="last_loop"))
    assert agreeing_tokens(model) == 3
    with pytest.raises(UnsupportedModelError, match=r"recurrent_kv_cache_mode to 'last_loop'.*'per_loop'"):
        fused_graph(read(save(model, tmp_path)))


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_window_that_only_the_cache_has_bounds_the_context(tmp_path, key):
    model = tiny_model(num_hidden_layers=1, **{key: 6})
    source = read(save(model, tmp_path))
    with pytest.warns(UserWarning, match=f"context is 6 tokens, not 700. Transformers applies the {key}"):
        fused_graph(source)
    assert source.max_context == agreeing_tokens(model) == 6
