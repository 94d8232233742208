"""One message for a full disk, whichever library or program met it."""

import contextlib
import errno
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tvm_stack.errors import BuildError

_CODES = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class FullDiskError(BuildError):
    """A disk, a quota or the limit on a file's size left no room."""


def lack_of_room(error: BaseException | None) -> str | None:
    """The system's words for it. Linkers and native libraries pass them on only as text."""
    reasons = [*map(os.strerror, _CODES), str(signal.strsignal(signal.SIGXFSZ))]
    while error is not None:
        if isinstance(error, OSError) and error.errno in _CODES:
            return os.strerror(error.errno)
        if reason := next((reason for reason in reasons if reason in str(error)), None):
            return reason
        if isinstance(error, FileNotFoundError) and "No usable temporary directory" in str(error):
            return "No temporary folder can be written"
        error = error.__cause__
    return None


@contextlib.contextmanager
def room_errors(action: str, folder: Path | None, outcome: str) -> Iterator[None]:
    """`action` is such as "write out". It writes in `folder`, or else in TMPDIR."""
    try:
        yield
    except FullDiskError:
        raise
    except Exception as error:
        if not (reason := lack_of_room(error)):
            raise
        folder = folder or Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")
        raise FullDiskError(
            f"Cannot {action}: {reason}. Make room in {folder}{_free(folder)}, and run this again. {outcome}"
        ) from error


def _free(folder: Path) -> str:
    try:
        return f", which has {shutil.disk_usage(folder).free / 1e6:,.1f} MB free"
    except OSError:
        return ""
