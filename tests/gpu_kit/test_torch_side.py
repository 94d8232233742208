"""What can be shown of PyTorch's side without a GPU."""

import pytest
import torch

from benchmarks.gpu_kit.torch_client import Torch, TorchError
from benchmarks.gpu_kit.torch_side import workloads

HEADS = {"op": "attention", "heads": 4, "kv_heads": 2, "head_dim": 8, "sequences": 3, "context": 20}


@pytest.mark.parametrize(
    ("request_", "shape"),
    [
        ({"op": "linear", "tokens": 3, "rows": 24, "columns": 16}, (3, 24)),
        ({**HEADS, "tokens": 1}, (3, 4, 1, 8)),
        ({**HEADS, "tokens": 20}, (3, 4, 20, 8)),
    ],
)
def test_each_copy_has_inputs_of_its_own(request_, shape):
    first, second = (call() for call in workloads({**request_, "dtype": "float16", "copies": 2}, "cpu"))
    assert first.shape == shape and first.dtype == torch.float16 and first.isfinite().all()
    assert not torch.equal(first, second)


def test_a_torch_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    client = Torch(0)
    for _ in range(2):
        with pytest.raises(TorchError, match="sees no GPU"):
            client.ask("release")


def test_no_torch_says_so(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(TorchError, match="not installed"):
        Torch(0).ask("release")
