"""Each weight format, through a whole model whose widths the group does not divide."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import tvm_stack
from tests.kernels.harness import VARIANTS
from tests.models import BEST_VARIANT, expected_logits, run_interleaved, save, tiny_model
from tests.quant.outliers import unmended
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import BuildError, GenerationError
from tvm_stack.formats import FORMATS, dequantize, quantize

TEXTS = np.random.default_rng(0).integers(3, 259, (2, 40))
STEPS = [(19, 0), (1, 33), (20, 7)]


def with_stored_weights(artifact):
    """The source model, holding the values that the artifact's weights stand for."""
    model, manifest = tiny_model(tie_word_embeddings=True), read_manifest(artifact)
    stored = {
        key: array for name in manifest.weight_files for key, array in load_file(artifact / name).items()
    }
    for weight in manifest.weights:
        values = dequantize([stored[name] for name in weight.arrays], weight.format, weight.shape[-1])
        for part, rows in zip(
            weight.parts, torch.tensor(values).split([p.rows for p in weight.parts]), strict=True
        ):
            model.get_parameter(part.source).data = rows
    return model


def relative_error(logits, expected):
    return np.sqrt(np.square(logits - expected).mean()) / expected.std()


@pytest.mark.parametrize(("quant", "tolerance"), [("q4", 0.03), ("f16", 1e-3), ("bf16", 1e-3)])
def test_format_matches_its_dequantized_source(quant, tolerance, llama, tmp_path):
    artifact = tvm_stack.build(llama[1], BEST_VARIANT, quant, output=tmp_path / "out")
    source = with_stored_weights(artifact)
    with tvm_stack.load(artifact) as model:
        for text, logits in zip(TEXTS, run_interleaved(model.runner, TEXTS, STEPS), strict=True):
            assert relative_error(logits, expected_logits(source, text)) < tolerance


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_is_right_and_gives_the_same_bits_at_any_thread_count(artifact, variant):
    results = []
    for threads in (1, 2, 3):
        with tvm_stack.load(artifact, variant, threads=threads) as model:
            assert model.runner.choice.library.target == variant
            results.append(model.logprobs(TEXTS[0]))
    expected = torch.tensor(expected_logits(with_stored_weights(artifact), TEXTS[0])).log_softmax(-1).numpy()
    assert relative_error(results[0], expected) < 0.03  # int8 activations
    np.testing.assert_array_equal(results[1], results[0])
    np.testing.assert_array_equal(results[2], results[0])


def test_tied_embeddings_are_stored_and_loaded_once(artifact):
    manifest = read_manifest(artifact)
    tables = [weight.name for weight in manifest.weights if weight.shape == (259, 72)]
    assert tables == ["model.embed_tokens.weight"]
    assert [parameter.weight for parameter in manifest.libraries[0].parameters].count(tables[0]) == 1


@pytest.mark.parametrize(("name", "steps"), [("q8", 254), ("q4", 8)])
@pytest.mark.parametrize("size", [1e-5, 1.0, 1e4])
def test_rounding_error_is_within_one_step(name, steps, size):
    values = np.random.default_rng(0).standard_normal((5, 172), np.float32) * np.float32(size)
    values[0] = 0
    error = dequantize(quantize(values, FORMATS[name]), FORMATS[name], 172) - values
    smallest_scale = 2.0**-24
    assert np.abs(error).max() <= 1.01 * np.abs(values).max() / steps + 4 * smallest_scale
    assert not error[0].any()


def test_a_weight_too_large_for_f16_is_refused_by_name(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = 1e6
    with pytest.raises(BuildError, match=r"down_proj.weight.*do not fit f16.*bf16"):
        tvm_stack.build(save(model, tmp_path / "model"), BEST_VARIANT, "f16", output=tmp_path / "out")


def test_values_too_large_for_the_f16_cache_fail_the_request(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e5
    with unmended():  # as if the build's sample text had not met them
        artifact = tvm_stack.build(save(model, tmp_path / "model"), BEST_VARIANT, output=tmp_path / "out")
    with tvm_stack.load(artifact) as loaded, pytest.raises(GenerationError, match="NaN or infinite"):
        loaded.generate([5, 6, 7], max_tokens=3)
