"""The speed of a speech model on one window, through the whole engine."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvm_stack.engine.bench import Speed
from tvm_stack.engine.loop import Engine
from tvm_stack.engine.media.log_mel import features_of
from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.speech.model import SpeechModel, run_to_end


@dataclass(frozen=True)
class SpeechSpeed:
    window_seconds: float  # of sound
    encode_milliseconds: float  # to a window's first token; the median, as are the others
    decode: Speed
    real_time_factor: float  # seconds of sound for each second of work, were each window to have those tokens


def measure_speech(
    model: SpeechModel, engine: Engine, tokens: int, repeat: int, progress: Callable[[str], None]
) -> SpeechSpeed:
    """Each run has new noise, so that no cache has its window. The first only warms up."""
    info, random = model.info, np.random.default_rng(0)
    tokens = max(min(tokens, model.max_context - 1), 2)
    params = SamplingParams(ignore_eos=True)
    encodings, speeds = [], []
    for index in range(repeat + 1):
        noise = random.normal(0, 0.1, info.features.window_samples).astype(np.float32)
        source = model.source(features_of(noise, info.features))
        done = run_to_end(
            engine, model.request(source, [info.start], [info.no_timestamps], params, tokens - 1)[0]
        )
        if index:
            encodings.append(done.prefill_seconds)
            speeds.append((tokens - 1) / done.decode_seconds)
            progress(f"window {index}/{repeat}: {1000 * encodings[-1]:.0f} ms, {speeds[-1]:.1f} tokens/s")
    encode, speed = statistics.median(encodings), statistics.median(speeds)
    seconds = info.features.window_samples / info.features.rate
    return SpeechSpeed(
        seconds, 1000 * encode, Speed(tokens, speed, speeds), seconds / (encode + tokens / speed)
    )
