"""What happens to rows of logits around their sampling: edits, masks and logprobs.

Each function walks a table that `runtime/orders.py` writes, so the rows that ask for nothing cost nothing.
They change the logits in place and leave them finite, so `sample` takes them as they are.
"""

from collections.abc import Iterator

import numpy as np
from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.block import ceil_div
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.packet import StepBuilder
from tvm_stack.kernels.gpu.sampling import (
    ITEMS,
    THREADS,
    best,
    is_finite,
    key_of,
    logit_of,
    lowest,
    workspace,
)
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.runtime.edits import LARGEST, Operation
from tvm_stack.runtime.packet import ENTRY, SCORE_HEAD

# A forbidden token's logit, and the least that an allowed one keeps. At any temperature, the first has no
# weight beside the second.
_FORBIDDEN, _LEAST_ALLOWED = float(np.finfo(np.float32).min), -3.4e38


def _bits(value: Expr) -> Expr:
    return tirx.reinterpret("int32", value)


class _Walk:
    """A function that begins with (orders, table, count, *numbers, logits), for `count` entries."""

    def __init__(self, gpu: Gpu, vocab_size: int, *numbers: str) -> None:
        self.b = b = StepBuilder(gpu)
        self.orders = b.param("orders", (b.dim("size"),), "int32")
        self.table, self.count = b.number("table"), b.number("count")
        self.numbers = list(map(b.number, numbers))
        self.logits = b.param("logits", (b.dim("n"), vocab_size))
        self.threads = gpu.threads(THREADS)
        self.chunk_size = self.threads * ITEMS
        self.chunks = ceil_div(vocab_size, self.chunk_size)

    def entry(self, index: Expr) -> list[Expr]:
        return [self.b.let(self.orders[self.table + ENTRY * index + i]) for i in range(ENTRY)]


def edit(gpu: Gpu, vocab_size: int) -> tirx.PrimFunc:
    """An entry is a `Change`: its row, its operation, and its ids' start and count.

    Each id's value lies `distance` further on. The old logit takes its place, and with `undo` is put back.
    """
    walk = _Walk(gpu, vocab_size, "distance", "undo")
    b, logits, orders, (distance, undo) = walk.b, walk.logits, walk.orders, walk.numbers
    for (index,) in b.launch([walk.count], walk.threads):
        row, operation, first, length = walk.entry(index)
        for turn in b.loop(ceil_div(length, walk.threads), "turn"):
            place = b.let(first + turn * walk.threads + b.thread, "place")
            with b.when(place < first + length):
                token = b.let(orders[place], "token")
                old, new = (
                    b.let(logits[row, token]),
                    b.register(tirx.reinterpret("float32", orders[place + distance])),
                )
                with b.when(tirx.all(undo < 1, operation < int(Operation.SET))):
                    penalized = tirx.Select(old > f32(0), old / new.value, old * new.value)
                    changed = tirx.Select(operation > int(Operation.ADD), penalized, old + new.value)
                    new.value = tirx.max(tirx.min(changed, f32(LARGEST)), f32(-LARGEST))
                orders[place + distance] = _bits(old)
                with b.when(is_finite(old)):  # or else it stays, for `sample` to find
                    logits[row, token] = new.value
    return b.finish()


def mask(gpu: Gpu, vocab_size: int) -> tirx.PrimFunc:
    """An entry has a row, and where its mask is, with a bit for each id."""
    walk = _Walk(gpu, vocab_size)
    b, logits = walk.b, walk.logits
    for index, chunk in b.launch([walk.count, walk.chunks], walk.threads):
        row, source, *_ = walk.entry(index)
        for i in b.loop(ITEMS):
            token = b.let(chunk * walk.chunk_size + i * walk.threads + b.thread, "token")
            with b.when(token < vocab_size):
                old, allowed = (
                    b.let(logits[row, token]),
                    walk.orders[source + (token >> 5)] >> (token & 31) & 1,
                )
                new = tirx.Select(allowed > 0, tirx.max(old, f32(_LEAST_ALLOWED)), f32(_FORBIDDEN))
                with b.when(is_finite(old)):
                    logits[row, token] = new
    return b.finish()


