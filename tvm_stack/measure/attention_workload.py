"""The workload of an Attention: its page write, then attention itself. The inputs are sequences' tokens.

In cross-attention a sequence's source has as many rows as it has tokens. What a token sees beyond its own
position is written before the first step, so that a step may end anywhere.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_stack.measure.compare import Array, Expected
from tvm_stack.measure.device import Device, Guarded, Kernel, Launch, unwritten
from tvm_stack.measure.subjects import Bucket, Subject
from tvm_stack.measure.workloads import LAYOUTS, Kernels, Trial, copy_count
from tvm_stack.ops import PAGE_SIZE, Attention

_SHORT = (1, 2, 3, 5, 15, 16, 17, 20, 31, 33, 47, 63, 64, 65, 130)  # tokens; a long sequence comes first
_RECORDED_PAGES = 1024
_SOURCE_ROWS = 251  # distinct rows of input
_SAMPLED = 48  # tokens that the reference attends for, beside each sequence's last
_IMAGE, _PERIOD = 75, 101  # in two-way attention, so many of each so many tokens see each other


class AttentionWorkload:
    def __init__(self, op: Attention, subject: Subject, device: Device, cold_bytes: int) -> None:
        self._op, self._subject, self._device, self._cold_bytes = op, subject, device, cold_bytes
        self._rng = rng = np.random.default_rng(0)
        self._lengths = lengths = np.minimum([subject.limits.context, *_SHORT], subject.limits.context)
        self._ends, self.size = np.cumsum(lengths), int(lengths.sum())
        self._positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        self._sequences = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        self._last_seen = lengths[self._sequences].astype(np.int32) - 1
        if not op.cross:
            image_end = self._positions // _PERIOD * _PERIOD + _IMAGE - 1 if op.two_way else 0
            self._last_seen = np.clip(image_end, self._positions, self._last_seen)
        owned = np.arange(_pages(lengths[0])) < _pages(lengths)[:, None]
        self._table = np.zeros(owned.shape, np.int32)  # page 0 is nobody's, and stays NaN
        self._table[owned] = 1 + rng.permutation(owned.sum())

        gain = np.float32(1 / (op.scale * op.head_dim**0.5))  # gives scores a deviation of about 1
        widths = (heads.width for heads in (op.q, op.k, op.v) if heads)
        q, *sides = (rng.standard_normal((_SOURCE_ROWS, width), np.float32) for width in widths)
        angles = np.tile(rng.uniform(-3, 3, (_SOURCE_ROWS, op.rotary_dim // 2)).astype(np.float32), 2)
        self._sources = [q * gain, *sides, *([np.cos(angles), np.sin(angles)] if op.rotary_dim else [])]
        self._source_of = rng.integers(_SOURCE_ROWS, size=self.size)
        self._norms = [
            (rng.uniform(0.5, 1.5, op.head_dim) * size - norm.offset).astype(np.float32)
            for norm, size in ((op.q_norm, gain), (op.k_norm, 1))
            if norm and norm.weight
        ]
        shape = (op.q.count, op.distances) if op.distances else op.q.count
        self._weight = [rng.standard_normal(shape, np.float32)] if op.sinks or op.distances else []

        self.sampled = np.union1d(self._ends - 1, rng.integers(self.size, size=_SAMPLED))
        pool, everything = op.empty_pool(self._table.max() + 1), np.arange(self.size)
        inputs, plan = self._inputs(everything), self._plan(everything)
        if op.cross:
            op.for_writing.reference(inputs[1:], plan, pool)
        values = op.reference(inputs[: len(op.sources)], plan, pool, *self._weight, tokens=self.sampled)
        self.expected = Expected(
            values, op.tolerance(values), also=None if op.writes else op.for_writing.name
        )
        self._cold_pool = functools.lru_cache(LAYOUTS)(self._fill)

    def _inputs(self, batch: Array) -> list[Array]:
        return [*(source[self._source_of[batch]] for source in self._sources), *self._norms]

    def _plan(self, batch: Array) -> list[Array]:
        """The table has rows only for the batch's sequences: a GPU chooses its kernels by their count."""
        present, sequences = np.unique(self._sequences[batch], return_inverse=True)
        plan = [self._positions[batch], sequences.astype(np.int32), self._table[present]]
        return [*plan, self._last_seen[batch]][: len(self._op.plan)]

    def _empty_pool(self) -> Guarded:
        shape = self._table.max() + 1, self._op.page_elements
        return self._device.put(unwritten(shape, self._op.pool_dtype))

    def _write(self, kernel: Kernel, tokens: Array, pool: Guarded) -> None:
        """Runs the page write, or the one kernel that does it too, only for what it does to the pool."""
        op = self._op
        for batch in np.array_split(tokens, -(-len(tokens) // self._subject.most_rows)):
            inputs, plan = self._inputs(batch)[op.cross :], self._plan(batch)
            rest: list[Any] = [*plan, pool, *self._weight] if op.writes else [*plan[:3], pool]
            self._device.outputs(kernel, [*inputs, *rest], True)

    def start(self, kernels: Kernels) -> Trial:
        op, device, pool, write = self._op, self._device, self._empty_pool(), kernels.layout
        if op.takes_ends:
            ahead = op.cross | (self._positions % _PERIOD < _IMAGE)
            self._write(write or kernels.main, np.flatnonzero(ahead), pool)

        def run(batch: Array, deterministic: bool) -> Array:
            inputs, plan = self._inputs(batch), self._plan(batch)
            if not write:
                return device.call(kernels.main, [*inputs, *plan, pool, *self._weight], deterministic)
            queries = inputs[0] if op.cross else device.call(write, [*inputs, *plan[:3], pool])
            pool.given = pool.read("pool").copy()
            out = device.call(kernels.main, [queries, *plan, pool, *self._weight], deterministic)
            pool.check_unchanged("pool")
            return out

        return Trial(run, lambda: None)

    def in_order(self) -> list[Array]:
        return np.array_split(np.arange(self.size), -(-self.size // self._subject.most_rows))

    def ragged(self, counts: Sequence[int]) -> list[Array]:
        """Steps that mix prefill and decode while later slots are unwritten, and then each bucket's."""
        batches, most = list[Array](), self._subject.most_rows
        taken, starts = self._ends - self._lengths, self._ends - self._lengths
        # A kernel that may write its pages as it decodes must meet slots that no other step has written.
        ends = self._ends - self._op.writes
        while (taken < ends).any():
            for count in counts if not batches else [most]:
                shares, turn = np.zeros_like(taken), self._rng.permutation(len(taken))
                for sequence in [*turn[: self._rng.integers(1, 6)], *turn]:
                    wanted = self._rng.choice([1, count]) if not shares[sequence] else count
                    left = ends[sequence] - taken[sequence] - shares[sequence]
                    shares[sequence] += min(wanted, left, count - shares.sum())
                if shares.any():
                    batches.append(np.concatenate(list(map(np.arange, taken, taken + shares))))
                    taken = taken + shares
        batches += np.array_split(ends, -(-len(ends) // most)) if self._op.writes else []
        for sequences, tokens, context, _ in self._subject.buckets:
            ends = (starts + np.minimum(self._lengths, context))[:sequences]
            pairs = zip(starts, ends, strict=False)
            batches.append(np.concatenate([np.arange(max(end - tokens, start), end) for start, end in pairs]))
        return batches

    def _fill(self, write: Kernel) -> Any:
        """Makes a large pool by repeating the long sequence's pages."""
        self._write(write, np.arange(self._lengths[0]), pool := self._empty_pool())
        pages = pool.read("pool")[self._table[0]]
        needed = max(bucket.sequences * _pages(bucket.context) for bucket in self._subject.buckets)
        count = max(needed, self._cold_bytes // pages[0].nbytes)
        return self._device.copies([np.resize(pages, (count, pages.shape[1]))], 1)[0][0]

    def launches(self, kernels: Kernels, bucket: Bucket, deterministic: bool) -> list[Launch]:
        device, (sequences, tokens, context, _), write = self._device, bucket, kernels.layout
        pool, size = self._cold_pool(write or kernels.main), sequences * _pages(context)
        table = np.arange(size, dtype=np.int32).reshape(sequences, -1)
        count = min(copy_count(pool.shape[0], size), pool.shape[0] // size)
        # A GPU's step has a table as wide as the whole context, and so launches blocks that find no work.
        wider = (0, 0), (0, 0 if device.on_host else max(_RECORDED_PAGES - table.shape[1], 0))
        tables = [device.put(np.pad(table + turn * size, wider)).tensor for turn in range(count)]
        positions = np.concatenate([np.arange(end - tokens, end, dtype=np.int32) for end in bucket.contexts])
        plan = [device.put(x) for x in (positions, np.repeat(np.arange(sequences, dtype=np.int32), tokens))]
        inputs = [device.put(x) for x in self._inputs(np.arange(bucket.rows) % self.size)]
        ends = np.array(bucket.contexts, np.int32).repeat(tokens) - 1 if self._op.cross else positions
        last = [*map(device.put, [ends] * self._op.takes_ends + self._weight)]
        calls = []  # each kernel, with all its arguments but the table and the pool
        if self._op.cross:
            inputs = inputs[:1]
        elif write:
            arguments, ((_, queries),) = device.arguments(write, [*inputs, *plan])
            calls, inputs = [(write, arguments)], [queries]
        calls.append(
            (kernels.main, device.arguments(kernels.main, [*inputs, *plan, *last], deterministic)[0])
        )

        def placed(kernel: Kernel, others: list[Any], table: Any) -> list[Any]:
            given, rest = {"block_table": table, "pool": pool}, iter(others)
            return [given[name] if name in given else next(rest) for name in kernel.names]

        return [[(kernel.function, placed(kernel, rest, each)) for kernel, rest in calls] for each in tables]

    def release(self) -> None:
        self._cold_pool.cache_clear()


def _pages(tokens: Any) -> Any:
    return -(-tokens // PAGE_SIZE)
