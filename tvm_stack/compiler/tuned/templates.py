"""Templates that follow records: each op's kernels are made from the schedule as its record changes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import get_args

import msgspec
import tvm
from tvm import tirx

from tvm_stack.artifact.profiles import Profile
from tvm_stack.autotune.schedule_records import Record, record_name, schedule_records
from tvm_stack.compiler.tuned.store import read_kernel, records_folder
from tvm_stack.errors import BuildError
from tvm_stack.formats import ArrayType
from tvm_stack.kernels.templates import Templates
from tvm_stack.measure.subjects import TunedOp
from tvm_stack.ops import Matrix, Op

# Kernels that were written elsewhere can take the place of those with these names.
REPLACEABLE = tuple(op.name for op in get_args(TunedOp))


def with_changes(templates: Templates, record: Record) -> Templates:
    return templates.with_schedule(record.applied(templates.schedule))


def op_key(op: Op) -> str:
    return msgspec.json.encode(op).decode()


class TunedTemplates:
    """`records` take the place of those with the same names in the profile's schedule."""

    def __init__(self, profile: Profile, base: Templates, records: Mapping[str, Record]) -> None:
        self._profile, self._base, self._given = profile, base, records
        self._records = {**schedule_records(Path(profile.schedule), base.schedule), **records}
        self._used: set[str] = set()

    @property
    def used(self) -> tuple[tuple[str, str], ...]:
        """The names and keys of the given records that have made a kernel."""
        return tuple((name, self._given[name].key) for name in sorted(self._used & self._given.keys()))

    def record(self, name: str | None) -> Record:
        """The record in force for a matrix or a shape of attention."""
        return self._records.get(name or "", Record())

    def kernel(self, op: Op) -> tirx.PrimFunc:
        templates, record = self._following(op), self.record(record_name(op))
        if record.kernel and op.name in REPLACEABLE and (root := records_folder()):
            # The same matrix with another epilogue is another op, which the kernel was not checked for.
            if text := read_kernel(root / self._profile.name, record).get(op_key(op)):
                return tvm.ir.load_json(text)
        return templates.kernel(op)

    def matrix_arrays(self, matrix: Matrix) -> list[ArrayType]:
        return self._following(matrix).matrix_arrays(matrix)

    def pack(self, matrix: Matrix) -> tirx.PrimFunc | None:
        return self._following(matrix).pack(matrix)

    def _following(self, subject: Op | Matrix) -> Templates:
        if (name := record_name(subject)) not in self._records:
            return self._base
        self._used.add(name)
        changed = with_changes(self._base, self._records[name])
        if isinstance(subject, Matrix) and changed.input_dtype(subject) != self._base.input_dtype(subject):
            raise BuildError(
                f"The record {name} has no tile that fits the matrix unit of {self._profile.name}. "
                "Give it smaller tiles, or remove it."
            )
        return changed