def score(gpu: Gpu, vocab_size: int) -> tirx.PrimFunc:
    """(..., *workspace, scores). An entry has a row, its alternatives, its token, and its place in `scores`.

    There go the highest logit, the sum of exponentials relative to that, a gap for `pick`, and then the id
    and the logit of each alternative. Each of those is the best of the chunks' best, after which only its own
    chunk is searched again. Every sum has a fixed order.
    """
    walk = _Walk(gpu, vocab_size)
    b, threads, chunks = walk.b, walk.threads, walk.chunks
    room = b.dim("room")
    arrays = {
        name: b.param(name, (room, *kind.shape[1:]), kind.dtype)
        for name, kind in workspace(gpu, vocab_size, 1).items()
    }
    peaks, leaders, masses = arrays["peaks"], arrays["leaders"], arrays["masses"]
    scores = b.param("scores", (b.dim("most"),), "int32")

    def keys(row: Expr, chunk: Expr) -> Iterator[tuple[Expr, Expr]]:
        for i in b.loop(ITEMS):
            token = b.let(chunk * walk.chunk_size + i * threads + b.thread, "token")
            with b.when(token < vocab_size):
                yield b.let(key_of(walk.logits[row, token]), "key"), token

    def highest(candidates: Iterator[tuple[Expr, Expr]]) -> tuple[Expr, Expr]:
        """Each thread's candidates come in the order of their ids."""
        key, token = b.register(lowest()), b.register(b.index(0))
        for candidate in candidates:
            with b.when(candidate[0] > key.value):
                key.value, token.value = candidate
        return best(b, key.value, token.value)

    def of_chunks(index: Expr) -> Iterator[tuple[Expr, Expr]]:
        for chunk in b.strided(chunks, b.thread, threads):
            yield b.let(peaks[index, chunk]), b.let(leaders[index, chunk])

    def after(row: Expr, chunk: Expr, last_key: Expr, last: Expr) -> Iterator[tuple[Expr, Expr]]:
        for key, token in keys(row, chunk):
            with b.when(tirx.any(key < last_key, tirx.all(tirx.EQ(key, last_key), token > last))):
                yield key, token

    for index, chunk in b.launch([walk.count, chunks], threads):
        row, *_ = walk.entry(index)
        (peak, leader), total = highest(keys(row, chunk)), b.register(f32(0))
        for key, _ in keys(row, chunk):
            total.value = total.value + tirx.exp(logit_of(key) - logit_of(peak))
        mass = b.sum_across(total.value, threads)
        with b.when(b.thread < 1):
            peaks[index, chunk], leaders[index, chunk], masses[index, chunk] = peak, leader, mass

    for (index,) in b.launch([walk.count], threads):
        row, alternatives, _, out = walk.entry(index)
        (peak, _), total = highest(of_chunks(index)), b.register(f32(0))
        for chunk in b.strided(chunks, b.thread, threads):
            scale = tirx.exp(logit_of(peaks[index, chunk]) - logit_of(peak))
            total.value = total.value + masses[index, chunk] * scale
        mass = b.sum_across(total.value, threads)
        with b.when(b.thread < 1):
            scores[out], scores[out + 1] = _bits(logit_of(peak)), _bits(mass)
        # Each of the two reductions has barriers, which keep the next turn's off the other's shared memory.
        for rank in b.loop(alternatives, "rank"):
            key, token = highest(of_chunks(index))
            with b.when(b.thread < 1):
                scores[out + SCORE_HEAD + 2 * rank] = token
                scores[out + SCORE_HEAD + 2 * rank + 1] = _bits(logit_of(key))
            chunk = b.let(token // walk.chunk_size, "chunk")
            following = highest(after(row, chunk, key, token))
            with b.when(tirx.EQ(chunk % threads, b.thread)):  # the only thread that reads them
                peaks[index, chunk], leaders[index, chunk] = following
    return b.finish()


def pick(gpu: Gpu, vocab_size: int) -> tirx.PrimFunc:
    """(..., drawn, scores). Gives the logit of each of `score`'s tokens, where -1 is the one drawn."""
    walk = _Walk(gpu, vocab_size, "first")
    b, (first,) = walk.b, walk.numbers
    drawn, scores = b.param("drawn", (b.dim("rows"),), "int32"), b.param("scores", (b.dim("most"),), "int32")
    for (block,) in b.launch([ceil_div(walk.count, walk.threads)], walk.threads):
        index = b.let(block * walk.threads + b.thread, "index")
        with b.when(index < walk.count):
            row, _, given, out = walk.entry(index)
            token = b.let(tirx.Select(given < 0, tirx.max(drawn[first + row], 0), given), "token")
            scores[out + SCORE_HEAD - 1] = _bits(walk.logits[row, token])
    return b.finish()
