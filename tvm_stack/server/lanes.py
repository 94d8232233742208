"""Threads for the work that is too slow for the event loop, such as parsing and tokenizing."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_NICENESS = 10
_LANE_BYTES = (2**12, 2**16, 2**20)  # the largest work of each lane but the last


class Lane(asyncio.Lock):
    """One thread, which keeps the order of arrival and leaves the other cores to the kernels.

    A request whose work takes several calls holds the lock, so that only one has a parsed body in memory.
    """

    def __init__(self, yields: bool) -> None:
        """If it `yields`, its priority is low, since a kernel waits for each of its threads to get a core."""
        super().__init__()
        # On Linux, a thread has a priority of its own.
        self._thread = ThreadPoolExecutor(1, "tvmstack-prepare", os.nice, (_NICENESS if yields else 0,))

    async def run(self, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await asyncio.wrap_future(self._thread.submit(work, *args, **kwargs))


class Lanes:
    """Work waits only behind work of about its own size."""

    def __init__(self) -> None:
        self._lanes = [Lane(yields=index > 0) for index in range(len(_LANE_BYTES) + 1)]

    def for_bytes(self, size: int) -> Lane:
        return self._lanes[sum(size > limit for limit in _LANE_BYTES)]
