"""The thread of a tensor model: it fills steps with the rows of waiting jobs, and runs them."""

import math
import threading
import time
from collections.abc import Hashable, Sequence
from itertools import accumulate

from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.device_thread import DeviceThread, failure
from tvm_stack.engine.settings import MAX_BATCH, EngineSettings
from tvm_stack.engine.tensor.inputs import Array
from tvm_stack.engine.tensor.jobs import Job, Part, first_rows
from tvm_stack.errors import GenerationError, RequestError
from tvm_stack.runtime.tensor.memory import Shapes, StepMemory
from tvm_stack.runtime.tensor.step import TensorStep

_LIGHT = 8  # every other step is for the requests that weigh at most so many times the lightest
_QUICK_BYTES = 2**20  # a step this small is never cut for its time
_BRIEF_SECONDS = 0.02  # a step this short may run on its caller's thread, where Ctrl-C waits for it
_LONG_SECONDS = 0.3  # a step this long lets other models in, even those that have been idle


class Pace:
    """The bytes of a step that takes about `seconds`, learnt from the steps so far."""

    def __init__(self, seconds: float) -> None:
        self.bytes: float = _QUICK_BYTES
        self._seconds = seconds
        self._fastest = math.inf

    def observe(self, size: int, seconds: float) -> None:
        # A large model takes long just to read its weights, and would otherwise never share a step.
        self._fastest = min(self._fastest, seconds)
        wanted = max(self._seconds, 2 * self._fastest)
        fitting = max(size * wanted / max(seconds, 1e-6), _QUICK_BYTES)
        # A step that is a little late changes nothing, as steps of one shape reuse their buffers.
        self.bytes = fitting if seconds > 1.5 * wanted else max(self.bytes, fitting)


