"""Candidates written elsewhere: TOML files that change the schedule, and Python files that make kernels."""

import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tvm
from tvm import tirx

from tvm_stack.artifact.profiles import RECORDS_TABLE, VARIANTS_TABLE, read_toml
from tvm_stack.autotune.schedule_records import Record, as_tables, differences, parse_records
from tvm_stack.compiler.tuned.space import within_tables
from tvm_stack.compiler.tuned.store import digest
from tvm_stack.compiler.tuned.templates import REPLACEABLE, op_key
from tvm_stack.errors import BuildError
from tvm_stack.kernels.templates import Templates
from tvm_stack.measure.subjects import Subject
from tvm_stack.ops import COUNTERS, DETERMINISTIC, SCRATCH, Op

_SUFFIXES = ".py", ".toml"
_OPAQUE = 8  # the op pattern that Relax never fuses


@dataclass(frozen=True)
class CandidateFile:
    path: Path
    identity: str  # its name and hash

    @classmethod
    def of(cls, path: Path) -> "CandidateFile":
        return cls(path, f"{path.name}@{digest(path.read_bytes())}")


def candidate_files(folder: Path) -> list[CandidateFile]:
    """`folder` may also be a single file."""
    if folder.is_file() and folder.suffix in _SUFFIXES:
        return [CandidateFile.of(folder.absolute())]
    if not folder.is_dir():
        raise BuildError(f"There is no folder {folder}. Give --candidates a folder of .py and .toml files.")
    paths = [
        path
        for path in sorted(folder.absolute().iterdir())
        if path.suffix in _SUFFIXES and path.is_file() and not path.name.startswith((".", "_"))
    ]
    if not paths:
        raise BuildError(f"{folder} has no .py or .toml file, so there are no candidates in it.")
    return list(map(CandidateFile.of, paths))


def written_record(path: Path, subject: Subject, incumbent: Record, schedule: object) -> Record | None:
    """A record for the subject, or else the file's changes to the tables that the subject reads."""
    tables = read_toml(path)
    if record := parse_records(tables, schedule, path).get(subject.name):
        if record.kernel:
            raise BuildError(f"{path} names a `kernel`. Put that kernel's Python file in the folder instead.")
        return record
    fragment = {key: value for key, value in tables.items() if key not in (RECORDS_TABLE, VARIANTS_TABLE)}
    try:
        Record(fragment).applied(schedule)
    except msgspec.ValidationError as error:
        raise BuildError(f"{path} is not part of a schedule: {error}.") from error
    if not (changes := within_tables(fragment, subject.ops[0], schedule)):
        return None
    changed = Record(changes).applied(incumbent.applied(schedule))
    return Record(differences(as_tables(changed), as_tables(schedule)))


def written_functions(path: Path, ops: Sequence[Op], templates: Templates) -> dict[str, str]:
    """Runs the file. Returns TIR as JSON, by the key of each op that it has a kernel for."""
    names, functions = runpy.run_path(str(path)), {}
    if not names.keys() & set(REPLACEABLE):
        raise BuildError(f"it defines none of the functions {', '.join(REPLACEABLE)}")
    for op in ops:
        if op.name not in names or (function := names[op.name](op, templates)) is None:
            continue
        if not isinstance(function, tirx.PrimFunc):
            raise BuildError(f"{op.name} returns a {type(function).__name__}, not a PrimFunc or None")
        if (found := _signature(function)) != (wanted := _signature(templates.kernel(op))):
            raise BuildError(f"its kernel takes ({', '.join(found)}), and must take ({', '.join(wanted)})")
        final = function.without_attr("global_symbol").with_attr(
            {"tirx.is_scheduled": True, "op_pattern": _OPAQUE}
        )
        functions[op_key(op)] = str(tvm.ir.save_json(final))
    return functions


def _signature(function: tirx.PrimFunc) -> list[str]:
    """Each kernel chooses for itself whether to take those parameters that its caller supplies."""

    def describe(param: Any) -> str:
        if (shape := getattr(param.ty, "shape", None)) is None:
            return str(param.ty.dtype)
        sizes = (str(int(size)) if isinstance(size, tirx.IntImm) else "?" for size in shape)
        return f"{param.ty.dtype.dtype}[{', '.join(sizes)}]"

    return [describe(each) for each in function.params if each.name not in (DETERMINISTIC, COUNTERS, SCRATCH)]
