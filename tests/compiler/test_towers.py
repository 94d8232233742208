"""Models that take pictures or sound, beside Transformers: their towers, and decoders that read the rows."""

import dataclasses
import io
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tvm_stack
from tests.compiler.comparing import fused_graph, open_source
from tests.models import BEST_VARIANT
from tests.processors import VOCAB_SIZE
from tests.wrappers import built_wrapper, write_listener, write_wrapper
from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.rebuilding import DECLINED
from tvm_stack.artifact.text import TextInfo
from tvm_stack.building import media
from tvm_stack.building.media_check import check_rows
from tvm_stack.building.media_samples import made_up_picture, picture_samples, sound_samples
from tvm_stack.building.options import build_options
from tvm_stack.building.pictures.recipe import picture_recipe
from tvm_stack.building.pictures.trials import chat_with, processor_outputs
from tvm_stack.building.verify import compare
from tvm_stack.checkpoints.processors import load_processor
from tvm_stack.checkpoints.sound import sound_recipe
from tvm_stack.checkpoints.tokenizer import export_source_text
from tvm_stack.engine.media.geometry import plan
from tvm_stack.engine.media.pixels import pixel_values
from tvm_stack.errors import RequestError, UnsupportedModelError
from tvm_stack.frontend.tower.samples import Sample
from tvm_stack.frontend.tower.sizes import Sizes
from tvm_stack.frontend.tower.source import Tower
from tvm_stack.support.progress import Progress


def picture_tower(folder):
    source, processor = open_source(folder), load_processor(folder)
    (out := folder / "out").mkdir()
    recipe = picture_recipe(processor, export_source_text(source.location, out, VOCAB_SIZE), out, VOCAB_SIZE)
    return source, Tower(source, picture_samples(processor, recipe)), processor, recipe


def replayed(tower, sample):
    replay = tower.replay()
    rows = replay(**{name: torch.from_numpy(sample.inputs[name][1]) for name in replay.inputs})
    return rows.flatten(0, -2).numpy()


@pytest.mark.parametrize(
    ("kind", "axes", "two_way", "widths"),
    [
        ("gemma3", 0, {False, True}, 1),
        ("gemma4", 0, {True}, 1),
        ("mistral3", 0, set(), 1),
        ("qwen2_5_vl", 3, set(), 1),
        ("qwen3_vl", 3, set(), 3),
        ("qwen3_5", 3, set(), 1),
    ],
)
def test_a_family_on_a_size_that_was_not_recorded(kind, axes, two_way, widths, tmp_path):
    model, _ = write_wrapper(kind, tmp_path)
    source, tower, processor, recipe = picture_tower(tmp_path)
    reading = tower.reading
    assert (reading.rotary_axes, reading.two_way, len(reading.widths)) == (axes, two_way, widths)
    picture = made_up_picture((47, 58))
    arguments, grid = dict(processor_outputs(processor, [picture])), plan(recipe, (47, 58)).grid
    sample = Sample(arguments, reading.placeholder, pixel_values(recipe, picture), recipe.cell and grid)
    with torch.no_grad():
        features = model(**arguments).image_outputs.pooler_output
    expected = torch.cat(list(features)).numpy()
    np.testing.assert_allclose(replayed(tower, sample)[:, : expected.shape[1]], expected, atol=1e-4)
    if kind in ("gemma4", "qwen3_vl", "qwen3_5"):  # the others' decoders do nothing that these do not
        source.rows = reading
        assert check_rows(fused_graph(source), source, tower, 0) < 1e-5


def test_an_audio_tower_with_padding(tmp_path):
    write_listener("qwen2_audio", tmp_path)
    processor = load_processor(tmp_path)
    unseen, *samples = list(sound_samples(processor, sound_recipe(processor)))[4:]
    tower = Tower(open_source(tmp_path), samples)
    np.testing.assert_allclose(replayed(tower, unseen), tower.rows(unseen), atol=1e-4)


