"""Where records are kept for later builds: PROFILE/DEVICE.FINGERPRINT.toml, with kernels' files beside it."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from tvm_stack.artifact.profiles import RECORDS_TABLE, CpuProfile, Profile, read_toml
from tvm_stack.autotune.schedule_records import Record, format_records, parse_records
from tvm_stack.errors import BuildError, DeviceError
from tvm_stack.runtime.drivers import driver
from tvm_stack.support.folders import cache_folder
from tvm_stack.support.host import processor_name
from tvm_stack.support.phrases import counted
from tvm_stack.support.staging import staged_file

VARIABLE = "TVMSTACK_RECORDS"  # a folder, or "off"
_IGNORE = f"{VARIABLE}=off ignores"
_COMMENTS = {".py": "#", ".cuh": "//", ".glsl": "//", ".ll": ";"}  # how a comment starts in each language
_STRING = r'''"""[\s\S]*?"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*\''''
_DOCSTRING = re.compile(r'(\A|: *\n)\s*"""[\s\S]*?"""')


def records_folder() -> Path | None:
    if setting := os.environ.get(VARIABLE):
        return None if setting == "off" else Path(setting).expanduser().absolute()
    return cache_folder() / "records"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def fingerprint(profile: Profile) -> str:
    """Hashes all that kernels are made from. What passed the gate under one hash says nothing of another."""
    fields = msgspec.structs.replace(profile, description="", schedule=""), read_toml(Path(profile.schedule))
    return digest(msgspec.json.encode([*fields, _code()], order="sorted"))


@functools.cache
def _code() -> str:
    package = Path(__file__).parents[2]
    folders = "formats", "ops", "kernels", "backends", "compiler/passes"
    files = (path for name in folders for path in (package / name).rglob("*"))
    return digest("".join(code_of(p) for p in sorted(files) if p.is_file() and p.suffix != ".pyc").encode())


def code_of(path: Path) -> str:
    """A source file without its comments, docstrings and empty lines, so that rewording keeps the records.

    Python's syntax trees differ between its versions, and take many times as long to make.
    """
    text = path.read_text("utf-8", "replace")
    if comment := _COMMENTS.get(path.suffix):
        text = re.sub(rf"({_STRING})|{comment}.*", r"\1", text)
    if path.suffix == ".py":
        text = _DOCSTRING.sub(r"\1", text)
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines() if line.strip())


def device_name(kind: str, index: int = 0) -> str:
    """The device's name, in a form that can be part of a file's name."""
    name = processor_name() if kind == "cpu" else driver(kind).card(index).name
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:100]


class Store:
    """The records of one profile on one kind of device."""

    def __init__(self, root: Path, profile: Profile, device: str) -> None:
        self.folder, self._profile, self._device = root / profile.name, profile, device
        self.path = self.folder / f"{device}.{fingerprint(profile)}.toml"

    def read(self, schedule: object) -> dict[str, Record]:
        if not self.path.exists():
            return {}
        try:
            tables = read_toml(self.path)
            if strays := sorted(tables.keys() - {RECORDS_TABLE}):
                raise BuildError(f"{self.path} has {strays[0]!r} outside any [{RECORDS_TABLE}.NAME] table.")
            records = parse_records(tables, schedule, self.path)
            for record in records.values():
                if record.kernel:
                    read_kernel(self.folder, record)
        except BuildError as error:
            raise BuildError(f"{error} `tvmstack tune` wrote {self.path.name}; {_IGNORE} it.") from error
        return records

    def add(self, records: Mapping[str, Record], schedule: object) -> None:
        """Stores these records beside those of other models."""
        title = f"# Measured by `tvmstack tune` for {self._profile.name} on {self._device}.\n"
        write_whole(self.path, (title + format_records({**self.read(schedule), **records})).encode())

    def outdated(self) -> list[Path]:
        return [path for path in sorted(self.folder.glob(f"{self._device}.*.toml")) if path != self.path]


def local_stores(profile: Profile) -> list[Store]:
    """Gives a store for each device here. No driver loads unless the profile has been tuned."""
    root, kind = records_folder(), str(profile.__struct_config__.tag)
    if not root or not (root / profile.name).is_dir():
        return []
    try:
        count = 1 if isinstance(profile, CpuProfile) else driver(kind).device_count()
        return [Store(root, profile, device_name(kind, index)) for index in range(count)]
    except DeviceError:
        return []


def stored_records(profile: Profile, schedule: object, note: Callable[[str], None]) -> dict[str, Record]:
    """Reads the records of the first device here that has any."""
    for store in local_stores(profile):
        if store.path.exists():
            return store.read(schedule)
        if outdated := store.outdated():
            note(
                f"The tuning records in {outdated[-1]} are for other kernels or another schedule, and are "
                "not used. Run `tvmstack tune` again, or remove them."
            )
    return {}


def announcement(profile: Profile, count: int) -> str:
    path = next(store.path for store in local_stores(profile) if store.path.exists())
    return f"{profile.name} uses {counted(count, 'tuning record')} from {path}. {_IGNORE} them."


class StoredKernel(msgspec.Struct, frozen=True):
    """The very TIR that passed the gate, so that builds run none of a candidate's Python."""

    changes: str  # the key of the record whose layouts it reads
    functions: dict[str, str]  # TVM's JSON, by the op's


def write_kernel(folder: Path, stem: str, record: Record, functions: dict[str, str]) -> Record:
    data = msgspec.json.encode(StoredKernel(Record(record.changes).key, functions))
    name = f"{re.sub(r'[^A-Za-z0-9_-]+', '_', stem)[:100]}.{digest(data)}.json"
    write_whole(folder / name, data)
    return Record(record.changes, name)


def read_kernel(folder: Path, record: Record) -> dict[str, str]:
    path, remedy = folder / record.kernel, "Remove its record, and tune again with --candidates."
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise BuildError(f"The tuned kernel {path} cannot be read. {remedy}") from error
    if not path.name.endswith(f".{digest(data)}.json"):
        raise BuildError(f"The tuned kernel {path} is damaged: its hash is not that in its name. {remedy}")
    kernel = msgspec.json.decode(data, type=StoredKernel)
    if kernel.changes != Record(record.changes).key:
        raise BuildError(f"The tuned kernel {path} was checked with other values than its record's. {remedy}")
    return kernel.functions


def write_whole(path: Path, data: bytes) -> None:
    with staged_file(path) as partial:
        partial.write_bytes(data)
