"""A tiny Whisper, built and loaded, beside its source."""

import numpy as np
import transformers

import tvm_stack
from tests.encoder_decoders import WHISPER_IDS, built
from tests.engine.speech.whispers import noise


def test_the_tokens_are_those_of_transformers():
    source, checkpoint, artifact = built("whisper")
    extractor, samples = transformers.AutoFeatureExtractor.from_pretrained(checkpoint), noise(1.5)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    with tvm_stack.load(artifact, "cpu") as model:
        (first, *_) = model.transcribe((samples, 16000), timestamps=True, temperature=[0]).segments
    theirs = source.generate(
        features, task="transcribe", return_timestamps=True, max_length=90, force_unique_generate_call=True
    )[0].tolist()
    language, task = theirs[1:3]
    assert task == WHISPER_IDS["transcribe"] and language in (WHISPER_IDS["en"], WHISPER_IDS["de"])
    assert len(first.tokens) > 2 and np.array_equal(first.tokens, theirs[3 : 3 + len(first.tokens)])
