"""Measuring the ceilings of the device that a library was loaded on."""

import time
from pathlib import Path

import numpy as np
import tvm

from tvm_stack.artifact.probes import FLOAT_PROBE, INT8_PROBE, READ_PROBE
from tvm_stack.errors import ArtifactError
from tvm_stack.measure.clock import settle
from tvm_stack.profiling.cpu_ceilings import CpuProbes
from tvm_stack.profiling.report import Ceilings
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.program import Program

_PEAKS = {"f32": FLOAT_PROBE, "int8": INT8_PROBE}
_FIRST_COPY, _LARGEST_COPY, _LONG_COPY = 2**24, 2**30, 0.005  # bytes, bytes and seconds
_COPIES = 5
_OWN_CORES = 0.75  # the share of the time that a probe's threads must have run
_BUSY = (
    "The threads did not have their cores to themselves, so times are too long and ceilings too low. "
    "Stop other programs, or lower --threads."
)


class CeilingMeter:
    """A shared machine's speed drifts, so it measures several times and keeps the best."""

    def __init__(self, folder: Path, choice: Choice, threads: int) -> None:
        self._choice, self._threads, self._probes = choice, threads, None
        self._best: dict[str, float] = {}
        self.notes: list[str] = []
        if choice.kind != "cpu":
            self.notes.append(
                "A GPU's bandwidth is that of a copy, counting bytes read and written. Its arithmetic peaks "
                "are not measured, so every kernel is set against memory."
            )
            return
        self._probes = CpuProbes(Program(folder, choice).module(), threads)
        if not self._probes.has(READ_PROBE):
            raise ArtifactError(
                f"{folder} lacks the kernels that measure a machine's ceilings. Add them with "
                f"`tvmstack build ARTIFACT --target {choice.library.target}`."
            )
        if not self._probes.has(INT8_PROBE):
            self.notes.append("This library has no kernel that measures its int8 peak.")

    @property
    def ceilings(self) -> Ceilings:
        return Ceilings(
            self._best.get("memory"), {name: self._best[name] for name in _PEAKS if name in self._best}
        )

    def measure(self) -> None:
        settle()
        if (probes := self._probes) is None:
            rates = {"memory": _copy_rate(self._choice)}
        else:
            rates = {"memory": self._bandwidth(probes)}
            rates |= {name: probes.peak(probe) for name, probe in _PEAKS.items() if probes.has(probe)}
        self._best = {name: max(rate, self._best.get(name, 0.0)) for name, rate in rates.items()}

    def _bandwidth(self, probes: CpuProbes) -> float:
        start, cpu_start = time.perf_counter(), time.process_time()
        rate = probes.bandwidth()
        share = (time.process_time() - cpu_start) / (time.perf_counter() - start) / self._threads
        if (
            share < _OWN_CORES and _BUSY not in self.notes and "memory" in self._best
        ):  # the first fills its buffer
            self.notes.append(_BUSY)
        return rate


def _copy_rate(choice: Choice) -> float:
    """Bytes/s of the first copy that takes long, or else of the largest: smaller ones may sit in a cache."""
    device, size = tvm.device(choice.kind, choice.index), _FIRST_COPY
    largest = (choice.card and choice.card.largest_buffer) or _LARGEST_COPY
    most = max(min(_LARGEST_COPY, largest, choice.free_memory() // 3), 4)
    while True:
        size = min(size, most)
        source = tvm.runtime.tensor(np.arange(size // 4, dtype=np.int32), device)
        copy, times = tvm.runtime.empty(source.shape, "int32", device), []
        for _ in range(_COPIES):
            device.sync()
            start = time.perf_counter()
            source.copyto(copy)
            device.sync()
            times.append(time.perf_counter() - start)
        if size == most or min(times) > _LONG_COPY:
            return 2 * size / min(times)
        del source, copy
        size *= 4
