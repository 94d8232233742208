"""Timing single kernels, in turns with PyTorch."""

import math
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.gpu_kit.gpu import TooLarge, this_gpu
from benchmarks.gpu_kit.random_weights import RandomTensors
from benchmarks.gpu_kit.torch_client import TORCH_KINDS, Torch, TorchError
from benchmarks.gpu_kit.workloads import workload
from tvm_stack.runtime.memory import format_bytes

_MOST_COPIES = 256
_MOST_REPEATS = 1000


class KernelTasks:
    def __init__(self) -> None:
        self._gpu = gpu = this_gpu()
        self._cases = {case.name: case for case in gpu.contents.cases}
        self._random, self._torch = RandomTensors(gpu), Torch(gpu.choice.index, gpu.choice.kind)

    def __call__(self, task: str) -> dict[str, Any]:
        gpu, case, effort = self._gpu, self._cases[task], self._gpu.contents.effort
        kernel = gpu.timed_kernels[case.kernel]
        work, function = workload(case, kernel, self._random), gpu.function(kernel)
        # Each launch takes another copy of the large input, which therefore comes from memory, not a cache.
        copies = min(math.ceil(effort.rotation_bytes / work.large_bytes), _MOST_COPIES)
        if (size := copies * work.large_bytes) > (free := gpu.choice.free_memory()):
            raise TooLarge(f"It needs {format_bytes(size)}, and the card has {format_bytes(free)} free.")
        calls, passes = [work.arguments() for _ in range(copies)], math.ceil(effort.launches / copies)

        def launch_all() -> None:
            for arguments in calls * passes:
                function(*arguments)

        function(*calls[0])
        work.check(calls[0])
        compared = work.torch_request and gpu.choice.kind in TORCH_KINDS
        request = {**work.torch_request, "copies": copies, "passes": passes} if compared else {}
        figures = self._time(gpu.driver.capture(launch_all), copies * passes, request)
        seconds = figures["seconds"]
        return {**figures, "bytes_per_second": work.large_bytes / seconds, "flops": work.operations / seconds}

    def _time(self, replay: Callable[[], None], launches: int, request: dict[str, Any]) -> dict[str, Any]:
        """Medians over rounds in which the two sides take turns, so that both meet the same clocks."""
        driver, effort = self._gpu.driver, self._gpu.contents.effort
        figures: dict[str, Any] = {}

        def ask_torch(do: str, **fields: Any) -> Any:
            try:
                return self._torch.ask(do, **fields) if request and "torch_error" not in figures else None
            except TorchError as error:
                figures["torch_error"] = str(error)
                return None

        def repeats_for(seconds: float) -> int:
            return min(math.ceil(effort.round_seconds / max(seconds, 1e-6)), _MOST_REPEATS)

        ask_torch("prepare", **request)
        torch_repeats = repeats_for(ask_torch("seconds", repeats=1) or 1)
        repeats, ours, theirs = repeats_for(driver.seconds(replay, 1)), [], []
        for _ in range(effort.rounds):
            ours.append(driver.seconds(replay, repeats) / launches)
            if seconds := ask_torch("seconds", repeats=torch_repeats):
                theirs.append(seconds / launches)
        ask_torch("release")
        figures.update(seconds=statistics.median(ours), rounds=ours)
        if len(theirs) == effort.rounds:
            figures.update(
                torch_seconds=statistics.median(theirs), torch_rounds=theirs, torch=self._torch.about
            )
        return figures
