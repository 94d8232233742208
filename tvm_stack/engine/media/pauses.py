"""When a tower stops between two kernels, so that the engine can take a step."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm_stack.engine.scheduling.pacing import CPU_STEP


class Duties(NamedTuple):
    """The engine's, as calls on its own thread."""

    attend: Callable[[], bool]  # takes in messages, and offers the device to other models; says if any came
    waiting_since: Callable[[], float | None]  # the end of its last step; None if it has no other to take
    step: Callable[[], None]


class _Unwanted(Exception):
    """Unwinds a tower's run."""


class Pauses:
    """A `Pause`. Streams wait for a tower as long as they would for a prompt."""

    def __init__(self, pause: float, duties: Duties) -> None:
        self.seconds = 0.0  # that went to other work, since `during` began
        self.failure: Exception | None = None  # of the engine itself, within a pause
        self._pause, self._duties = pause, duties
        self._is_wanted: Callable[[], bool] | None = None
        self._unwanted = False
        self._called_at = self._longest = 0.0  # the second is the longest time between two calls

    @contextmanager
    def during(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        """Ends the work within it early, and quietly, once that is not wanted."""
        self._is_wanted, self._unwanted = is_wanted, False
        self._called_at, self._longest, self.seconds = time.perf_counter(), 0.0, 0.0
        try:
            yield
        except Exception:  # which may have lost its type in the VM
            if self.failure:
                raise self.failure from None
            if not self._unwanted:
                raise
        finally:
            self._is_wanted = None  # which may keep its owner, and so the model

    def allows(self, seconds: float) -> bool:
        if (since := self._duties.waiting_since()) is None:
            return seconds < max(CPU_STEP, self._pause)  # a new request waits no longer for a prompt
        return time.perf_counter() + seconds - since < self._pause

    def __call__(self) -> bool:
        duties, now = self._duties, time.perf_counter()
        self._longest = max(self._longest, now - self._called_at)
        try:
            worked = duties.attend()
            # The next kernel may be as long as any before it.
            if not self.allows(min(self._longest, self._pause / 2)):
                duties.step()
                worked = True
        except Exception as error:
            self.failure = error
            raise
        self._called_at = time.perf_counter()
        self.seconds += self._called_at - now
        if worked and self._is_wanted and not self._is_wanted():
            self._unwanted = True
            raise _Unwanted
        return worked
