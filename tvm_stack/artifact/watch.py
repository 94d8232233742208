"""Noticing that an artifact was replaced or altered while it was being read."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from tvm_stack.errors import ArtifactError

_TRIES = 3
_Read = TypeVar("_Read")
_Stamp = list[tuple[int, int, int, int] | None]


class Watch:
    """Add files before reading them. If none has changed afterwards, all that was read is of one build."""

    def __init__(self) -> None:
        self._stamps: dict[tuple[Path, str], _Stamp] = {}

    def add(self, folder: Path, names: Iterable[str]) -> None:
        for name in ("", *names):  # the folder's own time shows a swap that was undone again
            self._stamps.setdefault((folder, name), _stamp(folder / name))

    def changed(self) -> Path | None:
        """Gives the folder of the first artifact that has changed."""
        stamps = self._stamps.items()
        return next((folder for (folder, name), stamp in stamps if _stamp(folder / name) != stamp), None)

    def check(self) -> None:
        if folder := self.changed():
            raise ArtifactError(
                f"{folder} was changed while it was being read. Try again when nothing is writing to it."
            )


def steadily(read: Callable[[Watch], _Read], discard: Callable[[_Read], object] = lambda _: None) -> _Read:
    """Starts again if what `read` watches has changed by its end, whether it failed or not."""
    for _ in range(_TRIES - 1):
        watch = Watch()
        try:
            result = read(watch)
        except Exception:
            if not watch.changed():
                raise
        else:
            if not watch.changed():
                return result
            discard(result)
            del result
        gc.collect()  # the next try needs the memory
    with contextlib.ExitStack() as undo:
        with watching() as watch:
            undo.callback(discard, last := read(watch))
        undo.pop_all()
    return last


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    """Watches work that cannot start again. A change raises an error, in place of any that it led to."""
    watch = Watch()
    try:
        yield watch
    except Exception:
        watch.check()
        raise
    watch.check()


def _stamp(path: Path) -> _Stamp:
    """Identifies the state of a link, and of what it leads to. No program can set a ctime back."""
    stamp: _Stamp = []
    for follow in (False, True):
        try:
            found = os.stat(path, follow_symlinks=follow)  # noqa: PTH116
            stamp.append((found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns))
        except OSError:
            stamp.append(None)
    return stamp
