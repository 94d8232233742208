"""The thread of a tensor model: it joins waiting jobs into batches, and is the only caller of the step."""

import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from queue import Empty, SimpleQueue
from typing import Protocol

import numpy as np

from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.settings import MAX_BATCH, EngineSettings
from tvm_stack.engine.tensor_inputs import Array
from tvm_stack.errors import GenerationError, RequestError
from tvm_stack.runtime.tensor_step import TensorStep

_CLOSED = "The model has been closed. Load it again to use it."


class Packing(Protocol):
    """How one or more jobs become a step's inputs, and its outputs become their results."""

    def join(self, jobs: Sequence["Job"]) -> list[Array]: ...

    def split(self, jobs: Sequence["Job"], outputs: list[Array]) -> list[list[Array]]: ...


@dataclass(eq=False)
class Job:
    """Checked inputs. Cancelling `result` drops the job, unless its step has begun."""

    inputs: list[Array]
    packing: Packing
    group: Hashable | None  # only jobs of one group share a step; None runs alone
    rows: int = 1
    result: Future[list[Array]] = field(default_factory=Future)
    submitted_at: float = 0.0


class Rows:
    """Packs tensors along their first axis."""

    def join(self, jobs: Sequence[Job]) -> list[Array]:
        if len(jobs) == 1:
            return jobs[0].inputs
        return [np.concatenate(parts) for parts in zip(*(job.inputs for job in jobs), strict=True)]

    def split(self, jobs: Sequence[Job], outputs: list[Array]) -> list[list[Array]]:
        if len(jobs) == 1:
            return [outputs]
        edges = [0, *accumulate(job.rows for job in jobs)]
        if any(len(output) != edges[-1] for output in outputs):
            raise ValueError(f"an output does not have the {edges[-1]} rows of the inputs")
        # Copies, so that keeping one result does not keep the whole batch.
        return [[output[start:end].copy() for output in outputs] for start, end in pairwise(edges)]


class TensorEngine:
    """Runs steps while there are jobs, and sleeps otherwise. Any thread may call its methods."""

    def __init__(self, step: TensorStep, info: TensorInfo, settings: EngineSettings) -> None:
        self.stopped: str | None = None  # why it can no longer answer
        rows = settings.max_batch or MAX_BATCH
        self.max_batch = min(rows, info.most_rows or rows)
        self.steps = self.rows = 0  # totals of what has succeeded
        self.seconds = 0.0
        self._step = step
        self._batch_wait = settings.batch_wait / 1000  # seconds
        self._groups: dict[Hashable, list[Job]] = {}  # waiting jobs, each list oldest first
        self._known_good: list[Array] | None = None  # the smallest inputs that have run
        self._inbox: SimpleQueue[Sequence[Job]] = SimpleQueue()  # its `put` is safe in a finalizer
        self._submitting = threading.Lock()  # keeps a job from arriving after the last look at the inbox
        # A daemon, or the interpreter would wait for it before running the exit hook that closes it.
        self._thread = threading.Thread(target=self._run, name="tvmstack-engine", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.submitted_at = time.monotonic()
        with self._submitting:
            if self.stopped is not None:
                raise GenerationError(self.stopped)
            self._inbox.put(jobs)

    def wait(self, jobs: Sequence[Job]) -> list[list[Array]]:
        """Submit jobs, and return their results."""
        try:
            self.submit(jobs)
            return [job.result.result() for job in jobs]
        finally:  # also on Ctrl-C
            for job in jobs:
                job.result.cancel()

    def close(self) -> None:
        """Fail the waiting jobs, wait for the step in progress, and free the device."""
        self.stopped = self.stopped or _CLOSED
        self._inbox.put(())
        if threading.current_thread() is not self._thread:  # the garbage collector runs on any thread
            self._thread.join()

    def _run(self) -> None:
        batch: list[Job] = []
        cause = None
        try:
            while self.stopped is None:
                if batch := self._gather():
                    self._answer(batch)
                    batch = []  # an idle engine holds nobody's tensors
        except BaseException as error:  # whatever it was, nobody may be left waiting
            cause = error
            self.stopped = f"The engine has stopped after an error: {error!r}. Load the model again."
        with self._submitting:
            while not self._inbox.empty():
                self._accept(self._inbox.get())
        for group in self._groups.values():
            batch += [job for job in group if job.result.set_running_or_notify_cancel()]
        self._groups.clear()
        for job in batch:
            if not job.result.done():
                _fail(job, str(self.stopped), cause)
        self._step.close()

    def _accept(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._groups.setdefault(job if job.group is None else job.group, []).append(job)

    def _gather(self) -> list[Job]:
        """The batch of the oldest job that need wait no longer; or nothing, after sleeping for news."""
        for _ in range(self._inbox.qsize()):  # only what has come so far, so that a flood holds up no step
            self._accept(self._inbox.get())
        self._groups = {
            key: wanted
            for key, group in self._groups.items()
            if (wanted := [job for job in group if not job.result.cancelled()])
        }
        now = time.monotonic()
        groups = sorted(self._groups.values(), key=lambda group: group[0].submitted_at)
        for group in groups:
            full = group[0].group is None or sum(job.rows for job in group) >= self.max_batch
            if full or now >= group[0].submitted_at + self._batch_wait:
                return self._take(group)
        if self.stopped is None:
            with suppress(Empty):
                timeout = groups[0][0].submitted_at + self._batch_wait - now if groups else None
                self._accept(self._inbox.get(timeout=timeout))
        return []

    def _take(self, group: list[Job]) -> list[Job]:
        """A job of more rows than `max_batch` runs whole, and alone."""
        count = max(sum(rows <= self.max_batch for rows in accumulate(job.rows for job in group)), 1)
        batch, group[:] = group[:count], group[count:]
        return [job for job in batch if job.result.set_running_or_notify_cancel()]

    def _answer(self, jobs: list[Job]) -> None:
        packing, began = jobs[0].packing, time.perf_counter()
        try:
            inputs = packing.join(jobs)
            results = packing.split(jobs, self._step.run(inputs))
        except Exception as error:
            if not isinstance(error, RequestError):
                self._probe()
            if len(jobs) > 1:  # find whose fault it was
                for job in jobs:
                    self._answer([job])
            elif isinstance(error, RequestError):
                jobs[0].result.set_exception(error)
            else:
                _fail(jobs[0], f"A step of the model failed: {error!r}.", error)
            return
        self.steps += 1
        self.rows += sum(job.rows for job in jobs)
        self.seconds += time.perf_counter() - began
        if self._known_good is None or _bytes(inputs) < _bytes(self._known_good):
            self._known_good = [array.copy() for array in inputs]
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)

    def _probe(self) -> None:
        """After a failed step, repeat one that worked. If the device is lost, this raises and stops us."""
        if self._known_good is not None:
            self._step.run(self._known_good)


def _bytes(arrays: list[Array]) -> int:
    return sum(array.nbytes for array in arrays)


def _fail(job: Job, message: str, cause: BaseException | None) -> None:
    error = GenerationError(message)  # one for each job, as each is raised in its own thread
    error.__cause__ = cause
    job.result.set_exception(error)
