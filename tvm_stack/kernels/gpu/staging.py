"""What feeds a matrix unit: swizzled tiles in shared memory, and a pipeline that fills them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.intrinsics import address, call
from tvm_stack.kernels.gpu.schedule import power_above

_BANK_CHUNKS = 8  # shared memory serves this many chunks at once, if they lie in different banks
MOST_STAGES = 8


def row_chunks(chunks: int) -> int:
    """What a row takes: the swizzle needs a power of two, or whole runs of banks."""
    return int(min(power_above(chunks), ceil_div(chunks, _BANK_CHUNKS) * _BANK_CHUNKS))


def tile_words(rows: int, chunks: int) -> int:
    return rows * row_chunks(chunks) * QUAD


@dataclass(frozen=True)
class SwizzledTile:
    """Rows of 16-byte chunks. One chunk of 8 adjacent rows lies in different banks, as do 8 of one row."""

    pool: Array  # of words
    start: Expr
    rows: int
    chunks: int

    @property
    def end(self) -> Expr:
        return self.start + tile_words(self.rows, self.chunks)

    def word(self, row: Expr, chunk: Expr) -> Expr:
        """The index in the pool of a chunk's first word."""
        width = row_chunks(self.chunks)
        turn = row // max(_BANK_CHUNKS // width, 1) % min(width, _BANK_CHUNKS)
        return self.start + (row * width + (turn ^ chunk)) * QUAD

    def cells(self, b: GpuBuilder) -> Iterator[tuple[Expr, int, Expr]]:
        """This thread's chunks, as (its first row, a constant count of rows after that, chunk)."""
        lanes = power_above(self.chunks)
        step = b.threads // lanes
        first, chunk = b.let(b.thread // lanes, "row"), b.let(b.thread % lanes, "chunk")
        with b.guard(
            lanes > self.chunks or step > self.rows, tirx.all(chunk < self.chunks, first < self.rows)
        ):
            for offset in range(0, self.rows, step):
                yield first, offset, chunk


def copy(
    b: GpuBuilder, size: int, target: tuple[Array, Expr], source: tuple[Array, Expr], wanted: Expr
) -> None:
    """Starts a copy of 4 or 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros."""
    b.call(call("void", f"copy_{size}", address(*target), address(*source), wanted))


def pipeline(
    b: GpuBuilder, stages: int, turns: Expr, fill: Callable[[Expr, Expr], None]
) -> Iterator[tuple[Expr, Expr]]:
    """Yields (turn, stage) once the copies of `fill(turn, stage)` have arrived, with later ones under way."""

    def start(turn: Expr, stage: Expr) -> None:
        with b.when(turn < turns):
            fill(turn, stage)
        b.call(call("void", "commit_copies"))  # an empty group keeps the count right

    for turn in b.loop(stages - 1, "turn"):
        start(turn, turn)
    emptied = b.register(b.index(stages - 1))
    for turn in b.loop(turns, "turn"):
        b.call(call("void", "wait_for_copies", stages - 2))
        b.barrier()  # all threads' copies are here, and all have left the stage that is filled next
        start(b.let(turn + (stages - 1), "ahead"), b.let(emptied.value, "emptied"))
        emptied.value = (emptied.value + 1) * (emptied.value < stages - 1).astype("int32")
        yield turn, b.let(emptied.value, "stage")
