"""The library for sm_90a: its code, the chips that may load it, and a model served from packed weights."""

import numpy as np
import pytest
from msgspec.structs import replace

import tvm_stack
from tests.backends.cuda.harness import HOPPER, export
from tests.conformance.specs import attention_op
from tests.conformance.test_matmul import GATED
from tests.emulator import engine
from tests.emulator.process import emulate
from tests.models import expected_logits, save, tiny_model
from tvm_stack.backends.cuda.backend import CudaBackend
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Linear, Matrix
from tvm_stack.runtime.cuda import driver as cuda


def test_products_are_asynchronous_and_no_activation_is_read_as_a_constant(tmp_path):
    gated = Linear(Matrix(24576, 4096, FORMATS["q4"], paired=True), activation=GATED, x_dtype="float16")
    specs = {
        "gated": ("linear", gated),
        "residual": (
            "linear",
            Linear(Matrix(4096, 4096, FORMATS["q8"]), True, None, True, x_dtype="float16"),
        ),
        "attention": ("attention", attention_op(32, 8, 128, window=4096)),
    }
    export(CudaBackend(HOPPER), specs, tmp_path)
    log, ptx = ((tmp_path / name).read_text() for name in ("ptxas-sm_90.log", "kernels.ptx"))
    assert "Performance Loss" not in log and "ignored" not in log and "ld.global.nc" not in ptx
    kernels = {entry.partition("(")[0]: entry for entry in ptx.split(".entry ")[1:]}
    assert log.count(" 0 bytes spill stores") == len(kernels)
    assert all("griddepcontrol.wait" in entry for entry in kernels.values())
    for name, entry in kernels.items():
        if not name.startswith("attention") or name == "attention_kernel_1":
            product = "mma.sync" if name.endswith("_kernel") else "wgmma.mma_async"  # the first has 8 tokens
            assert product in entry and "cp.async.bulk.tensor" in entry, name


@pytest.mark.parametrize(("chip", "runs"), [(89, False), (90, True), (100, False), (120, False)])
def test_only_its_own_chip_loads_it(monkeypatch, chip, runs):
    monkeypatch.setattr(cuda, "capability", lambda index: chip)
    monkeypatch.setattr(cuda, "driver_version", lambda: 13000)
    assert (cuda.obstacle(CudaBackend(HOPPER).requirements, 0) is None) == runs


@pytest.mark.parametrize("change", [{"cubins": (90, 100)}, {"ptx": 80}, {"int8_dot": True}])
def test_a_profile_that_wgmma_cannot_serve_is_refused(change):
    with pytest.raises(BuildError, match="only sm_90 has"):
        CudaBackend(replace(HOPPER, **change))


def test_a_model_with_a_tied_head_gives_transformers_answers(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model(**sizes, head_dim=64, tie_word_embeddings=True)
    artifact = tvm_stack.build(save(model, tmp_path / "source"), HOPPER.name, "f16", output=tmp_path / "out")
    rng = np.random.default_rng(0)
    first, tail, short, long = (rng.integers(4, 259, size).tolist() for size in (37, 5, 2, 75))
    completions, _, _ = emulate(HOPPER, engine.answer, artifact, first, [first[:34] + tail, short, long])
    for done in completions:
        logits = expected_logits(model, done.prompt_token_ids + done.token_ids[:-1])[-len(done.token_ids) :]
        expected = logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))
        for entry, row in zip(done.logprobs, expected, strict=True):
            np.testing.assert_allclose(list(entry.top.values()), row[list(entry.top)], atol=0.02)
    job = first, {"temperature": 0, "max_tokens": 4}
    ((done, _, calls),), _ = emulate(HOPPER, engine.serve, artifact, [[job]])
    assert calls["graph_launches"] == 3
    assert (
        done[0].token_ids == expected_logits(model, first + done[0].token_ids[:-1])[-4:].argmax(-1).tolist()
    )
