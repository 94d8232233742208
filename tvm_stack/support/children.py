"""Starting another Python that runs this very copy of tvmstack."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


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
