"""`typical_p`, `epsilon_cutoff` and `eta_cutoff`: the rows that have any are drawn again, from fewer tokens.

Each cutoff looks at the distribution that the filters before it leave. `typical_p` keeps the logits nearest
to their mean, and searches for that distance as top-p searches for a key. The others raise a floor. Limits
are on logits and not on weights, so that all launches agree on the tokens that lie exactly at one.
"""

from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_stack.kernels.builder import Array, Expr
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.sampling import BINS, DIGITS, ITEMS, ROUNDS, Sampler, key_of, logit_of, lowest
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.runtime.batch import Cutoffs
from tvm_stack.runtime.packet import ENTRY

# A row's limits take places in `found` that `sample` is done with. All are keys: the lowest logit that is
# kept, the mean logit, and the largest distance from that, negated.
_FLOOR, _MEAN, _NEARNESS = range(3)
_TYPICAL, _EPSILON, _ETA = range(1, 1 + len(Cutoffs._fields))  # the stages, and their places in an entry


def cut(gpu: Gpu, vocab_size: int) -> tirx.PrimFunc:
    """It follows `sample`, with the same arguments, and before the last (orders, table, count, typical).

    An entry has a row and its `Cutoffs`. Unless `typical` is 1, that search is left out, and with it all but
    nine of the launches.
    """
    return _Cutter(gpu, vocab_size).build()


