"""What can be shown of PyTorch's baseline without a GPU."""

import sys

import pytest

from benchmarks.gpu_kit.outcomes import Skipped
from benchmarks.gpu_kit.torch_client import ask_torch
from benchmarks.gpu_kit.torch_side import measure
from benchmarks.shaped_model import qwen3_config

CONFIG = qwen3_config(layers=2, hidden=32, heads=4, kv_heads=2, head_dim=16, mlp=48, vocabulary=50).to_dict()


def test_each_step_draws_a_token_for_each_sequence_and_a_matmul_is_one_copy_s_time():
    def size(work):
        """In place of seconds."""
        made = work()
        return sum(each.numel() for each in made) if isinstance(made, list) else len(made)

    found = measure(
        CONFIG, {"decode": (3, 1, 20), "prefill": (1, 20, 20)}, {"m": (24, 16, [1, 5])}, "cpu", size
    )
    assert found == {"steps": {"decode": 3, "prefill": 1}, "matmuls": {"m": {1: 24, 5: 120}}}


def test_a_torch_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Skipped, match="sees no GPU"):
        ask_torch(sys.executable, "baseline", kind="cuda", index=0, config=CONFIG, steps={}, matmuls={})
