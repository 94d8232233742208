"""Watching the real engine's steps from its runner's edge, which costs a few clock readings a step."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm_stack.runtime.batch import Batch


@dataclass
class TimedStep:
    batch: Batch
    arguments: tuple[Any, ...]  # the other arguments of `submit`
    start: float
    in_runner: float = 0.0  # seconds, from this `submit` to the next
    in_reader: float = 0.0  # seconds in which the engine held a result, and sampled from it


@contextmanager
def watching(
    runner: Any, on_step: Callable[[TimedStep], None] = lambda step: None
) -> Iterator[list[TimedStep]]:
    """The engine must be idle on the way in and out. `on_step` runs on its thread."""
    steps: list[TimedStep] = []
    submit, read = runner.submit, runner.results

    def watched_submit(batch: Batch, *arguments: Any) -> None:
        steps.append(step := TimedStep(batch, arguments, time.perf_counter()))
        submit(batch, *arguments)
        step.in_runner += time.perf_counter() - step.start
        on_step(step)

    def watched_read() -> Iterator[Any]:
        step, asked = steps[-1], time.perf_counter()
        for result in read():
            given = time.perf_counter()
            step.in_runner += given - asked
            yield result
            asked = time.perf_counter()
            step.in_reader += asked - given
        step.in_runner += time.perf_counter() - asked

    runner.submit, runner.results = watched_submit, watched_read
    try:
        yield steps
    finally:
        del runner.submit, runner.results
