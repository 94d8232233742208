"""What cannot be read or reproduced gets one message, and no artifact."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

import tvm_stack
from tests.models import BEST_VARIANT, expected_logits, save, tiny_model
from tvm_stack.artifact.manifest import Source
from tvm_stack.checkpoints.hub import Location, locate
from tvm_stack.compiler import pipeline
from tvm_stack.errors import BuildError, SourceError, UnsupportedModelError
from tvm_stack.frontend.decoder import source
from tvm_stack.frontend.decoder.importer import open_decoder, read_source
from tvm_stack.ir.graph import graph_pass


def refused(folder, kind, pattern, **options):
    with pytest.raises(kind, match=pattern):
        tvm_stack.build(folder, **{"targets": BEST_VARIANT, "output": folder.parent / "out", **options})
    assert not list(folder.parent.glob("*out*"))


@pytest.fixture
def checkpoint(llama, tmp_path):
    return shutil.copytree(llama[1], tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensor(folder, name, change):
    path = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    changed = change(tensors.pop(name))
    save_file(tensors if changed is None else tensors | {name: changed}, path)


def test_missing_and_cut_shards(checkpoint):
    shard = sorted(checkpoint.glob("model-*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    refused(checkpoint, SourceError, f"{shard.name} is not a whole")
    shard.unlink()
    refused(checkpoint, SourceError, f"lacks {shard.name}")


@pytest.mark.parametrize(
    ("change", "kind", "pattern"),
    [
        (lambda x: None, SourceError, "lacks the tensor model.layers.1.mlp.up_proj.weight"),
        (lambda x: x[:-1], SourceError, r"up_proj.weight.*\[171, 72\].*\[172, 72\]"),
        (lambda x: x / 0, SourceError, "up_proj.weight.*NaN or infinity"),
        (lambda x: x.to(torch.int8), UnsupportedModelError, "up_proj.weight.*I8"),
    ],
)
def test_bad_tensor(checkpoint, change, kind, pattern):
    edit_tensor(checkpoint, "model.layers.1.mlp.up_proj.weight", change)
    refused(checkpoint, kind, pattern)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"model_type": "invented"}, "model type 'invented'"),
        ({"rope_parameters": {"rope_type": "invented", "rope_theta": 1e4}}, "invented"),
    ],
)
def test_unsupported_configuration(checkpoint, changes, pattern):
    edit_config(checkpoint, **changes)
    refused(checkpoint, (UnsupportedModelError, SourceError), pattern)


def test_damaged_configuration(checkpoint):
    edit_config(checkpoint, hidden_size="wide")
    refused(checkpoint, SourceError, "config.json is not a valid llama")
    (checkpoint / "config.json").write_text('{"model_type": ')
    refused(checkpoint, SourceError, "config.json as JSON")


def test_an_encoder_decoder_of_raw_sound_is_refused_before_its_weights_are_needed(tmp_path):
    transformers.MoonshineConfig(vocab_size=8).save_pretrained(tmp_path / "model")
    with pytest.raises(UnsupportedModelError, match="encoder takes input_values"):
        read_source(locate(str(tmp_path / "model")), weights=False)


@pytest.mark.parametrize(
    ("kind", "options", "pattern"),
    [
        ("doge", {"num_hidden_layers": 1}, "mask or bias depends on more than positions in model.layers.0"),
        (
            "falcon",
            {"num_hidden_layers": 1, "head_dim": None, "alibi": True},
            "scores are not scaled products",
        ),
        ("xlm", {"num_hidden_layers": 1, "head_dim": None}, "neither causal nor"),
    ],
)
def test_family_that_would_be_wrong(tmp_path, kind, options, pattern):
    refused(save(tiny_model(kind, **options), tmp_path / "model"), UnsupportedModelError, pattern)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda x: x if x.shape[1] < 300 else x * 2, "any number of tokens"),
        (
            lambda x: torch.lgamma(torch.special.i0(x)),
            r"cannot be imported: special_i0.*in model.layers.0.mlp, lgamma",
        ),
        (lambda x: x if x.shape[1] != 300 else x * 2, "any number of tokens"),
        (lambda x: x + 7 // x.int(), r"floor_divide.*nothing rules out that it divides an integer by zero"),
        (lambda x: x + torch.remainder(x.int(), torch.arange(72)), "divides an integer by zero"),
        (lambda x: x.view(torch.int32) / 1e9, "cannot be imported: view.dtype"),
        (lambda x: x * (torch.arange(x.shape[1])[:, None] < 2**40), r"lt.Scalar.*more than 32 bits"),
        (lambda x: x.select_scatter(torch.ones(1, 72), 1, -1), "reads the number of tokens"),
    ],
)
def test_graphs_that_a_short_numeric_check_would_pass(checkpoint, monkeypatch, change, pattern):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: change(forward(self, x)))
    refused(checkpoint, UnsupportedModelError, pattern)


MIXING = {
    "cumsum": lambda x: x.cumsum(1),
    "mean": lambda x: x.mean(1, keepdim=True),
    "roll": lambda x: x.roll(1, 1),
    "arange": lambda x: torch.arange(x.shape[1], 0, -1)[:, None],
    "flip": lambda x: x.flip(1),
    "mul": lambda x: torch.ones_like(x) * x.shape[1],
    "pad": lambda x: torch.nn.functional.pad(x, (0, 0, 1, -1)),
    "index": lambda x: x[:, torch.arange(x.shape[1]) // 2],
    "gather": lambda x: torch.ones(1, 700, 72).gather(2, (x > 0).long()),  # it reads row i for the i-th token
    "scatter_add": lambda x: x.scatter_add(2, torch.zeros(1, 1, 2).long(), x),  # it writes the first row only
}


def test_each_op_that_mixes_tokens_is_named_however_little_it_adds(checkpoint, monkeypatch):
    def forward(self, x):
        return x + 1e-9 * sum(mix(x) for mix in MIXING.values())

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    named = ", ".join(rf"{name}\.\w+ in model\.layers\.0\.mlp" for name in MIXING)
    refused(checkpoint, UnsupportedModelError, f"mixes tokens outside attention: {named}")


def test_one_error_lists_all_that_is_missing(checkpoint, monkeypatch):
    """An op with no converter, one whose converter fails, and a fault of attention."""
    mlp, norm = modeling_llama.LlamaMLP.forward, modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: mlp(self, x).sum(-1, True).digamma()
    )
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: norm(self, x).long() ** 5 + x)
    edit_config(checkpoint, is_causal=False)
    layer = r"in model\.layers\.0\."
    pattern = rf"neither causal.* {layer}self_attn; and .*digamma.* {layer}mlp, pow\S* {layer}input_layernorm"
    refused(checkpoint, UnsupportedModelError, pattern)


def test_a_hub_model_is_refused_before_its_weights_download(tmp_path, monkeypatch):
    """Without `is_decoder`, each of BERT's tokens sees those after it."""
    tiny_model("bert", num_hidden_layers=1).config.save_pretrained(tmp_path)
    monkeypatch.setattr(source, "module_tensors", lambda *_: pytest.fail("it asked for the weights"))
    with pytest.raises(
        UnsupportedModelError, match=r"someone/model \(bert\): its attention mask is neither causal"
    ):
        open_decoder(Location(tmp_path, Source("someone/model", "0" * 40)))


