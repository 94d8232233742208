"""Tiny encoder-decoders in rounded formats, on each kind of GPU."""

import pytest
import torch

import tvm_stack
from tests.backends.vulkan import building, lavapipe
from tests.dumps import passes_only_in
from tests.emulator import selftest
from tests.emulator.process import emulate, scratch
from tests.encoder_decoders import save_with_tokenizer, tiny_encoder_decoder
from tests.models import BEST_VARIANT
from tests.runtime.offload.builds import profile_of
from tools.emulator import hip
from tvm_stack.artifact.reader import read_manifest


def with_target(artifact, target):
    """Adds it from the stored graphs, and runs the whole self-test there."""
    dump = artifact.with_name("dump")
    with passes_only_in(), building.with_tools():
        tvm_stack.build(artifact, target, dump=dump, variants="none")
    if target.startswith("rocm"):
        hip.register_dump(scratch(), dump)
    call = selftest.run, artifact, target
    tested = lavapipe.on_lavapipe(*call) if "vulkan" in target else emulate(profile_of(target), *call)
    assert tested.passed and tested.divergence is not None, tested.problem


def test_activations_that_overflow_f16_are_mended_in_both_halves(tmp_path):
    """As in the larger T5 models, the input of each MLP's last matmul has a huge channel."""
    model = tiny_encoder_decoder("t5")
    with torch.no_grad():
        for block in (model.encoder.block[0], model.decoder.block[1]):
            mlp = block.layer[-1].DenseReluDense
            mlp.wi_0.weight[3] *= 1000
            mlp.wi_1.weight[3] *= 1000
            mlp.wo.weight[:, 3] /= 10**6
    source = save_with_tokenizer(model, tmp_path / "t5")
    artifact = tvm_stack.build(source, BEST_VARIANT, "f16", output=tmp_path / "out", variants="none")
    manifest = read_manifest(artifact)
    assert manifest.rounding.loss < 1e-3 < 1 < manifest.rounding.unmended_loss
    assert {weight.format.name for weight in manifest.towers["text"].weights if len(weight.shape) == 2} > {
        "f16"
    }
    with_target(artifact, "cuda-sm80")


def test_a_size_that_holds_all_at_q8_gives_the_encoder_that_too(tmp_path):
    source = save_with_tokenizer(tiny_encoder_decoder("t5"), tmp_path / "t5")
    artifact = tvm_stack.build(source, BEST_VARIANT, size="2MB", output=tmp_path / "out", variants="none")
    manifest = read_manifest(artifact)
    assert (manifest.quant, manifest.towers["text"].quant) == ("q8", "q8")


@pytest.mark.parametrize(
    ("kind", "options", "target"),
    [
        ("whisper", {"quant": "q8", "kv": "q8"}, "vulkan-subgroup"),
        ("t5", {"quant": "q4", "kv": "fp8", "calibrate": True, "keep": ["wo=q8"]}, "rocm-gfx1100"),
    ],
)
def test_rounded_weights_and_pages_pass_the_self_test(kind, options, target, tmp_path):
    source = save_with_tokenizer(tiny_encoder_decoder(kind), tmp_path / kind)
    artifact = tvm_stack.build(source, BEST_VARIANT, output=tmp_path / "out", variants="none", **options)
    assert bool(read_manifest(artifact).calibration) == ("calibrate" in options)
    with_target(artifact, target)
