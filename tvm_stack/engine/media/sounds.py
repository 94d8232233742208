"""A chat's sounds, as a recipe turns them into tokens and a tower's inputs."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.sound import SoundRecipe
from tvm_stack.engine.media.attached import Attached
from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.engine.media.log_mel import features_of, frame_count, row_count
from tvm_stack.engine.media.sound_files import Audio, Samples, decode
from tvm_stack.errors import RequestError

# From the features, the grid of rows and the count of real frames.
TowerInputs = Callable[[NDArray[np.float32], tuple[int, int], int], Sequence[NDArray[Any]]]


class Sounds:
    """A waiting request holds only its files. Each is decoded again if the engine lacks its rows."""

    def __init__(self, recipe: SoundRecipe, limits: MediaLimits, tower_inputs: TowerInputs) -> None:
        self._recipe, self._tower_inputs = recipe, tower_inputs
        self._max_seconds = min(limits.max_audio_seconds, recipe.most_samples / recipe.features.rate)

    def check(self, content: Audio, field: str) -> None:
        """A file's length is known for sure only as it is decoded, which stops at the limit."""

    def read(self, content: Audio, field: str, salt: str | None) -> Attached:
        recipe, digest, count = self._recipe, hashlib.sha256(b"samples"), 0
        if not isinstance(content, bytes):  # its owner may change it
            content = np.concatenate(list(self._blocks(content, field))), recipe.features.rate
        for block in self._blocks(content, field):
            digest.update(block.data)
            count += len(block)
        if not (rows := row_count(count, recipe)):
            raise RequestError(
                f"{field} has {count} samples, too few for the model. Give a longer sound.", field
            )
        inputs = partial(self._inputs, content, field, rows)
        item = Media("audio", digest.digest(), inputs, rows, kept=np.arange(rows, dtype=np.int32))
        return Attached(recipe.before + recipe.placeholder * rows + recipe.after, item)

    def _blocks(self, content: Audio, field: str) -> Iterator[Samples]:
        return decode(content, self._recipe.features.rate, self._max_seconds, field)

    def _inputs(self, content: Audio, field: str, rows: int) -> Sequence[NDArray[Any]]:
        samples, features = np.concatenate(list(self._blocks(content, field))), self._recipe.features
        return self._tower_inputs(
            features_of(samples, features), (1, rows), frame_count(len(samples), features)
        )
