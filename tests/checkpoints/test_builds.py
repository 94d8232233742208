"""Whole builds from quantized sources."""

import dataclasses
import json
import shlex

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import tvm_stack
from tests.checkpoints import test_gguf_types, test_quantized
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.reading import read
from tests.checkpoints.test_gguf import SIZES
from tests.checkpoints.test_lora import adapt
from tests.command_line import in_process
from tests.emulator import selftest
from tests.models import BEST_VARIANT, expected_logits, tiny_model
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.rebuilding import rebuild_command
from tvm_stack.building import language
from tvm_stack.building.options import build_options
from tvm_stack.checkpoints.hub import locate
from tvm_stack.formats import dequantize
from tvm_stack.frontend.decoder.importer import open_decoder
from tvm_stack.ir.calls import module_weights
from tvm_stack.support.progress import Progress


def test_a_gguf_file_of_mixed_formats_with_an_adapter(tmp_path):
    kinds = {"attn_v": "Q8_0", "token_embd": "F16"}
    model = tiny_model(**SIZES, num_hidden_layers=1)
    path = write_gguf(model, tmp_path / "à b.gguf", lambda name: kinds.get(name.split(".")[-2], "Q4_0"))
    original = {name: value.clone() for name, value in model.state_dict().items()}
    adapted = adapt(model, tmp_path / "lora", target_modules=["down_proj"])
    with pytest.warns(UserWarning, match="1 from Q4_0 with an adapter to q8"):
        artifact = tvm_stack.build(path, BEST_VARIANT, output=tmp_path / "out", lora=tmp_path / "lora")

    manifest, arrays = read_manifest(artifact), load_file(artifact / "weights-000.safetensors")
    assert manifest.quant == "q4" and manifest.requantized == ("model.layers.0.mlp.down_proj.weight",)
    assert {weight.format.name for weight in manifest.weights} == {"q4", "q8", "f16", "f32"}
    for weight in manifest.weights:
        values = dequantize([arrays[name] for name in weight.arrays], weight.format, weight.shape[-1])
        expected = torch.cat([original[part.source] for part in weight.parts])
        assert np.array_equal(values, expected) != (weight.name in manifest.requantized)
    hint = shlex.split(rebuild_command(manifest, artifact))
    assert hint[2:-2] == [
        str(path),
        "--lora",
        str(tmp_path / "lora"),
        "--variants",
        "none",
        "--target",
        BEST_VARIANT,
    ]

    tokens = np.random.default_rng(0).integers(259, size=40)
    with tvm_stack.load(artifact) as loaded:
        expected = torch.tensor(expected_logits(adapted, tokens)).log_softmax(-1)
        np.testing.assert_allclose(loaded.logprobs(tokens), expected, atol=0.1)
    report = json.loads(in_process("verify", artifact, "--tokens", 40, "--json").stdout)
    assert report["agrees"] and report["mean_kl"] < 1e-3


ACT_ORDER = test_quantized.GPTQ | {"sym": False, "desc_act": True, "group_size": 32}


def built_exactly(path, output, logits):
    """Gives the format of each matrix, by the last words of its parts' names."""
    artifact = tvm_stack.build(path, BEST_VARIANT, output=output)
    manifest, tokens = read_manifest(artifact), np.random.default_rng(0).integers(259, size=40)
    assert not manifest.requantized and not manifest.rounding.widened
    with tvm_stack.load(artifact) as loaded:
        errors = loaded.logprobs(tokens) - torch.tensor(logits(tokens)).log_softmax(-1).numpy()
    assert np.median(np.abs(errors).max(axis=1)) < 0.1  # at a near tie, a token may take another expert
    assert selftest.run(artifact, "cpu").problem is None
    return {
        "+".join(
            part.source.removesuffix(".weight").split(".")[-1] for part in weight.parts
        ): weight.format.name
        for weight in manifest.weights
        if weight.format.quantized
    }


def test_k_quants_mixed_as_in_q4_k_m(tmp_path):
    model = tiny_model(**test_gguf_types.SIZES, num_hidden_layers=1)
    kinds = {"attn_q": ("Q4_K", 64, 256), "attn_k": ("Q4_K", 32, 256), "attn_v": ("Q6_K", 32, 256)}
    tensors = {
        f"blk.0.{name}.weight": (
            test_gguf_types.random_blocks(*shape, gguf.GGMLQuantizationType[kind], 0.3),
            kind,
        )
        for name, (kind, *shape) in kinds.items()
    }
    source = read(path := write_gguf(model, tmp_path / "a.gguf", tensors=tensors))
    formats = built_exactly(path, tmp_path / "out", lambda tokens: source.logits(np.int32([tokens]))[0])
    assert formats == {"q_proj+k_proj": "q4_k", "v_proj": "q6_k"}
    before = read_manifest(tmp_path / "out")
    after = read_manifest(tvm_stack.build(tmp_path / "out", BEST_VARIANT))
    assert (after.quant, after.weights) == ("q4_k", before.weights)
    assert selftest.run(tmp_path / "out", "cpu").problem is None


def test_act_order_gptq_with_experts(tmp_path):
    model = test_quantized.quantized_checkpoint(tmp_path / "in", ACT_ORDER, "mixtral", num_local_experts=3)
    formats = built_exactly(tmp_path / "in", tmp_path / "out", lambda tokens: expected_logits(model, tokens))
    assert formats == dict.fromkeys(["q_proj+k_proj+v_proj", "o_proj", "gate_up_proj", "down_proj"], "q4z")


def test_gpt_oss_as_it_is_published(tmp_path):
    model = test_quantized.stacked_checkpoint(
        tmp_path / "in", test_quantized.MXFP4, test_quantized.mxfp4_blocks
    )
    formats = built_exactly(tmp_path / "in", tmp_path / "out", lambda tokens: expected_logits(model, tokens))
    assert formats == dict.fromkeys(["gate_up_proj", "down_proj"], "mxfp4")


@pytest.mark.filterwarnings("ignore:The . ranks hold")
def test_act_order_gptq_is_split_among_ranks(tmp_path):
    test_quantized.quantized_checkpoint(tmp_path / "in", ACT_ORDER)
    source = open_decoder(locate(str(tmp_path / "in")))
    options = dataclasses.replace(build_options(BEST_VARIANT, "q8", None, None), ranks=2, quant_given=False)
    ranks = language._Build(source, options, {}, tmp_path, Progress(False))._ranks
    assert ranks.check(source) < 1e-5
    for graph in ranks._graphs:
        matrices = [weight for weight in module_weights(graph) if ".mlp." in weight.name]
        assert len(matrices) == 2 and all(
            w.name.endswith(":part") and w.format.name == "q4z" for w in matrices
        )
