"""Merging a sweep's winning moves into one record."""

import tomllib
from types import SimpleNamespace

from benchmarks.gpu_kit.commands import Commands
from benchmarks.gpu_kit.winners import merge
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.autotune.schedule_records import Record, as_tables, format_records, parse_records
from tvm_stack.compiler.library import make_backend
from tvm_stack.compiler.tuned import space
from tvm_stack.measure.catalog import Entry, Variant

SCHEDULE = make_backend(*resolve_target("cuda-sm90")).templates.schedule
TILES = "tensor", "gemm"


def moved(record, *moves):
    return space.moved(record, SCHEDULE, *(space.Move(tuple(place), value, 1) for *place, value in moves))


def test_the_best_move_of_each_table_is_kept():
    own = moved(Record(), ("gemv", "loads", 2))
    kept = [(*TILES, 2, "tokens", 256), ("gemv", "rows", 8), (*TILES, 0, "depth", 256)]
    later = [(*TILES, 2, "rows", 64), ("gemv", "lanes", 64)]
    winners = [moved(own, move) for move in kept + later]
    assert merge(as_tables(SCHEDULE), own, winners) == moved(own, *kept)
    assert merge(as_tables(SCHEDULE), own, []) == own


def test_a_winner_is_taken_whole_or_not_at_all():
    first, both = ("gemv", "rows", 8), [("gemv", "lanes", 64), (*TILES, 1, "rows", 128)]
    winners = [moved(Record(), first), moved(Record(), *both)]
    assert merge(as_tables(SCHEDULE), Record(), winners) == winners[0]
    assert merge(as_tables(SCHEDULE), Record(), winners[::-1]) == winners[1]


def test_a_winner_that_reorders_a_sum_is_recorded_apart_from_those_that_keep_its_bits():
    moves = {
        "wrong": ("gemv", "rows", 2),
        "reordered": (*TILES, 2, "slices", 1),
        "passed": ("gemv", "rows", 8),
    }
    name, results = "matrix_q8_64x64", {}
    for place, status in enumerate(moves):
        results[f"race/q8/{name}/{status}"] = SimpleNamespace(
            figures={"verdict": "faster", "gain": 9 - place}
        )
        results[f"gate/q8/{name}/{status}"] = SimpleNamespace(status=status)
    variants = [Variant(status, moved(Record(), move).key, {}) for status, move in moves.items()]
    entry = Entry(name, (), (), 1, 0, (Variant("conservative", Record().key, {}), *variants))
    suites = {"card": SimpleNamespace(schedule=as_tables(SCHEDULE))}
    contents = SimpleNamespace(sizes=None, formats=["q8"], suites=suites)
    commands = Commands(None, contents, {"library": "card", "device": "cuda:0"}, "", results)
    commands._catalog = lambda _: {name: entry}
    (record,) = parse_records(tomllib.loads(format_records(commands.records())), SCHEDULE, None).values()
    assert record.changes == moved(Record(), moves["passed"]).changes
    assert record.fast == moved(Record(), moves["reordered"], moves["passed"]).changes


def test_a_winner_with_fewer_tiles_stands_alone():
    fewer = Record({"tensor": {"gemm": as_tables(SCHEDULE)["tensor"]["gemm"][:2]}})
    other = moved(Record(), (*TILES, 2, "rows", 64))
    assert merge(as_tables(SCHEDULE), Record(), [fewer, other]) == fewer
    assert merge(as_tables(SCHEDULE), Record(), [other, fewer]) == other
