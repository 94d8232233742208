"""Calibrating on a text that the model writes: by default, when asked, and not at all."""

import shlex

import numpy as np
import pytest

import tvm_stack
from tests.command_line import in_process
from tests.conformance.rotation import also
from tests.models import BEST_VARIANT, save, tiny_model
from tests.quant.outliers import EXPERTS, unmended
from tests.quant.test_recipes import save_byte_tokenizer
from tvm_stack.artifact.manifest import Calibration
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.rebuilding import rebuild_command
from tvm_stack.artifact.weights import Weight
from tvm_stack.building import language, own_text
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.quant import calibrate, effort, mending


@pytest.fixture(scope="module", autouse=True)
def as_asked():
    with unmended():
        yield


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    save_byte_tokenizer(folder := tmp_path_factory.mktemp("tiny"))
    return save(tiny_model(num_hidden_layers=1, tie_word_embeddings=True), folder)


@pytest.fixture(scope="module")
def plain(checkpoint, tmp_path_factory):
    """Its weights are random, so the default does not calibrate it."""
    done = build(checkpoint, folder := tmp_path_factory.mktemp("plain"))
    assert "cannot predict a sample text" in done.stderr and read_manifest(folder).calibration is None
    return folder


@pytest.fixture
def as_if_trained(monkeypatch):
    monkeypatch.setattr(mending, "_BY_CHANCE", 2)
    monkeypatch.setattr(effort, "_TOKENS_UP_TO", {10**9: 512})


def build(checkpoint, output, *flags, target=BEST_VARIANT):
    done = in_process("build", checkpoint, "--quant", "q4", "--target", target, *flags, "-o", output)
    assert done.returncode == 0, done.stderr
    return done


def weights(artifact):
    return (artifact / "weights-000.safetensors").read_bytes()


@pytest.mark.usefixtures("as_if_trained")
def test_the_default_loses_less_and_repeats_in_any_batch(checkpoint, plain, tmp_path, monkeypatch):
    done = build(checkpoint, artifact := tmp_path / "default")
    manifest = read_manifest(artifact)
    assert "--no-calibrate is quicker" in done.stderr
    assert manifest.calibration == Calibration("", "", 512, 512)
    assert manifest.rounding.loss < 0.9 * read_manifest(plain).rounding.loss
    assert {path.name for path in artifact.rglob("*")} == {path.name for path in plain.rglob("*")}
    assert "512 tokens of the model's own text" in in_process("inspect", artifact).stdout

    flags = ["--calibrate", "--calibration-tokens", "512"]
    assert shlex.join(flags) in rebuild_command(manifest, artifact)
    assert "--no-calibrate" in rebuild_command(read_manifest(plain), plain)
    monkeypatch.setattr(own_text, "_BATCH", 3)
    monkeypatch.setattr(own_text, "thread_count", lambda _: 1)
    build(checkpoint, tmp_path / "asked", *flags, target="cpu-portable")
    assert weights(tmp_path / "asked") == weights(artifact)


@pytest.mark.usefixtures("as_if_trained")
def test_it_can_be_declined(checkpoint, plain, tmp_path):
    assert "alibrat" not in build(checkpoint, tmp_path / "out", "--no-calibrate").stderr
    assert weights(tmp_path / "out") == weights(plain)
    both = in_process("build", checkpoint, "--calibrate", "--no-calibrate")
    assert both.returncode and "--calibrate is not for a build with --no-calibrate" in both.stderr


@pytest.mark.usefixtures("as_if_trained")
@pytest.mark.parametrize(("factor", "reason"), [(1.3, "gave a KL divergence of"), (np.inf, "overflowed")])
def test_a_default_that_does_harm_is_undone(checkpoint, plain, tmp_path, monkeypatch, factor, reason):
    usual = calibrate.round_with_feedback
    monkeypatch.setattr(language, "write_own_text", lambda *_: np.arange(128, dtype=np.int32)[None])
    monkeypatch.setattr(
        calibrate, "round_with_feedback", lambda values, x, *rest: usual(values * factor, x * factor, *rest)
    )
    with pytest.warns(UserWarning, match=reason):
        artifact = tvm_stack.build(checkpoint, BEST_VARIANT, "q4", output=tmp_path / "out")
    assert weights(artifact) == weights(plain)
    assert read_manifest(artifact).rounding == read_manifest(plain).rounding


def test_a_model_that_does_not_fit_is_refused_with_a_remedy(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TVMSTACK_FREE_MEMORY", "1000")
    with pytest.raises(BuildError, match=r"must run on this machine's CPU.*--no-calibrate"):
        tvm_stack.build(checkpoint, BEST_VARIANT, "q4", calibrate=True, output=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "options", "ranks"),
    [
        ("llama", {"tie_word_embeddings": True, "max_position_embeddings": 100}, 1),
        *also(
            ("llama", {}, 2),
            ("mixtral", EXPERTS | {"sliding_window": 7}, 1),
            ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, 1),
        ),
    ],
)
def test_a_model_with_no_tokenizer_writes_ids(kind, options, ranks, tmp_path):
    source = save(tiny_model(kind, **{"num_hidden_layers": 1} | options), tmp_path / "source")
    asked = {"calibrate": True, "calibration_tokens": 256, "tensor_parallel": ranks}
    manifest = read_manifest(tvm_stack.build(source, BEST_VARIANT, "q4", **asked, output=tmp_path / "out"))
    assert 250 < manifest.calibration.tokens <= 256 and manifest.rounding.loss < 0.1


@pytest.mark.parametrize(
    ("form", "billions", "tokens", "said"),
    [
        ("q8", 1, 0, None),
        ("q4", 1.7, 2048, "Calibrating"),
        ("q4", 4, 1024, "Calibrating"),
        ("q4", 8.2, 512, "Calibrating"),
        ("q4", 30, 0, "over 9 billion parameters. --calibrate"),
    ],
)
def test_the_default_is_bounded(form, billions, tokens, said):
    matrices = [Weight("w", (int(billions * 10**6), 1000), FORMATS[form], ())]
    found = effort.default_effort(matrices, matrices, predicts_text=True)
    assert found.tokens == tokens and (said in found.note if said else found.note is None)
