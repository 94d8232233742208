"""From the bytes of a sound file to mono samples, a block at a time. Nothing but those bytes is read."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.errors import RequestError

if TYPE_CHECKING:
    import av

Samples = NDArray[np.float32]  # mono, with full scale at 1
Audio = (
    bytes | tuple[NDArray[np.floating[Any]], int]
)  # a file, or [samples] or [samples, channels] and a rate

FORMATS = "WAV, FLAC, MP3, Ogg, M4A, WebM, AAC or AIFF"
# FFmpeg's names. A playlist is none of these containers, and a video's or a cover's pictures are not decoded.
_CONTAINERS = "wav,flac,mp3,ogg,mov,matroska,aac,aiff"
_CODECS = (
    *("flac", "alac", "mp3float", "mp2float", "mp2", "aac", "vorbis", "opus", "libopus", "ac3", "eac3"),
    *("pcm_u8", "pcm_s8", "pcm_alaw", "pcm_mulaw", "adpcm_ms", "adpcm_ima_wav", "gsm_ms", "amrnb", "amrwb"),
    *(f"pcm_{kind}{order}" for kind in ("s16", "s24", "s32", "f32", "f64") for order in ("le", "be")),
)
_OPTIONS = {
    "format_whitelist": _CONTAINERS,
    "codec_whitelist": ",".join(_CODECS),
    "protocol_whitelist": "none",
    "max_probe_packets": "1",  # searching more of a WAV for compressed sound takes as long as decoding it
}
_RATES = range(1000, 768_001)  # far outside these, one block or one filter would take gigabytes
_MOST_CHANNELS = 64  # of an array; with more, its axes are the wrong way round
_BLOCK_VALUES = 2**17  # of all channels together
_LEAST_GAP = 0.2  # seconds; a shorter one loses no word
_LOUDEST = 2.0**32  # some programs save floats on the scale of integers


def decode(audio: Audio, rate: int, max_seconds: float, field: str) -> Iterator[Samples]:
    """The first sound track at that rate, with its channels averaged. `field` names the sound in errors."""
    blocks = (
        _file_blocks(audio, max_seconds, field) if isinstance(audio, bytes) else _array_blocks(audio, field)
    )
    count = 0
    for samples in _resampled(blocks, rate):
        if (count := count + len(samples)) > max_seconds * rate:  # a file may understate its length
            raise _too_long("more than that", max_seconds, field)
        yield samples
    if not count:
        raise RequestError(f"{field} has no samples. Give a recording that is not empty.", field)


def _array_blocks(audio: Any, field: str) -> Iterator[tuple[int, Samples]]:
    samples, rate = audio if isinstance(audio, tuple) and len(audio) == 2 else (None, None)
    if not (
        isinstance(samples, np.ndarray)
        and samples.dtype.kind == "f"
        and (samples.ndim == 1 or (samples.ndim == 2 and 0 < samples.shape[1] <= _MOST_CHANNELS))
        and isinstance(rate, int | np.integer)
    ):
        raise RequestError(
            f"{field} must be a path, a file's bytes, or a pair of an array and its rate. "
            "The array has floats from -1 to 1, as [samples] or [samples, channels].",
            field,
        )
    _check_rate(int(rate), field)
    for start in range(0, len(samples), _BLOCK_VALUES):
        block = samples[start : start + _BLOCK_VALUES].astype(np.float32)
        yield int(rate), _mixed(block.ravel(), block[0].size, field)


def _file_blocks(data: bytes, max_seconds: float, field: str) -> Iterator[tuple[int, Samples]]:
    import av

    def opened() -> av.container.InputContainer:
        return av.open(io.BytesIO(data), "r", container_options=_OPTIONS)

    try:
        with opened() as container:
            seconds = (container.duration or 0) / av.time_base
            if seconds > max_seconds + 1 and container.format.name in ("mp3", "aac"):
                with opened() as again:  # that may have been a guess from the first frames
                    stream = again.streams.audio[0]
                    ticks = sum(packet.duration or 0 for packet in again.demux(stream))
                    seconds = float(ticks * (stream.time_base or 0))
            if seconds > max_seconds + 1:
                raise _too_long(f"{seconds:.0f} seconds", max_seconds, field)
            yield from _mono(_frames(container, field), field)
    except av.FFmpegError as error:
        raise RequestError(
            f"{field} cannot be read as sound ({error.strerror}). Give a whole {FORMATS} file.", field
        ) from None


def _frames(container: av.container.InputContainer, field: str) -> Iterator[av.AudioFrame]:
    import av

    if not container.streams.audio:
        raise RequestError(f"{field} has no sound track. Give a {FORMATS} file that has one.", field)
    stream = container.streams.audio[0]
    if (codec := stream.codec_context.name if stream.codec_context else "an unknown codec") not in _CODECS:
        raise RequestError(f"{field} is encoded with {codec}. Convert it to FLAC, MP3 or Opus.", field)
    end, lost = None, 0.0  # where the last frame ended, and what could not be decoded since, in seconds
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:  # also a tag between joined files, or a recording that was cut off
            lost += float((packet.duration or 0) * packet.time_base)
            continue
        for frame in frames:
            _check_rate(frame.rate, field)
            gap = 0.0 if end is None or frame.time is None else frame.time - end
            # FLAC's reader passes over what is damaged, and its frames are numbered.
            if end is not None and (gap if codec == "flac" else lost) > _LEAST_GAP:
                raise RequestError(f"{field} is damaged after {end:.1f} seconds. Save it again.", field)
            end, lost = (frame.time or 0) + frame.samples / frame.rate, 0.0
            if gap > _LEAST_GAP:  # a call's recorder saves nothing in a pause
                yield from _silence(round(gap * frame.rate), frame.rate)
            yield frame


def _silence(count: int, rate: int) -> Iterator[av.AudioFrame]:
    for start in range(0, count, _BLOCK_VALUES):
        yield _frame(np.zeros(min(count - start, _BLOCK_VALUES), np.float32), rate)


def _mono(frames: Iterable[av.AudioFrame], field: str) -> Iterator[tuple[int, Samples]]:
    """Blocks with their rates. The rate and the channels may change within a file."""
    import av

    def setup(frame: av.AudioFrame) -> tuple[int, int, str, str]:
        return frame.rate, frame.layout.nb_channels, frame.layout.name, frame.format.name

    for (rate, channels, *_), run in itertools.groupby(frames, setup):
        # PyAV cannot hand over many planes, so the channels are interleaved.
        converter = av.AudioResampler("flt", frame_size=_BLOCK_VALUES // channels)
        for frame in itertools.chain(run, [None]):
            if frame is not None:
                frame.pts = None  # a file's clock may go back
            for block in converter.resample(frame):
                yield rate, _mixed(_values(block), channels, field)


def _mixed(values: Samples, channels: int, field: str) -> Samples:
    if not np.abs(values).max(initial=0) <= _LOUDEST:
        raise RequestError(f"{field} has samples that are NaN, infinite or huge. Save it again.", field)
    return reduce(np.add, values.reshape(-1, channels).T) / np.float32(channels)


def _check_rate(rate: int, field: str) -> None:
    if rate not in _RATES:
        raise RequestError(
            f"{field} has {rate} samples a second, but needs {_RATES[0]} to {_RATES[-1]}.", field
        )


def _resampled(blocks: Iterable[tuple[int, Samples]], wanted: int) -> Iterator[Samples]:
    import av

    for rate, run in itertools.groupby(blocks, lambda block: block[0]):
        if rate == wanted:
            yield from (samples for _, samples in run)
            continue
        resampler = av.AudioResampler("flt", "mono", wanted)
        for _, samples in run:
            yield from map(_values, resampler.resample(_frame(samples, rate)))
        yield from map(_values, resampler.resample(None))


def _frame(samples: Samples, rate: int) -> av.AudioFrame:
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.rate = rate
    return frame


def _values(frame: av.AudioFrame) -> Samples:
    return np.array(frame.to_ndarray()[0], np.float32)


def _too_long(length: str, max_seconds: float, field: str) -> RequestError:
    return RequestError(
        f"A sound may last {max_seconds:g} seconds, and {field} lasts {length}. Cut it into parts.", field
    )
