"""Prepares a chat's pictures for a model's vision tower."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.pictures import PictureRecipe
from tvm_stack.engine.media.attached import Attached
from tvm_stack.engine.media.geometry import Plan, Size, plan
from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.layout import text_of
from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.engine.media.picture_files import DECODING, decoded, opened
from tvm_stack.engine.media.pixels import Levels, levels_of, normalized

if TYPE_CHECKING:
    from PIL.Image import Image

TowerInputs = Callable[[NDArray[np.float32], Size], Sequence[NDArray[Any]]]  # from pixel values and a grid
_Key = tuple[int | None, bytes]  # the hashes of a salt and of a picture

_KNOWN_FILES = 4096
_READY_BYTES = 64 * 2**20


def grid_offsets(grid: Size) -> NDArray[np.int32]:
    """[cells, 3], the frame, line and column of each cell, for M-RoPE."""
    return np.indices((1, *grid), np.int32).reshape(3, -1).T


class Pictures:
    """A waiting request holds only its files, as pixel values can take a thousand times their bytes.

    A file is decoded when it is first seen, so that a bad one is refused at once. A few results are kept
    until the engine asks for them. If it has the rows already, as in a chat's later turns, it never does.
    """

    def __init__(
        self, recipe: PictureRecipe, limits: MediaLimits, tower_inputs: TowerInputs, has_grid_positions: bool
    ) -> None:
        assert recipe.layout
        self._recipe, self._layout, self._limits = recipe, recipe.layout, limits
        self._tower_inputs, self._has_grid_positions = tower_inputs, has_grid_positions
        self._lock = threading.Lock()
        self._plans: OrderedDict[_Key, Plan] = OrderedDict()  # with the last used at the end
        self._ready: dict[_Key, Levels] = {}

    def check(self, content: bytes | Image, field: str) -> None:
        opened(content, self._limits, field)

    def read(self, content: bytes | Image, field: str, salt: str | None) -> Attached:
        if isinstance(content, bytes):
            digest = hashlib.sha256(b"file")
            digest.update(content)
        else:
            content = decoded(content, field).copy()  # its owner may change it
            content.info.clear()  # or it would be turned again
            digest = hashlib.sha256(f"pixels {content.size}".encode())
            digest.update(content.tobytes())
        key = None if salt is None else hash(salt), digest.digest()
        with self._lock:
            if planned := self._plans.get(key):
                self._plans.move_to_end(key)
        if planned is None:
            with self._decoded(content, field) as picture:
                planned = plan(self._recipe, (picture.height, picture.width))
                if salt is not None:
                    self._keep(key, planned, levels_of(self._recipe, picture))
        inputs = partial(self._inputs, key, content, field, planned.grid)
        offsets = grid_offsets(planned.grid) if self._has_grid_positions else None
        item = Media("image", key[1], inputs, planned.count * self._layout.rows, offsets=offsets)
        return Attached(text_of(self._layout, planned), item)

    def _inputs(self, key: _Key, content: bytes | Image, field: str, grid: Size) -> Sequence[NDArray[Any]]:
        with self._lock:
            levels = self._ready.pop(key, None)
        if levels is None:
            with self._decoded(content, field) as picture:
                levels = levels_of(self._recipe, picture)
        return self._tower_inputs(normalized(self._recipe, levels), grid)

    @contextmanager
    def _decoded(self, content: bytes | Image, field: str) -> Iterator[Image]:
        with DECODING:
            yield decoded(opened(content, self._limits, field), field)

    def _keep(self, key: _Key, planned: Plan, levels: Levels) -> None:
        with self._lock:
            self._plans[key], self._ready[key] = planned, levels
            if len(self._plans) > _KNOWN_FILES:
                self._plans.popitem(last=False)
            while len(self._ready) > 1 and sum(each.nbytes for each in self._ready.values()) > _READY_BYTES:
                del self._ready[next(iter(self._ready))]
