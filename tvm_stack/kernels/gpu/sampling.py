"""From rows of logits to tokens, by the rules of `engine/sampling/sampler.py`, with no sort and no atomics.

A row is cut into chunks, with a block for each. Logits are compared as keys: integers in the same order.
Top-k and top-p are both a search for the highest key such that those at or above it reach a goal, by
count or by weight. Each launch of the search settles four bits of it. Every sum has a fixed order, so a
row's token does not depend on the batch.
"""

import functools
import operator
from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_stack.formats import ArrayType
from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.block import ceil_div
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.packet import SETTINGS, StepBuilder
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.runtime.batch import NOT_FINITE, Draw

THREADS = 128
ITEMS = 16  # logits for each thread
_BITS = 4
BINS, DIGITS = 1 << _BITS, 32 // _BITS
ROUNDS = 2 * DIGITS  # top-k's, then top-p's
_INFINITY = 0x7F800000  # infinity's key; a key at least as far from zero is not finite
_LARGEST = 2**31 - 1


def _i32(value: int) -> Expr:
    return tirx.const(value, "int32")


def lowest() -> Expr:
    """A key below every logit's. Ids that may not be drawn have it."""
    return _i32(-(2**31))


def logit_of(key: Expr) -> Expr:
    return tirx.reinterpret("float32", tirx.Select(key < 0, lowest() - key, key))


def key_of(logit: Expr) -> Expr:
    bits = tirx.reinterpret("int32", logit)
    return tirx.Select(bits < 0, 0 - (bits & _LARGEST), bits)


def is_finite(logit: Expr) -> Expr:
    return tirx.reinterpret("int32", logit) & _LARGEST < _INFINITY


def best(b: StepBuilder, key: Expr, token: Expr) -> tuple[Expr, Expr]:
    """The block's highest key, and the lowest of its tokens."""
    peak = b.across(key, b.threads, tirx.max)
    token = tirx.Select(tirx.EQ(key, peak), token, _i32(_LARGEST))
    return peak, b.across(token, b.threads, tirx.min)


def workspace(gpu: Gpu, vocab_size: int, rows: int) -> dict[str, ArrayType]:
    chunks = ceil_div(vocab_size, gpu.threads(THREADS) * ITEMS)
    return {
        "peaks": ArrayType((rows, chunks), "int32"),  # each chunk's highest key
        "leaders": ArrayType((rows, chunks), "int32"),  # and its first id with that key, or NOT_FINITE
        "peak": ArrayType((rows,), "int32"),  # the row's, or the lowest key if its token is settled
        "sums": ArrayType((rows, 2, chunks, BINS), "float32"),  # the last round's, and this one's
        "found": ArrayType((rows, ROUNDS), "int32"),  # the search's key after each round
        "total": ArrayType((rows,), "float32"),  # the weight that top-k leaves
        "masses": ArrayType((rows, chunks), "float32"),  # the weight that all the filters leave
    }


def sample(gpu: Gpu, vocab_size: int) -> tirx.PrimFunc:
    """(logits, settings, allowed, *workspace, first, search, drawn), for up to the workspace's rows.

    A row of `settings` is a `Draw`, and `allowed` has a bit for each id. Tokens go to `drawn[first:]`.
    Unless `search` is 1, top-k and top-p are left out, and with them all but four of the launches.
    """
    return Sampler(gpu, vocab_size).build()


