"""Compiled device code, kept between builds. Trouble with the cache costs time, and never a build."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from tvm_stack.support.folders import cache_folder
from tvm_stack.support.scratch import clear_debris, working_folder

_PARTIAL = ".partial-"
_MOST_BYTES = 1_000_000_000
_DIGEST_BYTES = hashlib.sha256().digest_size
_untrimmed: dict[Path, int] = {}  # for each folder, the bytes that this process has written since it trimmed


def cached(inputs: Sequence[str], make: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    """What `make` returns, which must depend on `inputs` alone."""
    key = hashlib.sha256(msgspec.msgpack.encode([os.fsencode(text) for text in inputs])).hexdigest()
    try:
        path = cache_folder() / "kernels" / key
    except RuntimeError:  # a user with no home folder
        _warn_unwritable("~/.cache", "there is no home folder")
        return make()
    if (parts := _read(path)) is not None:
        return parts
    parts = make()
    try:
        _write(path, parts)
    except OSError as error:
        _warn_unwritable(str(path.parent), error.strerror)
    else:
        _untrimmed[path.parent] = _untrimmed.get(path.parent, _MOST_BYTES) + sum(map(len, parts.values()))
        if _untrimmed[path.parent] > _MOST_BYTES // 100:  # listing the folder is too slow for every entry
            _untrimmed[path.parent] = 0
            _trim(path.parent)
    return parts


def _digest(path: Path, body: bytes) -> bytes:
    """The digest covers the name too, so that one entry cannot pass for another."""
    return hashlib.sha256(path.name.encode() + body).digest()


def _read(path: Path) -> dict[str, bytes] | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if digest != _digest(path, body):
        warnings.warn(f"The cached kernels in {path} are damaged; compiling them again.", stacklevel=1)
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as used, for `_trim`
    return msgspec.msgpack.decode(body, type=dict[str, bytes])


def _write(path: Path, parts: dict[str, bytes]) -> None:
    body = msgspec.msgpack.encode(parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_debris(path.parent, _PARTIAL)
    with working_folder(path.parent, _PARTIAL) as folder:
        (folder / path.name).write_bytes(_digest(path, body) + body)
        (folder / path.name).replace(path)


def _trim(folder: Path) -> None:
    """Drops what was used longest ago. Other builds may be doing the same."""
    stats = {}
    with suppress(OSError), os.scandir(folder) as entries:  # Paths are too slow for thousands of files
        for entry in entries:
            with suppress(OSError):
                stats[entry.path] = entry.stat()
    total = 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime_ns):
        total += stats[path].st_size
        if total > _MOST_BYTES:
            with suppress(OSError):
                Path(path).unlink()


def _warn_unwritable(folder: str, reason: str | None) -> None:
    warnings.warn(
        f"Compiled kernels cannot be kept in {folder} ({reason}), so each build compiles them again. "
        "Set XDG_CACHE_HOME to a writable folder.",
        stacklevel=1,
    )
