"""Replacing a folder or a file whole or not at all: it is made beside the output, then takes its place."""

import contextlib
import ctypes
import glob
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from tvm_stack.errors import BuildError
from tvm_stack.support.access import copy_access, most_private
from tvm_stack.support.full_disk import room_errors
from tvm_stack.support.scratch import (
    TOKEN,
    clear_debris,
    clear_lock,
    clear_scratch,
    lock_file,
    opened,
    remove_folder,
    working_folder,
)

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PARTIAL, _EARLIER = ".partial-", ".earlier-tvmstack-"
TURN = ".turn"  # ends the name of a lock that is held for a whole build


@contextlib.contextmanager
def staged_folder(
    output: Path,
    check: Callable[[Path], Collection[str]],
    kind: str = "output",
    restrict: Callable[[Path], None] = lambda _: None,
) -> Iterator[Path]:
    """Yields an empty folder. If the block ends without an error, that folder becomes `output`.

    `check(output)` refuses the output, or returns the names of its own files, which are dropped; all others
    there are the user's, and stay. It is called first, and again while no other process can publish.

    Nobody else can read the folder until it is in place. It then has the earlier output's owners and modes,
    which `restrict(folder)` may narrow.
    """
    output = output.resolve()
    with write_errors(output, kind):
        recover(output)
        check(output)
        with _working_folder(output) as private:
            (folder := private / "new").mkdir()
            yield folder
            for path in folder.rglob("*"):  # the slow part, before the lock
                _sync(path)
            with locked(output):
                _restore(output)
                own = check(output)
                if output.exists():
                    _inherit(folder, output, own)
                restrict(folder)
                _publish(folder, output)
    with contextlib.suppress(OSError):  # too late to say that nothing changed
        _sync(output.parent)


@contextlib.contextmanager
def staged_file(
    output: Path, kind: str = "file", restrict: Callable[[Path], None] = lambda _: None
) -> Iterator[Path]:
    """Yields a free path. If the block ends without an error, the file written there becomes `output`.

    Who can read it is as for `staged_folder`.
    """
    output = output.resolve()
    with write_errors(output, kind):
        if output.exists() and not output.is_file():
            raise BuildError(f"{output} exists and is not a file, so it was left alone. Choose another name.")
        with _working_folder(output) as folder:
            yield (path := folder / output.name)
            _sync(path)
            if output.exists():
                copy_access(output, path)
            restrict(path)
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
    """Removes what killed processes left beside `output`, and in TMPDIR."""
    output = output.resolve()
    clear_debris(output.parent, glob.escape(beside(output, _PARTIAL).name))
    clear_lock(beside(output, TURN))
    with contextlib.suppress(OSError):  # there may be no TMPDIR
        clear_scratch()


def clear_partial(folder: Path) -> None:
    """Removes what killed processes were staging in a folder of our own, under any name."""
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
    """Makes a hard link if it can, so use it only for a source that is about to be removed."""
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


def _inherit(folder: Path, output: Path, own: Collection[str]) -> None:
    """Gives `folder` the user's files and folders in `output`, and its owners and modes."""
    made = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    earlier = [path.relative_to(output) for path in _contents(output)]
    ours = [output / name for name in earlier if name.as_posix() in own and (output / name).is_file()]
    # A file with a new name, such as one more of weights, follows the most private of its kind.
    models = {
        suffix: most_private([path for path in ours if path.suffix == suffix] or ours)
        for suffix in {name.suffix for name in made}
    }
    for name in made:
        if model := output / name if (output / name).is_file() else models[name.suffix]:
            copy_access(model, folder / name)
    our_folders = {parent for name in own for parent in Path(name).parents}
    for name in earlier:
        if name.as_posix() in own or os.path.lexists(folder / name):
            continue
        if (output / name).is_symlink() or not (output / name).is_dir():
            reuse_file(output / name, folder / name)
        elif name not in our_folders:
            (folder / name).mkdir(parents=True)
    for path in reversed([folder, *_contents(folder)]):  # a read-only folder closes after all that is in it
        if path.is_dir() and not path.is_symlink():
            name = path.relative_to(folder)
            copy_access(next(filter(Path.is_dir, (output / each for each in (name, *name.parents)))), path)


def _contents(folder: Path) -> Iterator[Path]:
    """Each folder comes before what it holds. One that cannot be listed is an error, as it would be lost."""
    for path in folder.iterdir():
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _contents(path)


def _publish(folder: Path, output: Path) -> None:
    for path in [*_contents(folder), folder]:
        _sync(path)
    with opened(folder) as descriptor, contextlib.ExitStack() as stack:
        if not (mode := stat.S_IMODE(os.fstat(descriptor).st_mode)) & stat.S_IWUSR:
            folder.chmod(mode | stat.S_IWUSR)  # a read-only folder cannot move to another parent
            stack.callback(os.chmod, descriptor, mode)
        if not output.exists():
            folder.rename(output)
        elif not _exchange(folder, output):
            # These cannot be swapped. Between the renames, the earlier output is whole under this name.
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
    """Puts back a folder that was set aside, unless its successor is in place. Hold the lock for this."""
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
    if not path.is_symlink() and (path.is_file() or path.is_dir()):
        with opened(path) as descriptor:
            os.fsync(descriptor)
