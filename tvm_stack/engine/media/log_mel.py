"""The log-mel features that models read in place of samples."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tvm_stack.artifact.sound import HtkMel, SoundRecipe, WhisperMel
from tvm_stack.engine.media.sound_files import Samples

Levels = NDArray[np.float32]  # [mels, frames], the log10 of each of Whisper's bands' power

_TOP_HERTZ = 8000
_FLOOR = 1e-10  # of a band's power
_RANGE = 8  # levels that are kept below a sound's loudest
_BLOCK_FRAMES = 256  # whose spectra stay in the cache


class _Filters(NamedTuple):
    hann: Samples
    fft_size: int
    bands: list[tuple[int, NDArray[np.float32]]]  # each one's first bin, and its weights


def features_of(samples: Samples, features: WhisperMel | HtkMel) -> NDArray[np.float32]:
    """What a tower reads. Each of Whisper's windows is scaled by itself, and silence fills the last."""
    if isinstance(features, HtkMel):
        padded = np.pad(samples, (features.frame // 2, 0))
        power = _power(padded, frame_count(len(samples), features), features)
        return np.log(_banded(np.sqrt(power), features) + np.float32(features.floor)).T[None].copy()
    size = features.window_samples
    windows = np.pad(samples, (0, -len(samples) % size)).reshape(-1, size)
    levels = [np.hstack(list(stream_levels([window], features))) for window in windows]
    return np.stack([scaled(each, each.max()) for each in levels])


def frame_count(samples: int, features: WhisperMel | HtkMel) -> int:
    """The frames that are not padding."""
    if isinstance(features, HtkMel):
        samples = max(samples + features.frame // 2 - features.frame, 0)
    return -(-samples // features.hop)


def row_count(samples: int, recipe: SoundRecipe) -> int:
    """The decoder reads so many of the tower's rows, from the first. Any others are for padding."""
    return (frame_count(samples, recipe.features) + recipe.offset) // recipe.stride


def scaled(levels: Levels, loudest: float) -> NDArray[np.float32]:
    """Whisper's features. `loudest` is the highest level of the whole sound."""
    return (np.maximum(levels, np.float32(loudest - _RANGE)) + 4) / 4


def stream_levels(blocks: Iterable[Samples], features: WhisperMel) -> Iterator[Levels]:
    """A centred frame for each whole hop of a sound that is longer than a frame. Its ends are mirrored."""

    def levels(samples: Samples, count: int) -> Levels:
        bands = np.zeros((features.mels, count), np.float32)
        if samples[: count * hop + size].any():
            bands = _banded(_power(samples, count, features), features)
        return np.log10(np.maximum(bands, np.float32(_FLOOR)))

    size, hop, half = features.frame, features.hop, features.frame // 2
    held, started = np.zeros(0, np.float32), False
    for block in blocks:
        held = np.concatenate([held, block])
        if not started and (started := len(held) > size):
            held = np.pad(held, (half, 0), "reflect")
        while len(held) > _BLOCK_FRAMES * hop + size:  # enough stays behind to mirror the end
            yield levels(held, _BLOCK_FRAMES)
            held = held[_BLOCK_FRAMES * hop :]
    yield levels(np.pad(held, (0, half), "reflect"), (len(held) - half) // hop)


def _power(samples: Samples, count: int, features: WhisperMel | HtkMel) -> NDArray[np.float32]:
    """[bins, count], of the first frames."""
    hann, fft_size, _ = _filters(features)
    spectra = np.fft.rfft(sliding_window_view(samples, len(hann))[:: features.hop][:count] * hann, fft_size)
    return np.ascontiguousarray((np.square(spectra.real) + np.square(spectra.imag)).T)


def _banded(bins: NDArray[np.float32], features: WhisperMel | HtkMel) -> NDArray[np.float32]:
    """A matmul would wake BLAS's threads, which then spin on the kernels' cores."""
    bands = np.empty((features.mels, bins.shape[1]), np.float32)
    for row, (first, weights) in zip(bands, _filters(features).bands, strict=True):
        np.einsum("b,bf->f", weights, bins[first : first + len(weights)], out=row)
    return bands


@cache
def _filters(features: WhisperMel | HtkMel) -> _Filters:
    if isinstance(features, HtkMel):
        size, (low, high) = features.fft_size, features.hertz
        edges, peaks = np.geomspace(low + 700, high + 700, features.mels + 2) - 700, np.ones(features.mels)
    else:
        # Slaney's scale has 15 mels up to 1 kHz, and then 27 for each factor of 6.4. Its bands have area 1.
        mels = np.linspace(0, 15 + 27 * np.log(_TOP_HERTZ / 1000) / np.log(6.4), features.mels + 2)
        size, edges = features.frame, np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
        peaks = 2 / (edges[2:] - edges[:-2])
    hertz, bands = np.linspace(0, features.rate // 2, size // 2 + 1), []
    for corners, peak in zip(sliding_window_view(edges, 3), peaks, strict=True):
        first, stop = np.searchsorted(hertz, corners[::2])
        bands.append((int(first), np.interp(hertz[first:stop], corners, [0, peak, 0]).astype(np.float32)))
    return _Filters(np.hanning(features.frame + 1)[:-1].astype(np.float32), size, bands)
