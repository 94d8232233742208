"""Tables that are cut into pieces, with a limit so small that a tiny model's are."""

import json

import msgspec
import numpy as np
import pytest
import torch

import tvm_stack
from tests.backends.cuda.harness import PTX_ONLY
from tests.backends.vulkan import building
from tests.backends.vulkan.child import Child
from tests.backends.vulkan.shim import environment
from tests.command_line import in_process
from tests.compiler.scoring import TOKENS, logprobs, save_logprobs
from tests.conformance.rotation import also
from tests.dumps import passes_only_in
from tests.emulator.process import emulate, scratch
from tests.frontend.torch.building import CPU, randomized
from tests.models import BEST_VARIANT, expected_logits, save, tiny_model
from tools.emulator import hip
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.compiler.passes import tables
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Matrix

ROWS = 700


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_BYTES", 1)  # so a piece has the least rows, 256


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    model = tiny_model(vocab_size=ROWS, tie_word_embeddings=True, num_hidden_layers=1).half().float()
    return model, save(model, tmp_path_factory.mktemp("tied"))


def heights(artifact, source):
    weights = read_manifest(artifact).weights
    return [weight.shape[0] for weight in weights if source in weight.parts[0].source]


def assert_close(found, model, tolerance, tokens=TOKENS):
    expected = torch.from_numpy(expected_logits(model, tokens)).log_softmax(1)
    np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(("rows", "columns"), [(262144, 8960), (262145, 5376), (2**24 + 1, 256)])
def test_pieces_at_true_sizes_cover_the_table_and_fit(form, rows, columns):
    pieces = tables._pieces(Weight("table", (rows, columns), form, (Part("table", rows),)))
    ends = np.cumsum([piece.shape[0] for piece in pieces]).tolist()
    assert [piece.parts[0].start for piece in pieces] == [0, *ends[:-1]] and ends[-1] == rows
    for piece in pieces:
        assert Matrix(*piece.shape, form).stored_bytes <= 2**30 and piece.shape[0] * columns < 2**31
    assert len(pieces) <= max(Matrix(rows, columns, form).stored_bytes // 2**30, rows * columns // 2**31) + 2


def test_a_cut_changes_no_bit_and_no_loss(tied, tmp_path, monkeypatch):
    whole = tvm_stack.build(tied[1], BEST_VARIANT, "q8", output=tmp_path / "whole")
    monkeypatch.setattr(tables, "LARGEST_BYTES", 1)
    cut = tvm_stack.build(tied[1], BEST_VARIANT, "q8", output=tmp_path / "cut")
    assert heights(whole, "embed_tokens") == [ROWS] and heights(cut, "embed_tokens") == [256, 256, 188]
    np.testing.assert_array_equal(logprobs(cut), logprobs(whole))
    first, second = (
        json.loads(in_process("verify", each, "--tokens", 64, "--json").stdout) for each in (whole, cut)
    )
    assert second["agrees"] and first["layers"] == second["layers"]


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize(
    ("kind", "options", "ranks"),
    [
        ("phi", {"head_dim": None, "hidden_size": 96}, 1),  # its head is not tied, and has a bias
        *also(("llama", {"tie_word_embeddings": True}, 2)),
        *also(
            (
                "gemma4_text",
                {"vocab_size_per_layer_input": ROWS, "hidden_size_per_layer_input": 8, "global_head_dim": 24}
                | {"final_logit_softcapping": 3.0},
                1,
            )
        ),
    ],
)
def test_other_tables_and_heads(tmp_path, kind, options, ranks):
    model = tiny_model(kind, vocab_size=ROWS, num_hidden_layers=1, **options)
    folder = save(model, tmp_path / "model")
    artifact = tvm_stack.build(folder, BEST_VARIANT, "f32", output=tmp_path / "out", tensor_parallel=ranks)
    assert max(heights(artifact, "embed_tokens")) == 256
    assert_close(logprobs(artifact), model, 1e-4)


def test_on_a_vulkan_device_whose_buffers_cannot_hold_the_table(tmp_path, monkeypatch):
    model, limit = tiny_model(vocab_size=40000, tie_word_embeddings=True, num_hidden_layers=1), 2**23
    assert model.lm_head.weight.nbytes > limit
    monkeypatch.setattr(tables, "LARGEST_BYTES", limit)
    with building.with_tools():
        artifact = tvm_stack.build(
            save(model, tmp_path / "model"), "vulkan-baseline", "f32", output=tmp_path / "a"
        )
    with Child(environment({"maxMemoryAllocationSize": limit})) as child:
        tokens = [39999, 0, 20223, 20224, 30000]
        child.call(save_logprobs, str(tmp_path / "found.npy"), str(artifact), "vulkan", tokens)
    assert heights(artifact, "embed_tokens") == [20224, 19776]
    assert_close(np.load(tmp_path / "found.npy"), model, 1e-4, tokens)


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize("kind", ["cuda", *also("rocm")])
def test_on_an_emulated_gpu(tied, tmp_path, kind):
    profile = PTX_ONLY if kind == "cuda" else resolve_target("rocm-gfx90a")[0]
    fields = msgspec.to_builtins(PTX_ONLY).items()
    (tmp_path / "chip.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in fields))
    target, dump = str(tmp_path / "chip.toml") if kind == "cuda" else profile.name, tmp_path / "dump"
    with passes_only_in():
        artifact = tvm_stack.build(tied[1], target, "f32", output=tmp_path / "out", dump=dump)
    if kind == "rocm":
        hip.register_dump(scratch(), dump)
    assert_close(emulate(profile, logprobs, artifact, kind), tied[0], 1e-4)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(ROWS, 64), torch.nn.Linear(64, ROWS)
        self.other = torch.nn.Linear(64, ROWS, bias=False)

    def forward(self, ids):
        rows = self.table(ids)
        return self.head(rows) + self.other(rows.relu())


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize(("quant", "tolerance"), [("f32", 1e-5), *also(("q8", 0.02))])
def test_a_tensor_model(tmp_path, quant, tolerance):
    module, ids = randomized(Tagger()), torch.tensor([TOKENS])
    artifact = tvm_stack.build(module, CPU, quant, example_inputs=ids, output=tmp_path / "out")
    assert max(weight.shape[0] for weight in read_manifest(artifact).weights if weight.shape[1:]) == 256
    with tvm_stack.load(artifact) as model:
        np.testing.assert_allclose(
            model.run({"ids": ids.numpy()})["output"], module(ids).detach(), atol=tolerance
        )
