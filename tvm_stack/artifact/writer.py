"""Writing an artifact: into a folder beside the output, which then takes the output's place in one step."""

import contextlib
import ctypes
import fcntl
import glob
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from tvm_stack.artifact.files import file_record
from tvm_stack.artifact.manifest import FORMAT_NAME, MANIFEST_FILE, BaseManifest
from tvm_stack.errors import BuildError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

_Manifest = TypeVar("_Manifest", bound=BaseManifest)


def check_output(output: Path) -> set[str]:
    """Refuses anything but a free name, an empty folder or an artifact. Returns the artifact's own files."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return set()
    # Only these two fields are read, so that an artifact of any version, or a damaged one, can be replaced.
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        fields = json.loads((output / MANIFEST_FILE).read_bytes())
        if fields["format"] == FORMAT_NAME:
            return {MANIFEST_FILE, *fields["files"]}
    raise BuildError(
        f"{output} exists and is not an artifact (it has no readable {MANIFEST_FILE} of ours), "
        "so it was left alone. Choose another output with -o, or remove it."
    )


@contextlib.contextmanager
def staged_folder(output: Path) -> Iterator[Path]:
    """Yields an empty folder. If the block ends without an error, that folder becomes `output`."""
    output = output.resolve()
    prefix = f".{output.name[:100]}.partial-"
    folder = output.with_name(prefix + secrets.token_hex(4))
    try:
        check_output(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        _clear_debris(output.parent, prefix)
        folder.mkdir()
        with _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # tells other builds that this one is alive
            yield folder
            _publish(folder, output)
    except OSError as error:
        raise BuildError(
            f"Cannot write {output}: {error}. An earlier artifact there is unchanged."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_manifest(folder: Path, manifest: BaseManifest) -> None:
    text = msgspec.json.format(msgspec.json.encode(with_files(folder, manifest)), indent=1)
    (folder / MANIFEST_FILE).write_bytes(text + b"\n")


def with_files(folder: Path, manifest: _Manifest) -> _Manifest:
    """With a record of every file now in the folder."""
    files = {
        path.relative_to(folder).as_posix(): file_record(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    return msgspec.structs.replace(manifest, files=files)


def reuse_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)


def _publish(folder: Path, output: Path) -> None:
    own = check_output(output)  # again: the build took a while
    for path in output.rglob("*"):  # what the user keeps beside an artifact's files stays
        name = path.relative_to(output).as_posix()
        if name not in own and (path.is_symlink() or path.is_file()) and not (folder / name).exists():
            reuse_file(path, folder / name)
    for path in [*folder.rglob("*"), folder]:
        if not path.is_symlink():
            _sync(path)
    if not own:
        folder.rename(output)
    elif not _exchange(folder, output):
        # This file system cannot swap. Between the renames, the earlier artifact is whole under this name.
        earlier = output.rename(output.with_name(f"{output.name}.earlier-{secrets.token_hex(4)}"))
        try:
            folder.rename(output)
        except BaseException:
            earlier.rename(output)
            raise
        shutil.rmtree(earlier, ignore_errors=True)
    _sync(output.parent)


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return (
        rename is not None
        and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    )


def _clear_debris(parent: Path, prefix: str) -> None:
    """Remove what killed builds left: staging folders that nobody holds locked."""
    for folder in parent.glob(glob.escape(prefix) + "*"):
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
