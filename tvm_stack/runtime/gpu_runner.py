"""A step that stays on a GPU: one upload, a recorded graph for decoding, and only tokens coming back."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import KernelError, RequestError
from tvm_stack.formats import ArrayType
from tvm_stack.ops.recurrent import plan_runs
from tvm_stack.runtime import orders, packet
from tvm_stack.runtime.batch import Batch, Draw, Result, Sampling
from tvm_stack.runtime.cuda.queue import CudaQueue
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.gpu_sampler import GpuSampler, Head, first_of
from tvm_stack.runtime.memory import MemoryPlan, sampler_workspace, step_buffers
from tvm_stack.runtime.program import loading
from tvm_stack.runtime.queue import Queue, Staging, Tensor
from tvm_stack.runtime.rocm.queue import RocmQueue
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.runtime.vulkan.queue import VulkanQueue

QUEUES: dict[str, Callable[[Any], Queue]] = {"cuda": CudaQueue, "rocm": RocmQueue, "vulkan": VulkanQueue}
_IN_FLIGHT = 2  # steps
_STAGED = ("packet", "drawn", "scores", "runs", "slots")
_NOTHING = np.zeros(0, np.int32)


def buckets(most: int) -> list[int]:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, up to `most`."""
    sizes = {1, 2, 4, *(size << shift for size in (8, 12) for shift in range(most.bit_length()))}
    return [*sorted(size for size in sizes if size < most), most]


@dataclass(frozen=True)
class _Graphs:
    """Those for one size of batch."""

    steps: list[Callable[[], None]]  # without top-k and top-p, and with them
    layers: Callable[[], None]  # for a step whose sampling is settled later
    states: Any  # what that gives


@dataclass
class _SubmittedStep:
    staging: dict[str, Staging]
    wanted: NDArray[np.int32]
    states: Any = None  # from its layers, for as long as its sampling is not settled
    rows: orders.Rows = ()  # those that `sample` was given
    places: Sequence[int] = (0,)  # of their scores
    chunks: Iterator[tuple[orders.Chunk, Tensor]] | None = None  # not yet launched, if the host needs logits


