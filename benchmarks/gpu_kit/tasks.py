"""Running a command's tasks in the harness's workers, within its time."""

import math
import pkgutil
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.gpu_kit.outcomes import Figures, Result, Role, Skipped
from tvm_stack.measure.verdict import Rejected, errors_mean
from tvm_stack.measure.worker import NotStarted, OutOfTime, Worker

SLOW = 5.0  # the patience of a task that loads a model
PATIENT = math.inf  # and of one that waits for another program, which only the deadline ends


class Task(NamedTuple):
    name: str
    role: Role
    method: str
    arguments: tuple[Any, ...] = ()
    patience: float = 1.0  # times the usual


class Stage(NamedTuple):
    """Tasks that share a worker."""

    make: str  # the class whose methods they are, as "module:name"
    arguments: tuple[Any, ...]
    tasks: Callable[[], Sequence[Task]]  # it may depend on the results so far
    weight: float  # its part of the time, beside the other stages'; with 0, only what they leave


class Runner:
    def __init__(
        self, end: float, patience: float, only: Sequence[str], changed: Callable[[], object]
    ) -> None:
        """`end` is by time.monotonic. `changed` is called after each result."""
        self.results: dict[str, Result] = {}
        self._end, self._patience, self._changed = end, patience, changed
        self._only = re.compile("|".join(re.escape(each).replace(r"\*", ".*") for each in only))

    def chosen(self, stage: Stage) -> list[Task]:
        return [task for task in stage.tasks() if self._only.search(task.name)]

    def run(self, stages: Sequence[Stage]) -> None:
        """Each has its part of the time that is left. Then those that gave way get the rest, in order."""
        weighty = [stage for stage in stages if stage.weight]
        for index, stage in enumerate(weighty):
            later = sum(each.weight for each in weighty[index + 1 :] if self._waiting(each))
            now = time.monotonic()
            self.work(
                stage, self._waiting(stage), now + (self._end - now) * stage.weight / (stage.weight + later)
            )
        for stage in stages:
            self.work(stage, self._waiting(stage), self._end)

    def work(self, stage: Stage, tasks: Sequence[Task], deadline: float) -> None:
        worker = Worker(f"{__name__}:Host", stage.make, stage.arguments, patience=self._patience)
        worker.deadline = deadline
        try:
            for task in tasks:
                if time.monotonic() >= deadline:
                    return
                self.results[task.name] = result = self._attempt(worker, task)
                if result.status != "passed" or not task.name.startswith("conformance/"):
                    print(
                        f"{result.status:10} {result.seconds:6.1f} s  {task.name}",
                        file=sys.stderr,
                        flush=True,
                    )
                self._changed()
        except OutOfTime:
            print(f"{'gave way':20} {task.name}", file=sys.stderr, flush=True)
        finally:
            worker.close()

    def _waiting(self, stage: Stage) -> list[Task]:
        return [task for task in self.chosen(stage) if task.name not in self.results]

    def _attempt(self, worker: Worker, task: Task) -> Result:
        start, result = time.monotonic(), Result(task.name, task.role, "passed")
        try:
            reply = worker.ask("call", task.method, task.arguments, patience=task.patience * self._patience)
        except Rejected as error:
            result.status, result.detail = error.status, error.detail
        except NotStarted as error:
            result.status, result.detail = "crashed", str(error)
        else:
            if isinstance(reply, str):
                result.status, result.detail = "skipped", reply
            else:
                result.figures = reply or {}
        result.seconds = round(time.monotonic() - start, 2)
        return result


class Host:
    """In a worker. It makes the stage's object within the first task, which is blamed for any failure."""

    def __init__(self, make: str, arguments: tuple[Any, ...]) -> None:
        self._make, self._arguments, self._object = make, arguments, None

    def call(self, method: str, arguments: tuple[Any, ...]) -> Figures | str | None:
        """A string is the reason to skip the task."""
        try:
            with errors_mean("crashed"):
                try:
                    if self._object is None:
                        self._object = pkgutil.resolve_name(self._make)(*self._arguments)
                    return getattr(self._object, method)(*arguments)
                except Skipped as reason:
                    return str(reason)
        except Rejected as error:
            # The machine may be gone by the time that the report is read, so it gets the traceback.
            trace = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""
            raise Rejected(error.status, f"{error.detail}\n{trace[-3000:]}".strip()) from None
