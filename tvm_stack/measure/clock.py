"""Timing one call, and knowing whether other work got into the figure."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

_QUIET_SECONDS, _QUIET_SHARE, _LONGEST_WAIT = 0.05, 0.1, 2.0
_CALIBRATIONS = 101


def settle(cpu_seconds: Callable[[], float] = time.process_time) -> None:
    """Waits for a process's pool threads, which spin for a while after their last task, to go to sleep."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        before = cpu_seconds()
        time.sleep(_QUIET_SECONDS)
        if cpu_seconds() - before < _QUIET_SHARE * _QUIET_SECONDS:
            return


class Contention:
    """How long this process's threads could have run, and had no core."""

    def __init__(self) -> None:
        self._seconds = self._waited = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        waited, start = _seconds_waited(), time.perf_counter()
        yield
        self._seconds += time.perf_counter() - start
        self._waited += max(_seconds_waited() - waited, 0)

    def share(self, threads: int) -> float:
        """The share of the watched time that each of `threads` busy threads spent waiting."""
        return self._waited / (threads * self._seconds) if self._seconds else 0.0


def _seconds_waited() -> float:
    """This process's time in Linux's run queues so far, or 0 where Linux keeps no count."""
    total = 0
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1])
    return total / 1e9


class CallTimer:
    """Times native calls from Python, less what the same takes for a function that does nothing.

    `wait` synchronizes a GPU after the call.
    """

    def __init__(self, nothing: Callable[..., Any], wait: Callable[[], None] | None = None) -> None:
        self._nothing, self._wait = nothing, wait

    def overhead(self, arguments: Sequence[Any]) -> float:
        return statistics.median(self.seconds(self._nothing, arguments) for _ in range(_CALIBRATIONS))

    def seconds(self, function: Callable[..., Any], arguments: Sequence[Any]) -> float:
        """Times one call, with the overhead included."""
        start = time.perf_counter()
        function(*arguments)
        if self._wait:
            self._wait()
        return time.perf_counter() - start