class Sampler:
    _row: Expr  # the current block's row

    def __init__(self, gpu: Gpu, vocab_size: int) -> None:
        self._b = b = StepBuilder(gpu)
        n = b.dim("n")
        self._rows, self._vocab_size, self._threads = n.astype("int32"), vocab_size, gpu.threads(THREADS)
        self._chunk_size = self._threads * ITEMS
        self._chunks = ceil_div(vocab_size, self._chunk_size)
        self._logits, self._settings = b.param("logits", (n, vocab_size)), b.param("settings", (n, SETTINGS))
        self._allowed = b.param("allowed", (ceil_div(vocab_size, 32),), "int32")
        room = b.dim("room")
        self._peaks, self._leaders, self._peak, self._sums, self._found, self._total, self._masses = (
            b.param(name, (room, *kind.shape[1:]), kind.dtype)
            for name, kind in workspace(gpu, vocab_size, 1).items()
        )
        self._first, self._search = b.number("first"), b.number("search")

    def build(self) -> tirx.PrimFunc:
        b = self._b
        self._drawn = b.param("drawn", (b.dim("most"),), "int32")
        for chunk in self._launch(self._chunks):
            self._scan(chunk)
        for _ in self._launch(1):
            self._lead()
        for turn in b.loop(self._search * ROUNDS, "turn"):
            for chunk in self._unsettled(self._chunks):
                self._narrow(chunk, turn)
        for chunk in self._unsettled(self._chunks):
            self._weigh(chunk)
        for _ in self._unsettled(1):
            self._draw()
        return b.finish()

    def _launch(self, chunks: int) -> Iterator[Expr]:
        for row, chunk in self._b.launch([self._rows, chunks], self._threads):
            self._row = row
            yield chunk

    def _unsettled(self, chunks: int) -> Iterator[Expr]:
        """A launch that skips greedy rows, and those that are not finite."""
        for chunk in self._launch(chunks):
            with self._b.when(self._peak[self._row] > lowest()):
                yield chunk

    def _setting(self, name: str) -> Expr:
        return self._b.register(self._settings[self._row, Draw._fields.index(name)]).value

    def _keys(self, first: Expr, stride: int) -> tuple[Array, Expr]:
        """A thread's keys, and the largest magnitude among their logits, allowed or not."""
        b = self._b
        keys, largest = b.alloc("keys", (ITEMS,), "int32"), b.register(_i32(0))
        for i in b.unrolled(ITEMS):
            own = b.let(first + i * stride, "own")
            token = b.clamped(own, self._vocab_size)
            bits = b.let(tirx.reinterpret("int32", self._logits[self._row, token]), "bits")
            size = b.let(bits & _LARGEST, "size")
            allowed = b.let(self._allowed[token >> 5] >> (token & 31) & 1, "allowed")
            largest.value = tirx.max(largest.value, size)
            key = tirx.Select(bits < 0, 0 - size, size)
            keys[i] = tirx.Select(tirx.all(own < self._vocab_size, allowed > 0), key, lowest())
        return keys, largest.value

    def _weight(self) -> Callable[[Expr], Expr]:
        peak, scale = self._b.let(logit_of(self._peak[self._row])), self._setting("inverse_temperature")
        return lambda key: tirx.exp((logit_of(key) - peak) * scale)

    def _scan(self, chunk: Expr) -> None:
        b = self._b
        first = b.let(chunk * self._chunk_size + b.thread, "first")
        keys, largest = self._keys(first, self._threads)
        key, token = b.register(lowest()), b.register(first)
        for i in b.unrolled(ITEMS):
            with b.when(keys[i] > key.value):
                key.value, token.value = keys[i], first + i * self._threads
        with b.when(largest >= _INFINITY):
            key.value, token.value = _i32(_LARGEST), _i32(NOT_FINITE)
        found = best(b, key.value, token.value)
        with b.when(b.thread < 1):
            self._peaks[self._row, chunk], self._leaders[self._row, chunk] = found

    def _lead(self) -> None:
        """Finds the greedy token."""
        b, row = self._b, self._row
        key, token = b.register(lowest()), b.register(_i32(0))
        for chunk in b.strided(self._chunks, b.thread, self._threads):
            with b.when(self._peaks[row, chunk] > key.value):
                key.value, token.value = self._peaks[row, chunk], self._leaders[row, chunk]
        peak, leader = best(b, key.value, token.value)
        with b.when(b.thread < 1):
            self._drawn[self._first + row] = leader
            random = tirx.all(self._setting("inverse_temperature") > f32(0), leader >= 0)
            self._peak[row] = tirx.Select(random, peak, lowest())

    def _bin_sums(self, count: int, value: Callable[[Expr, Expr], Expr]) -> Array:
        """Sums `value(i, bin)` over `count` items for each bin, into shared memory."""
        b, teams = self._b, self._threads // BINS
        partial, sums = b.shared("partial", (self._threads,)), b.shared("bins", (BINS,))
        total = b.register(f32(0))
        for i in b.strided(count, b.thread // BINS, teams, unroll=16):
            total.value = total.value + value(i, b.thread % BINS)
        partial[b.thread] = total.value
        b.barrier()
        with b.when(b.thread < BINS):
            sums[b.thread] = functools.reduce(
                operator.add, (partial[team * BINS + b.thread] for team in range(teams))
            )
        b.barrier()
        return sums

    def _searches(self, turn: Expr) -> Expr:
        top_k, top_p = self._setting("top_k"), self._setting("top_p")
        return tirx.any(tirx.all(turn < DIGITS, top_k > f32(0)), tirx.all(turn >= DIGITS, top_p < f32(1)))

    def _candidate(self, key: Expr, digit: Expr, turn: Expr) -> Expr:
        """Candidates rise with the digit, since the search starts from the key that is only a sign bit."""
        return key ^ (digit << (32 - _BITS - turn % DIGITS * _BITS))

    def _reaching(self, key: Expr, sums: Array, goal: Expr, turn: Expr) -> Expr:
        """The highest candidate whose sum reaches the goal."""
        digit = self._b.register(_i32(0))
        for i in self._b.unrolled(BINS):
            digit.value = tirx.Select(tirx.all(sums[i] >= goal, sums[i] > f32(0)), i, digit.value)
        return self._candidate(key, digit.value, turn)

    def _count(self, sums: Array, own: Expr, value: Expr, key: Expr, turn: Expr) -> None:
        """Adds a value to the thread's sum for each candidate that its own key reaches."""
        for digit in self._b.unrolled(BINS, "digit"):
            sums[digit] = sums[digit] + tirx.Select(own >= self._candidate(key, digit, turn), value, f32(0))

    def _block_sums(self, sums: Array) -> Array:
        """Adds up the threads' sums for each bin."""
        b = self._b
        tile = b.shared("tile", (self._threads, BINS + 1))  # an odd pitch spreads the banks
        for digit in b.unrolled(BINS, "digit"):
            tile[b.thread, digit] = sums[digit]
        b.barrier()
        teams = self._threads // BINS  # each takes adjacent rows, so that two meet in no bank
        return self._bin_sums(self._threads, lambda i, j: tile[i % teams * BINS + i // teams, j])

    def _entering(self, turn: Expr) -> Expr:
        """The key that a round started from, once a later launch has recorded it."""
        key = self._b.register(lowest())
        with self._b.when(turn % DIGITS > 0):
            key.value = self._found[self._row, turn - 1]
        return key.value

    def _settle(self, chunk: Expr, turn: Expr) -> Expr:
        """The key after a round. Each block works it out from that round's sums, which saves a launch."""
        b, row = self._b, self._row
        key, records = b.register(self._entering(turn)), tirx.all(chunk < 1, b.thread < 1)
        with b.when(self._searches(turn)):
            sums = self._bin_sums(self._chunks, lambda i, digit: self._sums[row, turn % 2, i, digit])
            goal = b.register(self._setting("top_k"))
            with b.when(tirx.EQ(turn, _i32(DIGITS))):
                goal.value = self._setting("top_p") * sums[0]
                with b.when(records):
                    self._total[row] = sums[0]
            with b.when(turn > DIGITS):
                goal.value = self._setting("top_p") * self._total[row]
            key.value = self._reaching(key.value, sums, goal.value, turn)
        with b.when(records):
            self._found[row, turn] = key.value
        return key.value

    def _narrow(self, chunk: Expr, turn: Expr) -> None:
        """Runs one round: for each next digit, sums what this chunk has at or above that candidate."""
        b, row = self._b, self._row
        key, floor = b.register(lowest()), b.register(lowest() + 1)
        with b.when(turn > DIGITS):
            floor.value = tirx.max(floor.value, self._found[row, DIGITS - 1])
        with b.when(turn % DIGITS > 0):
            floor.value = tirx.max(floor.value, self._entering(turn - 1))
        # Most chunks soon lie wholly below the key, and then need no more work.
        peak = b.let(self._peaks[row, chunk], "peak")
        with b.when(tirx.all(turn > 0, tirx.any(chunk < 1, peak >= floor.value))):
            settled = self._settle(chunk, turn - 1)
            floor.value = tirx.max(floor.value, settled)
            key.value = tirx.Select(turn % DIGITS > 0, settled, lowest())
        with b.when(self._searches(turn)):
            result = b.register(f32(0))
            with b.when(peak >= floor.value):
                keys, _ = self._keys(chunk * self._chunk_size + b.thread, self._threads)
                sums, weight = b.zeros("above", (BINS,)), self._weight()
                for i in b.unrolled(ITEMS):
                    with b.when(keys[i] >= floor.value):
                        value = b.let(tirx.Select(turn < DIGITS, f32(1), weight(keys[i])))
                        self._count(sums, keys[i], value, key.value, turn)
                result.value = self._block_sums(sums)[b.thread % BINS]
            with b.when(b.thread < BINS):
                self._sums[row, turn % 2, chunk, b.thread] = result.value

    def _kept(self, first: Expr, stride: int, top_p_key: Callable[[], Expr]) -> tuple[Array, Expr]:
        """A thread's weights after all the filters, and their sum."""
        b = self._b
        floor = b.register(lowest() + 1)
        with b.when(self._search > 0):
            floor.value = tirx.max(floor.value, tirx.max(self._found[self._row, DIGITS - 1], top_p_key()))
        (keys, _), weight, min_p = self._keys(first, stride), self._weight(), self._setting("min_p")
        weights, total = b.zeros("weights", (ITEMS,)), b.register(f32(0))
        for i in b.unrolled(ITEMS):
            with b.when(keys[i] >= floor.value):
                value = b.let(weight(keys[i]))
                weights[i] = tirx.Select(value < min_p, f32(0), value)
                total.value = total.value + weights[i]
        return weights, total.value

    def _weigh(self, chunk: Expr) -> None:
        b = self._b
        first = chunk * self._chunk_size + b.thread
        _, total = self._kept(first, self._threads, lambda: self._settle(chunk, _i32(ROUNDS - 1)))
        mass = b.sum_across(total, self._threads)
        with b.when(b.thread < 1):
            self._masses[self._row, chunk] = mass

    def _pick(self, items: Iterator[Expr], weight: Callable[[Expr], Expr], target: Expr) -> tuple[Expr, Expr]:
        """The last item with any weight that starts at or before the target, and how far before."""
        b = self._b
        index, rest, before = b.register(_i32(0)), b.register(f32(0)), b.register(f32(0))
        for i in items:
            value = b.let(weight(i))
            with b.when(tirx.all(value > f32(0), before.value <= target)):
                index.value, rest.value = i, target - before.value
            before.value = before.value + value
        return index.value, rest.value

    def _draw(self) -> None:
        """Inverts the cumulative distribution in order of ids: by chunk, by thread, and within that."""
        b, row = self._b, self._row
        total = b.register(f32(0))
        for i in b.loop(self._chunks):
            total.value = total.value + self._masses[row, i]
        target = b.let(self._setting("uniform") * total.value)
        chunk, target = self._pick(b.loop(self._chunks), lambda i: self._masses[row, i], target)
        first = b.let(chunk * self._chunk_size + b.thread * ITEMS, "first")
        weights, own = self._kept(first, 1, lambda: self._found[row, ROUNDS - 1])
        totals = b.shared("totals", (self._threads,))
        totals[b.thread] = own
        b.barrier()
        thread, target = self._pick(b.loop(self._threads), lambda i: totals[i], target)
        with b.when(tirx.EQ(thread, b.thread)):
            item, _ = self._pick(b.unrolled(ITEMS), lambda i: weights[i], target)
            self._drawn[self._first + row] = first + item
