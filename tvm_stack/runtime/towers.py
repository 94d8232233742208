"""A language model's towers, on the decoder's device and within its memory plan."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import Modality, tower_folder
from tvm_stack.errors import RequestError
from tvm_stack.runtime.batch import Pause
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import format_bytes
from tvm_stack.runtime.tensor.memory import Shapes, StepMemory
from tvm_stack.runtime.tensor.runner import TensorRunner
from tvm_stack.runtime.threads import start_workers
from tvm_stack.runtime.tower_plan import most_pieces, tower_choices


class Scratch:
    """The towers' share of TVM's pool, which keeps a set of buffers for each shape that has run."""

    def __init__(self, room: int) -> None:
        self.room = room  # bytes
        self._pooled: dict[tuple[Modality, Shapes], int] = {}

    def take(self, modality: Modality, shapes: Shapes, size: int, empty_pool: Callable[[], None]) -> None:
        self._pooled[modality, shapes] = size
        if sum(self._pooled.values()) > self.room:
            empty_pool()
            self._pooled = {(modality, shapes): size}


class VmTower:
    def __init__(
        self,
        modality: Modality,
        runner: TensorRunner,
        manifest: Manifest,
        scratch: Scratch,
        wait_for_decoder: Callable[[], None],
    ) -> None:
        """On a GPU the decoder has its own queue, whose work may still use buffers that are in the pool."""
        self.runner, self.info = runner, manifest.tensors
        self._modality, self._scratch, self._wait_for_decoder = modality, scratch, wait_for_decoder
        self._memory = StepMemory(self.info, runner.choice.library.buffers)
        self._pace = math.inf  # the last run's seconds for each byte of its input

    def encode(self, inputs: Sequence[NDArray[Any]], pause: Pause | None = None) -> NDArray[np.float32]:
        if (count := most_pieces(self.info, self.runner.choice)) is None:
            return self._run(inputs, pause)
        while (
            count > 1 and self._memory.step_bytes(_shapes([x[:count] for x in inputs])) > self._scratch.room
        ):
            count -= 1
        starts = range(0, len(inputs[0]), count)
        return np.concatenate([self._run([x[at : at + count] for x in inputs], pause) for at in starts])

    def _run(self, inputs: Sequence[NDArray[Any]], pause: Pause | None) -> NDArray[np.float32]:
        shapes, paused = _shapes(inputs), 0.0
        if (size := self._memory.step_bytes(shapes)) > self._scratch.room:
            raise RequestError(
                f"It needs {format_bytes(size)} of scratch memory, and the plan has "
                f"{format_bytes(self._scratch.room)}. Send a smaller one, or raise --memory."
            )

        def give_way() -> None:
            nonlocal paused
            began = time.perf_counter()
            if pause and pause():
                self._wait_for_decoder()
                paused += time.perf_counter() - began

        start_workers(self.runner.threads)
        self._wait_for_decoder()
        amount = max(self._memory.input_bytes(shapes), 1)
        # Stopping between kernels has a price, which a run that ends soon enough does not pay.
        watched = pause is not None and not pause.allows(self._pace * amount)
        give_way()
        self._scratch.take(self._modality, shapes, size, self.runner.empty_pool)
        began, paused = time.perf_counter(), 0.0
        (rows,) = self.runner.run(inputs, give_way if watched else None)
        self._pace = (time.perf_counter() - began - paused) / amount
        return rows.reshape(-1, rows.shape[-1])


def load_towers(
    folder: Path,
    manifest: Manifest,
    decoder: Choice,
    room: int,
    threads: int,
    deterministic: bool,
    wait_for_decoder: Callable[[], None],
) -> dict[Modality, VmTower]:
    towers, scratch = {}, Scratch(room)
    for modality, choice in tower_choices(manifest, decoder).items():
        own = manifest.of_tower(modality)
        runner = TensorRunner(folder / tower_folder(modality), own, choice, threads, deterministic)
        towers[modality] = VmTower(modality, runner, own, scratch, wait_for_decoder)
    return towers


def _shapes(inputs: Sequence[NDArray[Any]]) -> Shapes:
    return tuple(array.shape for array in inputs)
