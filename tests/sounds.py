"""Sound files, and tiny processors of models that read sound."""

import io

import av
import numpy as np
import transformers

from tests.engine.fakes import byte_tokenizer

# Each kind's container and codec.
KINDS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}


def sound_file(samples, rate=16000, kind="wav", codec=None, layout=None, bit_rate=0, **options):
    """`samples` is [samples] or [samples, channels]."""
    samples = np.asarray(samples, np.float32).reshape(len(samples), -1)
    layout = layout or ("mono", "stereo")[samples.shape[1] - 1]
    container, usual = KINDS.get(kind, (kind, codec))
    with av.open(file := io.BytesIO(), "w", container, container_options=options) as out:
        stream = out.add_stream(codec or usual, rate, {"strict": "experimental"}, layout=layout)
        stream.codec_context.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.rate, frame.pts = rate, 0
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def audio_processor(family, tokenizer=None, mels=16, seconds=2):
    """`family` is qwen2_audio, audioflamingo3, glmasr or gemma4. Its tokens are added to the tokenizer."""
    tokens = {"audio_token": "<sound>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    tokens |= (
        {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"} if family == "gemma4" else {}
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer or byte_tokenizer(), pad_token="<pad>", extra_special_tokens=tokens
    )
    if family == "gemma4":
        return _Gemma4Audio(transformers.Gemma4AudioFeatureExtractor(mels), tokenizer)
    extractor = transformers.WhisperFeatureExtractor(mels, chunk_length=seconds)
    name = {"qwen2_audio": "Qwen2Audio", "audioflamingo3": "AudioFlamingo3", "glmasr": "GlmAsr"}[family]
    return getattr(transformers, f"{name}Processor")(extractor, tokenizer, audio_token="<sound>")


def _Gemma4Audio(extractor, tokenizer):
    """Its processors of pictures and videos need torchvision, and are left out."""

    class Gemma4Processor(transformers.Gemma4Processor):
        def check_argument_for_proper_class(self, name, argument):
            pass

    return Gemma4Processor(extractor, None, tokenizer, None)
