"""Filling tiles in shared memory with values that are converted on their way, as weights are unpacked."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.block import GpuBuilder

Put = Callable[[Expr], None]  # converts what was loaded, and stores it in that stage


class Feed(NamedTuple):
    """Fills a tile of [rows, columns] cells, which are dealt out to the block."""

    rows: int
    columns: int
    fetch: Callable[[Expr, Expr, Expr], Put]  # given a turn, a row and a column, loads a cell into registers


def _fill(b: GpuBuilder, feeds: Sequence[Feed], turn: Expr) -> None:
    for feed in feeds:
        for row, column in b.spread(feed.rows, feed.columns):
            feed.fetch(turn, row, column)(0)


def alternating(b: GpuBuilder, feeds: Sequence[Feed], turns: Expr) -> Iterator[Expr]:
    """Yields the only stage, once for each turn. Loading and arithmetic take turns."""
    for turn in b.loop(turns, "turn"):
        _fill(b, feeds, turn)
        b.barrier()
        yield 0
        b.barrier()


def overlapping(
    b: GpuBuilder, feeds: Sequence[Feed], turns: Expr, stages: int, first_turn: Expr = 0
) -> Iterator[tuple[Expr, Expr]]:
    """Yields (turn, stage) while the next turn's loads are under way. There must be at least one turn.

    A second stage saves a barrier in each turn. The stages may still be written after the last one.
    """

    def fetch(turn: Expr) -> Put:
        cells, taken = [], 0
        for feed in feeds:
            count = feed.rows * feed.columns
            # The cells of small feeds go to different threads.
            thread = (b.thread + (b.threads - taken)) % b.threads if taken else b.thread
            for first in range(0, count, b.threads):
                partly = first + b.threads > count
                item = b.clamped(thread + first, count, partly)
                put = feed.fetch(turn, item // feed.columns, item % feed.columns)
                cells.append((partly, thread < count - first, put))
            taken = (taken + count) % b.threads

        def put_all(stage: Expr) -> None:
            for partly, inside, put in cells:
                with b.guard(partly, inside):
                    put(stage)

        return put_all

    _fill(b, feeds, b.index(first_turn))
    for turn in b.loop(turns, "turn"):
        b.barrier()  # this turn's stage is full, and all have left the other
        # The last turn is fetched twice. Behind a branch, the loads would be moved down to their use.
        put_next = fetch(b.let(first_turn + tirx.min(turn + 1, turns - 1), "ahead"))
        yield first_turn + turn, b.let(turn % stages, "stage")
        if stages == 1:
            b.barrier()
        put_next(b.let((turn + 1) % stages, "stage"))
