"""Passes events from the engine thread to the event loop."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tvm_stack.engine.request import Delta, Event

GATHER_SECONDS = 0.025
_MOST_GATHERED = 16  # events. Many more would fill a stream's backlog, where they are merged.


class Relay:
    """Wakes the loop once for a step, and not once for each stream."""

    def __init__(self, gathers: bool) -> None:
        """If it `gathers`, the tokens of quick steps wait for each other, except an answer's first and last.

        That is for a CPU, where the loop and the client take a core from the kernels whenever they wake.
        """
        self._gathers = gathers
        self._pending: deque[tuple[Callable[[Event], None], Event]] = deque()
        self._woken = False
        self._timer: asyncio.TimerHandle | None = None  # set while it gathers
        self._woken_at = -math.inf

    def post(self, loop: asyncio.AbstractEventLoop, receiver: Callable[[Event], None], event: Event) -> None:
        """Runs on the engine thread."""
        self._pending.append((receiver, event))
        may_wait = isinstance(event, Delta) and event.generated > 1 and event.completion is None
        if not self._woken and not (may_wait and self._timer and len(self._pending) < _MOST_GATHERED):
            self._woken = True
            with suppress(RuntimeError):  # the loop has closed, so nobody is listening
                loop.call_soon_threadsafe(self._wake, loop)

    def _wake(self, loop: asyncio.AbstractEventLoop) -> None:
        self._woken = False  # first, so that no event is left behind
        earlier, self._woken_at = self._woken_at, loop.time()
        quick = self._woken_at - earlier < GATHER_SECONDS / 2
        if self._gathers and quick and not self._timer:
            self._timer = loop.call_later(GATHER_SECONDS, self._tick, loop)
        self._drain()

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timer = loop.call_later(GATHER_SECONDS, self._tick, loop) if self._pending else None
        self._drain()  # after that, so that it takes what was posted while the timer was still set

    def _drain(self) -> None:
        while self._pending:
            receiver, event = self._pending.popleft()
            receiver(event)