class GpuRunner(VmRunner):
    """A `SamplingRunner`."""

    samples = True
    _waits: str | None = None  # why the host waits within a step, which rules out graphs and overlap
    _has_logits = True  # false on any rank but the first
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
        self._padding_pages = [group.pages for group in (*self.groups, self.cross) if group]
        self._tables = len(self._padding_pages)
        self._packer = packet.Packer(self._rows, self._width, self._tables)
        self._steps: deque[_SubmittedStep] = deque()
        # The tokens at the last step's wanted rows, if all those were drawn. The next step may refer to them.
        self._last_tokens = self._last_slots = _NOTHING
        self._graphs: dict[int, _Graphs] = {}
        with loading(folder, choice):
            self._queue = queue = QUEUES[choice.kind](self._device)
            self._unpack = self.function("step_unpack")
            self._buffers = {name: self._empty(kind) for name, kind in kinds.items()}
            workspace = [self._empty(kind) for kind in sampler_workspace(library, plan.step)]
            records = queue.records and library.step.replayable and not self._waits
            self.buckets = buckets(self._rows) if records else []
            self.allow(slice(None))
            with queue.current():
                staged = *_STAGED, *self._token_inputs
                sizes = {name: math.prod(kinds[name].shape) for name in staged if name in kinds}
                self._stagings = itertools.cycle(
                    [{name: queue.staging(size) for name, size in sizes.items()} for _ in range(_IN_FLIGHT)]
                )
                self._sampler = GpuSampler(self.function, queue, self._buffers, workspace, self._has_logits)
                self.edits, self.cuts, self.judges = self._sampler.check(library.step, self.vocab_size)
                self._moving = [name for name in packet.OWN_POSITIONS if name in self._token_inputs]
                if self._moving:
                    self._add_positions = self.function("step_add_positions")
                    self._check_add_positions()
                for size in self.buckets:
                    self._record(size)
                queue.finish()

    @property
    def summary(self) -> str:
        why = "this model allocates as it runs" if self._queue.records else "this device has none"
        lines = [
            f"Decoding replays graphs for batches of up to {self.buckets[-1]}."
            if self.buckets
            else f"Decoding uses no graphs, as {self._waits or why}."
        ]
        return "\n".join([super().summary, *lines, *self._sampler.fallbacks])

    @property
    def overlaps(self) -> bool:
        return not self._waits

    def allow(self, ids: slice | NDArray[np.intp]) -> None:
        self.reset()
        self._buffers["allowed"].copyfrom(packet.id_mask(ids, self.vocab_size))

    def submit(self, batch: Batch, draws: Sequence[Draw | None] | None = None) -> None:
        batch = self._checked_step(batch, draws)
        count, rows, wanted = len(batch.tokens), batch.tables.shape[1], batch.wanted
        guesses = packet.guess_table(batch, len(self._last_tokens)) if len(batch.guesses) else None
        # Graphs suit steps that want every row.
        bucket = bisect.bisect_left(self.buckets, count)
        size = self.buckets[bucket] if rows <= count == len(wanted) and bucket < len(self.buckets) else 0
        graphs, sent = (
            self._graphs.get(size),
            self._padded(batch, size) if size else batch,
        )
        if len(batch.media):
            self._send_rows(batch.media)
        with self._queue.current():
            step = _SubmittedStep(self._send(sent, draws, guesses), wanted)
            if draws is None and graphs:
                graphs.layers()
                step.states = graphs.states
            elif draws is None:
                step.states = self._launch_layers(count, rows)
            else:
                search = packet.needs_search(draws)
                graphs.steps[search]() if graphs else self._launch(count, rows, len(draws), search)
                self._download(step, len(draws))
        self._last_tokens = batch.tokens[wanted]
        self._last_slots = batch.slots[wanted] if self.slots else _NOTHING
        self._steps.append(step)

    def sample(self, rows: orders.Rows) -> None:
        if not self._steps or self._steps[-1].states is None or len(rows) != len(self._steps[-1].wanted):
            raise RequestError("Sampling follows a step without draws, and settles each of its wanted rows.")
        orders.check_rows(rows, self.vocab_size, self.edits, self.cuts)
        self._sample(rows, orders.part_sizes(rows, self._sampler.room))

    def results(self) -> Iterator[Result]:
        assert self._steps, "results follows submit"
        if self._steps[0].states is not None:
            self.sample([None] * len(self._steps[0].wanted))
        step, queue = self._steps.popleft(), self._queue
        if step.chunks is None:
            yield from self._drawn(step, 0, len(step.wanted))
            return
        while True:
            results: list[Result] = []
            with queue.current():
                if not (found := next(step.chunks, None)):
                    return
                (first, size, *_), logits = found
                if found[0].drawn:
                    self._download(step, first + size)
                for drawn, run in itertools.groupby(step.rows[first : first + size], bool):
                    start, count = len(results), len(list(run))
                    if drawn:
                        results += self._drawn(step, first + start, first + start + count)
                    else:
                        results += list(queue.read(logits, start, count))
            yield from results

    def reset(self) -> None:
        self._steps.clear()
        self._last_tokens = _NOTHING
        self._packer.forget()
        with self._queue.current():
            self._queue.finish()

    def synchronize(self) -> None:
        super().synchronize()  # a trace launches outside the queue
        with self._queue.current():
            self._queue.finish()

    def _in_order(self) -> AbstractContextManager[Any]:
        return self._queue.current()

    def _checked_step(self, batch: Batch, draws: Sequence[Draw | None] | None) -> Batch:
        batch = self._checked(batch, len(self._last_tokens))
        unsettled = any(step.chunks or step.states is not None for step in self._steps)
        if len(self._steps) >= _IN_FLIGHT or unsettled:
            raise RequestError("An earlier step is in the way of this one: read its results first.")
        if batch.tables.shape[1] > self._rows:
            raise RequestError(
                f"A step has {batch.tables.shape[1]} sequences, and may have {self._rows}. Raise max_batch."
            )
        given = len(batch.wanted) if draws is None else sum(map(bool, draws))
        if not given == len(batch.wanted) == len(draws or batch.wanted) <= self.max_step_tokens:
            raise RequestError(
                f"A step has {len(batch.wanted)} wanted rows and {given} draws, and must have "
                f"as many of each, up to {self.max_step_tokens}."
            )
        if len(batch.guesses) and (draws is not None or not self.judges):
            raise RequestError("A step behind unjudged guesses takes no draws, and a runner that judges.")
        return batch

    def _padded(self, batch: Batch, size: int) -> Batch:
        return packet.padded(batch, size, self._padding_pages, self._token_inputs)

    def _send(
        self, batch: Batch, draws: Sequence[Draw | None] | None, guesses: NDArray[np.int32] | None = None
    ) -> dict[str, Staging]:
        """Uploads the plan. Returns the step's places on the host."""
        staging, count = next(self._stagings), len(batch.tokens)
        plan, others = staging["packet"], {name: getattr(batch, name) for name in self._token_inputs}
        plan.wait()  # a step that wants no rows is never waited for, so its copy may still be pending
        table = end = self._packer.write(
            plan.array, replace(batch, wanted=_NOTHING) if draws is None else batch, draws or ()
        )
        if guesses is not None:
            behind = np.concatenate([guesses.ravel(), self._last_tokens, self._last_slots])
            plan.array[table : (end := end + len(behind))] = behind
        plan.upload(self._buffers["packet"], end)
        moving = self._moving if guesses is not None else []
        others |= {name: others[name].reshape(count, -1) - batch.positions[:, None] for name in moving}
        if self.slots:
            others |= {"runs": plan_runs(batch.sequences, batch.sources), "slots": batch.slots}
        for name, values in others.items():
            staging[name].wait()
            staging[name].array[: values.size] = values.ravel()
            staging[name].upload(self._buffers[name], values.size)
        if guesses is not None:
            self._sampler.accept(count, table, len(guesses), len(self._last_slots))
        for name in moving:
            self._add_positions(self._buffers["packet"], self._buffers[name]._create_view(others[name].shape))
        return staging

    def _check_add_positions(self) -> None:
        """No other check runs that kernel. One token is at position 5."""
        sent, values = (tvm.runtime.tensor(np.array(x, np.int32), self._device) for x in ([0, 5], [[-2, 0]]))
        self._add_positions(sent, values)
        self._queue.finish()
        if (found := values.numpy().tolist()) != [[3, 5]]:
            raise KernelError(f"The kernel step_add_positions gives {found} here, and not [[3, 5]].")

    def _launch_layers(self, count: int, rows: int) -> Any:
        buffers = self._buffers
        plan = {name: [first_of(buffers[name], count)] for name in ("tokens", "positions", "sequences")}
        plan["tables"] = [first_of(buffers[f"table {group}"], rows) for group in range(self._tables)]
        self._unpack(buffers["packet"], buffers["drawn"], *itertools.chain(*plan.values()))
        plan |= {name: [first_of(buffers[name], count)] for name in self._token_inputs}
        plan["slots"] = (
            [first_of(buffers["runs"], rows), first_of(buffers["slots"], count)] if self.slots else []
        )
        return self._layers(**plan)

    def _launch(self, count: int, rows: int, wanted: int, search: bool) -> None:
        """A whole step, whose draws are in its packet."""
        head = self._head_of(self._launch_layers(count, rows))
        self._sampler.draw(head, packet.records_start(count, rows * self._tables), wanted, search)

    def _head_of(self, states: Any) -> Head:
        return lambda rows: self._head(rows=[rows], states=states)

    def _sample(self, rows: orders.Rows, parts: Sequence[int]) -> None:
        step = self._steps[-1]
        writer = orders.Writer(step.wanted, rows, self.vocab_size)
        chunks = self._sampler.follow(self._head_of(step.states), writer, parts)
        step.states, step.rows, step.places = None, rows, writer.places
        if all(rows):
            with self._queue.current():
                deque(chunks, maxlen=0)
                self._download(step, len(rows))
        else:
            step.chunks, self._last_tokens = chunks, _NOTHING

    def _download(self, step: _SubmittedStep, rows: int) -> None:
        """The tokens and the scores of its first rows."""
        for name, count in (("drawn", rows), ("scores", step.places[rows] if step.rows else 0)):
            if count and self._has_logits:
                step.staging[name].download(self._buffers[name], count)

    def _drawn(self, step: _SubmittedStep, first: int, end: int) -> list[Result]:
        step.staging["drawn"].wait()
        tokens = step.staging["drawn"].array[first:end].tolist()
        if not step.places[-1]:
            return tokens
        (scores := step.staging["scores"]).wait()
        places = itertools.pairwise(step.places[first : end + 1])
        return [
            orders.drawn_result(row or Sampling(), token, scores.array[slice(*own)])
            for row, token, own in zip(step.rows[first:end], tokens, places, strict=True)
        ]

    def _record(self, size: int) -> None:
        """It runs once first, on padding alone: a kernel's first launch loads it, which no graph may do."""
        empty = Batch(_NOTHING, _NOTHING, _NOTHING, np.zeros((self._tables, 0, 1), np.int32), _NOTHING)
        self._send(self._padded(empty, size), [])
        self._launch(size, size, size, search=True)
        record, states = self._queue.record, []
        steps = [record(partial(self._launch, size, size, size, search)) for search in (False, True)]
        layers = record(lambda: states.append(self._launch_layers(size, size)))
        self._graphs[size] = _Graphs(steps, layers, states[0])

    def _empty(self, kind: ArrayType) -> Tensor:
        return tvm.runtime.empty(kind.shape, kind.dtype, self._device)
