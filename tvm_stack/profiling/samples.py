"""The timings of one phase as they are taken, and their medians."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from msgspec.structs import replace

from tvm_stack.measure.clock import CallTimer
from tvm_stack.ops.base import Cost
from tvm_stack.profiling.report import Call, Ceilings, Phase, kernel_rows
from tvm_stack.runtime.devices import Choice

VM, SAMPLING, ENGINE = "VM and its Python", "sampling and text", "engine"
GPU_REST = "all else"
_ROUND_SECONDS, _MOST_PASSES = 0.3, 16
_SHORTEST = 1e-8  # seconds, for a call that takes no longer than one that does nothing


def passes() -> Iterator[int]:
    """Yields the passes of one round, which has several if they are short."""
    start = time.perf_counter()
    for index in range(_MOST_PASSES):
        yield index
        if time.perf_counter() - start > _ROUND_SECONDS:
            return


def call_timer(choice: Choice) -> CallTimer:
    wait = None if choice.kind == "cpu" else tvm.device(choice.kind, choice.index).sync
    return CallTimer(tvm.get_global_func("testing.nop"), wait)


@dataclass
class Samples:
    name: str
    title: str
    sizes: dict[str, Any]
    calls: list[Call] = field(default_factory=list)  # their seconds are yet to be filled in
    kernels: list[Sequence[float]] = field(default_factory=list)  # [passes][calls]
    runs: list[float] = field(default_factory=list)
    outside: dict[str, list[float]] = field(default_factory=dict)  # empty for a GPU

    def add_call(self, kernel: str, cost: Cost, tasks: int | None) -> None:
        self.calls.append(Call(kernel, cost, 0.0, tasks))

    def add_outside(self, part: str, seconds: float) -> None:
        self.outside.setdefault(part, []).append(seconds)

    def phase(self, ceilings: Ceilings) -> Phase:
        times = np.maximum(np.array(self.kernels, np.float64), _SHORTEST)  # [passes, calls]
        # A call's median leaves out its rare stalls, which a whole step does have. They are shared out.
        medians = np.median(times, axis=0)
        medians *= np.median(times.sum(axis=1)) / (medians.sum() or 1)
        calls = [replace(call, seconds=s) for call, s in zip(self.calls, medians.tolist(), strict=True)]
        seconds, in_kernels = statistics.median(self.runs), float(medians.sum())
        parts = self.outside or {GPU_REST: [seconds - in_kernels]}
        outside = {part: max(statistics.median(values), 0.0) for part, values in parts.items()}
        rows = kernel_rows(calls, ceilings, in_kernels + sum(outside.values()))
        allowed = sum(row.seconds * row.of_ceiling for row in rows if row.of_ceiling)
        reached = allowed / seconds if allowed else None
        return Phase(
            self.name, self.title, self.sizes, seconds, self.runs, in_kernels, outside, reached, rows, calls
        )
