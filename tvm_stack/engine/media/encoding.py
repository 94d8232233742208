"""The requests that wait for a tower. Their items are encoded in order, each once."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.pauses import Pauses
from tvm_stack.engine.media.placement import Entry
from tvm_stack.engine.media.store import Store
from tvm_stack.engine.request import Request
from tvm_stack.engine.scheduling.scheduler import Step
from tvm_stack.engine.tensor.inputs import check_inputs
from tvm_stack.errors import GenerationError, TvmStackError
from tvm_stack.runtime.batch import Batch, MediaRunner


class Hooks(NamedTuple):
    resume: Callable[[Request], None]  # it holds all that it needs
    fail: Callable[[Request, str, BaseException], None]
    wake: Callable[[object], None]  # any thread may call it


class Encoding:
    """Of the requests that wait here, only the first holds pages. The others' holders go on without it."""

    def __init__(self, runner: MediaRunner, store: Store, hooks: Hooks, pauses: Pauses) -> None:
        self.waiting: deque[Request] = deque()
        self.store = store
        self.encoded = self.hits = (
            0  # items that a tower ran for, and those of started requests that none did
        )
        self.seconds = 0.0
        self._runner, self._hooks, self._pauses = runner, hooks, pauses
        self._short_of_room = False
        self._helper = ThreadPoolExecutor(1, "tvmstack-media")
        self._inputs: dict[bytes, Future[list[NDArray[Any]]]] = {}

    def hold(self, request: Request) -> bool:
        """Holds what it reads from `computed` on. If any of that is not there, it waits here instead."""
        placement, store = request.placement, self.store
        assert placement
        lacking = [e for e in placement.entries if e.is_read_from(request.computed) and not len(e.pages)]
        # Or requests for cached items could keep the first one here from ever finding room.
        if not lacking or (not self._short_of_room and all(map(store.has, lacking))):
            for entry in lacking:
                store.hold(entry)
            return True
        self.remove(request)
        # This only falls, so evictions cannot send it back and forth for ever.
        placement.needed_from = min(placement.needed_from, request.computed)
        self.waiting.append(request)
        return False

    def remove(self, request: Request) -> None:
        for entry in request.placement.entries if request.placement else ():
            self.store.release(entry)
        if request in self.waiting:
            self.waiting.remove(request)

    def filled(self, step: Step) -> Batch:
        for request in step.requests if step.prompt_tokens else ():
            if placement := request.placement:
                self.hits += 0 if placement.started else max(len(placement.entries) - placement.encoded, 0)
                placement.started, placement.needed_from = True, len(request.prompt)
        return self.store.filled(step)

    def due(self) -> Entry | None:
        """Resumes the requests that lack nothing more. Gives the next item, if it can be encoded now."""
        store, lacking = self.store, list[Entry]()
        while self.waiting and not lacking:
            for entry in _needed(self.waiting[0]):
                store.hold(entry) if store.has(entry) else lacking.append(entry)
            if not lacking:
                self._hooks.resume(self.waiting.popleft())
        self._short_of_room = bool(lacking) and not store.has_room(lacking[0])
        self._prepare()
        ready = lacking and not self._short_of_room and self._inputs[lacking[0].key].done()
        return lacking[0] if ready else None

    def encode(self, entry: Entry) -> None:
        """It ends early once no request waits for the item. A failure fails those that do."""
        item, placement, began = entry.item, self.waiting[0].placement, time.perf_counter()
        assert placement
        pauses = self._pauses
        try:
            with pauses.during(lambda: any(self._waiting_for(entry))):
                inputs, tower = self._inputs.pop(entry.key).result(), self._runner.towers[item.modality]
                self.store.add(entry, lambda: self._checked(tower.encode(inputs, pauses), item), pauses)
                self.encoded, placement.encoded = self.encoded + 1, placement.encoded + 1
        except Exception as error:
            if error is pauses.failure:
                raise
            reason = str(error) if isinstance(error, TvmStackError) else f"{error!r}."
            for request in list(self._waiting_for(entry)):
                self._hooks.fail(request, f"The {item.modality} could not be encoded. {reason}", error)
        self.seconds += time.perf_counter() - began - pauses.seconds

    def close(self) -> None:
        self._helper.shutdown(wait=False, cancel_futures=True)

    def _waiting_for(self, entry: Entry) -> Iterator[Request]:
        return (each for each in self.waiting if any(own.key == entry.key for own in _needed(each)))

    def _prepare(self) -> None:
        """Has a helper make the inputs of the next items, which takes too long for the engine's thread."""
        upcoming: dict[bytes, Media] = {}
        for entry in itertools.chain.from_iterable(map(_needed, self.waiting)):
            if entry.key not in upcoming and not self.store.has(entry):
                upcoming[entry.key] = entry.item
                if len(upcoming) > self._runner.on_gpu:  # a CPU has no spare core for one more
                    break
        for key in self._inputs.keys() - upcoming.keys():
            self._inputs.pop(key).cancel()
        for key, item in upcoming.items():
            if key not in self._inputs:
                self._inputs[key] = self._helper.submit(self._make_inputs, item)
                self._inputs[key].add_done_callback(self._hooks.wake)

    def _make_inputs(self, item: Media) -> list[NDArray[Any]]:
        info = self._runner.towers[item.modality].info
        return check_inputs(info, {spec.name: x for spec, x in zip(info.inputs, item.inputs(), strict=True)})

    def _checked(self, rows: NDArray[np.float32], item: Media) -> NDArray[np.float32]:
        rows = rows if item.kept is None else rows[item.kept]
        if rows.shape != (item.rows, self._runner.media_width):
            raise GenerationError(
                f"Its tower gave {len(rows)} rows of {rows.shape[1]}, where the decoder has room for "
                f"{item.rows} of {self._runner.media_width}. Rebuild the artifact."
            )
        if not np.isfinite(rows).all():
            raise GenerationError(
                "Its tower gave NaN or infinite values. Compare the model with its source by "
                "`tvmstack verify`, or rebuild with `--quant f32`."
            )
        return rows


def _needed(request: Request) -> list[Entry]:
    assert request.placement
    return [entry for entry in request.placement.entries if entry.is_read_from(request.placement.needed_from)]
