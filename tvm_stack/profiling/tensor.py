"""Profiling a tensor model's run.

Its buffers come and go as it runs, so each kernel is timed in its place, where the VM would call it.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.tensor.inputs import Array, check_inputs
from tvm_stack.measure.clock import settle
from tvm_stack.profiling.costs import Costs, is_kernel
from tvm_stack.profiling.samples import ENGINE, VM, Samples, call_timer, passes
from tvm_stack.runtime.tensor.runner import TensorRunner
from tvm_stack.runtime.threads import tasks_offered


class TensorProfiler:
    def __init__(
        self,
        runner: TensorRunner,
        info: TensorInfo,
        run: Callable[[Mapping[str, Array]], object],
        progress: Callable[[str], None],
    ) -> None:
        """`run` takes inputs to the runner as a request's go: through an engine, or a tower."""
        self.runner, self._info, self._run, self._progress = runner, info, run, progress
        self._timer = call_timer(self.runner.choice)
        self._overheads: dict[str, float] = {}

    def run(
        self, inputs: Mapping[str, Array], rounds: int, name: str = "run", title: str = "One run"
    ) -> Samples:
        arrays, on_cpu = check_inputs(self._info, inputs), self.runner.choice.kind == "cpu"
        shapes = ", ".join(f"{key} {list(x.shape)}" for key, x in inputs.items())
        samples = Samples(name, f"{title} on {shapes}", {key: x.shape for key, x in inputs.items()})
        self._run(inputs)
        self._record(arrays, samples)
        for index in range(rounds):
            self._progress(f"{name} {index + 1}/{rounds}")
            settle()
            for _ in passes():
                seconds, in_runner = self._engine_seconds(inputs)
                samples.runs.append(seconds)
                if on_cpu:
                    samples.add_outside(ENGINE, seconds - in_runner)
            settle()
            for _ in passes():
                samples.kernels.append(self._kernel_seconds(arrays))
                if on_cpu:
                    start = time.perf_counter()
                    self.runner.run(arrays)
                    samples.add_outside(VM, time.perf_counter() - start - sum(samples.kernels[-1]))
        return samples

    def _record(self, arrays: Sequence[Array], samples: Samples) -> None:
        costs = Costs(self.runner.choice.library, self.runner.weights)

        def take(name: str, function: Any, arguments: Sequence[Any]) -> bool:
            if not is_kernel(name, arguments):
                return False
            samples.add_call(name, costs.of(name, arguments), tasks_offered(lambda: function(*arguments)))
            if name not in self._overheads:
                self._overheads[name] = self._timer.overhead(arguments)
            return True

        self.runner.trace(arrays, take)

    def _kernel_seconds(self, arrays: Sequence[Array]) -> list[float]:
        seconds = []

        def take(name: str, function: Any, arguments: Sequence[Any]) -> bool:
            if name in self._overheads:
                seconds.append(self._timer.seconds(function, arguments) - self._overheads[name])
            return name in self._overheads

        self.runner.trace(arrays, take)
        return seconds

    def _engine_seconds(self, inputs: Mapping[str, Array]) -> tuple[float, float]:
        """Times a run through the engine, and the part of it that is in the runner."""
        runner: Any = self.runner
        run, inside = runner.run, []

        def watched(*arguments: Any) -> Any:
            start = time.perf_counter()
            outputs = run(*arguments)
            inside.append(time.perf_counter() - start)
            return outputs

        runner.run = watched
        try:
            start = time.perf_counter()
            self._run(inputs)
            return time.perf_counter() - start, sum(inside)
        finally:
            del runner.run
