"""Templates that follow records: each op's kernels are made from the schedule as its record changes it."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import tvm

from tvm_stack.errors import BuildError
from tvm_stack.kernels.cpu.templates import CpuTemplates
from tvm_stack.kernels.ops import Attention, GroupedLinear, Linear, Matrix
from tvm_stack.kernels.templates import Templates
from tvm_stack.profiles import Profile
from tvm_stack.tuning.records import Record, record_name, schedule_records
from tvm_stack.tuning.store import read_kernel, records_folder

# Kernels that were written elsewhere can take the place of these templates.
_TEMPLATES: dict[type, str] = {Linear: "linear", GroupedLinear: "grouped_linear", Attention: "attention"}
REPLACEABLE = tuple(_TEMPLATES.values())
_BY_RECORD = ("matrix_arrays", "pack", "embed", "write_pages", *REPLACEABLE)


def schedule_of(templates: Templates) -> Any:
    return getattr(templates, _device_field(templates)).schedule


def with_changes(templates: Templates, record: Record) -> Templates:
    field, changed = _device_field(templates), copy.copy(templates)
    device = getattr(templates, field)
    setattr(changed, field, dataclasses.replace(device, schedule=record.applied(device.schedule)))
    return changed


def template_of(op: object) -> str:
    return _TEMPLATES[type(op)]


def op_key(op: object) -> str:
    return msgspec.json.encode(op).decode()


def _device_field(templates: Templates) -> str:
    return "cpu" if isinstance(templates, CpuTemplates) else "gpu"


class TunedTemplates:
    """`records` take the place of those with the same names in the profile's schedule."""

    def __init__(self, profile: Profile, base: Templates, records: Mapping[str, Record]) -> None:
        self._profile, self._base, self._given = profile, base, records
        self._records = {**schedule_records(Path(profile.schedule), schedule_of(base)), **records}
        self._used: set[str] = set()

    @property
    def templates(self) -> Templates:
        return cast(Templates, self)

    @property
    def used(self) -> tuple[tuple[str, str], ...]:
        """The names and keys of the given records that have made a kernel."""
        return tuple((name, self._given[name].key) for name in sorted(self._used & self._given.keys()))

    def record(self, name: str) -> Record:
        """The one in force for a matrix or a shape of attention."""
        return self._records.get(name, Record())

    def __getattr__(self, name: str) -> Any:
        return partial(self._make, name) if name in _BY_RECORD else getattr(self._base, name)

    def _make(self, template: str, op: Any) -> Any:
        if (name := record_name(op)) not in self._records:
            return getattr(self._base, template)(op)
        self._used.add(name)
        record, root = self._records[name], records_folder()
        if record.kernel and root and template in REPLACEABLE:
            # The same matrix with another epilogue is another op, which the kernel was not checked for.
            if text := read_kernel(root / self._profile.name, record).get(op_key(op)):
                return tvm.ir.load_json(text)
        changed = with_changes(self._base, record)
        if isinstance(op, Matrix) and changed.input_dtype(op) != self._base.input_dtype(op):
            raise BuildError(
                f"The record {name} has no tile that fits the matrix unit of {self._profile.name}. "
                "Give it smaller tiles, or remove it."
            )
        return getattr(changed, template)(op)