class TensorEngine(DeviceThread[Sequence[Job]]):
    def __init__(
        self, step: TensorStep, info: TensorInfo, settings: EngineSettings, memory: StepMemory
    ) -> None:
        super().__init__()
        rows = settings.max_batch or MAX_BATCH
        self.max_batch = min(rows, info.most_rows or rows)
        self.memory = memory
        self.pace: Pace | None = None  # a server sets it, so that no client waits long for another's step
        self.steps = self.rows = 0  # totals of what has succeeded
        self.seconds = 0.0
        self._step = step
        self._batch_wait = settings.batch_wait / 1000  # seconds
        self._waiting: list[Job] = []  # oldest first
        self._light_turn = False
        self._pooled: set[Shapes] = set()  # the steps whose buffers the device may still hold
        self._pooled_bytes = 0
        self._known_good: list[Array] | None = None  # the smallest inputs that have run
        self._stepping = threading.Lock()  # held for a step, which a caller of `wait` may run too
        self._caller: threading.Thread | None = None  # the one that is running a step
        self._brief_bytes = 0  # steps of up to this size have been brief
        self._long_bytes = 0.0  # by the last step's speed, larger ones are long
        self._thread.start()

    @property
    def packs(self) -> bool:
        return self._step.packs

    def submit(self, jobs: Sequence[Job]) -> None:
        """The jobs of one request. A job's first row is its largest."""
        weight = 0
        for job in jobs:
            shapes = job.packing.shapes([Part(job, 0, 1)])
            self._check_room(shapes)
            weight += job.rows * self.memory.step_bytes(shapes)
        for job in jobs:
            job.submitted_at, job.weight = time.monotonic(), weight
        self._post(jobs)

    def _check_room(self, shapes: Shapes) -> None:
        if (needed := self.memory.step_bytes(shapes)) > self.memory.room:
            raise RequestError(
                f"The smallest step of this request has the shapes {', '.join(str([*s]) for s in shapes)} "
                f"and needs {needed:,} bytes, but only {int(self.memory.room):,} "
                "are left beside the weights. Send smaller inputs, or raise --memory."
            )

    def wait(self, jobs: Sequence[Job]) -> list[list[Array]]:
        """Submit jobs, and return their results."""
        try:
            if not self._ran_here(jobs):
                self.submit(jobs)
            return [job.result.result() for job in jobs]
        finally:  # also on Ctrl-C
            for job in jobs:
                job.result.cancel()

    def _ran_here(self, jobs: Sequence[Job]) -> bool:
        """Runs a brief job while the engine is idle, which saves waking its thread and then the caller's."""
        if (
            len(jobs) != 1
            or jobs[0].rows > self.max_batch
            or self._batch_wait
            or not self._step.on_any_thread
            or self.turn.is_shared
        ):
            return False
        parts = first_rows(jobs, jobs[0].rows)
        if not 0 < self.memory.step_bytes(jobs[0].packing.shapes(parts)) <= self._brief_bytes:
            return False
        if self._stepping.locked() or self._waiting or not self._inbox.empty():
            return False
        with self._stepping:
            if self.stopped is not None:
                return False
            try:
                self._caller = threading.current_thread()
                self._answer(parts)
            finally:
                self._caller = None
        return True

    def _is_stepping(self) -> bool:
        return super()._is_stepping() or threading.current_thread() is self._caller

    def _accept(self, jobs: Sequence[Job]) -> None:
        self._waiting += jobs

    def _shut_down(self, reason: str, cause: BaseException | None) -> None:
        while self._waiting:
            _fail(self._waiting.pop(), failure(reason, cause))
        with self._stepping:
            self._step.close()

    def _work(self) -> None:
        """Run the step of the oldest job that need wait no longer, or else sleep until one may."""
        jobs = self._waiting = [job for job in self._waiting if not job.result.done()]
        now = time.monotonic()
        if jobs:
            self._light_turn = not self._light_turn
            limit = _LIGHT * min(job.weight for job in jobs) if self._light_turn else math.inf
            light = [job for job in jobs if job.weight <= limit]
            if group := self._ready(light, now) or self._ready(jobs, now):
                with self._stepping:
                    self._answer(self._take(group))
                return
        self._wait(max(jobs[0].submitted_at + self._batch_wait - now, 0) if jobs else None)

    def _ready(self, jobs: list[Job], now: float) -> list[Job] | None:
        groups: dict[Hashable, list[Job]] = {}
        for job in jobs:
            groups.setdefault(job if job.group is None else job.group, []).append(job)
        for group in groups.values():
            first = group[0]
            full = first.group is None or first.done or sum(job.rows for job in group) >= self.max_batch
            if full or now >= first.submitted_at + self._batch_wait:
                return group
        return None

    def _take(self, group: list[Job]) -> list[Part]:
        """Jobs share a step while they fit in `max_batch` rows. Fewer rows run if they take too much."""
        totals = list(accumulate(job.rows - job.done for job in group))
        rows = max((total for total in totals if total <= self.max_batch), default=group[0].most_rows)
        limit = min(self.memory.room, self.pace.bytes if self.pace else math.inf)
        parts = first_rows(group if totals[0] <= self.max_batch else group[:1], rows)
        while (rows := sum(part.rows for part in parts)) > 1:
            if (size := self.memory.step_bytes(group[0].packing.shapes(parts))) <= limit:
                break
            parts = first_rows(group, max(min(int(rows * limit / size), rows - 1), 1))
        return parts

    def _answer(self, parts: list[Part]) -> None:
        packing, began = parts[0].job.packing, self._own_time()
        try:
            size = self._make_room(packing.shapes(parts))
            inputs = packing.join(parts)
            results = packing.split(
                parts, self._step.run(inputs, self.turn.offer if self._pauses(size) else None)
            )
            results = [part.job.finish(result) for part, result in zip(parts, results, strict=True)]
        except Exception as error:
            if not isinstance(error, RequestError):
                self._probe()
            if len(parts) > 1:  # find whose fault it was
                for part in parts:
                    self._answer([part])
            elif isinstance(error, RequestError | GenerationError):
                _fail(parts[0].job, error.with_traceback(None))
            else:
                _fail(parts[0].job, failure(f"A step of the model failed: {error!r}.", error))
            return
        seconds = self._own_time() - began
        self._long_bytes = size * _LONG_SECONDS / max(seconds, 1e-6)
        self.steps += 1
        self.rows += sum(part.rows for part in parts)
        self.seconds += seconds
        brief = seconds < _BRIEF_SECONDS
        self._brief_bytes = max(self._brief_bytes, size) if brief else min(self._brief_bytes, size - 1)
        if self.pace:
            self.pace.observe(size, seconds)
        if self._known_good is None or _bytes(inputs) < _bytes(self._known_good):
            self._known_good = [array.copy() for array in inputs]
        for part, result in zip(parts, results, strict=True):
            part.job.keep(part, result)
            if part.end == part.job.rows and part.job.result.set_running_or_notify_cancel():
                part.job.result.set_result(part.job.kept)

    def _own_time(self) -> float:
        """A clock that stands still while other models have the device."""
        return time.perf_counter() - self.turn.waited

    def _pauses(self, size: int) -> bool:
        """Whether a step offers the device between its kernels, which slows it a little."""
        if not self.turn.is_shared or size <= self._brief_bytes:
            return False
        return size > self._long_bytes or self.turn.is_contested

    def _make_room(self, shapes: Shapes) -> int:
        """The device keeps the buffers of earlier shapes, until they would crowd out this step's."""
        size = self.memory.step_bytes(shapes)
        if shapes not in self._pooled and self.memory.room < math.inf:
            if self._pooled_bytes + size > self.memory.room:
                self._step.empty_pool()
                self._pooled, self._pooled_bytes = set(), 0
            self._pooled.add(shapes)
            self._pooled_bytes += size
        return size

    def _probe(self) -> None:
        """After a failed step, repeat one that worked. If the device is lost, this raises and stops us."""
        if self._known_good is not None:
            self._make_room(tuple(array.shape for array in self._known_good))
            self._step.run(self._known_good)


def _bytes(arrays: list[Array]) -> int:
    return sum(array.nbytes for array in arrays)


def _fail(job: Job, error: Exception) -> None:
    job.inputs, job.kept = [], []  # the error's traceback may keep the job until the next collection
    if not job.result.done() and job.result.set_running_or_notify_cancel():
        job.result.set_exception(error)
