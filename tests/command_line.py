"""The command line in this process, for commands that would spend their time importing torch and TVM."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import warnings
from unittest import mock

from tvm_stack.cli.main import main


def in_process(*args, cwd=".", input=b""):
    """As `tests.models.tvmstack`. An error that would end the process with a traceback is raised."""
    command, out, err = ["tvmstack", *map(str, args)], io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        for context in (
            mock.patch.object(sys, "argv", command),
            mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
            mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(input))),
            mock.patch.dict(os.environ),
            contextlib.chdir(cwd),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            stack.enter_context(context)
        try:
            main()
            status = 0
        except SystemExit as end:
            status = end.code or 0
    return subprocess.CompletedProcess(command, status, out.getvalue(), err.getvalue())
