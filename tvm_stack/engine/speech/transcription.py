"""Whisper's way through a sound, as Transformers' `generate` takes it: a request for each window."""

import itertools
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tvm_stack.engine.loop import Engine
from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.sound_files import Audio, decode
from tvm_stack.engine.request import Request
from tvm_stack.engine.speech.model import SpeechModel, run_to_end
from tvm_stack.engine.speech.options import MAX_SECONDS, SpeechKeywords, resolve_speech
from tvm_stack.engine.speech.spectrogram import Spectrogram
from tvm_stack.engine.speech.transcript import Segment, Transcript

_HOT = 0.5  # text that was sampled at this temperature or more is no context for the next window


@dataclass(frozen=True)
class _Reading:
    """One try at a window."""

    tokens: list[int]  # without the opening and the end token
    whole: bool  # the model ended it, and not the context
    language: str | None
    temperature: float
    logprob: float  # the mean
    no_speech_prob: float
    repeats: bool


class Transcription:
    """`steps` does no waiting of its own, so that a thread or an event loop can drive it."""

    def __init__(self, model: SpeechModel, audio: Audio, keywords: SpeechKeywords, field: str) -> None:
        """`field` names the audio in errors."""
        self._model, self._info = model, model.info
        self.params = resolve_speech(keywords, model.info, model.processor)
        sound = partial(decode, audio, model.info.features.rate, MAX_SECONDS, field)
        self._spectrogram = Spectrogram(sound, model.info.features)
        self._language = self.params.language
        self._segments: list[Segment] = []

    @property
    def transcript(self) -> Transcript:
        name = next(
            (name for name, code in self._info.names.items() if code == self._language), self._language
        )
        return Transcript(self.params.task, self._language, name, self._spectrogram.seconds, self._segments)

    def wait(self, engine: Engine, on_segment: Callable[[Segment], object] | None) -> Transcript:
        """Drives it from the caller's thread."""
        for step in self.steps():
            if isinstance(step, Request):
                run_to_end(engine, step)
            elif step and on_segment:
                on_segment(step)
        return self.transcript

    def steps(self) -> Iterator[Request | Segment | None]:
        """The caller runs each request to its end before it goes on. None is a pause in the host's work.

        A sound that is refused raises `RequestError` before the first request.
        """
        spectrogram, features = self._spectrogram, self._info.features
        yield from spectrogram.measure()
        timed = self.params.timestamps or spectrogram.frames > features.frames
        history, context, seek = list(self.params.prompt), self.params.prompt, 0
        while seek < spectrogram.frames:
            frames = min(spectrogram.frames - seek, features.frames)
            if (window := spectrogram.window(seek)) is None:
                seek += frames
                yield None
                continue
            source = self._model.source(window)
            reading = yield from self._read(source, context, timed)
            if reading and not reading.whole and not timed:  # timestamps tell where to go on from
                reading = yield from self._read(source, context, timed := True)
            if reading is None:
                seek += frames
                continue
            self._language = reading.language
            pieces, heard = self._cut(reading, frames)
            yield from self._add(reading, pieces, seek)
            history = [*history, *(token for tokens, *_ in pieces for token in tokens)]
            history = history[-self._model.max_context :]
            context = (
                history if self.params.conditioned and reading.temperature < _HOT else self.params.prompt
            )
            seek += heard

    def _read(
        self, source: Media, context: list[int], timed: bool
    ) -> Generator[Request, None, _Reading | None]:
        """The first reading that passes, or else the best. None if nothing is said."""
        info, language, readings = self._info, self._language, []
        if language is None and context:  # it is judged by the sound alone
            request, sampler = self._model.request(source, [info.start], [None], self.params.tries[0], 0)
            yield request
            language = self._code(sampler.opening[0])
        prompt = [info.previous, *context[1 - self._model.max_context // 2 :]] if context else []
        for params in self.params.tries:
            opening = [info.languages.get(language or ""), info.tasks[self.params.task]] if info.tasks else []
            opening += [] if timed else [info.no_timestamps]
            request, sampler = self._model.request(source, [*prompt, info.start], opening, params)
            yield request
            language, tokens = language or self._code(sampler.opening[0]), sampler.tokens
            logprob, whole = sampler.logprob / len(tokens), tokens[-1] == info.end
            unsure = logprob < info.logprob_threshold
            if unsure and sampler.no_speech_prob > info.no_speech_threshold:
                return None
            width = (self._model.vocab_size.bit_length() - 1) // 8 + 1
            packed = b"".join(token.to_bytes(width, "little") for token in tokens)
            repeats = _compression(packed) > info.compression_ratio_threshold
            said, silence = tokens[:-1] if whole else tokens, sampler.no_speech_prob
            readings.append(_Reading(said, whole, language, params.temperature, logprob, silence, repeats))
            if not unsure and not repeats:
                break
        return max(readings, key=lambda reading: (not reading.repeats, reading.logprob))

    def _code(self, token: int) -> str:
        return next(code for code, own in self._info.languages.items() if own == token)

    def _cut(self, reading: _Reading, frames: int) -> tuple[list[tuple[list[int], int, int]], int]:
        """Each segment's tokens, start and end, and how far the window has been heard, all in frames."""
        tokens, first = reading.tokens, self._info.no_timestamps + 1
        times = [max(token - first, 0) * self._info.timestamp_frames for token in tokens]
        stamps = [token >= first for token in tokens]
        cuts = [index for index in range(1, len(tokens)) if stamps[index - 1] and stamps[index]]
        closed = stamps[-2:] == [False, True]
        if not cuts:
            end = next(filter(None, reversed(times)), frames)
            return [(tokens, 0, end)], frames if reading.whole else min(end, frames)
        bounds = itertools.pairwise([0, *cuts, *([len(tokens)] if closed else [])])
        pieces = [(tokens[start:stop], times[start], times[stop - 1]) for start, stop in bounds]
        # A segment that has only begun is read again, at the start of the next window.
        return pieces, frames if closed and reading.whole else min(pieces[-1][2], frames) or frames

    def _add(
        self, reading: _Reading, pieces: list[tuple[list[int], int, int]], seek: int
    ) -> Iterator[Segment]:
        features, text_of = self._info.features, self._model.text_of
        ratio = _compression(text_of(reading.tokens).strip().encode())
        scores = (reading.temperature, reading.logprob, ratio, reading.no_speech_prob)
        for tokens, *frames in pieces:
            if (text := text_of(tokens)).strip():
                samples = np.minimum((seek + np.array(frames)) * features.hop, self._spectrogram.samples)
                start, end = (samples / features.rate).tolist()
                self._segments.append(Segment(len(self._segments), seek, start, end, text, tokens, *scores))
                yield self._segments[-1]


def _compression(data: bytes) -> float:
    return len(data) / len(zlib.compress(data))
