"""What a device found out about a library, kept for later starts."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from tvm_stack.artifact.files import read_small
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import BuildError
from tvm_stack.measure.catalog import SHORT_STEPS, sized
from tvm_stack.measure.verdict import Failure
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.drivers import driver
from tvm_stack.support import host
from tvm_stack.support.folders import cache_folder
from tvm_stack.support.scratch import lock_file
from tvm_stack.support.staging import staged_file
from tvm_stack.version import __version__

_MOST_BYTES = 2**24
_MOST_RECORDS = 2000  # the oldest beyond this many are removed
_FIRST_PAUSE, _LONGEST_PAUSE = 600, 86400  # seconds

State = Literal["failed", "checked", "provisional", "timed", "tuned"]


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """The result of checking and timing one variant."""

    status: Literal["passed", Failure]
    detail: str = ""
    gain: float | None = None  # the logarithm of its speed over the first that passed; None if not timed
    seconds: dict[str, float] = {}  # one call's, at each size
    short_gains: dict[int, float] = {}  # in short steps that were timed apart, and that `gain` leaves out

    def gain_at(self, tokens: int | None) -> float:
        return self.short_gains.get(tokens or 0, self.gain or 0)


class DeviceRecord(msgspec.Struct, omit_defaults=True):
    device: str
    state: State = "checked"
    failure: str = ""  # why the library is not used
    doubt: str = ""  # a problem of the self-test that is small enough to come from rounded weights
    outcomes: dict[str, dict[str, Outcome]] = {}  # keyed by catalog entry, and then by variant
    chosen: dict[str, str] = {}  # the variants with which the self-test passed
    short: dict[str, str] = {}  # and those of short steps where they differ, by their `sized` keys
    answers: bool = False  # the whole model has been compared with its stored answers, or has none
    seconds: float | None = None  # the time of the work by which devices are ranked
    retry_at: float | None = None  # when to try again, by time.time, as something else got in the way
    tries: int = 0  # how many tries in a row were disturbed

    @property
    def due(self) -> bool:
        """A time too far ahead is from a clock that has since been set back."""
        return self.retry_at is not None and not 0 < self.retry_at - time.time() <= _LONGEST_PAUSE

    def settle(self, settled: bool) -> None:
        """The next start tries again. On a machine that stays busy, later ones wait ever longer."""
        pause = min(_FIRST_PAUSE * 4 ** min(self.tries - 1, 10), _LONGEST_PAUSE) if self.tries else 0
        self.retry_at, self.tries = (None, 0) if settled else (time.time() + pause, self.tries + 1)

    def usable(self, name: str, tokens: int | None = None) -> list[str]:
        """The entry's variants that passed: the fastest first, and otherwise in the order they were tried."""
        passed = {key: each for key, each in self.outcomes.get(name, {}).items() if each.status == "passed"}
        return sorted(passed, key=lambda key: -passed[key].gain_at(tokens))

    def fastest(self, name: str) -> dict[str, str]:
        """The entry's picks: its variant for long steps, and any other for short ones."""
        usual, short = self.usable(name)[0], {sized(name, n): self.usable(name, n)[0] for n in SHORT_STEPS}
        return {name: usual} | {key: pick for key, pick in short.items() if pick != usual}

    @property
    def rejected(self) -> tuple[str, ...]:
        return tuple(
            f"{variant} of {name}: {each.detail}"
            for name, outcomes in self.outcomes.items()
            for variant, each in outcomes.items()
            if each.status != "passed"
        )


def identity(choice: Choice) -> str:
    """The device, with its driver."""
    if choice.kind == "cpu":
        return host.processor_name()
    return f"{choice.kind}:{choice.index} {driver(choice.kind).identity(choice.index)}"


class RecordStore:
    """The records of one library and its weights on one device. A mode is such as "4-threads"."""

    def __init__(self, manifest: Manifest, choice: Choice, warn: Callable[[str], None]) -> None:
        self.device, self._warn = identity(choice), warn
        others = {name for each in manifest.libraries for name in each.files} - set(choice.library.files)
        files = {name: record for name, record in manifest.own_files.items() if name not in others}
        flags = sorted(host.cpu_flags()) if choice.kind == "cpu" else []  # a virtual machine may hide some
        key = _digest(msgspec.json.encode([__version__, self.device, flags, files], order="sorted"))
        self._stem = f"{choice.library.target}.{key[:20]}"

    def modes(self) -> list[str]:
        found = (path.suffixes[-2][1:] for each in _folders() for path in each.glob(f"{self._stem}.*.json"))
        return sorted(set(found))

    def read(self, mode: str, quiet: bool = False) -> DeviceRecord | None:
        """Reads the newest whole record. A folder that cannot be written may hold an older one."""
        found, damaged = [], []
        for path in (folder / self._name(mode) for folder in _folders()):
            try:
                digest, _, body = read_small(path, _MOST_BYTES).partition(b"\n")
                if digest != self._seal(mode, body):
                    raise ValueError
                found.append((path.stat().st_mtime_ns, msgspec.json.decode(body, type=DeviceRecord)))
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            except (OSError, ValueError, msgspec.DecodeError):
                damaged.append(path)
        if damaged and not found and not quiet:
            self._warn(f"The record {damaged[0]} is damaged, so this device is checked again.")
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def write(self, mode: str, record: DeviceRecord) -> Path | None:
        body, failures = msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n", []
        for folder in _folders(create=True):
            try:
                with staged_file(folder / self._name(mode)) as partial:
                    partial.write_bytes(self._seal(mode, body) + b"\n" + body)
            except (OSError, BuildError):
                failures.append(folder)
                continue
            if failures or folder == _temporary_folder():
                self._warn(
                    f"The cache folder cannot be written, so the outcome is kept in {folder}. {_REMEDY}"
                )
            _trim(folder)
            return folder / self._name(mode)
        self._warn(f"There is nowhere to keep the outcome, so each start checks this device again. {_REMEDY}")
        return None

    @contextlib.contextmanager
    def turn(self, whole_device: bool, waiting: Callable[[], None]) -> Iterator[None]:
        """Processes that start together take turns, so that one does the work and none spoils its timings."""
        names = [self._stem, _digest(self.device.encode())[:20]] if whole_device else [self._stem]
        with contextlib.ExitStack() as locks:
            for name in names:
                for folder in _folders(create=True):
                    with contextlib.suppress(OSError):
                        locks.enter_context(lock_file(folder / f"{name}.lock", waiting))
                        break
            yield

    def _name(self, mode: str) -> str:
        return f"{self._stem}.{mode}.json"

    def _seal(self, mode: str, body: bytes) -> bytes:
        """A record's first line. It covers the name too, so that one record cannot pass for another."""
        return b'"%s"' % _digest(self._name(mode).encode() + body).encode()


_REMEDY = "Set XDG_CACHE_HOME to a folder that lasts and can be written."


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _temporary_folder() -> Path:
    return Path(os.environ.get("TMPDIR") or "/tmp", f"tvmstack-devices-{os.geteuid()}")


def _folders(create: bool = False) -> Iterator[Path]:
    """The cache folder, then a spare for when that is read-only, if nobody else can have written to it."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder() / "devices"
        if create:
            folder.mkdir(parents=True, exist_ok=True)
        yield folder
    folder = _temporary_folder()
    try:
        if create:
            folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022:
        yield folder


def _trim(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob("*.json"), key=os.path.getmtime)[:-_MOST_RECORDS]:
            path.unlink()
