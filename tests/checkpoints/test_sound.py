"""Deriving how a model reads sound from its own processor."""

import numpy as np
import pytest
import transformers

from tests.sounds import audio_processor
from tvm_stack.checkpoints.sound import checked_features, processor_outputs, sound_recipe
from tvm_stack.engine.media.log_mel import features_of, row_count, scaled, stream_levels
from tvm_stack.errors import UnsupportedModelError


@pytest.mark.parametrize(
    ("family", "stride", "seconds", "around"),
    [
        ("qwen2_audio", 4, 2, ("", "")),
        ("audioflamingo3", 4, 600, ("", "")),
        ("glmasr", 8, 654, ("", "")),
        ("gemma4", 4, 30, ("<boa>", "<eoa>")),
    ],
)
def test_a_recipe_holds_for_other_sounds(family, stride, seconds, around):
    processor, random = audio_processor(family), np.random.default_rng(0)
    recipe = sound_recipe(processor)
    assert (recipe.stride, recipe.most_samples / 16000, (recipe.before, recipe.after)) == (
        stride,
        seconds,
        around,
    )
    for count in random.integers(2000, min(recipe.most_samples, 80000), 5):
        samples = random.normal(0, 0.1, count).astype(np.float32)
        given, ours = (
            processor_outputs(processor, "<sound>", [samples]),
            features_of(samples, recipe.features),
        )
        assert (given["input_ids"] == processor.audio_token_id).sum() == row_count(count, recipe)
        np.testing.assert_allclose(ours, given["input_features"][:, : ours.shape[1]], atol=1e-3)


@pytest.mark.parametrize("mels", [80, 128])
def test_a_long_sound_in_any_blocks_has_whispers_features(mels):
    extractor, random = transformers.WhisperFeatureExtractor(mels, chunk_length=1), np.random.default_rng(1)
    features = checked_features(extractor)
    for count in (16001, 41160, 41161, 90159):
        samples = (random.normal(0, 0.1, count) * (np.arange(count) % 9000 < 6000)).astype(np.float32)
        blocks = np.split(samples, [3, 150, *np.sort(random.integers(150, count, 4))])
        levels = np.hstack(list(stream_levels(blocks, features)))
        given = extractor(samples, sampling_rate=16000, truncation=False, padding="longest")
        np.testing.assert_allclose(scaled(levels, levels.max()), given["input_features"][0], atol=1e-4)


@pytest.mark.parametrize(
    ("extractor", "settings", "reason"),
    [
        ("Whisper", {"dither": 0.01, "chunk_length": 1}, "differ from ours"),
        ("Whisper", {"padding_side": "left", "chunk_length": 1}, "differ from ours"),
        ("Gemma4Audio", {"preemphasis": 0.97}, "differ from ours"),
        ("Wav2Vec2", {}, "through a Wav2Vec2FeatureExtractor"),
    ],
)
def test_other_features_are_refused(extractor, settings, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        checked_features(getattr(transformers, f"{extractor}FeatureExtractor")(**settings))
