"""Checking and timing the variants of a model's kernels, one subject at a time."""

import functools
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from tvm_stack.measure.attention_workload import AttentionWorkload
from tvm_stack.measure.catalog import Catalog, Function, symbol_of
from tvm_stack.measure.clock import Contention
from tvm_stack.measure.device import Device, Kernel
from tvm_stack.measure.gate import Gate
from tvm_stack.measure.matmul_workload import MatmulWorkload
from tvm_stack.measure.recurrent_workload import RecurrentWorkload
from tvm_stack.measure.subjects import Bucket, Effort, Subject, TunedOp
from tvm_stack.measure.verdict import Race
from tvm_stack.measure.worker import doing
from tvm_stack.measure.workloads import Kernels, Workload
from tvm_stack.ops import Attention, Recurrent
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import byte_size
from tvm_stack.runtime.program import Program
from tvm_stack.runtime.threads import start_workers
from tvm_stack.support.host import last_level_cache

_UNKNOWN_CACHE = 2**27  # bytes: more than a GPU's L2, and most processors' last level
_CACHES = 3  # this many times the cache's size passes before a weight is read again
_MOST_COLD = 2**30  # bytes
_SHARE_OF_FREE = 8  # the copies of one layout take at most this part of the free memory
_FEWEST_ROUNDS = 3

Key = TypeVar("Key")  # names a variant


class Orders(NamedTuple):
    """Which of a GPU's two orders of summing are checked. A CPU has only the exact one."""

    exact: bool  # the order of --deterministic, in which all variants must give the same bits
    fast: bool  # the default order, which is then the one that is timed


class Bench(ABC, Generic[Key]):
    """A subclass says where the variants' kernels come from. The methods raise Rejected."""

    def __init__(
        self, folder: Path, choice: Choice, subjects: Mapping[str, Subject], threads: int, orders: Orders
    ) -> None:
        self.program, self.subjects, self._threads = Program(folder, choice), subjects, threads
        self.device = device = Device(choice.kind, self.program.device)
        self._orders = Orders(exact=True, fast=False) if device.on_host else orders
        cache = (last_level_cache() if device.on_host else 0) or _UNKNOWN_CACHE
        # A model that fits in the cache stays there.
        weights = sum(byte_size(array) for each in choice.library.parameters for array in each.arrays)
        self._cold_bytes = min(_CACHES * cache, weights, _MOST_COLD, choice.free_memory() // _SHARE_OF_FREE)
        self._workloads: dict[str, list[Workload]] = {}
        self._gates: dict[str, tuple[Key, list[Gate]]] = {}

    @abstractmethod
    def kernels(self, name: str, key: Key) -> list[Kernels]:
        """A variant's kernels, for each op of the subject."""

    def gate(self, name: str, key: Key, incumbent: Key, effort: Effort) -> None:
        """`incumbent` is the variant whose bits all others must have. It may be `key` itself."""
        workloads, subject = self._ready(name, incumbent), self.subjects[name]
        if name not in self._gates or self._gates[name][0] != incumbent:
            threads = self._threads if self.device.on_host else None
            pairs = zip(workloads, self.kernels(name, incumbent), strict=True)
            gates = [Gate(*pair, subject.most_rows, threads, *self._orders) for pair in pairs]
            self._gates[name] = incumbent, gates
        for gate, kernels in zip(self._gates[name][1], self.kernels(name, key), strict=True):
            start_workers(self._threads)  # only now, since their code comes with the kernels
            gate.check(kernels, effort)

    def timer(self, name: str, key: Key, bucket: Bucket) -> Callable[[], float]:
        """Each call gives the seconds of one call of the variant, on weights or pages that no cache holds."""
        pairs = zip(self._ready(name, key), self.kernels(name, key), strict=True)
        start_workers(self._threads)
        launches = (workload.launches(kernels, bucket, not self._orders.fast) for workload, kernels in pairs)
        timers = list(map(self.device.timer, launches))
        return lambda: statistics.fmean(timer() for timer in timers)

    def race(self, name: str, keys: Sequence[Key], rounds: int, seconds: float = float("inf")) -> Race:
        """The variants take turns, in another order each round. Past `seconds`, it takes fewer rounds."""
        buckets, contention = self.subjects[name].buckets, Contention()
        times: dict[Bucket, list[tuple[float, ...]]] = {}
        end = time.monotonic() + seconds
        for index, bucket in enumerate(buckets):
            timers = []
            for key in keys:
                doing(str(key))
                timers.append(self.timer(name, key, bucket))
            now = time.monotonic()
            own_end, times[bucket] = now + (end - now) / (len(buckets) - index), []
            for turn in range(rounds):
                if turn >= _FEWEST_ROUNDS and time.monotonic() > own_end:
                    break
                taken = {}
                for place in range(len(keys)):
                    which = (place + turn) % len(keys)
                    doing(str(keys[which]))
                    with contention.watching():
                        taken[which] = timers[which]()
                times[bucket].append(tuple(taken[which] for which in range(len(keys))))
        return Race(times, contention.share(self._threads if self.device.on_host else 1))

    def release(self, but: str = "") -> None:
        """Frees the large arrays of all other subjects."""
        for name, workloads in self._workloads.items():
            for workload in workloads if name != but else ():
                workload.release()

    def _ready(self, name: str, key: Key) -> list[Workload]:
        self.release(but=name)
        if name not in self._workloads:
            pairs = zip(self.subjects[name].ops, self.kernels(name, key), strict=True)
            self._workloads[name] = [self._workload(self.subjects[name], *pair) for pair in pairs]
        return self._workloads[name]

    def _workload(self, subject: Subject, op: TunedOp, kernels: Kernels) -> Workload:
        if isinstance(op, Attention):
            return AttentionWorkload(op, subject, self.device, self._cold_bytes)
        if isinstance(op, Recurrent):
            return RecurrentWorkload(op, subject, self.device, self._cold_bytes)
        return MatmulWorkload(op, subject, kernels.quantize, self.device, self._cold_bytes)


class CarriedBench(Bench[str]):
    """A bench for the variants that a library carries, keyed by their names."""

    def __init__(
        self,
        folder: Path,
        choice: Choice,
        catalog: Catalog,
        subjects: Mapping[str, Subject],
        threads: int,
        orders: Orders,
    ) -> None:
        super().__init__(folder, choice, subjects, threads, orders)
        self._catalog, self._library = catalog, choice.library
        self._kernel = functools.cache(self._load)  # variants with one layout then share its packed arrays

    def kernels(self, name: str, key: str) -> list[Kernels]:
        entry = self._catalog[name]

        def kernel(kernel_name: str) -> Kernel:
            return self._kernel(entry.function(key, kernel_name))

        return [
            Kernels(
                kernel(use.main),
                kernel(use.layout) if use.layout else None,
                tuple(kernel(each) for _, each in entry.embeds),
                kernel(use.quantize) if use.quantize else None,
                entry.variant(key).switches,
            )
            for use in entry.uses
        ]

    def _load(self, function: Function) -> Kernel:
        return Kernel(function.params, self.program.load(symbol_of(self._library, function)))
