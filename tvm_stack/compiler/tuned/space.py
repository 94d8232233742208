"""The variants that the search generates: a schedule with one or two of its fields set otherwise."""

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from tvm_stack.autotune.schedule_records import Record, as_tables, differences
from tvm_stack.kernels.cpu import schedule as cpu
from tvm_stack.kernels.gpu import schedule as gpu
from tvm_stack.measure.subjects import TunedOp
from tvm_stack.ops import Attention, Recurrent

Place = tuple[str | int, ...]  # the path to a field in a schedule

_GPU_MATMUL = (
    "gemv gemm tensor.gemv_tokens tensor.integer_gemv_tokens tensor.busy_blocks tensor.gemm "
    "warpgroup.busy_blocks warpgroup.gemm warpgroup.fp8_tokens fold.norm_tokens"
)
_GPU_ATTENTION = (
    "prefill decode split tensor.prefill tensor.decode warpgroup.prefill cooperative fold.attention_tokens"
)


class Move(NamedTuple):
    place: Place
    value: Any
    distance: int  # from the present value, in the field's list of choices

    @property
    def field(self) -> str:
        return ".".join(map(str, self.place))

    def __str__(self) -> str:
        return f"{self.field}={self.value}"


def tables_of(op: TunedOp, schedule: object) -> list[Place]:
    """The parts of a schedule that the op's kernels are made from."""
    if isinstance(op, Recurrent):
        return [("scan",)]
    if isinstance(schedule, gpu.GpuSchedule):
        names = _GPU_ATTENTION if isinstance(op, Attention) else _GPU_MATMUL
        return [tuple(name.split(".")) for name in names.split()]
    if isinstance(op, Attention):
        return [("attention",)]
    return [(cpu.table_of(op.matrix.format),)]


def within_tables(changes: Mapping[str, Any], op: TunedOp, schedule: object) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for first, *rest in (tuple(map(str, place)) for place in tables_of(op, schedule)):
        if first in changes and not rest:
            kept[first] = changes[first]
        elif first in changes and rest[0] in changes[first]:
            kept.setdefault(first, {})[rest[0]] = changes[first][rest[0]]
    return kept


def moves(op: TunedOp, record: Record, schedule: object) -> list[Move]:
    tables = tables_of(op, schedule)
    found = _moves(record.applied(schedule), ())
    return [move for move in found if any(move.place[: len(table)] == table for table in tables)]


def pairs(singles: list[Move]) -> list[tuple[Move, ...]]:
    """Two fields of one table, since a wider tile may pay only if it is also lower. Nearest first."""
    found: list[tuple[Move, ...]] = [
        (first, second)
        for first, second in itertools.combinations(singles, 2)
        if first.place != second.place and first.place[:-1] == second.place[:-1]
    ]
    random.Random(0).shuffle(found)
    return sorted(found, key=lambda pair: sum(move.distance for move in pair))


def moved(record: Record, schedule: object, *steps: Move) -> Record:
    tables = as_tables(record.applied(schedule))
    for (*path, field), value, _ in steps:
        table: Any = tables
        for key in path:
            table = table[key]
        table[field] = list(value) if isinstance(value, tuple) else value
    return Record(differences(tables, as_tables(schedule)))


def _moves(part: object, place: Place) -> Iterator[Move]:
    if isinstance(part, tuple):
        for index, item in enumerate(part):
            yield from _moves(item, (*place, index))
    elif isinstance(part, msgspec.Struct):
        choices = (cpu.CHOICES | gpu.CHOICES).get(type(part), {})
        for field, present in msgspec.structs.asdict(part).items():
            yield from _moves(present, (*place, field))
            values = choices.get(field, ())
            ranked = sorted({*values, present}) if values and present is not None else [present, *values]
            for value in values:
                if value != present:
                    yield Move((*place, field), value, abs(ranked.index(value) - ranked.index(present)))
