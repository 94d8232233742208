"""A rank whose step stays on its GPU, as a lone GPU's does.

Only rank 0 has logits, so it alone samples, and it sends its tokens to the others' GPUs. No collective is
recorded in a graph: a step is recorded in pieces, and the ranks add up between them.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.runtime.batch import Batch, Draw, Result, Sampling
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.gpu_runner import GpuRunner
from tvm_stack.runtime.gpu_sampler import first_of
from tvm_stack.runtime.memory import MemoryPlan
from tvm_stack.runtime.orders import Rows
from tvm_stack.runtime.parallel.group import Group
from tvm_stack.runtime.parallel.messages import Order, decode, encode
from tvm_stack.runtime.parallel.runner import RankRunner, current_stream
from tvm_stack.runtime.queue import Tensor
from tvm_stack.runtime.stream_queue import StreamQueue


class GpuRankRunner(RankRunner, GpuRunner):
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
        self._has_logits, self._loaded = group.place.rank == 0, False
        if choice.kind == "vulkan":
            self._waits = "the ranks cannot add up within a Vulkan recording"
        self._owed: Iterator[Any] = iter(())  # calls of the head that the others have made, and this has not
        super().__init__(folder, manifest, choice, plan, threads, deterministic, group, direct)
        self._loaded = True

    @property
    def summary(self) -> str:
        pieces = " Graphs hold the launches between those sums." if self.buckets else ""
        return super().summary + pieces + ("" if self.overlaps else " Steps do not overlap.")

    @property
    def overlaps(self) -> bool:
        return self._direct

    def submit(self, batch: Batch, draws: Sequence[Draw | None] | None = None) -> None:
        batch = self._checked_step(batch, draws)
        with self._ordering(Order.STEP if draws is None else Order.DRAWN_STEP, encode(batch)):
            if batch.tokens.min() < 0:
                self._share_tokens()
            super().submit(batch, draws)

    def results(self) -> Iterator[Result]:
        return self._in_step(super().results())

    def _sample(self, rows: Rows, parts: Sequence[int]) -> None:
        with self._ordering(Order.HEAD, np.array(parts, np.int32)):
            super()._sample(rows, parts)
        self._owed = self._steps[-1].chunks or iter(())

    def _obey(self, order: Order, numbers: NDArray[np.int32]) -> None:
        """It never waits for a step's end, so its GPU has the next one as early as rank 0's does."""
        if order is Order.HEAD:
            self._sample([Sampling()] * int(numbers.sum()), numbers.tolist())
        elif order is Order.TRACE:
            self.reset()
            super()._obey(order, numbers)
        else:
            self._steps.clear()
            batch = decode(numbers)
            self.submit(batch, [Draw()] * len(batch.wanted) if order is Order.DRAWN_STEP else None)

    def _catch_up(self) -> None:
        with self._together(), self._queue.current():
            deque(self._owed, maxlen=0)

    def _share_tokens(self) -> None:
        """Those that rank 0 has drawn in the last step."""
        drawn = first_of(self._buffers["drawn"], len(self._last_tokens))
        with self._queue.current():
            if self._direct:
                self.group.share(drawn, current_stream(self._device))
                return
            self._queue.finish()
            tokens = self.group.broadcast(drawn.numpy() if self._has_logits else None)
            if not self._has_logits:
                drawn.copyfrom(tokens)

    def _all_reduce(self, term: Tensor, out: Tensor) -> None:
        add_up = partial(GpuRankRunner._add_up, weakref.proxy(self), term, out)
        self._queue.between_graphs(add_up) if isinstance(self._queue, StreamQueue) else add_up()

    def _add_up(self, term: Tensor, out: Tensor) -> None:
        """The steps that loading runs add nothing up, since another rank may have failed to load."""
        if not (self._direct and self._loaded):
            self._queue.finish()
        if self._loaded:
            super()._all_reduce(term, out)
        else:
            out.copyfrom(term.numpy())
