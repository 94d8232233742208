"""The fastest that this processor reads memory and multiplies, from the probes in a CPU library."""

import time
from typing import Any

import numpy as np
import tvm

from tvm_stack.artifact.probes import PROBE_ROW, READ_PROBE, READ_WORDS
from tvm_stack.formats import ArrayType
from tvm_stack.runtime.tensors import host_arrays
from tvm_stack.runtime.threads import start_workers
from tvm_stack.support.host import free_memory, last_level_cache

# Streams that a thread reads side by side, and the bytes that it prefetches ahead in each.
PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8, 12, 16, 32) for ahead in (0, 256, 512, 2048)]
_FINALISTS = 3
_CACHE_MULTIPLE, _LEAST_BYTES = 16, 2**28
_TASKS = 32  # for each thread: a fast core takes over from a slow one, as it does in the model's kernels
_ITERATIONS = 12_000  # about a millisecond in all: short enough that some run is not interrupted
_TRIES = 20


class CpuProbes:
    """Each figure is the best of several runs, since all that disturbs a run slows it."""

    def __init__(self, module: tvm.runtime.Module, threads: int) -> None:
        self._module, self._threads, self._tasks = module, threads, _TASKS * threads
        self._data: Any = None
        self._patterns = PATTERNS
        wanted = min(max(_CACHE_MULTIPLE * last_level_cache(), _LEAST_BYTES), free_memory() // 2)
        self.buffer_bytes = max(wanted, self._tasks * max(PATTERNS)[0] * READ_WORDS * 4)

    def has(self, probe: str) -> bool:
        return bool(self._module.implements_function(probe, query_imports=True))

    def bandwidth(self) -> float:
        """Bytes/s. The first call tries every pattern, and later ones only the best few."""
        if self._data is None:
            [self._data] = host_arrays([ArrayType((self.buffer_bytes // 4,), "int32")], huge_pages=True)
            self._data.fill(1)  # unwritten pages would all be the same page of zeros
        start_workers(self._threads)
        rates = {pattern: self._read(*pattern) for pattern in self._patterns}
        self._patterns = sorted(rates, key=rates.__getitem__, reverse=True)[:_FINALISTS]
        return max(*rates.values(), *(self._read(*pattern) for pattern in self._patterns))

    def peak(self, probe: str) -> float:
        """Operations/s, where a product and its sum are two."""
        start_workers(self._threads)
        start = tvm.runtime.tensor(np.full((32, 16), 0.5, np.float32).view(np.int32))
        return max(self._rate(probe, start, _ITERATIONS, _ITERATIONS) for _ in range(_TRIES))

    def _read(self, streams: int, ahead: int) -> float:
        # With an odd count of reads, the streams fall in different sets of the caches.
        reads = (len(self._data) // (self._tasks * streams * READ_WORDS) - 1) | 1
        shape = self._tasks, streams, reads * READ_WORDS
        data = tvm.runtime.from_dlpack(self._data[: np.prod(shape)].reshape(shape))
        return self._rate(READ_PROBE, data, ahead // 4, streams * reads)

    def _rate(self, probe: str, source: Any, setting: int, iterations: int) -> float:
        function = self._module.get_function(probe, query_imports=True)
        out = tvm.runtime.empty((self._tasks, PROBE_ROW), "int32")
        start = time.perf_counter()
        function(source, setting, out)
        seconds = time.perf_counter() - start
        return int(out.numpy()[:, 0].sum()) * iterations / seconds
