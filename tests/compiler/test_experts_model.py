"""A quantized mixture of experts, built once for the CPU and for an emulated GPU."""

import re

import msgspec
import numpy as np
import pytest

import tvm_stack
from tests.backends.cuda.harness import PROFILES
from tests.emulator import selftest, stepping
from tests.emulator.process import emulate
from tests.models import BEST_VARIANT, expected_logits, run_interleaved, save, tiny_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.ops import AnyOp, Chain, GroupedLinear, Linear, TopK

TEXT = np.random.default_rng(0).integers(3, 259, 24)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gate and up suit a matrix unit. Down has 43 columns, so each choice's last group is short."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 43, "num_attention_heads": 4, "head_dim": 16}
    routing = {"num_experts": 6, "num_experts_per_tok": 2, "norm_topk_prob": True}
    model = tiny_model("qwen3_moe", num_hidden_layers=1, **sizes, **routing)
    model.set_experts_implementation("eager")
    folder = tmp_path_factory.mktemp("experts")
    targets = [BEST_VARIANT, "cuda-sm80"]
    return model, tvm_stack.build(save(model, folder / "model"), targets, "q8", output=folder / "out")


def ops(library, kind):
    found = (msgspec.json.decode(spec, type=AnyOp | Chain) for _, spec in library.kernel_specs if spec)
    return [op for op in found if isinstance(op, kind)]


def check(logits, model):
    """Rounding may tip a close choice, which moves that token far more than the others."""
    expected = expected_logits(model, TEXT)
    errors = np.sqrt(np.square(logits - expected).mean(axis=1)) / expected.std()
    assert np.quantile(errors, 0.8) < 0.04, errors


def test_the_gate_is_fused_and_the_router_stays_f32(built):
    cpu, gpu = libraries = read_manifest(built[1]).libraries
    for library in libraries:
        down, up = sorted(ops(library, GroupedLinear), key=lambda op: op.shared_input)
        assert up.linear.matrix.paired and up.linear.activation and not down.linear.activation
        assert up.linear.quantized_input == down.linear.quantized_input == (library is cpu)
        assert (up.linear.x_dtype == "float16") == (library is gpu)
        (router,) = (op for op in ops(library, Linear) if op.matrix.rows == 6)
        assert router.matrix.format.name == "f32" and ops(library, TopK) == [TopK(6, 2)]
    assert any(k.tensor_cores for k in gpu.kernels if k.name.startswith("grouped_linear_q8_6x86x64_gated"))
    others = " ".join(name for name, spec in gpu.kernel_specs if not spec)
    assert "mix" in others and not re.search("gather|sum|divide|add", others)


def test_the_cpu_matches_transformers_with_the_same_bits_in_any_batch(built):
    model, artifact = built
    with tvm_stack.load(artifact, "cpu", threads=1) as loaded:
        (whole,) = run_interleaved(loaded.runner, [TEXT], [[24]])
    with tvm_stack.load(artifact, "cpu", threads=2) as loaded:
        mixed, _ = run_interleaved(loaded.runner, [TEXT, TEXT[::-1]], [[1, 0], [19, 7], [1, 1], [3, 16]])
    np.testing.assert_array_equal(mixed, whole)
    check(whole, model)
    found = selftest.run(artifact, "cpu")
    assert found.passed and found.kernels == len(read_manifest(artifact).libraries[0].kernel_specs), found


def test_the_gpu_matches_transformers_and_passes_its_self_test(built):
    model, artifact = built
    check(emulate(PROFILES["ordinary"], stepping.logits, artifact, TEXT, [19, 1, 1, 3]), model)
    found = emulate(PROFILES["ordinary"], selftest.run, artifact, "cuda")
    assert found.passed and found.kernels == len(read_manifest(artifact).libraries[1].kernel_specs), found
