"""Working folders and locks that survive `kill -9`: what nobody holds locked is debris, and is cleared."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tvm_stack.support.full_disk import room_errors

TOKEN = "[0-9a-f]" * 8  # ends a working folder's name
_SCRATCH = "tvmstack-scratch-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder in TMPDIR. Those of killed processes are cleared."""
    with room_errors("write temporary files", None, "TMPDIR chooses another folder."):
        clear_scratch()
        with working_folder(Path(tempfile.gettempdir()), _SCRATCH) as folder:
            yield folder


def temporary_files_in(folder: Path) -> dict[str, str]:
    """An environment for a compiler or linker. Its messages are in English, for `lack_of_room`."""
    return {**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"}


def clear_scratch() -> None:
    # `gettempdir` passes over a TMPDIR that debris has filled.
    clear_debris(wanted := Path(os.environ.get("TMPDIR") or "/tmp"), _SCRATCH)
    if (used := Path(tempfile.gettempdir())) != wanted:
        clear_debris(used, _SCRATCH)


@contextlib.contextmanager
def working_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new private folder, locked while the block runs. Whatever has its name at the end is removed."""
    while True:  # until it is locked, another process may take it for debris
        folder = parent / (prefix + secrets.token_hex(4))
        folder.mkdir(0o700)
        with contextlib.ExitStack() as stack:
            stack.callback(remove_folder, folder)
            try:
                descriptor = stack.enter_context(opened(folder))
            except FileNotFoundError:
                continue
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if _names(folder, descriptor):
                yield folder
                return


def clear_debris(parent: Path, pattern: str) -> None:
    """Removes the working folders that nobody holds. `pattern` is a glob for their prefix."""
    for folder in parent.glob(pattern + TOKEN):
        with contextlib.suppress(OSError), opened(folder, os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_folder(folder)


def clear_lock(path: Path) -> None:
    """Removes a `lock_file` that nobody holds."""
    with contextlib.suppress(OSError), opened(path, os.O_NOFOLLOW | os.O_NONBLOCK) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _names(path, descriptor):
            path.unlink()


def remove_folder(folder: Path) -> None:
    """Removes as much as it can, read-only folders included."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
            for inner, _, _ in os.walk(folder):
                Path(inner).chmod(0o700)
            shutil.rmtree(folder)


@contextlib.contextmanager
def lock_file(path: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits for its turn. The file exists only while it is held, or from a kill until the next use."""
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except PermissionError:  # another user's, or a folder that cannot be written
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                waiting()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if _names(path, descriptor):  # or else its last holder has removed it
                try:
                    yield
                    return
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
