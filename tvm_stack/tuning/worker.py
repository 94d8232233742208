"""The process that compiles and runs candidates. It is used until it crashes or hangs, and then replaced."""

import contextlib
import ctypes
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvm_stack.artifact.full_disk import lack_of_room
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.loader import import_tvm
from tvm_stack.tuning.verdict import Rejected, errors_mean

if TYPE_CHECKING:
    from tvm_stack.tuning.bench import Setting

_TICK = 0.2  # seconds. Patience counts these, so that Ctrl-Z or a laptop's sleep is not taken for a hang.
_PATIENCE_TO_START = 300
_PR_SET_PDEATHSIG = 1
_LEAST_ROOM = 1 << 20  # bytes


class OutOfTime(Exception):
    """The budget ended a request, which is no fault of the candidate."""


class Worker:
    def __init__(self, setting: "Setting", patience: float, scratch: Path) -> None:
        self._setting, self.patience, self._scratch = setting, patience, scratch
        self.start_seconds = 0.0  # spent on starting processes
        self.deadline = float("inf")  # by time.monotonic
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()

    def ask(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        """Calls a method of `Bench`. Raises Rejected or OutOfTime."""
        try:
            if not self._process:
                self._start()
            return self._exchange((method, arguments), patience or self.patience)
        except BaseException as error:
            # A wrong kernel may have damaged memory, and an error at launch may leave a GPU unusable.
            if not isinstance(error, Rejected) or error.status not in ("same", "reordered", "failed"):
                self.close()
            raise

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it is waiting for
            with contextlib.suppress(subprocess.TimeoutExpired):  # it can be stuck in a driver
                process.wait(5)
        self._cleanup.close()

    def _start(self) -> None:
        start, scratch = time.monotonic(), self._scratch
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed run left
        scratch.mkdir()
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        self._log, (self._pipe, theirs) = scratch / "log", multiprocessing.Pipe()
        self._cleanup.callback(self._pipe.close)
        code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
        code += f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TMPDIR": str(scratch), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the search, and must not look like a candidate's crash
            )
        try:
            self._exchange((self._setting, scratch), _PATIENCE_TO_START)
        except Rejected as error:
            raise DeviceError(f"The process that runs candidates did not start: {error.detail}.") from error
        self.start_seconds += time.monotonic() - start

    def _exchange(self, request: object, patience: float) -> Any:
        try:
            self._pipe.send(request)
            waited = 0.0
            while not self._pipe.poll(_TICK):
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                if (waited := waited + _TICK) > patience:
                    raise Rejected("hung", f"it gave no answer in {patience:.0f} s")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            reply = Rejected("crashed", self._cause_of_death())
        if isinstance(reply, Rejected) and reply.status in ("failed", "crashed"):
            self._require_room(reply)
        if isinstance(reply, Rejected | OSError):
            raise reply from None
        return reply

    def _require_room(self, failure: Rejected) -> None:
        """A full disk is not the candidate's fault, and the journal must never say that it was."""
        if reason := lack_of_room(failure):
            raise OSError(reason)
        (probe := self._scratch / "room").write_bytes(bytes(_LEAST_ROOM))
        probe.unlink()

    def _cause_of_death(self) -> str:
        assert self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last = self._log.read_bytes()[-300:].decode(errors="replace").strip().rpartition("\n")[2]
        return f"its process ended ({cause})" + f" after printing {last!r}" * bool(last and status > 0)


def serve(descriptor: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # or a hung kernel would outlive a kill
    os.set_inheritable(descriptor, False)
    import_tvm()
    from tvm_stack.tuning.bench import Bench

    pipe, bench = Connection(descriptor), None
    while True:
        try:
            first, second = pipe.recv()
        except EOFError:
            return
        reply: object = None
        try:
            with errors_mean("crashed"):
                if bench is None:
                    bench = Bench(first, second)
                else:
                    reply = getattr(bench, first)(*second)
        except Rejected as error:
            reply = OSError(reason) if (reason := lack_of_room(error)) else error
        pipe.send(reply)
