"""One rank's step. Rank 0 sends each batch to the others, and all run it together."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import ALL_REDUCE, Manifest
from tvm_stack.errors import GenerationError, first_line
from tvm_stack.runtime.batch import Batch, Draw
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import MemoryPlan
from tvm_stack.runtime.parallel.group import Group
from tvm_stack.runtime.runner import VmRunner


class RankRunner(VmRunner):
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
        super().__init__(folder, manifest, choice, plan, threads, deterministic)
        self.group, self._direct = group, direct
        self.failed_first = False  # in a step of its own, and not for the loss of another rank
        self.after_close: Callable[[], None] = lambda: None
        self._rows: Iterator[int | NDArray[np.float32]] = iter(())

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

    def submit(self, batch: Batch, draws: Sequence[Draw | None] | None = None) -> None:
        with self._step(batch):
            super().submit(batch)
        self._rows = super().results()

    def results(self) -> Iterator[int | NDArray[np.float32]]:
        while True:
            with self._together():
                row = next(self._rows, None)
            if row is None:
                return
            yield row

    def reset(self) -> None:
        """An unread step stays, since the other ranks wait for its head."""

    def trace(self, batch: Batch, observe: Callable[[str, bool, Sequence[Any]], None]) -> None:
        """Traces this rank's kernels. The others run the step as usual."""
        with self._step(batch):
            super().trace(batch, observe)

    def follow(self) -> None:
        """The other ranks call this, and run rank 0's steps until it closes."""
        while len(message := self.group.broadcast(None)):
            self.submit(_decode(message))
            deque(self.results(), maxlen=0)

    def watch(self, on_failure: Callable[[str], None]) -> None:
        self.group.on_failure = on_failure
        if self.group.failure:
            on_failure(self.group.failure)

    def close(self) -> None:
        with suppress(GenerationError):
            self._announce(np.zeros(0, np.int32))
        self.group.close()
        self.after_close()

    @contextmanager
    def _step(self, batch: Batch) -> Iterator[None]:
        if self.group.place.rank == 0:
            self._announce(_encode(self._checked(batch)))
        with self._together():
            yield

    def _announce(self, message: NDArray[np.int32]) -> None:
        deque(self.results(), maxlen=0)  # the others run every chunk of a head, read or not
        self.group.broadcast(message)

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
            self._device.sync()
            self.group.all_reduce(term, out, self.deterministic)
        else:
            total = np.empty(tuple(term.shape), np.float32)
            self.group.all_reduce(term.numpy(), total, self.deterministic)
            out.copyfrom(total)


def _encode(batch: Batch) -> NDArray[np.int32]:
    sizes = [len(batch.tokens), len(batch.wanted), len(batch.lengths), *batch.tables.shape]
    parts = batch.tokens, batch.positions, batch.sequences, batch.wanted, batch.lengths, batch.tables.ravel()
    return np.concatenate([sizes, *parts], dtype=np.int32)


def _decode(message: NDArray[np.int32]) -> Batch:
    (count, rows, stated, *shape), rest = message[:6].tolist(), message[6:]
    ends = np.cumsum([count, count, count, rows, stated])
    tokens, positions, sequences, wanted, lengths, flat = np.split(rest, ends)
    return Batch(tokens, positions, sequences, flat.reshape(shape), wanted, lengths)
