"""Finding and removing the builds that `cached_builds` has made. Nothing else in the cache is touched."""

import contextlib
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path

import msgspec

from tvm_stack.artifact.manifest import MANIFEST_FILE
from tvm_stack.artifact.origins import with_paths
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.writer import check_output, one_at_a_time
from tvm_stack.errors import ArtifactError, BuildError
from tvm_stack.support.folders import cache_folder
from tvm_stack.support.phrases import first_few
from tvm_stack.support.scratch import remove_folder

STAMP_FILE = ".built-from"  # in a cached artifact: a hash of its inputs and of its manifest

_NAME = re.compile(r".*-[0-9a-f]{12}", re.DOTALL)
_EARLIER_NAME = re.compile(r".*-[0-9a-f]{16}", re.DOTALL)  # earlier releases wrote no stamp
# What a build writes, for one whose manifest no longer says.
_USUAL = (
    "manifest.*",
    "graph.json",
    "selftest.*",
    "tokenizer.json",
    "*.jinja",
    "weights-*",
    "pooler.*",
    "lib/*",
)


class CachedBuild(msgspec.Struct, frozen=True):
    name: str
    path: str
    model: str | None  # as `run` was given it; None if the manifest cannot be read
    targets: list[str]
    size: int  # bytes
    built: datetime


def list_builds() -> list[CachedBuild]:
    """The newest comes first."""
    found = []
    for folder in cache_folder().glob("*-*"):
        with contextlib.suppress(FileNotFoundError, PermissionError):  # just replaced, or another user's
            found += [_described(folder)] if _is_cached_build(folder) else []
    return sorted(found, key=lambda build: build.built, reverse=True)


def remove_build(build: CachedBuild) -> None:
    folder = Path(build.path)
    with one_at_a_time(folder, lambda: print(f"Waiting for the build of {build.name}.", file=sys.stderr)):
        if not _is_cached_build(folder):  # another process has removed it meanwhile
            return
        if others := _foreign_files(folder):
            raise BuildError(
                f"{folder} holds {first_few(others, 3)}, which its build did not write, so it was left "
                "alone. Move that out, and try again."
            )
        remove_folder(folder)
        if folder.exists():
            raise BuildError(f"{folder} could not be removed whole. Check who owns its files.")


def _is_cached_build(folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    if _NAME.fullmatch(folder.name):
        return (folder / STAMP_FILE).is_file()
    return bool(_EARLIER_NAME.fullmatch(folder.name) and _listed_files(folder))


def _described(folder: Path) -> CachedBuild:
    model, targets = None, []
    with contextlib.suppress(ArtifactError):
        manifest = with_paths(read_manifest(folder))
        model = manifest.source.lora or manifest.source.model
        targets = [library.target for library in manifest.libraries]
    size = sum(path.lstat().st_size for path in _files(folder))
    dated = next(filter(Path.exists, (folder / MANIFEST_FILE, folder)), folder)
    built = datetime.fromtimestamp(dated.stat().st_mtime, UTC)
    return CachedBuild(folder.name, str(folder), model, targets, size, built)


def _foreign_files(folder: Path) -> list[str]:
    names = {path.relative_to(folder).as_posix() for path in _files(folder)} - {STAMP_FILE}
    own = _listed_files(folder) or {name for name in names if any(fnmatch(name, each) for each in _USUAL)}
    return sorted(names - own)


def _listed_files(folder: Path) -> set[str]:
    try:
        return check_output(folder)
    except BuildError:
        return set()


def _files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
