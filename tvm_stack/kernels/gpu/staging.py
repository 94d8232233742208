"""What feeds a matrix unit: swizzled tiles in shared memory, and a pipeline that fills them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr, reinterpreted, run
from tvm_stack.kernels.gpu.block import QUAD, GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.intrinsics import address, pack_f16, word
from tvm_stack.kernels.gpu.schedule import Gpu, power_above

_BANK_CHUNKS = 8  # shared memory serves this many chunks at once, if they lie in different banks
_MOST_STAGES = 8

Place = tuple[Array, Expr]  # an array and an index


def row_chunks(chunks: int) -> int:
    """What a row takes: the swizzle needs a power of two, or whole runs of banks."""
    return int(min(power_above(chunks), ceil_div(chunks, _BANK_CHUNKS) * _BANK_CHUNKS))


def tile_words(rows: int, chunks: int) -> int:
    return rows * row_chunks(chunks) * QUAD


@dataclass(frozen=True)
class SwizzledTile:
    """Rows of 16-byte chunks. One chunk of 8 adjacent rows lies in different banks, as do 8 of one row."""

    pool: Array  # an array of words
    start: Expr
    rows: int
    chunks: int

    @property
    def row_words(self) -> int:
        return tile_words(1, self.chunks)

    @property
    def end(self) -> Expr:
        return self.start + self.rows * self.row_words

    def word(self, row: Expr, chunk: Expr) -> Expr:
        """The index in the pool of a chunk's first word."""
        width = row_chunks(self.chunks)
        turn = row // max(_BANK_CHUNKS // width, 1) % min(width, _BANK_CHUNKS)
        return self.start + (row * width + (turn ^ chunk)) * QUAD

    def below(self, at: Expr, rows: Expr) -> Expr:
        """The same word, a multiple of 8 rows down. The swizzle repeats there, so they share an address."""
        return at + rows * self.row_words

    def store(self, b: GpuBuilder, row: Expr, chunk: Expr, values: Sequence[Expr]) -> None:
        """Stores eight f32 values as f16."""
        pairs = b.alloc("pairs", (QUAD,), "uint32")
        for i in range(QUAD):
            pairs[i] = pack_f16(values[2 * i], values[2 * i + 1])
        self.pool[run(self.word(row, chunk), QUAD)] = pairs[run(0, QUAD)]

    def cells(self, b: GpuBuilder) -> Iterator[tuple[Expr, int, Expr]]:
        """Yields this thread's chunks, as (its first row, a constant count of rows after that, chunk)."""
        lanes = power_above(self.chunks)
        stride = b.threads // lanes
        first, chunk = b.let(b.thread // lanes, "row"), b.let(b.thread % lanes, "chunk")
        with b.guard(
            lanes > self.chunks or stride > self.rows, tirx.all(chunk < self.chunks, first < self.rows)
        ):
            for offset in range(0, self.rows, stride):
                yield first, offset, chunk


class PaddedTile(SwizzledTile):
    """A spare chunk after each row takes the place of the swizzle, so a row's chunks share an address too."""

    @property
    def row_words(self) -> int:
        return (self.chunks | 1) * QUAD

    def word(self, row: Expr, chunk: Expr) -> Expr:
        return self.start + row * self.row_words + chunk * QUAD


class Copy(Protocol):
    def __call__(self, size: int, target: Place, source: Place, wanted: Expr) -> None:
        """Copies 4 or 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros."""


Fill = Callable[[Expr, Expr, Copy], None]  # (turn, stage, copy). Its copies may not be in a loop.


def stage_count(gpu: Gpu, fitting: int) -> int:
    least, most = (2, _MOST_STAGES) if gpu.copies_asynchronously else (1, 2)
    return max(min(fitting, most), least)


def pipeline(b: GpuBuilder, stages: int, turns: Expr, fill: Fill) -> Iterator[tuple[Expr, Expr]]:
    """Yields (turn, stage) once that turn's copies have arrived, with later ones under way."""
    return (_asynchronous if b.gpu.copies_asynchronously else _relayed)(b, stages, turns, fill)


def _asynchronous(b: GpuBuilder, stages: int, turns: Expr, fill: Fill) -> Iterator[tuple[Expr, Expr]]:
    def copy(size: int, target: Place, source: Place, wanted: Expr) -> None:
        b.do(f"copy_{size}", address(*target), address(*source), wanted)

    def start(turn: Expr, stage: Expr) -> None:
        with b.when(turn < turns):
            fill(turn, stage, copy)
        b.do("commit_copies")  # an empty group keeps the count right

    for turn in b.loop(stages - 1, "turn"):
        start(turn, turn)
    emptied = b.register(b.index(stages - 1))
    for turn in b.loop(turns, "turn"):
        b.do("wait_for_copies", stages - 2)
        b.barrier()  # all threads' copies are here, and all have left the stage that is filled next
        start(b.let(turn + (stages - 1), "ahead"), b.let(emptied.value, "emptied"))
        emptied.value = (emptied.value + 1) * (emptied.value < stages - 1).astype("int32")
        yield turn, b.let(emptied.value, "stage")


def _relayed(b: GpuBuilder, stages: int, turns: Expr, fill: Fill) -> Iterator[tuple[Expr, Expr]]:
    """The next turn is loaded into registers before this one's work, and stored after it.

    One stage takes half the shared memory of two, and a second barrier in each turn.
    """
    with b.discarding():
        sizes: list[int] = []
        fill(b.index(0), b.index(0), lambda size, target, source, wanted: sizes.append(size))
    held = [b.zeros("held", (size // 4,), "uint32") for size in sizes]
    slots = iter(held)

    def load(size: int, target: Place, source: Place, wanted: Expr) -> None:
        words, (array, (row, column)) = next(slots), source
        for i in range(size // 4):
            words[i] = word(0)
        with b.when(wanted):
            stored = array[row, run(column, size * 8 // array.bits)]
            words[run(0, size // 4)] = reinterpreted(stored, "uint32")

    def store(size: int, target: Place, source: Place, wanted: Expr) -> None:
        target[0][run(target[1], size // 4)] = next(slots)[run(0, size // 4)]

    def relay(turn: Expr, half: Copy) -> None:
        nonlocal slots
        slots = iter(held)
        fill(turn, turn % stages, half)

    def prefetch(turn: Expr) -> None:
        if isinstance(turns, int):  # loading the last turn again keeps LLVM from making a copy of that turn
            relay(tirx.min(turn, turns - 1), load)
        else:
            with b.when(turn < turns):
                relay(turn, load)

    prefetch(b.index(0))
    for turn in b.loop(turns, "turn"):
        if stages == 1:
            b.barrier()  # all have left the stage; with two, the last turn's barrier shows that
        relay(turn, store)
        b.barrier()
        prefetch(turn + 1)
        # This comes last: LLVM sinks products past any later branch, and keeps their operands till then.
        yield turn, b.let(turn % stages, "stage")
