"""Merging a sweep's winning moves into one record."""

from benchmarks.gpu_kit.winners import merge
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.autotune.schedule_records import Record, as_tables
from tvm_stack.compiler.library import make_backend
from tvm_stack.compiler.tuned import space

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


def test_a_winner_with_fewer_tiles_stands_alone():
    fewer = Record({"tensor": {"gemm": as_tables(SCHEDULE)["tensor"]["gemm"][:2]}})
    other = moved(Record(), (*TILES, 2, "rows", 64))
    assert merge(as_tables(SCHEDULE), Record(), [fewer, other]) == fewer
    assert merge(as_tables(SCHEDULE), Record(), [other, fewer]) == other