def test_a_mask_that_differs_only_far_into_the_context(checkpoint, monkeypatch):
    def uneven_chunks(batch, head, query, key):
        return (key <= query) & ((key < 256) == (query < 256))

    monkeypatch.setattr(transformers.masking_utils, "causal_mask_function", uneven_chunks)
    refused(checkpoint, UnsupportedModelError, "neither causal nor")


def test_a_mask_that_hides_one_rare_token(checkpoint, monkeypatch):
    forward = modeling_llama.LlamaModel.forward

    def hiding(self, input_ids, **options):
        return forward(self, input_ids, **options | {"attention_mask": input_ids != 77})

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", hiding)
    refused(checkpoint, UnsupportedModelError, "depends on more than positions")


def test_a_faulty_pass_is_caught(checkpoint, monkeypatch):
    @graph_pass("DropLastResidual")
    def faulty(graph):
        last = [var for var in graph.order if graph.match(var, "add")][-1]
        graph.define(last, graph.match(last, "add")[1])

    monkeypatch.setattr(pipeline, "fuse_residual", faulty)
    refused(checkpoint, UnsupportedModelError, "does not reproduce")


def test_a_crash_in_the_compiler_is_one_message(checkpoint, monkeypatch):
    monkeypatch.setattr(pipeline, "fuse_residual", graph_pass("Crash")(lambda graph: [][0]))
    refused(checkpoint, BuildError, "compiler failed.*IndexError.*--dump")


def test_bad_options(checkpoint, monkeypatch):
    refused(checkpoint, BuildError, "no target named 'tpu'.*cpu.*cuda", targets="tpu")
    refused(checkpoint, BuildError, "no weight format 'q3'", quant="q3")
    refused(checkpoint, BuildError, "inside the output", dump=checkpoint.parent / "out" / "dump")
    monkeypatch.setenv("CXX", "no-such-compiler")
    refused(checkpoint, BuildError, r"C\+\+ compiler")
    monkeypatch.setenv("TVM_USE_RUNTIME_LIB", "1")
    refused(checkpoint, BuildError, "TVM_USE_RUNTIME_LIB")


def test_a_checkpoint_as_people_save_it(llama, tmp_path):
    """bf16, a Windows config with the old RoPE keys, a head that differs although tied, a stray tensor."""
    model = tiny_model(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    folder = tmp_path / "modèle à moi"
    folder.mkdir()
    tensors = {name: value.bfloat16() for name, value in model.state_dict().items()}
    save_file(tensors | {"value_head.weight": torch.ones(3)}, folder / "model.safetensors")
    config = model.config.to_dict() | {"tie_word_embeddings": True, "rope_theta": 5e5}
    config["rope_scaling"] = {"type": "linear", "factor": 2.0}
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")

    with pytest.warns(UserWarning, match="left out: value_head.weight"):
        artifact = tvm_stack.build(folder, BEST_VARIANT, "f32", output=tmp_path / "out")
    tokens = np.random.default_rng(0).integers(259, size=600)
    with tvm_stack.load(artifact) as loaded:
        expected = torch.tensor(expected_logits(model, tokens)).log_softmax(-1)
        np.testing.assert_allclose(loaded.logprobs(tokens), expected, atol=1e-3)
