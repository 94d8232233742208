"""A language model's step as a list of kernel calls, made again in order with a clock between them.

So each kernel meets the caches as it does in a real step, and the pool threads have no time to fall asleep.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tvm_stack.ops.base import Cost
from tvm_stack.profiling.costs import Costs, is_kernel
from tvm_stack.profiling.engine_steps import TimedStep
from tvm_stack.profiling.samples import call_timer
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.runtime.threads import tasks_offered


class Replay:
    """A replay rewrites the step's pages, so the engine must be idle, and its later answers do not count."""

    def __init__(self, runner: VmRunner, step: TimedStep) -> None:
        self._runner, self._arguments = runner, step.arguments
        # On a GPU, a negative token stands for one that was still being drawn.
        self._batch = batch = replace(step.batch, tokens=np.abs(step.batch.tokens) % runner.vocab_size)
        self._timer, costs = call_timer(runner.choice), Costs(runner.choice.library, runner.weights)
        self._costs: list[tuple[str, Cost]] = []
        recorded: list[tuple[str, Sequence[Any]]] = []

        def observe(name: str, before: bool, arguments: Sequence[Any]) -> None:
            if before and is_kernel(name, arguments):
                recorded.append((name, arguments))
                self._costs.append((name, costs.of(name, arguments, batch)))

        runner.trace(batch, observe)
        # Calls of one kernel have the same kinds of arguments.
        kinds = {
            name: (runner.function(name), self._timer.overhead(given))
            for name, given in dict(recorded).items()
        }
        self._calls = [(*kinds[name], arguments) for name, arguments in recorded]

    def described(self) -> Iterator[tuple[str, Cost, int | None]]:
        """Each call's kernel, its cost, and the tasks that it offers."""
        for (name, cost), (function, _, arguments) in zip(self._costs, self._calls, strict=True):
            yield name, cost, tasks_offered(partial(function, *arguments))

    def kernel_seconds(self) -> list[float]:
        seconds = self._timer.seconds
        return [seconds(function, arguments) - overhead for function, overhead, arguments in self._calls]

    def runner_seconds(self) -> float:
        """Times the same step through the runner and its VM."""
        start = time.perf_counter()
        self._runner.submit(self._batch, *self._arguments)
        deque(self._runner.results(), maxlen=0)
        return time.perf_counter() - start
