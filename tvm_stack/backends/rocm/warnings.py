"""Keeps TVM from warning, once for each kernel, that the build machine has no AMD GPU."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STDERR = 2
_NO_GPU = re.compile(rb"\[[\d:]+\] \S+ Warning: Cannot get maximum number of threads for AMD codegen\n*")
_lock = threading.Lock()


@contextmanager
def no_gpu_warnings() -> Iterator[None]:
    """TVM's C++ has no switch for it. All else that is written meanwhile comes out at the end."""
    with _lock, tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.write(_NO_GPU.sub(b"", held.read()))
