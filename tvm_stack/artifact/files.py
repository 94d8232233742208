"""An artifact's files: their sizes and hashes, and where they may lie."""

import errno
import hashlib
import os
import stat
from pathlib import Path

from tvm_stack.artifact.manifest import MANIFEST_FILE, FileRecord

COPY_AGAIN = "Copy the artifact again, or rebuild it with `tvmstack build`."
_LONGEST_NAME = 255


def file_record(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def read_small(path: Path, most: int) -> bytes:
    """Reads an ordinary file of at most `most` bytes. All else is an OSError; a FIFO does not block."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "it is not an ordinary file", str(path))
        if found.st_size > most:
            raise OSError(errno.EFBIG, f"it has {found.st_size} bytes, over the limit of {most}", str(path))
        return file.read(found.st_size)


def is_inner_name(name: str) -> bool:
    """Whether it is a plain relative path, which stays in a folder unless a link leads out."""
    parts = name.split("/")
    return name.isprintable() and len(name) <= _LONGEST_NAME and not {"", ".", ".."} & set(parts)


def places_for_files(folder: Path) -> list[Path]:
    """Lists the folders in which an artifact's files may really lie: its own, and its linked manifest's.

    `cp -s`, Nix and Hugging Face's cache make such folders. The last shares large blobs between models.
    """
    real, home = (Path(os.path.realpath(path)) for path in (folder, folder / MANIFEST_FILE))
    if real.is_relative_to(home := home.parent):
        return [real]
    return [real, home, home.parent.parent / "blobs"] if home.name == "blobs" else [real, home]
