"""Builds of models with outlier channels, beside Transformers on other tokens than the build measured."""

import copy
import json

import numpy as np
import pytest
import torch

import tvm_stack
from tests.backends.cuda.harness import PROFILES
from tests.checkpoints.gguf_writer import write_gguf
from tests.command_line import in_process
from tests.emulator import selftest
from tests.emulator.process import emulate
from tests.models import BEST_VARIANT, expected_logits, save, tiny_model
from tests.quant import outliers
from tests.quant.outliers import EXPERTS, planted, unmended
from tests.quant.test_recipes import TEXT, save_byte_tokenizer
from tests.test_selftest import rewritten
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.weight_files import WeightFiles
from tvm_stack.errors import BuildError
from tvm_stack.formats import dequantize
from tvm_stack.selftest.answers import Answers, mean_divergence

TOKENS = np.random.default_rng(9).integers(259, size=200).tolist()
DENSE = outliers.after_norm, outliers.large_columns, outliers.into_down, outliers.values, outliers.into_head
SLOW_ROPE = {"kind": "qwen2", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
GPT2 = {"kind": "gpt2", "head_dim": None, "num_key_value_heads": None, "intermediate_size": None}


def build(model, folder, *arguments, **options):
    source = save(model, folder / "model")
    return tvm_stack.build(source, BEST_VARIANT, *arguments, output=folder / "out", **options)


def logprobs(artifact, tokens=TOKENS):
    with tvm_stack.load(artifact) as loaded:
        return loaded.logprobs(tokens)


def loss(model, artifact, tokens=TOKENS):
    return mean_divergence(expected_logits(model, tokens), logprobs(artifact, tokens))


def stored(artifact):
    """The values of each quantized or widened matrix, by parameter, as the source lays them out."""
    manifest, found = read_manifest(artifact), {}
    with WeightFiles(artifact, manifest) as files:
        for weight in (weight for weight in manifest.weights if len(weight.shape) == 2):
            arrays = files.read_rows(weight, np.arange(weight.shape[0]))
            values = torch.from_numpy(dequantize(arrays, weight.format, weight.shape[1]))
            parts = values.split([part.rows for part in weight.parts])
            found |= dict(zip(weight.parts, parts, strict=True))
    return found


def test_a_sound_model_is_left_alone_and_its_recorded_loss_is_the_real_one(llama, artifact):
    manifest, tokens = read_manifest(artifact), Answers.read(artifact).tokens
    rounding = manifest.rounding
    assert not (rounding.rescaled or rounding.widened or rounding.wider_pages)
    assert not any(weight.shifts for weight in manifest.weights)
    assert rounding.unmended_loss == rounding.loss == pytest.approx(loss(llama[0], artifact, tokens), rel=0.2)


def test_outliers_before_every_matmul_move_into_the_weights(tmp_path):
    model, built = planted(*DENSE), tmp_path / "out"
    done = in_process("build", save(model, tmp_path / "model"), "--target", BEST_VARIANT, "-o", built)
    assert "Moved the scale of outlier channels into model.layers.0.self_attn.q_proj+" in done.stderr
    rounding = read_manifest(built).rounding
    assert len(rounding.rescaled) == 6 and not rounding.widened and rounding.unmended_loss > 0.5
    assert loss(model, built) < 0.002  # without the outliers it is 0.0013
    assert "matrices rescaled: 6" in in_process("inspect", built).stdout
    report = json.loads(in_process("verify", built, "--tokens", 100, "--layers", 20, "--json").stdout)
    assert report["agrees"] and sum(each["kl"] for each in report["layers"]) < 0.002


@pytest.mark.parametrize(
    ("plants", "kind", "options", "most", "rescaled", "pages"),
    [
        ([outliers.after_norm, outliers.values], {}, {"quant": "q4", "kv": "q8"}, 0.12, 3, ((1, "float16"),)),
        ([outliers.keys], SLOW_ROPE, {"kv": "q8"}, 0.002, 0, ((0, "float16"),)),
        ([outliers.into_head], {"tie_word_embeddings": True}, {}, 0.002, 1, ()),
        ([outliers.after_layer_norm], GPT2, {}, 0.001, 2, ()),
    ],
    ids=["q4 and values", "keys", "tied head", "layer norm"],
)
def test_a_mended_build_loses_what_a_sound_one_does(tmp_path, plants, kind, options, most, rescaled, pages):
    model = planted(*plants, **kind)
    rounding = read_manifest(built := build(model, tmp_path, **options)).rounding
    assert (len(rounding.rescaled), rounding.widened, rounding.wider_pages) == (rescaled, {}, pages)
    assert loss(model, built) < most < rounding.unmended_loss / 3


def test_a_gpu_runs_a_rescaled_input_and_values_that_overflowed_f16(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "head_dim": 16}
    model = planted(outliers.past_f16, outliers.into_down, **sizes)
    built = tvm_stack.build(save(model, tmp_path / "model"), "cuda-sm80", kv="q8", output=tmp_path / "out")
    rounding = read_manifest(built).rounding
    assert rounding.rescaled == ("model.layers.0.mlp.down_proj.weight",)
    assert rounding.widened == {"model.layers.0.self_attn.o_proj.weight": "f32"}
    assert rounding.wider_pages == ((0, "float32"),)
    found = emulate(PROFILES["ordinary"], selftest.run, built, "cuda")
    assert found.passed and found.divergence < 0.01, found


def test_experts_on_two_ranks(tmp_path):
    model = planted(outliers.into_experts, kind="mixtral", num_hidden_layers=1, **EXPERTS)
    built = build(model, tmp_path, tensor_parallel=2)
    assert len(read_manifest(built).rounding.rescaled) == 2
    expected, ours = expected_logits(model, TOKENS), logprobs(built)
    each = [mean_divergence(*rows) for rows in zip(expected[:, None], ours[:, None], strict=True)]
    assert np.quantile(each, 0.9) < 0.002  # at a near tie, a few tokens take another expert


def test_calibration_and_a_budget_work_on_the_mended_matrices(tmp_path):
    model, source = planted(outliers.after_norm), tmp_path / "model"
    save_byte_tokenizer(save(model, source))
    (tmp_path / "text").write_text(TEXT)
    options = {"size": "2MB", "keep": "mlp=q4", "calibrate": tmp_path / "text", "calibration_tokens": 512}
    built = tvm_stack.build(source, BEST_VARIANT, output=tmp_path / "out", **options)
    rounding, tokens = read_manifest(built).rounding, Answers.read(built).tokens
    assert len(rounding.rescaled) == 2 and loss(model, built) < 0.06
    assert rounding.loss == pytest.approx(loss(model, built, tokens), rel=0.2)


def test_a_quantized_source_keeps_its_values_and_gets_a_wider_input(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
    model = planted(outliers.after_norm, num_hidden_layers=1, **sizes)
    path = write_gguf(model, tmp_path / "model.gguf", lambda name: "Q8_0")
    manifest = read_manifest(built := tvm_stack.build(path, BEST_VARIANT, output=tmp_path / "out"))
    assert list(manifest.rounding.widened.values()) == ["f32"] and not manifest.requantized
    assert all(torch.equal(rows, model.get_parameter(part.source)) for part, rows in stored(built).items())
    assert loss(model, built) < 0.002 < manifest.rounding.unmended_loss / 10


def amplifying():
    """No matrix stands out, but its logits lie so far apart that q8's usual error matters."""
    model = tiny_model(num_hidden_layers=1)
    model.lm_head.weight.data *= 100
    return model


def test_a_loss_that_is_spread_out_is_mended_by_wider_formats(tmp_path):
    rounding = read_manifest(built := build(model := amplifying(), tmp_path)).rounding
    assert rounding.widened and rounding.loss <= 0.025 < rounding.unmended_loss
    assert loss(model, built) < 0.05


def test_what_cannot_be_mended_is_refused(tmp_path):
    with pytest.raises(BuildError, match=r"nats from its source.*0.05 is allowed.*model.layers.0.*--keep"):
        build(amplifying(), tmp_path, keep="*=q8")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("plant", "kind", "kv"), [(outliers.after_norm, {}, None), (outliers.keys, SLOW_ROPE, "q8")]
)
def test_the_self_test_fails_an_unmended_build_as_verify_does(tmp_path, plant, kind, kv):
    model = planted(plant, **kind)
    with unmended():
        built = build(model, tmp_path, kv=kv)
    found = selftest.run(built, BEST_VARIANT)
    assert found.disagreement is None and "nats from its source" in found.problem
    assert found.divergence == pytest.approx(loss(model, built, Answers.read(built).tokens), rel=0.15)


@pytest.mark.parametrize("spread", [0.3, 2, 8])
@pytest.mark.parametrize("spoiled", [slice(None), slice(3, None, 4)], ids=["all tokens", "some tokens"])
def test_stored_answers_estimate_the_whole_divergence(spread, spoiled):
    random = np.random.default_rng(0)
    source = random.normal(0, spread, (64, 20_000)).astype(np.float32)
    ours = source.copy()
    ours[spoiled] += random.normal(0, 0.5, ours[spoiled].shape)
    estimate = Answers.of(np.arange(64), source).divergence(ours)
    assert estimate == pytest.approx(mean_divergence(source, ours), rel=0.25)


def test_answers_without_a_sample_of_the_tail_still_serve(artifact, tmp_path):
    def shorten(manifest):
        answers = json.loads((tmp_path / "old/selftest.json").read_text())
        earlier = {key: answers[key][:24] for key in ("tokens", "likeliest", "logprobs")}
        (tmp_path / "old/selftest.json").write_text(json.dumps(earlier))
        return manifest

    found = selftest.run(rewritten(artifact, tmp_path / "old", shorten), BEST_VARIANT)
    assert found.passed and 0 < found.divergence < 0.01


def test_the_large_errors_of_gpt_oss_at_q4_are_tokens_that_took_another_expert(tmp_path):
    model = tiny_model("gpt_oss", sliding_window=7, **EXPERTS)
    built, rounded = build(model, tmp_path, "q4"), copy.deepcopy(model)
    for part, rows in stored(built).items():
        parameter = rounded.get_parameter(part.source).data
        view = parameter.mT if part.transposed else parameter
        view.copy_(rows.view(view.shape))

    def routed(each):
        chosen = []
        for layer in each.model.layers:
            layer.mlp.router.register_forward_hook(lambda _, __, out: chosen.append(out[2].sort().values))
        return expected_logits(each, TOKENS), torch.cat(chosen, dim=1)

    def errors(logits, expected):
        difference = logits - expected
        return np.abs(difference - difference.mean(axis=1, keepdims=True)).max(axis=1) / expected.std(axis=1)

    (exact, first), (coarse, second), ours = routed(model), routed(rounded), logprobs(built)
    moved = (first != second).any(dim=1).numpy()
    # Transformers itself has those errors with these weights, and only where a router chose otherwise.
    assert errors(coarse, exact)[~moved].max() < 1.5 and errors(coarse, exact)[moved].max() > 2.5
    assert np.quantile(errors(ours, coarse), 0.9) < 0.1
    assert selftest.run(built, BEST_VARIANT).passed
