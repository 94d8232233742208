"""Every candidate's outcome, appended as it comes, so that a search goes on where the last one stopped."""

import contextlib
from pathlib import Path

import msgspec

from tvm_stack.autotune.schedule_records import Record
from tvm_stack.measure.verdict import Status


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    subject: str  # a hash of its ops and buckets, and of the thread count
    record: Record | None  # None for a file that made no candidate
    status: Status
    seconds: float = 0
    detail: str = ""
    moves: tuple[str, ...] = ()  # the moves that generated it
    source: str = ""  # the name and hash of the file that it came from, if any
    final: bool = False  # this was its last trial, against the incumbent


class Journal:
    """The file's name holds the device and the fingerprint."""

    def __init__(self, path: Path, restart: bool) -> None:
        self._path, self.folder, self.entries = path, path.parent, list[Entry]()
        if restart:
            path.unlink(missing_ok=True)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # a kill tore it; do it again
                self.entries.append(msgspec.json.decode(line, type=Entry))

    def add(self, entry: Entry) -> None:
        with self._path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(entry))
        self.entries.append(entry)
