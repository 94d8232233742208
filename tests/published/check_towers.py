"""SmolVLM on real photographs, and whole builds of tiny models of other families, beside Transformers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

import tvm_stack
from tests.checkpoints.test_lora import adapt
from tests.compiler.comparing import fused_graph
from tests.compiler.test_towers import picture_tower, replayed
from tests.models import BEST_VARIANT
from tests.wrappers import write_listener, write_wrapper
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.building.media_check import check_rows
from tvm_stack.building.media_samples import made_up_picture
from tvm_stack.building.pictures.trials import chat_with, processor_outputs
from tvm_stack.building.verify import compare
from tvm_stack.checkpoints.hub import locate
from tvm_stack.checkpoints.processors import load_processor
from tvm_stack.selftest.tensor_answers import read_answers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def largest_gap(model, reference, processor, pictures, tokens):
    """Over the 20 likeliest tokens at each step of a greedy answer."""
    banned = processor.image_token_ids  # Transformers would take one that a random model writes for a row
    options = {
        "max_tokens": tokens,
        "temperature": 0,
        "logprobs": 20,
        "logit_bias": dict.fromkeys(banned, -100),
    }
    answer = model.complete(chat_with(pictures), **options)
    arguments = dict(processor_outputs(processor, pictures))
    assert answer.prompt_token_ids == arguments["input_ids"][0].tolist()
    written = torch.tensor([answer.token_ids[:-1]], dtype=torch.long)
    for name in [name for name in arguments if name.endswith("type_ids")]:
        arguments[name] = torch.cat([arguments[name], torch.zeros_like(written)], dim=1)
    ids = torch.cat([arguments["input_ids"], written], dim=1)
    with torch.no_grad():
        outputs = reference(**arguments | {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    expected = outputs.logits[0, -len(answer.token_ids) :].log_softmax(dim=1).numpy()
    allowed = np.setdiff1d(np.arange(expected.shape[1])[model.drawable_ids], banned)
    assert allowed[expected[:, allowed].argmax(axis=1)].tolist() == answer.token_ids
    print(repr(answer.text))
    pairs = zip(expected, answer.logprobs, strict=True)
    return max(abs(row[token] - logprob) for row, step in pairs for token, logprob in step.top.items())


def test_smolvlm_on_photographs(tmp_path):
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = load_processor(locate(SMOLVLM).folder)
    temple, flower = (load_sample_image(name) for name in ("china.jpg", "flower.jpg"))
    artifact = tvm_stack.build(SMOLVLM, BEST_VARIANT, "f32", output=tmp_path / "built", variants="none")
    with tvm_stack.load(artifact) as model:
        for pixels in (temple, np.ascontiguousarray(flower[:, 270:370])):
            gap = largest_gap(model, reference, processor, [Image.fromarray(pixels)], 32)
            print(f"Logprobs within {gap:.1e}")
            assert gap < 0.02


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_5", "qwen2_audio"])
def test_a_tiny_model_of_a_family(kind, tmp_path):
    hears, sees = kind in ("gemma4", "qwen2_audio"), kind != "qwen2_audio"
    reference, processor = (write_listener if hears else write_wrapper)(kind, tmp_path / kind)
    artifact = tvm_stack.build(
        tmp_path / kind, BEST_VARIANT, "f32", output=tmp_path / "built", variants="none"
    )
    manifest = read_manifest(artifact)
    assert list(manifest.towers) == ["image"] * sees + ["audio"] * hears
    with tvm_stack.load(artifact) as model:
        report = compare(model, manifest, None, None, 40)
        assert report.agrees and all(each.max_logprob_gap < 1e-3 for each in report.media.values())
        for sizes in [[(47, 58), (90, 21)], [(9, 200)], [(64, 64), (25, 25), (31, 150)]] * sees:
            assert largest_gap(model, reference, processor, list(map(made_up_picture, sizes)), 6) < 1e-3


def test_an_adapted_model_within_a_size_calibrates_on_its_own_text(tmp_path):
    model, _ = write_wrapper("idefics3", tmp_path / "model")
    adapted = adapt(model, tmp_path / "adapter")  # its tower has a q_proj too
    options = {"lora": tmp_path / "adapter", "size": "2MB", "calibrate": True, "calibration_tokens": 512}
    artifact = tvm_stack.build(
        tmp_path / "model", BEST_VARIANT, output=tmp_path / "built", variants="none", **options
    )
    manifest = read_manifest(artifact)
    assert manifest.calibration and manifest.towers["image"].quant == "q8"
    assert sum(each.size for each in manifest.files.values()) <= 2e6
    pixels, rows = (
        next(iter(read_answers(artifact / "image-tower", side).values())) for side in ("input", "output")
    )
    with torch.no_grad():
        expected = adapted.model.model.get_image_features(torch.tensor(pixels)[None]).pooler_output[0]
    np.testing.assert_allclose(rows[0], expected, atol=1e-4)
    with tvm_stack.load(artifact) as loaded:
        assert compare(loaded, manifest, None, None, 40).media["image"].agrees


@pytest.mark.parametrize(
    "kind", ["aya_vision", "glm4v", "internvl", "llava", "qwen2_vl", "qwen3_vl_moe", "smolvlm", "vipllava"]
)
def test_the_graphs_of_another_family(kind, tmp_path):
    write_wrapper(kind, tmp_path)
    source, tower, *_ = picture_tower(tmp_path)
    for sample in tower.samples:
        np.testing.assert_allclose(replayed(tower, sample), tower.rows(sample), atol=1e-4)
    assert tower.imported(kind).outputs == ("rows",)
    source.rows = tower.reading
    assert check_rows(fused_graph(source), source, tower, 0) < 1e-5
