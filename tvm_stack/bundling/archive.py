"""A bundle as NAME.tar.zst."""

import tarfile
from pathlib import Path

import zstandard

from tvm_stack.bundling.layout import ARTIFACT_FOLDER, DESCRIPTION_FILE, LAUNCHER_FILE

SUFFIX = ".tar.zst"
_TIME = 1_577_836_800  # every member has this time, so that the bytes repeat; tar warns of 0


def write_archive(folder: Path, path: Path, private: bool) -> None:
    """The description comes first, by which `is_archive` knows one.

    A `private` artifact is unpacked for its owner alone.
    """
    paths = sorted(folder.rglob("*"), key=lambda each: (each != folder / DESCRIPTION_FILE, each.parts))
    # With worker threads, the bytes do not depend on their number.
    compressor = zstandard.ZstdCompressor(level=6, threads=-1, write_checksum=True)
    with (
        path.open("wb") as file,
        compressor.stream_writer(file) as stream,
        tarfile.open(fileobj=stream, mode="w|") as archive,
    ):
        for each in [folder, *paths]:
            member = tarfile.TarInfo(each.relative_to(folder.parent).as_posix())
            member.mtime = _TIME
            member.mode = 0o755 if each.is_dir() or each == folder / LAUNCHER_FILE else 0o644
            if private and each.is_relative_to(folder / ARTIFACT_FOLDER):
                member.mode &= 0o700
            if each.is_dir():
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
            else:
                member.size = each.stat().st_size
                with each.open("rb") as content:
                    archive.addfile(member, content)


def is_archive(path: Path) -> bool:
    try:
        with zstandard.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            top, first = archive.next(), archive.next()
    except (OSError, tarfile.TarError, zstandard.ZstdError):
        return False
    return bool(top and first and first.name == f"{top.name}/{DESCRIPTION_FILE}")
