"""Child processes: starting one, as a rule a Python with this very copy of tvmstack, and ending it."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1
_DYING_SECONDS = 5  # a killed process can be stuck in a driver


class Child(subprocess.Popen[Any]):
    """A process in a session of its own, so that Ctrl-C reaches only its parent, which decides its end."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        super().__init__(command, start_new_session=True, **options)

    @property
    def alive(self) -> bool:
        return self.poll() is None

    @property
    def ending(self) -> str:
        """How it has ended, as the rest of a sentence about it."""
        if (status := self.returncode or 0) < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def end(self, patience: float = 0) -> None:
        """Gives it so many seconds to exit, and then kills it, with any compiler that it has started."""
        if self.returncode is None:  # or else its number may be another's by now
            with suppress(subprocess.TimeoutExpired):
                self.wait(patience)
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self.wait(_DYING_SECONDS)
        if self.stdin:
            with suppress(OSError):
                self.stdin.close()


def python_command(module: str, *arguments: str) -> list[str]:
    """A command that calls the module's `main`, with this process's search path and its bytecode."""
    flags = ["-S"] if sys.flags.no_site else []
    if sys.pycache_prefix:
        flags += ["-X", f"pycache_prefix={sys.pycache_prefix}"]
    path = list(map(os.fspath, sys.path))
    code = f"import sys; sys.path[:] = {path!r}; from tvm_stack.support.terminal import guard_streams; "
    code += f"guard_streams(); from {module} import main; main()"
    return [sys.executable, *flags, "-c", code, *arguments]


def end_with_parent(parent: int) -> None:
    """Call this in a child: the kernel kills it when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:  # it has ended already
        os._exit(1)


_prctl = ctypes.CDLL(None).prctl  # looked up now, as a child must load nothing between fork and exec
