"""Timing by the host's clock, through the product's own `Queue`: for ROCm and Vulkan."""

import gc
import time
from collections.abc import Callable
from typing import Any

from tvm_stack.runtime.queue import Queue


class QueueTimer:
    def __init__(self, device: Any, queue: Queue) -> None:
        self._device, self._queue = device, queue

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that launches all the kernels of `work` at once. They must have run before."""
        gc.collect()  # freeing a tensor during a recording would spoil it
        with self._queue.current():
            return self._queue.record(work)

    def seconds(self, work: Callable[[], None], repeats: int) -> float:
        """For one `work`, after an untimed one. The cost of one wait is spread over the repeats."""
        self._run(work, 1)
        return self._run(work, repeats) / repeats

    def _run(self, work: Callable[[], None], repeats: int) -> float:
        self._device.sync()  # TVM's copies go to the default stream, which the queue does not wait for
        started = time.perf_counter()
        with self._queue.current():
            for _ in range(repeats):
                work()
            self._queue.finish()
        self._device.sync()
        return time.perf_counter() - started
