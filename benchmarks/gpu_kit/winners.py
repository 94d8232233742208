"""From a sweep's races to records for a schedule."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tvm_stack.autotune.schedule_records import Record, as_tables, differences

Place = tuple[str | int, ...]  # of a field in a schedule


def merge(schedule: dict[str, Any], own: Record, winners: Sequence[Record]) -> Record:
    """The library's `own` record with each winner's moves, unless an earlier one has moved in those tables.

    The fields of one table shape one kernel, so two moves there may undo each other. Each tile is a table.
    """
    merged, taken = as_tables(own.applied(schedule)), set[Place]()
    before = dict(_fields(merged))
    for winner in winners:
        after = dict(_fields(winner.applied(schedule)))
        if after.keys() != before.keys():  # it has another count of tiles, so it stands alone
            if not taken:
                return winner
            continue
        moves = {place: value for place, value in after.items() if before[place] != value}
        if taken & (tables := {place[:-1] for place in moves}):
            continue
        taken |= tables
        for (*path, field), value in moves.items():
            table: Any = merged
            for key in path:
                table = table[key]
            table[field] = value
    return Record(differences(merged, schedule))


def _fields(part: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(part, Mapping | list):
        for key, value in part.items() if isinstance(part, Mapping) else enumerate(part):
            yield from _fields(value, (*place, key))
    else:
        yield place, part
