"""Single kernels on the device under test: calling them between guards, and timing them."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from tvm_stack.formats import ArrayType
from tvm_stack.measure.catalog import Param
from tvm_stack.measure.compare import Array
from tvm_stack.measure.verdict import Rejected
from tvm_stack.ops import COUNTERS, DETERMINISTIC, SCRATCH
from tvm_stack.runtime.gpu_runner import QUEUES
from tvm_stack.runtime.queue import PlainQueue
from tvm_stack.runtime.tensors import host_arrays

Launch = list[tuple[Any, Sequence[Any]]]  # functions with their arguments, to be called in order

UNWRITTEN = 0xFF  # a float of any type is NaN if every byte is this
_GUARD = 4096  # bytes
_ALIGNMENT = 64
_SAMPLE_SECONDS = 0.002
_AFTER_INPUTS = DETERMINISTIC, COUNTERS, SCRATCH


def unwritten(shape: Sequence[int], dtype: str) -> Array:
    return (
        np.full(math.prod(shape) * np.dtype(dtype).itemsize, UNWRITTEN, np.uint8).view(dtype).reshape(shape)
    )


class Guarded:
    """An array on the device between guard bytes. On a GPU it starts its buffer, so they only follow it."""

    def __init__(self, device: Any, array: Array, on_host: bool) -> None:
        self.given, self._start = np.ascontiguousarray(array), _GUARD * on_host
        size = -(-(self._start + array.nbytes + _GUARD) // _ALIGNMENT) * _ALIGNMENT
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        self._memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        self._memory[: self._start] = self._memory[self._start + array.nbytes :] = UNWRITTEN
        self._values[...] = self.given
        self._buffer = None if on_host else tvm.runtime.tensor(self._memory, device)
        if self._buffer is None:
            self.tensor = tvm.runtime.from_dlpack(self._values)
        else:
            self.tensor = self._buffer._create_view(array.shape, array.dtype.name)

    @property
    def _values(self) -> Array:
        return (
            self._memory[self._start :][: self.given.nbytes].view(self.given.dtype).reshape(self.given.shape)
        )

    def read(self, name: str) -> Array:
        if self._buffer is not None:
            self._memory = self._buffer.numpy()
        guards = self._memory[: self._start], self._memory[self._start + self.given.nbytes :]
        if any((guard != UNWRITTEN).any() for guard in guards):
            raise Rejected("wrong", f"it writes outside its parameter `{name}`")
        return self._values

    def check_unchanged(self, name: str) -> None:
        if not np.array_equal(_words(self.read(name)), _words(self.given)):
            raise Rejected("wrong", f"it changes its input `{name}`")


def _words(array: Array) -> Array:
    """Views the array's bits as the widest integers that they fill."""
    return array.reshape(-1).view(np.uint8).view(f"u{math.gcd(array.nbytes, 8)}")


@dataclass(frozen=True, eq=False)
class Kernel:
    params: Sequence[Param]
    function: Any

    def unwritten(self, index: int, rows: int) -> Array:
        kind = self.params[index].array_type(rows)
        return unwritten(kind.shape, kind.dtype)

    @property
    def names(self) -> list[str]:
        return [param.name for param in self.params]


class Device:
    def __init__(self, kind: str, device: Any) -> None:
        self.on_host, self._device = kind == "cpu", device
        self._queue = PlainQueue(device) if self.on_host else QUEUES[kind](device)
        self._turns = itertools.count()  # shared, so that no kernel finds in cache what another just read

    def put(self, array: Array) -> Guarded:
        return Guarded(self._device, array, self.on_host)

    def call(self, kernel: Kernel, inputs: Sequence[Array | Guarded], deterministic: bool = True) -> Array:
        """The output, which starts as NaN. An input that is already `Guarded` is for the caller to check."""
        return self.outputs(kernel, inputs, deterministic)[kernel.names[-1]]

    def outputs(
        self, kernel: Kernel, inputs: Sequence[Array | Guarded], deterministic: bool
    ) -> dict[str, Array]:
        """As `call`, but it gives all that the kernel writes, by name."""
        placed = [x if isinstance(x, Guarded) else self.put(x) for x in inputs]
        arguments, outputs = self.arguments(kernel, placed, deterministic)
        kernel.function(*arguments)
        self._device.sync()
        for name, given, x in zip(kernel.names, inputs, placed, strict=False):
            if given is not x:
                x.check_unchanged(name)
        found = {name: x.read(name) for name, x in outputs}
        if COUNTERS in found and found[COUNTERS].any():
            raise Rejected("wrong", f"it does not leave its `{COUNTERS}` at zero")
        return found

    def arguments(
        self, kernel: Kernel, inputs: Sequence[Guarded], deterministic: bool = False
    ) -> tuple[list[Any], list[tuple[str, Guarded]]]:
        """Returns all of a call's arguments, and those of them that it may write."""
        rows, names = len(inputs[0].given), kernel.names
        last = max(len(names) - 1, len(inputs))  # a kernel that only changes a pool has no output
        first = next((i for i, name in enumerate(names) if name in _AFTER_INPUTS), last)
        written = {
            x: kernel.unwritten(i, rows) for i, x in enumerate(names) if i >= first and x != DETERMINISTIC
        }
        outputs = [
            (name, self.put(np.zeros_like(x) if name == COUNTERS else x)) for name, x in written.items()
        ]
        switch = [int(deterministic)] if DETERMINISTIC in names else []
        return [*(x.tensor for x in inputs), *switch, *(x.tensor for _, x in outputs)], outputs

    def copies(self, arrays: Sequence[Array], count: int) -> list[list[Any]]:
        """Copies the arrays `count` times, into such memory as a loaded model's weights have."""
        if not self.on_host:
            return [[tvm.runtime.tensor(array, self._device) for array in arrays] for _ in range(count)]
        kinds = [ArrayType(array.shape, array.dtype.name) for array in arrays]
        places = iter(host_arrays(kinds * count, huge_pages=True))

        def copy(array: Array) -> Any:
            np.copyto(place := next(places), array)
            return tvm.runtime.from_dlpack(place)

        return [list(map(copy, arrays)) for _ in range(count)]

    def timer(self, launches: Sequence[Launch]) -> Callable[[], float]:
        """Each call gives the seconds of one launch, as the mean of some that are taken in turn."""

        def run(some: Sequence[Launch]) -> None:
            for launch in some:
                for function, arguments in launch:
                    function(*arguments)

        replay = None
        if self._queue.records:  # without a recording, Python would be what is timed
            self._device.sync()  # the queue does not wait for the copies that made the arguments
            with self._queue.current():
                run(launches[:1])  # this loads the kernels
                replay = self._queue.record(lambda: run(launches))

        def work() -> None:
            """This closure keeps the tensors alive, since a recording has only their addresses."""
            if replay:
                replay()
            else:
                run([launches[next(self._turns) % len(launches)]])

        def seconds(repeats: int) -> float:
            with self._queue.current():
                start = time.perf_counter()
                for _ in range(repeats):
                    work()
                self._queue.finish()
                return (time.perf_counter() - start) / repeats

        first = seconds(1)
        repeats = math.ceil(_SAMPLE_SECONDS / (first if first > _SAMPLE_SECONDS else seconds(2)))
        return lambda: seconds(repeats) / (len(launches) if replay else 1)
