"""Who may read a file. A replacement keeps that, and a copy is never open to more than its original."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


def copy_access(model: Path, path: Path) -> None:
    """Gives `path` the owner, group, mode and ACLs of `model`. A group that cannot be set gains nothing."""
    wanted, found = model.stat(), path.stat()
    if os.path.samestat(wanted, found):
        return
    folder = stat.S_ISDIR(found.st_mode)
    mode = wanted.st_mode & (0o3777 if folder else 0o777)
    if not folder and not path.suffix and found.st_mode & stat.S_IXUSR and not mode & stat.S_IXUSR:
        mode |= (mode & 0o444) >> 2  # a program is one for whoever may read it
    if not _set_group(path, wanted.st_gid):
        mode &= ~0o070 | (mode & 0o007) << 3
    with contextlib.suppress(OSError):  # only root may give a file away
        os.chown(path, wanted.st_uid, -1)
    for name in (_ACL, _DEFAULT_ACL):
        try:
            os.setxattr(path, name, os.getxattr(model, name))
        except OSError:
            with contextlib.suppress(OSError):  # one that it took from its folder
                os.removexattr(path, name)
    _set_mode(path, mode)


def most_private(paths: Iterable[Path]) -> Path | None:
    return min(paths, key=lambda path: ((mode := path.stat().st_mode) & 0o044, mode), default=None)


@dataclass(frozen=True)
class Readers:
    """Who, beside its owner, can read the whole of something."""

    everyone: bool = True
    group: int | None = None

    @classmethod
    def of(cls, folder: Path, names: Iterable[str]) -> "Readers":
        """The readers of those files in `folder`, and of the folders that lead to them."""
        paths = {folder / part for name in names for part in (Path(name), *Path(name).parents)}
        groups: set[int | None] = set()
        for path in paths:
            found = path.stat()
            needed = 0o1 if stat.S_ISDIR(found.st_mode) else 0o4
            if not found.st_mode & needed:
                # With an ACL, the group's bits are only a bound on the entries of that list.
                groups.add(found.st_gid if found.st_mode & needed << 3 and not _has_acl(path) else None)
        return cls(not groups, groups.pop() if len(groups) == 1 else None)

    def restrict(self, paths: Iterable[Path]) -> None:
        """Closes those files and folders to all others."""
        for path in () if self.everyone else paths:
            shared = self.group is not None and not _has_acl(path) and _set_group(path, self.group)
            _set_mode(path, stat.S_IMODE(path.stat().st_mode) & ~(0o007 if shared else 0o077))


def _has_acl(path: Path) -> bool:
    try:
        return _ACL in os.listxattr(path)
    except OSError:
        return False


def _set_group(path: Path, group: int) -> bool:
    with contextlib.suppress(OSError):
        os.chown(path, -1, group)
    return path.stat().st_gid == group


def _set_mode(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != mode:
        with contextlib.suppress(PermissionError):  # FAT and the like give all files the mount's mode
            path.chmod(mode)
