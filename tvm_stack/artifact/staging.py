"""Replacing a folder or a file whole or not at all: it is made beside the output, then takes its place."""

import contextlib
import ctypes
import glob
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from tvm_stack.artifact.full_disk import room_errors
from tvm_stack.artifact.scratch import (
    TOKEN,
    clear_debris,
    clear_lock,
    clear_scratch,
    lock_file,
    opened,
    remove_folder,
    working_folder,
)
from tvm_stack.errors import BuildError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PARTIAL, _EARLIER = ".partial-", ".earlier-tvmstack-"
TURN = ".turn"  # ends the name of a lock that is held for a whole build


@contextlib.contextmanager
def staged_folder(
    output: Path, check: Callable[[Path], Collection[str]], kind: str = "output"
) -> Iterator[Path]:
    """Yields an empty folder. If the block ends without an error, that folder becomes `output`.

    `check(output)` refuses the output, or returns the names of its own files, which are dropped; all others
    there are the user's, and stay. It is called first, and again while no other process can publish.
    """
    output = output.resolve()
    with write_errors(output, kind):
        recover(output)
        check(output)
        with _working_folder(output) as folder:
            yield folder
            for path in folder.rglob("*"):  # the slow part, before the lock
                _sync(path)
            with locked(output):
                _restore(output)
                _publish(folder, output, check(output))
    with contextlib.suppress(OSError):  # too late to say that nothing changed
        _sync(output.parent)


@contextlib.contextmanager
def staged_file(output: Path, kind: str = "file") -> Iterator[Path]:
    """Yields a free path. If the block ends without an error, the file written there becomes `output`."""
    output = output.resolve()
    with write_errors(output, kind):
        if output.exists() and not output.is_file():
            raise BuildError(f"{output} exists and is not a file, so it was left alone. Choose another name.")
        with _working_folder(output) as folder:
            yield (path := folder / output.name)
            _sync(path)
            path.replace(output)
    with contextlib.suppress(OSError):
        _sync(output.parent)


def locked(output: Path) -> contextlib.AbstractContextManager[None]:
    """While it is held, no `staged_folder` replaces `output`. It does not nest."""
    return lock_file(beside(output.resolve(), ".lock"))


def recover(output: Path) -> None:
    """Puts an output back that a kill between two renames left under another name."""
    output = output.resolve()
    if _set_aside(output):
        with contextlib.suppress(OSError), locked(output):
            _restore(output)


def clear_leftovers(output: Path) -> None:
    """What killed processes left beside `output`, and in TMPDIR."""
    output = output.resolve()
    clear_debris(output.parent, glob.escape(beside(output, _PARTIAL).name))
    clear_lock(beside(output, TURN))
    with contextlib.suppress(OSError):  # there may be no TMPDIR
        clear_scratch()


def clear_partial(folder: Path) -> None:
    """What killed processes were staging in a folder of our own, under any name."""
    clear_debris(folder, f".*{_PARTIAL}")
    for path in folder.glob(f".*{TURN}"):
        clear_lock(path)


def beside(output: Path, ending: str) -> Path:
    """A hidden name in the same folder."""
    return output.parent / f".{os.fsdecode(os.fsencode(output.name)[:200])}{ending}"


@contextlib.contextmanager
def write_errors(output: Path, kind: str) -> Iterator[None]:
    outcome = f"An earlier {kind} there is unchanged."
    try:
        with room_errors(f"write {output}", output.parent, outcome):
            yield
    except OSError as error:
        raise BuildError(f"Cannot write {output}: {error}. {outcome}") from error


def reuse_file(source: Path, destination: Path) -> None:
    """For a source that is about to be removed: a hard link would pass on each write to either."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        destination.unlink(missing_ok=True)
        shutil.copy2(source, destination, follow_symlinks=False)


def _working_folder(output: Path) -> contextlib.AbstractContextManager[Path]:
    clear_leftovers(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    return working_folder(output.parent, beside(output, _PARTIAL).name)


def _publish(folder: Path, output: Path, own: Collection[str]) -> None:
    for path in output.rglob("*"):
        name = path.relative_to(output).as_posix()
        if name not in own and (path.is_symlink() or path.is_file()) and not os.path.lexists(folder / name):
            reuse_file(path, folder / name)
    for path in [*folder.rglob("*"), folder]:
        _sync(path)
    if not output.exists():
        folder.rename(output)
    elif not _exchange(folder, output):
        # This file system cannot swap. Between the renames, the earlier output is whole under this name.
        earlier = output.with_name(_earlier_prefix(output) + secrets.token_hex(4))
        try:
            output.rename(earlier)
            folder.rename(output)
        finally:
            _restore(output)


def _earlier_prefix(output: Path) -> str:
    return beside(output, _EARLIER).name.removeprefix(".")


def _set_aside(output: Path) -> list[Path]:
    return sorted(output.parent.glob(glob.escape(_earlier_prefix(output)) + TOKEN))


def _restore(output: Path) -> None:
    """Under the lock. A folder that was set aside goes back, unless its successor is in place."""
    for earlier in _set_aside(output):
        if not output.exists() or (output.is_dir() and not any(output.iterdir())):
            earlier.rename(output)
            continue
        with contextlib.suppress(OSError):  # renamed first, so that a half-removed one is never put back
            remove_folder(earlier.rename(beside(output, _PARTIAL + secrets.token_hex(4))))


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return (
        rename is not None
        and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    )


def _sync(path: Path) -> None:
    if not path.is_symlink():
        with opened(path) as descriptor:
            os.fsync(descriptor)
