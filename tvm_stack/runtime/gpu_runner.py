"""A step that stays on a GPU: one upload, a recorded graph for decoding, and only tokens coming back."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import RequestError
from tvm_stack.formats import ArrayType
from tvm_stack.ops.recurrent import plan_runs
from tvm_stack.runtime import packet
from tvm_stack.runtime.batch import Batch, Draw
from tvm_stack.runtime.cuda.queue import CudaQueue
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import MemoryPlan, sampler_workspace, step_buffers
from tvm_stack.runtime.program import loading
from tvm_stack.runtime.queue import Queue, Staging, Tensor
from tvm_stack.runtime.rocm.queue import RocmQueue
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.runtime.vulkan.queue import VulkanQueue

QUEUES: dict[str, Callable[[Any], Queue]] = {"cuda": CudaQueue, "rocm": RocmQueue, "vulkan": VulkanQueue}
_IN_FLIGHT = 2  # steps


def buckets(most: int) -> list[int]:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, up to `most`."""
    sizes = {1, 2, 4, *(size << shift for size in (8, 12) for shift in range(most.bit_length()))}
    return [*sorted(size for size in sizes if size < most), most]


@dataclass(frozen=True)
class _Graph:
    launch: Callable[[], None]
    logits: Tensor  # of its last chunk


@dataclass(frozen=True)
class _SubmittedStep:
    draws: Sequence[Draw | None]
    tokens: Staging
    chunks: Iterator[Tensor] | None  # of logits, if the host needs any; taking one may launch its work


