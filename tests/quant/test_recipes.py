"""`--keep`, `--size` and `--calibrate`, and what `verify` and `inspect` say of their artifacts."""

import hashlib
import json
import shlex

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import tvm_stack
from tests.command_line import in_process
from tests.compiler.comparing import open_source
from tests.models import BEST_VARIANT, save, tiny_model
from tests.quant.outliers import unmended
from tvm_stack.artifact.manifest import Library, Requirements
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.rebuilding import rebuild_command
from tvm_stack.building import language as build
from tvm_stack.errors import BuildError
from tvm_stack.formats import ArrayType
from tvm_stack.ir.calls import module_calls
from tvm_stack.ops import Attention
from tvm_stack.quant.budget import folder_bytes
from tvm_stack.quant.recipe import read_recipe
from tvm_stack.quant.rules import match_rules
from tvm_stack.quant.samples import token_sequences
from tvm_stack.support.texts import reference_text

TEXT = reference_text("objects").replace(". ", ".\n")


def save_byte_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i + 3 for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


@pytest.fixture(autouse=True)
def as_asked():
    """These tests follow a loss that a build would otherwise mend."""
    with unmended():
        yield


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its down projection has one huge column that no input uses, so it loses by far the most at q4."""
    model, folder = tiny_model(num_hidden_layers=1, tie_word_embeddings=True), tmp_path_factory.mktemp("tiny")
    mlp = model.model.layers[0].mlp
    mlp.down_proj.weight.data[:, ::8], mlp.up_proj.weight.data[::8] = 2, 0
    save_byte_tokenizer(folder)
    (folder.parent / "a text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    return save(model, folder)


@pytest.fixture(scope="module")
def text(checkpoint):
    return checkpoint.parent / "a text.txt"


def formats(artifact):
    """By the last word of each matrix's name."""
    weights = [weight for weight in read_manifest(artifact).weights if len(weight.shape) == 2]
    return {part.source.split(".")[-2]: weight.format.name for weight in weights for part in weight.parts}


def test_rules_split_fused_matrices_and_calibration_is_recorded(checkpoint, text, tmp_path):
    rules = ["--keep", "self_attn=q4", "--keep", "v_proj=q8", "--keep", "up_proj=q4", "--keep", "lm_head=q4"]
    flags = ["--quant", "q8", *rules, "--calibrate", str(text), "--calibration-tokens", "1024"]
    done = in_process("build", checkpoint, "--target", BEST_VARIANT, *flags, cwd=tmp_path)
    artifact = tmp_path / done.stdout.strip()
    assert "-q8-mixed-calibrated-" in artifact.name
    assert formats(artifact) == {
        **dict.fromkeys(("embed_tokens", "q_proj", "k_proj", "o_proj", "up_proj"), "q4"),
        **dict.fromkeys(("v_proj", "gate_proj", "down_proj"), "q8"),
    }
    manifest, digest = read_manifest(artifact), hashlib.sha256(TEXT.encode()).hexdigest()
    assert (manifest.calibration.sha256, manifest.calibration.tokens) == (digest, 1024)
    words = [*flags[:2], "--variants", "none", *flags[2:], "--target", BEST_VARIANT]
    assert shlex.split(rebuild_command(manifest, artifact))[3:-2] == words
    shown = in_process("inspect", artifact).stdout
    assert "v_proj=q8, up_proj=q4" in shown and f"1024 tokens of {text} (SHA-256 {digest[:12]})" in shown

    report = json.loads(
        in_process("verify", artifact, "--text", text, "--tokens", 200, "--threads", 1, "--json").stdout
    )
    assert report["agrees"] and "0.8" in report["criterion"] and report["mean_kl"] < 0.02
    losses = [layer["kl"] for layer in report["layers"]]
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)
    assert (report["layers"][0]["name"], report["layers"][0]["format"]) == ("model.embed_tokens", "q4")
    shown = in_process("verify", artifact, "--tokens", 20, "--layers", 1, "--threads", 1).stdout
    assert "model.embed_tokens (q4): KL" in shown and "loses most, 2" not in shown


