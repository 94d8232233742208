"""A GPU's runner with some weights on the host. Attention, the KV cache and sampling stay on the card."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import SLOT_PREFIX, Library, Manifest, Parameter
from tvm_stack.ops import Embed
from tvm_stack.runtime.batch import Batch
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.gpu_runner import GpuRunner
from tvm_stack.runtime.memory import MemoryPlan
from tvm_stack.runtime.offload.crossing import Crossing
from tvm_stack.runtime.offload.report import describe
from tvm_stack.runtime.offload.stand_ins import CopiedMatmul, HostMatmul, HostTable
from tvm_stack.runtime.program import Program, loading
from tvm_stack.runtime.queue import Tensor
from tvm_stack.runtime.tensors import host_tensor, load_weights, read_stored

StandIn = HostTable | HostMatmul | CopiedMatmul


class HostWeights:
    """The VM keeps this through its slots, so it must not keep the VM or the runner."""

    crossing: Crossing  # the runner sets it, once it has a queue

    def __init__(self, folder: Path, manifest: Manifest, choice: Choice, threads: int) -> None:
        library, split, program = choice.library, choice.split, Program(folder, choice)
        assert split
        self._split, self._device, self.tracing = split, program.device, False
        # The VM passes these for a moved parameter's arrays. A kernel that got one would refuse it.
        self.marks = {
            each.index: [host_tensor((1,))[1] for _ in library.parameters[each.index].arrays]
            for each in split.moved
        }
        self._moved = {self.marks[each.index][0]: each for each in split.moved}
        self._on_host: dict[int, HostTable | HostMatmul] = {}
        self._copied: dict[int, CopiedMatmul] = {}

        def load(owner: Library, parameters: Sequence[Parameter], by: Program) -> list[list[Tensor]]:
            part = replace(owner, parameters=tuple(parameters))
            tensors = iter(load_weights(folder, manifest, part, by, threads, to_host=True))
            return [[next(tensors) for _ in each.arrays] for each in parameters]

        weights = {weight.name: weight for weight in manifest.weights}
        for each in (each for each in split.moved if isinstance(each.op, Embed)):
            weight = weights[library.parameters[each.index].weight]
            self._on_host[each.index] = HostTable(weight, read_stored(folder, manifest, weight))
        if split.host:
            cpu = Program(folder, Choice(split.host, 0, files=choice.files))
            twins = [(each, each.twin) for each in split.moved if each.twin]
            matrices = load(split.host, [twin.parameter for _, twin in twins], cpu)
            for (each, twin), matrix in zip(twins, matrices, strict=True):
                assert not isinstance(each.op, Embed)
                limits = threads, split.host.max_step_tokens
                arrays = len(self.marks[each.index])
                self._on_host[each.index] = HostMatmul(each.op, arrays, twin, matrix, cpu, *limits)
        parameters = [library.parameters[each.index] for each in split.copied]
        matrices = load(library, parameters, program)
        window = [tvm.runtime.empty(each.shape, each.dtype, program.device) for each in split.window(library)]
        for each, parameter, matrix in zip(split.copied, parameters, matrices, strict=True):
            assert not isinstance(each.op, Embed)
            kernel, layout = program.function(each.kernel), list(map(np.from_dlpack, matrix))
            self._copied[each.index] = CopiedMatmul(each.op, kernel, layout, window, bool(parameter.pack))
        self.kernels = {each.kernel: program.function(each.kernel) for each in split.moved}

    def slots(self) -> dict[str, Callable[..., None]]:
        """One kernel serves all layers, so its slot looks at the matrix that each call has."""

        def slot(kernel: Any) -> Callable[..., None]:
            def call(*arguments: Any) -> None:
                if not (stand_in := self.stand_in(arguments)):
                    kernel(*arguments)
                elif not self.tracing:
                    stand_in(self.crossing, arguments)
                else:  # a trace launches outside the queue
                    self._device.sync()
                    with (queue := self.crossing.queue).current():
                        stand_in(self.crossing, arguments)
                        queue.finish()

            return call

        return {SLOT_PREFIX + name: slot(kernel) for name, kernel in self.kernels.items()}

    def stand_in(self, arguments: Sequence[Any]) -> StandIn | None:
        """What takes a call with those arguments. None if its matrix is on the card."""
        if len(arguments) < 2 or not (moved := self._moved.get(arguments[1])):
            return None
        if moved.kind == "table" or self._split.on_cpu(moved, arguments[0].shape[0]):
            return self._on_host[moved.index]
        return self._copied[moved.index]


class SplitRunner(GpuRunner):
    _waits = "the host works within each step"

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        choice: Choice,
        plan: MemoryPlan,
        threads: int,
        deterministic: bool = False,
    ) -> None:
        # First, since packing a matrix takes room on the card.
        with loading(folder, choice):
            self.host = HostWeights(folder, manifest, choice, threads)
        self._externals = self.host.slots()
        super().__init__(folder, manifest, choice, plan, threads, deterministic)
        self.host.crossing = Crossing(self._queue, (x for x in self.weights if x.device == self._device))
        self.offload = describe(choice, plan, threads)

    @property
    def summary(self) -> str:
        return "\n".join([super().summary, *self.offload.lines])

    def trace(self, batch: Batch, observe: Callable[[str, bool, Sequence[Any]], None]) -> None:
        self.host.tracing = True
        try:
            super().trace(batch, observe)
        finally:
            self.host.tracing = False

    def _load_weights(self, folder: Path, manifest: Manifest) -> list[Tensor]:
        library, marks = self.choice.library, self.host.marks
        assert self.choice.split
        part = replace(library, parameters=self.choice.split.resident(library))
        tensors = iter(load_weights(folder, manifest, part, self._program, self.threads))
        return [
            tensor
            for index, each in enumerate(library.parameters)
            for tensor in marks.get(index) or [next(tensors) for _ in each.arrays]
        ]
