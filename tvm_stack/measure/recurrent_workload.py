"""The workload of a recurrent op. The inputs are the tokens of a few sequences."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_stack.measure.compare import Array, Expected
from tvm_stack.measure.device import Device, Guarded, Launch, unwritten
from tvm_stack.measure.subjects import Bucket, Subject
from tvm_stack.measure.workloads import Kernels, Trial, copy_count
from tvm_stack.ops import Recurrent
from tvm_stack.ops.recurrent import own_slots, plan_runs

_LENGTHS = (33, 1, 2, 3, 5, 17)  # tokens


class RecurrentWorkload:
    def __init__(self, op: Recurrent, subject: Subject, device: Device, cold_bytes: int) -> None:
        self._op, self._subject, self._device, self._cold_bytes = op, subject, device, cold_bytes
        self._rng, self.size = np.random.default_rng(0), sum(_LENGTHS)
        self._positions = np.concatenate([np.arange(length, dtype=np.int32) for length in _LENGTHS])
        self._sequences = np.repeat(np.arange(len(_LENGTHS), dtype=np.int32), _LENGTHS)
        self._sources, self.sampled = op.example(self._rng, self.size), np.arange(self.size)
        runs, slots = self._plan(self.sampled)
        values = op.reference(runs, slots, op.empty_pool(len(_LENGTHS)), **self._sources)
        self.expected = Expected(values, op.tolerance(values))
        self._cold_pool = functools.cache(self._fill)

    def _inputs(self, batch: Array) -> list[Array]:
        return [x if x.ndim == 1 else x[batch] for x in self._sources.values()]

    def _plan(self, batch: Array) -> list[Array]:
        sequences = self._sequences[batch]
        sources, slots = own_slots(self._positions[batch], sequences, len(_LENGTHS))
        return [plan_runs(sequences, sources), slots]

    def start(self, kernels: Kernels) -> Trial:
        def step(batch: Array, pool: Guarded, deterministic: bool) -> Array:
            return self._device.call(
                kernels.main, [*self._inputs(batch), *self._plan(batch), pool], deterministic
            )

        def run(batch: Array, deterministic: bool) -> Array:
            """The tokens that come before the batch's run first, so that it finds their state."""
            pool = self._device.put(unwritten((len(_LENGTHS), self._op.state_elements), "float32"))
            firsts = batch[np.flatnonzero(np.diff(self._sequences[batch], prepend=-1))]
            if len(earlier := np.concatenate([np.arange(x - self._positions[x], x) for x in firsts])):
                step(earlier, pool, deterministic)
            out = step(batch, pool, deterministic)
            pool.read("pool")
            return out

        return Trial(run, lambda: None)

    def in_order(self) -> list[Array]:
        return [self.sampled]

    def ragged(self, counts: Sequence[int]) -> list[Array]:
        """Its kernels take any count of tokens alike, so the batches only begin and end in many places."""
        sizes = [count for count in counts if count < self.size]
        return [self._rng.integers(self.size - count) + np.arange(count) for count in sizes] + self.in_order()

    def _fill(self) -> Any:
        elements, most = self._op.state_elements, max(bucket.sequences for bucket in self._subject.buckets)
        slots = max(most, copy_count(self._cold_bytes, 4 * elements))
        return self._device.copies([np.zeros((slots, elements), np.float32)], 1)[0][0]

    def launches(self, kernels: Kernels, bucket: Bucket, deterministic: bool) -> list[Launch]:
        device, pool, launches = self._device, self._cold_pool(), list[Launch]()
        inputs = [device.put(x) for x in self._inputs(np.arange(bucket.rows) % self.size)]
        *before, out = device.arguments(kernels.main, inputs, deterministic)[0]
        sequences = np.repeat(np.arange(bucket.sequences, dtype=np.int32), bucket.tokens)
        for first in range(0, pool.shape[0] - bucket.sequences + 1, bucket.sequences):
            plan = plan_runs(sequences, first + np.arange(bucket.sequences)), first + sequences
            launches.append(
                [(kernels.main.function, (*before, *(device.put(x).tensor for x in plan), pool, out))]
            )
        return launches

    def release(self) -> None:
        self._cold_pool.cache_clear()
