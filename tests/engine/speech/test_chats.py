"""Sounds in a chat, beside the model's own processor, on a fake runner."""

import base64
from contextlib import contextmanager

import numpy as np
import pytest

from tests.engine.fakes import END
from tests.engine.speech.whispers import noise
from tests.engine.towers import WIDTH, TowerRunner
from tests.processors import template_of
from tests.sounds import audio_processor, sound_file
from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, TextInfo
from tvm_stack.checkpoints.sound import processor_outputs, sound_recipe
from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import RequestError

WINDOWS = (TensorSpec("values", "float32", ("n", 16, 200)), TensorSpec("mask", "int32", ("n", 200)))
FRAMES = (TensorSpec("values", "float32", (1, "n", 16)),)


class Tower:
    def __init__(self, specs):
        self.info, self.seen = TensorInfo("fake", 0, specs, ()), []

    def encode(self, inputs, pause=None):
        self.seen.append(inputs)
        return np.resize(inputs[0], (150, WIDTH))


@contextmanager
def hearing(folder, family, **limits):
    processor = audio_processor(family)
    processor.tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
    (folder / CHAT_TEMPLATE_FILE).write_text(template_of("<sound>", opening="").replace("'image'", "'audio'"))
    runner = TowerRunner({0: 1024}, max_context=1024, max_step_tokens=256)
    runner.towers = {"audio": (tower := Tower(FRAMES if family == "gemma4" else WINDOWS))}
    text = TextInfo(True, True, (END,), media=MediaInfo(audio=sound_recipe(processor)))
    with LanguageModel(runner, text, folder, "fake", EngineSettings(limits=MediaLimits(**limits))) as model:
        yield model, processor, tower


def ask(model, part):
    return model.complete([{"role": "user", "content": [part, {"type": "text", "text": "?"}]}], max_tokens=4)


@pytest.mark.parametrize("family", ["audioflamingo3", "gemma4"])
def test_the_prompt_and_the_features_are_the_processors(tmp_path, family):
    samples = noise(2.71)
    (path := tmp_path / "a.wav").write_bytes(wav := sound_file(samples, codec="pcm_f32le"))
    encoded = base64.b64encode(wav).decode()
    parts = [
        {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{encoded}"}},
        *({"type": "audio", "audio": source} for source in (path, (samples, 16000), (-samples[1:], 16000))),
    ]
    with hearing(tmp_path, family) as (model, processor, tower):
        first, *same, other = (ask(model, part) for part in parts)
    theirs = processor_outputs(processor, "<start>user:<sound>?<end><start>assistant:", [samples])
    assert first.prompt_token_ids == theirs["input_ids"][0].tolist()
    assert all(each.token_ids == first.token_ids != other.token_ids for each in same) and len(tower.seen) == 2
    values, *masks = tower.seen[0]
    np.testing.assert_allclose(values, theirs["input_features"][:, : values.shape[1]], atol=1e-3)
    assert all(np.array_equal(mask, theirs["input_features_mask"]) for mask in masks)


def test_what_the_model_would_cut_short_or_miss_is_refused(tmp_path):
    with hearing(tmp_path, "qwen2_audio") as (model, *_):
        for seconds, reason in ((2.1, "may last 2 seconds"), (0.01, "too few for the model")):
            with pytest.raises(RequestError, match=reason):
                ask(model, {"type": "audio", "audio": sound_file(noise(seconds))})
    with hearing(tmp_path, "qwen2_audio", max_audio_seconds=1) as (model, *_):
        with pytest.raises(RequestError, match="may last 1 seconds"):
            ask(model, {"type": "audio", "audio": sound_file(noise(1.5))})
