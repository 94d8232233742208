"""A whole sound's features, in memory that does not grow with its length."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.sound import WhisperMel
from tvm_stack.engine.media.log_mel import Levels, scaled, stream_levels
from tvm_stack.engine.media.sound_files import Samples

Sound = Callable[[], Iterator[Samples]]  # each call gives its blocks from the start

_KEPT_WINDOWS = 4
_SILENT = -7  # the level of a little more than the rounding of 16-bit samples


class Spectrogram:
    """Features depend on the loudest frame of all, so a long sound is decoded once to find it, and again."""

    def __init__(self, sound: Sound, features: WhisperMel) -> None:
        self.samples = 0  # so far, and after `measure` in all
        self._sound, self._features = sound, features
        self._loudest = -np.inf
        self._held, self._first = np.zeros((features.mels, 0), np.float32), 0  # the levels from that frame on
        self._coming: Iterator[Levels] = iter(())

    @property
    def frames(self) -> int:
        return max(self.samples // self._features.hop, 1)

    @property
    def seconds(self) -> float:
        return self.samples / self._features.rate

    def measure(self) -> Iterator[None]:
        """The first pass, which pauses after each window's worth of work."""
        features, kept, frames = self._features, [], 0
        for levels in stream_levels(self._padded(), features):
            self._loudest = levels.max(initial=self._loudest)
            windows, frames = frames // features.frames, frames + levels.shape[1]
            if frames <= _KEPT_WINDOWS * features.frames:
                kept.append(levels)
            if frames // features.frames > max(windows, 1):
                yield
        fits = frames <= _KEPT_WINDOWS * features.frames
        self._coming = iter(kept) if fits else stream_levels(self._sound(), features)

    def window(self, seek: int) -> NDArray[np.float32] | None:
        """[1, mels, frames] from that frame on, or None for silence. `seek` never goes back."""
        size, parts = self._features.frames, [self._held[:, seek - self._first :]]
        while (
            sum(part.shape[1] for part in parts) < size and (levels := next(self._coming, None)) is not None
        ):
            parts.append(levels)
        self._held, self._first = np.hstack(parts), seek
        if (levels := self._held[:, :size]).max() < _SILENT:
            return None
        return np.pad(scaled(levels, self._loudest), ((0, 0), (0, size - levels.shape[1])))[None]

    def _padded(self) -> Iterator[Samples]:
        """Silence fills the window of a short sound."""
        for block in self._sound():
            self.samples += len(block)
            yield block
        yield np.zeros(max(self._features.window_samples - self.samples, 0), np.float32)
