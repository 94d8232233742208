"""Decoding sound files as people save them, and refusing the rest."""

import io
import struct
import tracemalloc

import av
import numpy as np
import pytest

from tests.sounds import KINDS, sound_file
from tvm_stack.engine.media.sound_files import decode
from tvm_stack.errors import RequestError


def tone(rate, seconds=1.0, hertz=440):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def decoded(data, max_seconds=60):
    return np.concatenate(list(decode(data, 16000, max_seconds, "file")))


def assert_is_tone(samples, seconds=1.0, error=0.03):
    """A codec may add a little silence at each end."""
    assert -0.005 <= len(samples) / 16000 - seconds < 0.15
    middle = samples[4000:12000]
    waves = np.stack([tone(16000, 0.5), 0.4 * np.cos(2 * np.pi * 440 * np.arange(8000) / 16000)], 1)
    weights = np.linalg.lstsq(waves, middle)[0]
    assert np.hypot(*weights) == pytest.approx(1, abs=2 * error)
    assert np.std(middle - waves @ weights) < error


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        *((kind, None) for kind in KINDS),
        *(("wav", codec) for codec in ("pcm_u8", "pcm_s24le", "pcm_f32le", "pcm_f64le", "pcm_mulaw")),
        *(("ogg", "vorbis"), ("ogg", "flac"), ("ipod", "alac"), ("adts", "aac"), ("aiff", "pcm_s16be")),
    ],
)
def test_every_format_gives_the_mean_of_its_channels(kind, codec):
    assert_is_tone(decoded(sound_file(tone(48000)[:, None] * [1.5, 0.5], 48000, kind, codec)))


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 44101, 192000])
def test_any_rate_keeps_its_time_and_loses_what_would_alias(rate):
    samples = tone(rate, 9) + (tone(rate, 9, 11000) if rate > 22000 else 0)
    got = decoded(sound_file(samples, rate, codec="pcm_f32le"))
    np.testing.assert_allclose(got[100:-100], tone(16000, 9)[100:-100], atol=2e-4)


@pytest.mark.parametrize(("layout", "channels"), [("5.1", 6), ("7.1", 8), ("hexadecagonal", 16)])
def test_every_channel_counts(layout, channels):
    samples = np.zeros((16000, channels))
    samples[:, -1] = tone(16000) * channels
    assert_is_tone(decoded(sound_file(samples, codec="pcm_f32le", layout=layout)), error=1e-5)


def test_files_that_were_streamed_tagged_joined_or_cut_off():
    wav = bytearray(sound_file(tone(16000)))
    for name in (b"RIFF", b"data"):  # a pipe's writer cannot go back to fill these in
        struct.pack_into("<I", wav, wav.index(name) + 4, 2**32 - 1)
    assert_is_tone(decoded(bytes(wav)))
    assert_is_tone(decoded(sound_file(tone(48000), 48000, "webm", live="1")))
    assert_is_tone(decoded(sound_file(tone(16000), kind="m4a", movflags="frag_keyframe+empty_moov")))
    mp3 = sound_file(tone(44100), 44100, "mp3")
    assert_is_tone(decoded(mp3 + b"TAG" + b"\xe9t\xe9".ljust(125, b"\0")))
    assert_is_tone(decoded(mp3 + sound_file(tone(22050)[:, None] * [1, 1], 22050, "mp3")), 2)
    assert_is_tone(decoded(2 * sound_file(tone(48000), 48000, "opus")), 2)
    flac = sound_file(tone(16000, 3), kind="flac")
    whole, part = decoded(flac), decoded(flac[:-2000])
    assert len(part) > 32000 and np.array_equal(part, whole[: len(part)])


def test_a_pause_in_a_recording_keeps_its_length():
    source = av.open(io.BytesIO(sound_file(tone(48000, 3), 48000, "webm")))
    with av.open(file := io.BytesIO(), "w", "webm") as out:
        stream = out.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size and not 1000 < packet.pts < 2000:
                packet.stream = stream
                out.mux(packet)
    assert_is_tone(samples := decoded(file.getvalue()), 3)
    assert not samples[17000:31000].any() and samples[40000:].std() > 0.25


def test_a_video_gives_its_sound():
    def video(with_sound):
        with av.open(file := io.BytesIO(), "w", "mp4") as out:
            pictures = out.add_stream("mpeg4", 1, width=16, height=16)
            sound = out.add_stream("aac", 16000, layout="mono") if with_sound else None
            out.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode(None)])
            if sound:
                frame = av.AudioFrame.from_ndarray(tone(16000)[None], "dbl", "mono")
                frame.rate = 16000
                out.mux([*sound.encode(frame), *sound.encode(None)])
        return file.getvalue()

    assert_is_tone(decoded(video(True)))
    with pytest.raises(RequestError, match="no sound track"):
        decoded(video(False))


def test_a_playlist_opens_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.mp3").write_bytes(sound_file(tone(16000), kind="mp3"))
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:{tmp_path}/secret.mp3\n#EXT-X-ENDLIST\n"
    for playlist in ("ffconcat version 1.0\nfile secret.mp3\n", hls):
        with pytest.raises(RequestError, match="cannot be read as sound"):
            decoded(playlist.encode())


def test_bad_files_are_refused_by_name():
    wav, flac = sound_file(tone(16000)), sound_file(tone(16000, 5), kind="flac")
    middle = len(flac) * 2 // 3
    for data, reason in (
        (b"", "cannot be read as sound"),
        (b"<html>Not found</html>", "cannot be read as sound"),
        (wav[: wav.index(b"data") + 8], "no samples"),
        (sound_file([0, np.nan, 0], codec="pcm_f32le"), "NaN"),
        (sound_file(tone(10), 10), "10 samples a second"),
        (sound_file(tone(16000), kind="matroska", codec="wavpack"), "encoded with wavpack"),
        (flac[:middle] + flac[middle + 3000 :], "damaged"),
    ):
        with pytest.raises(RequestError, match=reason) as caught:
            decoded(data)
        assert caught.value.field == "file"


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_sound_is_refused(kind):
    data = sound_file(tone(16000, 4), kind=kind)
    assert len(decoded(data, 4.2)) >= 64000
    with pytest.raises(RequestError, match="may last 2 seconds"):
        decoded(data, 2)


def test_an_mp3_is_not_refused_for_a_guess_at_its_length():
    def bare(bit_rate):
        return sound_file(tone(44100, 3), 44100, "mp3", bit_rate=bit_rate, write_xing="0", id3v2_version="0")

    data = bare(32000) + bare(320000)  # the first frames have the fewest bits
    assert av.open(io.BytesIO(data)).duration > 9e6 and len(decoded(data, 7)) > 6 * 16000


def test_memory_does_not_grow_with_length():
    data = sound_file(np.zeros(16000 * 200), kind="flac")
    tracemalloc.start()
    count = sum(map(len, decode(data, 16000, 200, "file")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 16000 * 200 and peak < 4 * 2**20


def test_damaged_files_give_samples_or_a_refusal():
    random = np.random.default_rng(0)
    for kind in KINDS:
        data = np.frombuffer(sound_file(tone(16000, 0.3), kind=kind), np.uint8)
        for _ in range(15):
            damaged = data.copy()
            damaged[random.integers(0, random.choice([64, len(data)]), 4)] = random.integers(0, 256, 4)
            try:
                assert np.isfinite(decoded(damaged.tobytes())).all()
            except RequestError as error:
                assert error.field == "file"
