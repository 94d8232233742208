"""Sharing one device between the threads of several models, equally by time."""

import math
import threading
import time
from collections.abc import Callable

_LEAD_SECONDS = 0.01  # how far a model may get ahead of one that waits; a handover takes about 0.1 ms
_RECENT_SECONDS = 2.0


class Turn:
    """A model's hold on its device. This one has the device to itself, and so never waits."""

    is_shared = False
    waited = 0.0  # seconds, in all

    @property
    def is_contested(self) -> bool:
        """Whether another model wants the device, or has lately had it."""
        return False

    @property
    def blocks_on_caller(self) -> bool:
        """Whether the calling thread holds the device, so that this model could not get it."""
        return False

    def offer(self) -> None:
        """Returns with the device held, after any model that has had less of it. Call it between kernels."""

    def leave(self) -> None:
        """Call it before sleeping."""


class SharedDevice:
    def __init__(self, enter: Callable[[], None]) -> None:
        """Each model's thread calls `enter` before its first turn."""
        self.enter = enter
        self.changed = threading.Condition()
        self.turns: list[SharedTurn] = []
        self.waiting: list[SharedTurn] = []
        self.holder: SharedTurn | None = None
        self.clock = 0.0  # what the last holder had used


class SharedTurn(Turn):
    """The model that has had the least of the device goes next. One that sleeps saves nothing up."""

    is_shared = True

    def __init__(self, device: SharedDevice) -> None:
        self._device = device
        self._thread: threading.Thread | None = None
        self._used = 0.0  # seconds, up to this turn's start
        self._began, self._left = 0.0, -math.inf
        device.turns.append(self)

    @property
    def is_contested(self) -> bool:
        lately = time.monotonic() - _RECENT_SECONDS
        return bool(self._device.waiting) or any(
            turn._left > lately for turn in self._device.turns if turn is not self
        )

    @property
    def blocks_on_caller(self) -> bool:
        holder = self._device.holder
        return holder is not None and holder._thread is threading.current_thread()

    def offer(self) -> None:
        device = self._device
        if device.holder is self and not device.waiting:
            return
        with device.changed:
            asked, behind = time.monotonic(), [turn._used for turn in device.waiting]
            if device.holder is self:
                if self._used_by(asked) < min(behind) + _LEAD_SECONDS:
                    return
                self.leave()
            else:
                ahead = device.holder._used_by(asked) if device.holder else device.clock
                self._used = max(self._used, min([ahead, *behind]) - _LEAD_SECONDS)
            device.waiting.append(self)
            device.changed.wait_for(
                lambda: device.holder is None and min(device.waiting, key=lambda turn: turn._used) is self
            )
            device.waiting.remove(self)
            device.holder, self._began = self, time.monotonic()
            self.waited += self._began - asked
        if self._thread is None:
            self._thread = threading.current_thread()
            device.enter()

    def leave(self) -> None:
        device = self._device
        if device.holder is self:
            with device.changed:
                self._left = time.monotonic()
                self._used = device.clock = self._used_by(self._left)
                device.holder = None
                device.changed.notify_all()

    def _used_by(self, now: float) -> float:
        return self._used + now - self._began
