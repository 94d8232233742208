"""One rank's step. Rank 0 sends each batch to the others, and all run it together."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import ALL_REDUCE, Manifest
from tvm_stack.errors import GenerationError, first_line
from tvm_stack.runtime.batch import Batch, Draw, Result
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import MemoryPlan
from tvm_stack.runtime.parallel.group import Group
from tvm_stack.runtime.parallel.messages import Order, decode, encode
from tvm_stack.runtime.runner import VmRunner


def current_stream(device: Any) -> int:
    """The one that this thread's kernels go to. 0 is the device's default."""
    return tvm_ffi.get_raw_stream(device)


class RankRunner(VmRunner, ABC):
    """An error within a step ends the whole group, since the ranks would no longer be in step."""

    has_ranks = True

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        choice: Choice,
        plan: MemoryPlan,
        threads: int,
        deterministic: bool,
        group: Group,
        direct: bool,
    ) -> None:
        """`manifest` is the rank's own. Unless `direct`, a GPU's terms go through the host."""
        runner = weakref.proxy(self)  # Python cannot collect a cycle that passes through the VM

        def through_torch(term: tvm.runtime.Tensor, *rest: tvm.runtime.Tensor) -> None:
            runner._all_reduce(term, rest[-1])

        self._externals = {ALL_REDUCE: group.board.all_reduce if group.board else through_torch}
        self.group, self._direct, self._has_towers = group, direct, group.place.rank == 0
        self.failed_first = False  # in a step of its own, and not for the loss of another rank
        self.after_close: Callable[[], None] = lambda: None
        super().__init__(folder, manifest, choice, plan, threads, deterministic)

    @property
    def summary(self) -> str:
        place = self.group.place
        if self.group.board:
            way = "shared memory"
        elif self.choice.kind == "cpu" and place.local_size == place.size:
            way = "Gloo, which is slow. For shared memory, run `tvmstack build ARTIFACT --target cpu`"
        elif self.choice.kind == "cpu":
            way = "Gloo"
        elif self._direct:
            way = f"{'RCCL' if self.choice.kind == 'rocm' else 'NCCL'}, which has not been proven on hardware"
        else:
            way = f"Gloo through host memory, which is slow: torch has none for {self.choice.kind} here"
        return f"{super().summary}\nThat is rank 0 of {place.size}. The ranks add up by {way}."

    def trace(self, batch: Batch, observe: Callable[[str, bool, Sequence[Any]], None]) -> None:
        """Only this rank's kernels are observed."""
        with self._ordering(Order.TRACE, encode(self._checked(batch))):
            super().trace(batch, observe)

    def follow(self) -> None:
        """The other ranks call this, and run rank 0's steps until it closes."""
        while (order := Order((message := self.group.broadcast(None))[0])) is not Order.CLOSE:
            self._obey(order, message[1:])

    def watch(self, on_failure: Callable[[str], None]) -> None:
        self.group.on_failure = on_failure
        if self.group.failure:
            on_failure(self.group.failure)

    def close(self) -> None:
        with suppress(GenerationError):
            self._announce(Order.CLOSE, np.zeros(0, np.int32))
        super().close()
        self.group.close()
        self.after_close()

    def _obey(self, order: Order, numbers: NDArray[np.int32]) -> None:
        assert order is Order.TRACE
        self.trace(decode(numbers), lambda *_: None)

    @abstractmethod
    def _catch_up(self) -> None:
        """The others run every chunk of a head, read or not, and wait for rank 0 to do so too."""

    @contextmanager
    def _ordering(self, order: Order, numbers: NDArray[np.int32]) -> Iterator[None]:
        """Work that all the ranks do together."""
        if self.group.place.rank == 0:
            self._announce(order, numbers)
        with self._together():
            yield

    def _announce(self, order: Order, numbers: NDArray[np.int32]) -> None:
        self._catch_up()
        self.group.broadcast(np.concatenate([[order], numbers], dtype=np.int32))

    def _in_step(self, rows: Iterator[Result]) -> Iterator[Result]:
        while True:
            with self._together():
                row = next(rows, None)
                self.group.raise_failure()  # an aborted collective ends too, with any values
            if row is None:
                return
            yield row

    @contextmanager
    def _together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failed_first |= self.group.failure is None
            self.group.fail(f"Rank {self.group.place.rank} failed in a step: {first_line(error)}.")
            if isinstance(error, Exception):  # which has lost its type in the VM
                raise GenerationError(self.group.failure) from error
            raise

    def _all_reduce(self, term: tvm.runtime.Tensor, out: tvm.runtime.Tensor) -> None:
        if self.choice.kind == "cpu":
            self.group.all_reduce(term, out, ordered=True)
        elif self._direct:
            self.group.all_reduce(term, out, self.deterministic, current_stream(self._device))
        else:
            total = np.empty(tuple(term.shape), np.float32)
            self.group.all_reduce(term.numpy(), total, self.deterministic)
            out.copyfrom(total)


class PlainRankRunner(RankRunner):
    """For a library without step functions, as a CPU's is."""

    _rows: Iterator[Result] = iter(())

    def submit(self, batch: Batch, draws: Sequence[Draw | None] | None = None) -> None:
        with self._ordering(Order.STEP, encode(self._checked(batch))):
            super().submit(batch)
        self._rows = super().results()

    def results(self) -> Iterator[Result]:
        return self._in_step(self._rows)

    def reset(self) -> None:
        """An unread step stays, since the other ranks wait for its head."""

    def _obey(self, order: Order, numbers: NDArray[np.int32]) -> None:
        if order is Order.TRACE:
            super()._obey(order, numbers)
        else:
            self.submit(decode(numbers))
            self._catch_up()

    def _catch_up(self) -> None:
        deque(self.results(), maxlen=0)