def test_a_size_is_spent_on_what_loses_most_and_counts_the_libraries(checkpoint, tmp_path, monkeypatch):
    def compile_libraries(_kind, graph, _backends, folder, *_):
        """In place of seconds of compiling: a library that grows with a second format, as real ones do."""
        count = len({call.weight.format for call in module_calls(graph) if call.weight})
        (folder / f"{count}.so").write_bytes(bytes(8000 * count))
        layers = [call.op for call in module_calls(graph) if isinstance(call.op, Attention)]
        pools = tuple(ArrayType((op.page_elements,), op.kv_dtype) for op in layers)
        return (Library("cpu", f"{count}.so", Requirements("cpu", "Linux", "x86_64"), 1, 1, 0, pools, ()),)

    monkeypatch.setattr(build, "compile_libraries", compile_libraries)
    small = tvm_stack.build(checkpoint, BEST_VARIANT, "q4", keep={"lm_head": "q4"}, output=tmp_path / "small")
    size = folder_bytes(small) + 22_000
    artifact = tvm_stack.build(checkpoint, BEST_VARIANT, size=size, keep="o_proj=q4", output=tmp_path / "out")
    assert len(list(artifact.glob("*.so"))) == 1
    found = formats(artifact)
    assert folder_bytes(artifact) <= size and read_manifest(artifact).size_budget == size
    assert found["down_proj"] == "q8" and found["o_proj"] == "q4" and list(found.values()).count("q4") > 1
    assert found["q_proj"] == found["k_proj"] == found["v_proj"] and found["gate_proj"] == found["up_proj"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "o_proj"}, "is not PATTERN=FORMAT"),
        ({"keep": ["o_proj=q5"]}, "The formats are q8, q4"),
        (
            {"keep": "proj=q8"},
            r"matches no matrix.*model\.layers\.\*\.self_attn\.o_proj, .*lm_head|lm_head.*o_proj",
        ),
        ({"size": "big"}, "is not a size"),
        ({"size": "1GB", "quant": "q8"}, "--quant q8 does not apply"),
        ({"size": "20kB"}, "the smallest weights take 5"),
        ({"calibrate": "nowhere.txt"}, "takes a text file. Cannot read nowhere.txt"),
        ({"calibration_tokens": 500}, "needs --calibrate"),
        ({"calibrate": False, "calibration_tokens": 500}, "needs --calibrate"),
        ({"calibrate": ""}, "--calibrate is empty"),
        ({"calibrate": True, "quant": "f16"}, "nothing to round"),
        ({"calibrate": __file__, "calibration_tokens": 5}, "from 128 to"),
        ({"calibrate": __file__, "quant": "f16"}, "nothing to round"),
    ],
)
def test_a_bad_recipe_is_refused(checkpoint, tmp_path, options, message):
    with pytest.raises(BuildError, match=message):
        tvm_stack.build(checkpoint, BEST_VARIANT, output=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "is empty"), (b"a\0b\0", "zero bytes"), (b"Hi", "has 2 tokens")]
)
def test_a_bad_text_is_refused(checkpoint, tmp_path, content, message):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(BuildError, match=message):
        tvm_stack.build(checkpoint, BEST_VARIANT, "q4", calibrate=path, output=tmp_path / "out")


@pytest.mark.parametrize("options", [{"keep": "a=q8"}, {"size": "1GB"}, {"calibrate": __file__}], ids=str)
def test_a_tensor_model_takes_no_recipe(options, tmp_path):
    with pytest.raises(BuildError, match=f"is a tensor model, so --{next(iter(options))} does not apply"):
        tvm_stack.build(torch.nn.Linear(2, 2), BEST_VARIANT, output=tmp_path / "out", **options)


def test_patterns_are_whole_words_and_leave_routers_alone(tmp_path):
    def matched(source, rule):
        return set(match_rules(source, read_recipe(rule, None, None, None).rules))

    source = open_source(save(tiny_model(num_hidden_layers=11), tmp_path / "deep"))
    assert matched(source, "layers.1.*.o_proj=q8") == {"model.layers.1.self_attn.o_proj.weight"}
    assert len(matched(source, "layers.[0-2].mlp=q8")) == 9 and len(matched(source, "[qk]_proj=q8")) == 22
    experts = save(tiny_model("mixtral", num_local_experts=3, num_hidden_layers=1), tmp_path / "experts")
    with pytest.raises(BuildError, match=r"gate=q4 matches no matrix.*mlp\.experts\.down_proj"):
        tvm_stack.build(experts, BEST_VARIANT, keep=["mlp=q4", "gate=q4"], output=tmp_path / "out")


@pytest.mark.parametrize(("characters", "shape"), [(100, (2, 50)), (256, (4, 64)), (100_000, (4, 64))])
def test_windows_cover_the_text_and_begin_as_a_prompt_does(characters, shape):
    class Letters:
        def encode(self, text, add_special_tokens=True):
            return [1] * add_special_tokens + [ord(letter) for letter in text] + [2] * add_special_tokens

    sequences = token_sequences(Letters(), "".join(c * (characters // 4) for c in "wxyz"), 256, 64)
    assert sequences.shape == shape and (sequences[:, 0] == 1).all()
    assert set(np.unique(sequences[:, 1:]).tolist()) - {ord("\n")} == set(b"wxyz")