class GpuRunner(VmRunner):
    samples = True
    _waits: str | None = None  # why the host waits within a step, which rules out graphs and overlap
    _spare_pages = 1  # for the tokens that pad a step

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        choice: Choice,
        plan: MemoryPlan,
        threads: int,
        deterministic: bool = False,
    ) -> None:
        super().__init__(folder, manifest, choice, plan, threads, deterministic)
        library = choice.library
        assert library.step
        kinds = step_buffers(manifest.model, library, self.max_context, plan.step)
        self._rows, self._width = kinds["table 0"].shape
        self._packer = packet.Packer(self._rows, self._width, len(self.groups))
        self._padding_pages = [group.pages for group in self.groups]
        self._steps: deque[_SubmittedStep] = deque()
        self._drawn_rows = 0  # of the last step, whose tokens the next one may take
        self._graphs: dict[tuple[int, bool], _Graph] = {}
        with loading(folder, choice):
            self._queue = queue = QUEUES[choice.kind](self._device)
            self._unpack, self._unpack_rows, self._sample = (
                self.function(f"step_{name}") for name in ("unpack", "unpack_rows", "sample")
            )
            self._buffers = {name: self._empty(kind) for name, kind in kinds.items()}
            self._workspace = [self._empty(kind) for kind in sampler_workspace(library, plan.step)]
            records = queue.records and library.step.replayable and not self._waits
            self.buckets = buckets(self._rows) if records else []
            self.allow(slice(None))
            with queue.current():
                names: list[str] = [
                    name for name in ("packet", "drawn", "lengths", "runs", "slots") if name in kinds
                ]
                self._stagings = itertools.cycle(
                    [
                        {name: queue.staging(math.prod(kinds[name].shape)) for name in names}
                        for _ in range(_IN_FLIGHT)
                    ]
                )
                for size in self.buckets:
                    self._record(size)
                queue.finish()

    @property
    def summary(self) -> str:
        if self.buckets:
            return f"{super().summary}\nDecoding replays graphs for batches of up to {self.buckets[-1]}."
        why = "this model allocates as it runs" if self._queue.records else "this device has none"
        return f"{super().summary}\nDecoding uses no graphs, as {self._waits or why}."

    @property
    def overlaps(self) -> bool:
        return not self._waits

    def allow(self, ids: slice | NDArray[np.intp]) -> None:
        self.reset()
        self._buffers["allowed"].copyfrom(packet.id_mask(ids, self.vocab_size))

    def submit(self, batch: Batch, draws: Sequence[Draw | None] | None = None) -> None:
        draws = [None] * len(batch.wanted) if draws is None else draws
        batch = self._checked(batch, self._drawn_rows)
        self._check_step(batch, draws)
        count, rows = len(batch.tokens), batch.tables.shape[1]
        search, for_host = packet.needs_search(draws), None in draws
        # Graphs suit steps that want every row. A graph keeps only its last chunk of logits.
        bucket = bisect.bisect_left(self.buckets, count)
        size = self.buckets[bucket] if rows <= count == len(draws) and bucket < len(self.buckets) else 0
        graph = None if for_host and size > self.head_rows else self._graphs.get((size, search))
        with self._queue.current():
            tokens = self._send(packet.padded(batch, size, self._padding_pages) if graph else batch, draws)
            if graph:
                graph.launch()
                chunks = iter([graph.logits])
            else:
                chunks = self._launch(count, rows, len(draws), search, any(draws))
            if not for_host:
                deque(chunks, maxlen=0)
                if draws:
                    tokens.download(self._buffers["drawn"], len(draws))
        self._drawn_rows = 0 if for_host else len(draws)
        self._steps.append(_SubmittedStep(draws, tokens, chunks if for_host else None))

    def results(self) -> Iterator[int | NDArray[np.float32]]:
        assert self._steps, "results follows submit"
        step, queue = self._steps.popleft(), self._queue
        if step.chunks is None:
            step.tokens.wait()
            yield from step.tokens.array[: len(step.draws)].tolist()
            return
        for start in range(0, len(step.draws), self.head_rows):
            draws = step.draws[start : start + self.head_rows]
            results: list[int | NDArray[np.float32]] = []
            with queue.current():
                logits = next(step.chunks)
                if any(draws):
                    step.tokens.download(self._buffers["drawn"], start + len(draws))
                    step.tokens.wait()
                for drawn, run in itertools.groupby(draws, bool):
                    first, count = len(results), len(list(run))
                    if drawn:
                        results += step.tokens.array[start + first : start + first + count].tolist()
                    else:
                        results += list(queue.read(logits, first, count))
            yield from results

    def reset(self) -> None:
        self._steps.clear()
        self._drawn_rows = 0
        self._packer.forget()
        with self._queue.current():
            self._queue.finish()

    def _check_step(self, batch: Batch, draws: Sequence[Draw | None]) -> None:
        if len(self._steps) >= _IN_FLIGHT or any(step.chunks for step in self._steps):
            raise RequestError("An earlier step is in the way of this one: read its results first.")
        if batch.tables.shape[1] > self._rows:
            raise RequestError(
                f"A step has {batch.tables.shape[1]} sequences, and may have {self._rows}. Raise max_batch."
            )
        if not len(draws) == len(batch.wanted) <= self.max_step_tokens:
            raise RequestError(
                f"A step has {len(batch.wanted)} wanted rows and {len(draws)} draws, and must have "
                f"as many of each, up to {self.max_step_tokens}."
            )

    def _send(self, batch: Batch, draws: Sequence[Draw | None]) -> Staging:
        """Uploads the plan. Returns the place for the step's tokens."""
        staging = next(self._stagings)
        plan, others = staging["packet"], {"lengths": batch.lengths} if self.length_rule else {}
        plan.wait()  # a step that wants no rows is never waited for, so its copy may still be pending
        plan.upload(self._buffers["packet"], self._packer.write(plan.array, batch, draws))
        if self.slots:
            others |= {"runs": plan_runs(batch.sequences, batch.sources).ravel(), "slots": batch.slots}
        for name, values in others.items():
            staging[name].wait()
            staging[name].array[: len(values)] = values
            staging[name].upload(self._buffers[name], len(values))
        return staging["drawn"]

    def _launch(self, count: int, rows: int, wanted: int, search: bool, sample: bool) -> Iterator[Tensor]:
        """Launches `layers` now, and each chunk of the head as its logits are taken."""
        buffers, start = self._buffers, packet.records_start(count, rows * len(self.groups))
        plan = {name: [self._first(name, count)] for name in ("tokens", "positions", "sequences")}
        plan["tables"] = [self._first(f"table {group}", rows) for group in range(len(self.groups))]
        self._unpack(buffers["packet"], buffers["drawn"], *itertools.chain(*plan.values()))
        plan["lengths"] = [self._first("lengths", count)] if self.length_rule else []
        plan["slots"] = [self._first("runs", rows), self._first("slots", count)] if self.slots else []
        states = self._layers(**plan)

        def chunk(first: int) -> Tensor:
            size = min(wanted - first, self.head_rows)
            indices, settings = self._first("rows", size), self._first("settings", size)
            self._unpack_rows(buffers["packet"], start + first * packet.RECORD, indices, settings)
            logits = self._head(rows=[indices], states=states)
            if sample:
                inputs = logits, settings, buffers["allowed"], *self._workspace
                self._sample(*inputs, first, int(search), buffers["drawn"])
            return logits

        return map(chunk, range(0, wanted, self.head_rows))

    def _record(self, size: int) -> None:
        """It runs once first, on padding alone: a kernel's first launch loads it, which no graph may do."""
        nothing, tables = np.zeros(0, np.int32), np.zeros((len(self.groups), 0, 1), np.int32)
        empty = Batch(nothing, nothing, nothing, tables, nothing)
        self._send(packet.padded(empty, size, self._padding_pages), [])
        logits = list(self._launch(size, size, size, search=True, sample=True))
        for search in (False, True):

            def work(search: bool = search) -> None:
                logits.extend(self._launch(size, size, size, search, sample=True))

            self._graphs[size, search] = _Graph(self._queue.record(work), logits[-1])

    def _first(self, name: str, count: int) -> Tensor:
        buffer = self._buffers[name]
        return buffer._create_view((count, *buffer.shape[1:]))

    def _empty(self, kind: ArrayType) -> Tensor:
        return tvm.runtime.empty(kind.shape, kind.dtype, self._device)
