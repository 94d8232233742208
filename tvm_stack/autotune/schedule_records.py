"""A record changes the schedule for one matrix or one shape of attention. In TOML, it is `[tuned.NAME]`."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tvm_stack.artifact.profiles import RECORDS_TABLE, VARIANTS_TABLE, migrated, read_toml
from tvm_stack.errors import BuildError
from tvm_stack.measure.catalog import CONSERVATIVE, TUNED
from tvm_stack.ops import Attention, Matrix, Recurrent, Stack

VERSION = 1
_NAME = re.compile(
    r"(causal_conv|delta_rule|selective_scan)_(\d+x){1,2}\d+|"
    r"matrix_[a-z0-9]+_(\d+x){1,2}\d+(_gated)?|attention_(float32|float16|int8|e4m3)_(\d+x){2,3}\d+"
)

Schedule = TypeVar("Schedule")


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    changes: dict[str, Any] = {}  # nested as the schedule is; a list replaces a whole list
    kernel: str = ""  # the file of a kernel that was written elsewhere
    fast: dict[str, Any] = {}  # changes for a second variant, which may reorder a deterministic sum

    @classmethod
    def of(cls, key: str) -> "Record":
        return msgspec.json.decode(key, type=cls)

    @property
    def key(self) -> str:
        return msgspec.json.encode(self, order="sorted").decode()

    @property
    def lines(self) -> list[str]:
        return list(
            _assignments(
                {**self.changes, "fast": self.fast, **({"kernel": self.kernel} if self.kernel else {})}
            )
        )

    def __str__(self) -> str:
        return ", ".join(self.lines) or "the schedule's own values"

    def applied(self, schedule: Schedule) -> Schedule:
        """Raises msgspec.ValidationError."""
        return msgspec.convert(_merged(as_tables(schedule), migrated(self.changes)), type(schedule))


def record_name(subject: object) -> str | None:
    """Names a matrix's or an op's record. All kernels that share a layout in memory share the name."""
    if isinstance(subject, Attention):
        sizes = subject.q.count, subject.k.count, subject.head_dim, subject.latent_dim
        return f"attention_{subject.kv_dtype}_{'x'.join(str(size) for size in sizes if size)}"
    if isinstance(subject, Recurrent):
        return f"{subject.name}_{'x'.join(map(str, subject.state_shape))}"
    if not isinstance(matrix := getattr(subject, "matrix", subject), Matrix):
        return None
    rows = f"{matrix.count}x{matrix.one.rows}" if isinstance(matrix, Stack) else matrix.rows
    return f"matrix_{matrix.format.name}_{rows}x{matrix.columns}{'_gated' if matrix.paired else ''}"


def as_tables(schedule: object) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(schedule))


def differences(tables: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """The fewest changes that make `tables` of `base`."""
    return {
        key: differences(value, base[key]) if isinstance(base.get(key), dict) else value
        for key, value in tables.items()
        if value != base.get(key)
    }


def parse_records(tables: Mapping[str, Any], schedule: object, path: Path) -> dict[str, Record]:
    """The records of a TOML file, each checked against the schedule that it changes."""

    def damaged(problem: str) -> BuildError:
        return BuildError(f"The tuning records in {path} are not valid: {problem}. Mend or remove them.")

    if RECORDS_TABLE not in tables:
        return {}
    found = tables[RECORDS_TABLE]
    if (version := found.get("version") if isinstance(found, dict) else None) != VERSION:
        stated = "no version" if version is None else f"version {version!r}"
        raise damaged(f"[{RECORDS_TABLE}] gives {stated}, and this release reads `version = {VERSION}`")
    records = {}
    for name, fields in found.items():
        if name == "version":
            continue
        if not _NAME.fullmatch(name) or not isinstance(fields, dict):
            raise damaged(
                f"{name!r} is not a table named as matrix_q4_960x2560 or attention_float16_9x3x64 is"
            )
        changes = {key: value for key, value in fields.items() if key not in ("kernel", "fast")}
        try:
            kernel, fast = fields.get("kernel", ""), fields.get("fast", {})
            records[name] = msgspec.convert({"changes": changes, "kernel": kernel, "fast": fast}, Record)
            records[name].applied(schedule)
            Record(fast).applied(schedule)
        except msgspec.ValidationError as error:
            raise damaged(f"in {name}, {error}") from error
    return records


def schedule_records(path: Path, schedule: object) -> dict[str, Record]:
    """The records in a file of `schedules/`, or in a user's own."""
    records = parse_records(read_toml(path), schedule, path)
    if names := [name for name, record in records.items() if record.kernel]:
        raise BuildError(
            f"The record {names[0]} in {path} names a `kernel`, which counts only where it has passed the "
            "gate. Remove that line, and give the kernel's source to `tvmstack tune --candidates`."
        )
    return records


def schedule_variants(path: Path, schedule: object) -> dict[str, Record]:
    """The `[variants.NAME]` tables of a schedule's file, each checked against the schedule."""
    tables = read_toml(path).get(VARIANTS_TABLE, {})
    try:
        variants = {name: Record(x) for name, x in msgspec.convert(tables, dict[str, dict[str, Any]]).items()}
        for name, record in variants.items():
            if name in (CONSERVATIVE, TUNED) or not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
                raise msgspec.ValidationError(f"a variant cannot be named {name!r:.60}")
            record.applied(schedule)
    except msgspec.ValidationError as error:
        raise BuildError(f"The variants in {path} are not valid: {error}. Mend or remove them.") from error
    return variants


def format_records(records: Mapping[str, Record]) -> str:
    tables = [[f"[{RECORDS_TABLE}]", f"version = {VERSION}"]]
    tables += [[f"[{RECORDS_TABLE}.{name}]", *records[name].lines] for name in sorted(records)]
    return "\n\n".join(map("\n".join, tables)) + "\n"


def _merged(base: Any, changes: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(changes, dict):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _assignments(tables: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in tables.items():
        if isinstance(value, dict):
            yield from _assignments(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} = {_literal(value)}"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_assignments(value))} }}"
    return f"[{', '.join(map(_literal, value))}]" if isinstance(value, list) else json.dumps(value)
