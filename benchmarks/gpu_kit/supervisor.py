"""Running tasks in a worker process, so that a crash or a hang costs only the task that caused it."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

READY = b"ready"  # a worker's first line; each later one is a Result
_LOG_TAIL = 1500  # bytes of a dead worker's output that go into the report


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    # A task is skipped where it does not apply, and unfinished where time ran out.
    status: Literal["passed", "failed", "crashed", "hung", "skipped", "unfinished"]
    seconds: float = 0
    detail: str = ""
    figures: dict[str, Any] = {}


class Lines:
    """Reads a pipe, with a time limit."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._buffer = descriptor, b""

    def read(self, deadline: float) -> bytes:
        """Raises TimeoutError, or EOFError once the writer has gone."""
        while b"\n" not in self._buffer:
            if not select.select([self._descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise TimeoutError
            if not (more := os.read(self._descriptor, 2**16)):
                raise EOFError
            self._buffer += more
        line, self._buffer = self._buffer.split(b"\n", 1)
        return line


def take_stdout() -> Callable[[bytes], None]:
    """In a worker: keeps the standard output for its lines, and sends all that is printed to the log."""
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(line: bytes) -> None:
        channel.write(line + b"\n")
        channel.flush()

    return send


@dataclass(frozen=True)
class Supervisor:
    """A worker reads a list of tasks from its standard input, and reports on them in that order.

    It may leave after any result, as it must once the device is in a bad state. A new one then goes on.
    """

    command: Sequence[str]
    environment: Mapping[str, str]
    folder: Path  # for the worker's input and output
    patience: float  # seconds, for starting and for each task

    def run(self, tasks: Sequence[str], deadline: float) -> Iterator[Result]:
        """Stops at the deadline, with no result for the tasks that are left."""
        left = list(tasks)
        while left and time.monotonic() < deadline:
            for result in self._run_worker(tuple(left), deadline):
                left.remove(result.name)
                yield result

    def _run_worker(self, tasks: Sequence[str], deadline: float) -> Iterator[Result]:
        blamed, answered = tasks, False  # a worker that cannot start fails all its tasks
        with self._worker(tasks) as process:
            assert process.stdout
            lines, started = Lines(process.stdout.fileno()), time.monotonic()
            try:
                lines.read(min(started + self.patience, deadline))
                for task in tasks:
                    blamed, started = [task], time.monotonic()
                    line = lines.read(min(started + self.patience, deadline))
                    yield msgspec.json.decode(line, type=Result)
                    answered = True
                return
            except TimeoutError:
                if time.monotonic() >= deadline:
                    return
                status: Literal["crashed", "hung"] = "hung"
                reason = f"There was no answer in {self.patience:.0f} s."
            except EOFError:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                if process.returncode == 0 and answered:
                    return
                status, reason = "crashed", f"The worker ended with status {process.returncode}."
        seconds = round(time.monotonic() - started, 2)
        output = (self.folder / "worker.log").read_bytes()[-_LOG_TAIL:].decode(errors="replace")
        yield from (Result(task, status, seconds, f"{reason}\n{output}".strip()) for task in blamed)

    @contextlib.contextmanager
    def _worker(self, tasks: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
        (self.folder / "tasks.json").write_bytes(msgspec.json.encode(tasks))
        with (self.folder / "tasks.json").open() as given, (self.folder / "worker.log").open("w") as log:
            process = subprocess.Popen(
                self.command,
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self.environment,
                process_group=0,  # so that its own children end with it
            )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
                process.wait(5)
            assert process.stdout
            process.stdout.close()