def test_a_decoder_that_reads_rows_wrongly_is_refused(tmp_path):
    write_wrapper("gemma3", tmp_path)
    source, tower, *_ = picture_tower(tmp_path)
    source.rows = type(tower.reading)(tower.reading.placeholder, tower.reading.widths)  # all causal
    with pytest.raises(UnsupportedModelError, match="with its rows in a prompt, the logits differ"):
        check_rows(fused_graph(source), source, tower, 0)


def test_formulas_for_sizes():
    lines, columns = np.array([1, 5, 2, 4, 7, 3, 6, 13, 8]), np.array([4, 1, 3, 4, 5, 8, 11, 6, 17])
    sizes = Sizes()
    sizes.learn(tuple(lines), 101)
    sizes.learn(tuple(columns), 50)
    assert sizes.of(tuple(4 * lines * columns + 1)) == 20201
    assert sizes.of(tuple(-lines % 3)) == 1
    assert sizes.of(tuple(-(-columns // 4))) == 13
    assert sizes.find(tuple(np.minimum(columns, 9))) is None
    unsure = Sizes()  # one more than rounding down, or rounding up
    unsure.learn((1, 2, 5, 7, 10, 13), 12)
    assert unsure.find((1, 1, 2, 3, 4, 5)) is None


def test_a_built_model_answers_as_transformers_does(tmp_path):
    checkpoint, artifact = built_wrapper()
    reference, processor = write_wrapper("idefics3", tmp_path)
    pictures, manifest = [made_up_picture((40, 90)), made_up_picture((70, 70))], read_manifest(artifact)
    arguments = processor_outputs(processor, pictures)
    expected = reference.generate(**arguments, max_new_tokens=6, do_sample=False)[0].tolist()
    assert manifest.towers["image"].tensors.batched
    with tvm_stack.load(artifact) as model:
        answer = model.complete(chat_with(pictures), max_tokens=6, temperature=0)
        assert [*answer.prompt_token_ids, *answer.token_ids] == expected
        report = compare(model, manifest, str(checkpoint), None, 40)
        assert report.agrees and report.media["image"].max_logprob_gap < 1e-4
        weights = load_file(tmp_path / "model.safetensors")
        changed = {name: x * (1.5 if "connector" in name else 1) for name, x in weights.items()}
        save_file(changed, tmp_path / "model.safetensors")
        report = compare(model, manifest, str(tmp_path), None, 40)
        assert not report.agrees and report.max_logprob_gap < 1e-4


def test_a_tower_that_cannot_be_built_leaves_the_language_model(tmp_path):
    checkpoint = shutil.copytree(built_wrapper()[0], tmp_path / "checkpoint")
    weights = load_file(checkpoint / "model.safetensors")
    save_file({k: x for k, x in weights.items() if "connector" not in k}, checkpoint / "model.safetensors")
    with pytest.warns(UserWarning, match="without its tower for pictures: the checkpoint lacks its tensor"):
        artifact = tvm_stack.build(checkpoint, BEST_VARIANT, "f32", output=tmp_path / "artifact")
    manifest = json.loads((artifact / "manifest.json").read_text())
    assert not manifest["towers"] and not manifest["model"]["media_width"]
    assert not any("tower" in name for name in manifest["files"])
    made_up_picture((9, 9)).save(file := io.BytesIO(), "PNG")
    with tvm_stack.load(artifact) as model:
        assert (
            len(model.complete([{"role": "user", "content": "a"}], max_tokens=2, ignore_eos=True).token_ids)
            == 2
        )
        with pytest.raises(RequestError, match="left out pictures: the checkpoint lacks its tensor"):
            model.chat(chat_with([file.getvalue()]))


def test_language_model_only_looks_for_no_tower(tmp_path):
    options = dataclasses.replace(build_options(BEST_VARIANT, "q8", None, None), language_model_only=True)
    build = media.MediaBuild(open_source(built_wrapper()[0]), options, tmp_path, Progress(False))
    build.find(TextInfo(), VOCAB_SIZE)
    assert build.reading is None
    assert build.with_recipes(TextInfo()).media == MediaInfo(refused={"image": DECLINED})