class _Cutter(Sampler):
    _entry: Expr  # where the current block's starts

    def build(self) -> tirx.PrimFunc:
        b = self._b
        self._orders = b.param("orders", (b.dim("size"),), "int32")
        self._table, self._entries, typical = map(b.number, ("table", "count", "typical"))
        self._drawn = b.param("drawn", (b.dim("most"),), "int32")
        for stage in b.loop(1 + _ETA, "stage"):
            for _ in self._unsettled(1):
                self._limit(stage)
            for turn in b.loop(tirx.Select(tirx.EQ(stage, _TYPICAL), typical * DIGITS, 0), "turn"):
                for chunk in self._searching(self._chunks):
                    self._sum_by_nearness(chunk, turn)
                for _ in self._searching(1):
                    self._come_nearer(turn)
            for chunk in self._unsettled(self._chunks):
                self._measure(chunk)
        for _ in self._unsettled(1):
            self._draw()
        return b.finish()

    def _launch(self, chunks: int) -> Iterator[Expr]:
        b = self._b
        for index, chunk in b.launch([self._entries, chunks], self._threads):
            self._entry = b.let(self._table + ENTRY * index, "entry")
            self._row = b.let(self._orders[self._entry], "row")
            yield chunk

    def _searching(self, chunks: int) -> Iterator[Expr]:
        for chunk in self._unsettled(chunks):
            with self._b.when(self._cutoff(_TYPICAL) < f32(1)):
                yield chunk

    def _cutoff(self, stage: Expr) -> Expr:
        return self._b.let(tirx.reinterpret("float32", self._orders[self._entry + stage]))

    def _left(self, first: Expr, stride: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Yields the place, key, weight and nearness of each of a thread's tokens that is still kept."""
        b = self._b
        floor, mean, least = (b.register(self._found[self._row, i]).value for i in (_FLOOR, _MEAN, _NEARNESS))
        weight, min_p = self._weight(), self._setting("min_p")
        for i in b.loop(ITEMS):
            token = b.let(first + i * stride, "token")
            with b.when(token < self._vocab_size):
                key = b.register(key_of(self._logits[self._row, token])).value
                value = b.let(weight(key))
                nearness = b.register(0 - tirx.abs(key_of(logit_of(key) - logit_of(mean)))).value
                allowed = self._allowed[token >> 5] >> (token & 31) & 1 > 0
                with b.when(
                    tirx.all(allowed, key >= floor, nearness >= least, value >= min_p, value > f32(0))
                ):
                    yield i, key, value, nearness

    def _kept(self, first: Expr, stride: int, top_p_key: Callable[[], Expr]) -> tuple[Array, Expr]:
        weights, total = self._b.zeros("weights", (ITEMS,)), self._b.register(f32(0))
        for i, _, weight, _ in self._left(first, stride):
            weights[i], total.value = weight, total.value + weight
        return weights, total.value

    def _measure(self, chunk: Expr) -> None:
        """A chunk's weight, its sum of each weight times its logarithm, and its highest key."""
        b, row = self._b, self._row
        peak, scale = b.let(logit_of(self._peak[row])), self._setting("inverse_temperature")
        mass, moment, highest = b.register(f32(0)), b.register(f32(0)), b.register(lowest())
        for _, key, weight, _ in self._left(chunk * self._chunk_size + b.thread, self._threads):
            mass.value, highest.value = mass.value + weight, tirx.max(highest.value, key)
            moment.value = moment.value + weight * ((logit_of(key) - peak) * scale)
        sums = [b.sum_across(each.value, self._threads) for each in (mass, moment)]
        key = b.across(highest.value, self._threads, tirx.max)
        with b.when(b.thread < 1):
            self._masses[row, chunk], self._sums[row, 0, chunk, 0], self._peaks[row, chunk] = *sums, key

    def _limit(self, stage: Expr) -> None:
        """The first stage takes over what top-k and top-p left. Each later one applies its cutoff."""
        b, row, found = self._b, self._row, self._found
        with b.when(tirx.all(stage < _TYPICAL, b.thread < 1)):
            found[row, _FLOOR], found[row, _MEAN], found[row, _NEARNESS] = lowest(), self._peak[row], lowest()
            with b.when(self._search > 0):
                found[row, _FLOOR] = tirx.max(found[row, DIGITS - 1], found[row, ROUNDS - 1])
        with b.when(tirx.all(stage >= _TYPICAL, b.thread < 1)):
            total, moment, highest = b.register(f32(0)), b.register(f32(0)), b.register(lowest())
            for chunk in b.loop(self._chunks):
                total.value = total.value + self._masses[row, chunk]
                moment.value = moment.value + self._sums[row, 0, chunk, 0]
                highest.value = tirx.max(highest.value, self._peaks[row, chunk])
            peak, scale = b.let(logit_of(self._peak[row])), self._setting("inverse_temperature")
            cutoff, mean = self._cutoff(stage), b.let(moment.value / total.value)
            with b.when(tirx.EQ(stage, _TYPICAL)):
                found[row, _MEAN], self._total[row] = key_of(b.let(peak + mean / scale)), total.value
            with b.when(tirx.all(stage >= _EPSILON, cutoff > f32(0))):
                least = b.register(cutoff * total.value)  # as a weight
                with b.when(stage >= _ETA):  # the entropy is log(total) - mean
                    least.value = tirx.min(least.value, tirx.sqrt(cutoff) * tirx.exp(mean))
                with b.when(least.value > f32(0)):
                    floor = tirx.min(key_of(b.let(peak + tirx.log(least.value) / scale)), highest.value)
                    found[row, _FLOOR] = tirx.max(found[row, _FLOOR], floor)

    def _sum_by_nearness(self, chunk: Expr, turn: Expr) -> None:
        b = self._b
        sums, least = b.zeros("within", (BINS,)), b.register(self._found[self._row, _NEARNESS]).value
        for _, _, weight, nearness in self._left(chunk * self._chunk_size + b.thread, self._threads):
            self._count(sums, nearness, weight, least, turn)
        totals = self._block_sums(sums)
        with b.when(b.thread < BINS):
            self._sums[self._row, 1, chunk, b.thread] = totals[b.thread]

    def _come_nearer(self, turn: Expr) -> None:
        b, row = self._b, self._row
        sums = self._bin_sums(self._chunks, lambda i, digit: self._sums[row, 1, i, digit])
        with b.when(b.thread < 1):
            goal = b.let(self._cutoff(_TYPICAL) * self._total[row])
            self._found[row, _NEARNESS] = self._reaching(self._found[row, _NEARNESS], sums, goal, turn)
