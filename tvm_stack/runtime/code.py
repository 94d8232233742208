"""Loading an artifact's native code from a private copy in memory, whose hash has been checked.

So the code that runs is the code that was checked, and a file that is overwritten later harms nothing.
"""

import fcntl
import functools
import hashlib
import itertools
import os
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

from tvm_stack.artifact.files import COPY_AGAIN, read_small
from tvm_stack.artifact.manifest import FileRecord
from tvm_stack.errors import ArtifactError
from tvm_stack.runtime import threads

_lock = threading.Lock()
_numbers = itertools.count(1)
_libraries: dict[tuple[Path, FileRecord], Any] = {}  # none is unloaded
_runtimes: dict[FileRecord, Path] = {}


def load_library(path: Path, record: FileRecord) -> Any:
    """Loads a library as a TVM module."""
    with _lock:
        if (key := (path.absolute(), record)) in _libraries:
            return _libraries[key]
        copy = _private_copy(path, record)
        descriptor = os.dup2(copy, _shared_descriptor(), inheritable=False)
        os.close(copy)
        # For a name that it knows, dlopen gives the old code. So each library spells the path in its own way.
        spelling = f"{next(_numbers):b}".replace("0", "/").replace("1", "./")
        name = f"/proc/self/fd/{spelling}{descriptor}"
        try:
            _libraries[key] = load_file(name)
        except RuntimeError as error:
            raise RuntimeError(str(error).replace(name, path.name)) from error
        return _libraries[key]


def load_file(name: str) -> Any:
    """Loads a library that needs no check, as a TVM module."""
    import tvm_ffi

    module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(name, "so")
    tvm_ffi.get_global_func("ffi.ModuleGlobalsAdd")(module)  # its tensors and workers may outlive it
    threads.adopt(name)
    return module


def runtime_copy(path: Path, record: FileRecord) -> Path:
    """A path for a device's runtime, which stays valid. A process meets only one or two."""
    with _lock:
        if record not in _runtimes:
            _runtimes[record] = Path(f"/proc/self/fd/{_private_copy(path, record)}")
        return _runtimes[record]


def anonymous_file(name: str) -> IO[bytes]:
    """A file with no path. Where it can be kept in memory, it needs no folder that can be written."""
    if not _can_seal():
        return tempfile.TemporaryFile()
    return os.fdopen(os.memfd_create(name[-100:], os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb")


@functools.cache
def _shared_descriptor() -> int:
    """All libraries load through this one descriptor, which never closes.

    To trace an error, TVM maps each library's path. If that had become an empty file, the process would end.
    """
    return os.open(os.devnull, os.O_RDONLY)


def _can_seal() -> bool:
    return hasattr(os, "memfd_create") and hasattr(fcntl, "F_ADD_SEALS")  # some builds of Python lack them


def _private_copy(path: Path, record: FileRecord) -> int:
    try:
        code = read_small(path, record.size)
    except OSError as error:
        raise ArtifactError(f"{path} cannot be read ({error.strerror}). {COPY_AGAIN}") from error
    if hashlib.sha256(code).hexdigest() != record.sha256:
        raise ArtifactError(f"{path} has changed since it was checked, and was not loaded. {COPY_AGAIN}")
    with anonymous_file(path.name) as copy:
        copy.write(code)
        copy.flush()
        if _can_seal():
            fcntl.fcntl(copy, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE)
        return os.dup(copy.fileno())
