"""How a model reads sound: its features, their place in a chat, and a speech model's tokens and settings."""

from typing import Annotated

import msgspec

_Size = Annotated[int, msgspec.Meta(gt=0, le=2**20)]
_Token = Annotated[int, msgspec.Meta(ge=0)]


class WhisperMel(msgspec.Struct, frozen=True, tag="whisper"):
    """Whisper's features, which most audio towers share: f32 [windows, mels, frames]."""

    rate: _Size  # samples a second
    frame: _Size  # samples in a frame
    hop: _Size  # samples from one frame to the next
    mels: _Size
    frames: _Size  # in a window

    @property
    def window_samples(self) -> int:
        return self.frames * self.hop


class HtkMel(msgspec.Struct, frozen=True, tag="htk"):
    """Gemma's features, f32 [1, frames, mels]: the log of magnitudes in HTK's mel bands."""

    rate: _Size
    frame: _Size
    hop: _Size
    mels: _Size
    fft_size: _Size
    hertz: tuple[float, float]  # the outer edges of the bands
    floor: float  # is added before the log


class SoundRecipe(msgspec.Struct, frozen=True):
    """A sound in a chat. Its f frames give (f + offset) // stride rows."""

    features: WhisperMel | HtkMel
    placeholder: str  # the token that the chat template writes, and that is repeated for each row
    stride: _Size
    offset: _Token
    most_samples: _Token  # the model's processor would cut a longer sound short
    before: str = ""  # the tokens around the rows
    after: str = ""


class SpeechInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model that transcribes as Whisper does. The thresholds have Transformers' names and meanings."""

    features: WhisperMel
    start: _Token
    end: _Token  # text has the ids below this
    previous: _Token  # starts the text that came before the window
    no_timestamps: _Token  # the id before it means no speech, and those after it are timestamps
    timestamp_frames: _Size  # from one timestamp to the next
    languages: dict[str, _Token] = {}  # by code; none in a model that knows only English
    language_names: dict[str, str] = {}  # the code of each English name; a language's usual name is first
    tasks: dict[str, _Token] = {}
    language: str | None = None  # the checkpoint's own; without one, each sound's is detected
    task: str = "transcribe"
    return_timestamps: bool = False
    max_initial_timestamp_index: _Token | None = None
    condition_on_prev_tokens: bool = False
    compression_ratio_threshold: float = 1.35
    logprob_threshold: float = -1.0
    no_speech_threshold: float = 0.6

    @property
    def names(self) -> dict[str, str]:
        return self.language_names if self.languages else {"english": "en"}

    def fits(self, vocab_size: int) -> bool:
        named = (self.start, self.previous, *self.languages.values(), *self.tasks.values())
        return self.end < self.no_timestamps < vocab_size - 1 and max(named) < vocab_size
