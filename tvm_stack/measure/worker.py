"""An object in a process of its own, so that a kernel that crashes or hangs costs only one request."""

import contextlib
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from tvm_stack.errors import DeviceError
from tvm_stack.measure.verdict import Rejected, errors_mean
from tvm_stack.runtime.code import anonymous_file
from tvm_stack.support.children import Child, end_with_parent, python_command
from tvm_stack.support.tvm_import import import_tvm

_TICK = 0.2  # seconds. Patience counts these, so that Ctrl-Z or a laptop's sleep is not taken for a hang.
_PATIENCE_TO_START = 300
_HARMLESS = ("same", "reordered", "failed")  # after any other rejection, the process is not to be trusted
_parent: list[Connection] = []  # in a worker's process, its end of the pipe


class OutOfTime(Exception):
    """The deadline ended a request, which is no fault of the kernel."""


class NotStarted(DeviceError):
    """The process ended before it took any request."""


class Doing(NamedTuple):
    what: str


def doing(what: str) -> None:
    """A worker names the work that is to blame if the request now fails, and renews the patience."""
    for pipe in _parent:
        pipe.send(Doing(what))


class Worker:
    """Calls the methods of `make(*arguments)`. A new process takes over after a crash, a hang or an error.

    `make` is "module:name", so that this process need not import what the other does.
    """

    def __init__(
        self, make: str, *arguments: Any, patience: float, environment: Mapping[str, str] | None = None
    ) -> None:
        self.patience = patience  # seconds without a word from the process, after which it has hung
        self.deadline = float("inf")  # on the clock of time.monotonic
        self.start_seconds = 0.0  # time spent on starting processes
        self.doing = ""  # what the last request had come to
        self._make, self._arguments, self._environment = make, arguments, environment or {}
        self._process: Child | None = None
        self._cleanup = contextlib.ExitStack()

    def ask(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        """Raises Rejected or OutOfTime. An exception that the method returns is raised as it is."""
        try:
            if not self._process:
                self.start()
            return self._exchange((method, arguments), patience or self.patience)
        except BaseException as error:
            # A wrong kernel may have damaged memory, and an error at launch may leave a GPU unusable.
            if not isinstance(error, Rejected) or error.status not in _HARMLESS:
                self.close()
            raise

    def start(self) -> None:
        start = time.monotonic()
        self._pipe, theirs = Pipe()
        self._cleanup.callback(self._pipe.close)
        self._log = self._cleanup.enter_context(anonymous_file("worker")).fileno()
        try:
            with theirs:
                self._process = self._spawn(theirs.fileno())
            self._exchange((self._make, self._arguments), _PATIENCE_TO_START)
        except (OSError, Rejected) as error:
            self.close()
            reason = error.detail if isinstance(error, Rejected) else error
            raise NotStarted(f"The process that runs kernels on trial did not start: {reason}.") from error
        self.start_seconds += time.monotonic() - start

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.end()
        self._cleanup.close()

    def _spawn(self, descriptor: int) -> Child:
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **self._environment}
        return self._child(descriptor, [], os.getpid(), environment)

    def _child(
        self, descriptor: int, runner: list[str], parent: int, environment: Mapping[str, str]
    ) -> Child:
        """`runner` is a program that starts it, under which its parent has the number `parent`."""
        return Child(
            [*runner, *python_command(__name__, str(descriptor), str(parent))],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[descriptor],
            env=environment,
        )

    def _exchange(self, request: object, patience: float) -> Any:
        self.doing = ""
        try:
            self._pipe.send(request)
            while isinstance(reply := self._receive(patience), Doing):
                self.doing = reply.what
                if time.monotonic() > self.deadline:
                    raise OutOfTime
        except (EOFError, OSError):
            reply = self._cause_of_death()
        if isinstance(reply, Exception):
            raise reply from None
        return reply

    def _receive(self, patience: float) -> Any:
        waited = 0.0
        while not self._pipe.poll(_TICK):
            if time.monotonic() > self.deadline:
                raise OutOfTime
            if (waited := waited + _TICK) > patience:
                raise Rejected("hung", f"it gave no answer in {patience:.0f} s")
        return self._take()

    def _take(self) -> Any:
        return self._pipe.recv()

    def _cause_of_death(self) -> Exception:
        assert self._process
        self._process.end(patience=5)
        status = self._process.returncode or 0
        tail = os.pread(self._log, 300, max(os.fstat(self._log).st_size - 300, 0))
        last = tail.decode(errors="replace").strip().rpartition("\n")[2]
        detail = f"its process {self._process.ending}"
        detail += f" after printing {last!r}" if last and status > 0 else ""
        # No kernel sends these: they come from a lack of memory, or from a person.
        return Rejected("killed" if -status in (signal.SIGKILL, signal.SIGTERM) else "crashed", detail)


class Inline(Worker):
    """A worker within this process, for where no other can be started. It catches no crash or hang."""

    _object: Any = None

    def ask(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        with errors_mean("crashed"):
            self._object = self._object or _resolve(self._make)(*self._arguments)
            reply = getattr(self._object, method)(*arguments)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._object = None


def _resolve(name: str) -> Callable[..., Any]:
    import_tvm()
    return pkgutil.resolve_name(name)


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    end_with_parent(parent)  # or a hung kernel would outlive a kill
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is expected here, and its core is large
    os.set_inheritable(descriptor, False)
    _parent.append(pipe := Connection(descriptor))
    import_tvm()  # before a request is unpickled, which may import it the slow way
    served = None
    while True:
        try:
            name, arguments = pipe.recv()
        except EOFError:
            os._exit(0)  # freeing tensors would take time, or abort after a fault
        reply: object = None
        try:
            with errors_mean("crashed"):
                if served is None:
                    served = _resolve(name)(*arguments)
                else:
                    reply = getattr(served, name)(*arguments)
        except Rejected as error:
            reply = error
        pipe.send(reply)
