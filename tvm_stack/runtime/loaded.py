"""A library and its weights on a device, which the runners of language and tensor models build on."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine, VMInstrumentReturnKind

from tvm_stack.artifact.manifest import SLOT_PREFIX, Manifest
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.program import Program, loading
from tvm_stack.runtime.tensors import load_weights

_SHARE_ALL_CORES = -3  # an affinity mode of TVM's thread pool


class LoadedProgram:
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        choice: Choice,
        threads: int,
        deterministic: bool,
        pooled: bool,
    ) -> None:
        """With `pooled`, the buffers that a call frees are kept for later calls."""
        self.choice, self.threads = choice, threads
        self._program = program = Program(folder, choice)
        self._device, library = program.device, choice.library
        with loading(folder, choice):
            self._vm = program.virtual_machine(pooled)
            self.weights = tvm_ffi.Array(load_weights(folder, manifest, library, program, threads))
        # The arguments that are the same in every call.
        self._constants: dict[str, list[Any]] = {
            "weights": [self.weights],
            "deterministic": [int(deterministic)],
        }
        self._local = threading.local()

    def synchronize(self) -> None:
        self._device.sync()

    def function(self, name: str) -> Any:
        return self._program.function(name)

    def _entry_point(self, name: str, vm: VirtualMachine) -> Callable[..., Any]:
        """The function takes a list of values for each argument's name, and passes those in the manifest."""
        function, arguments, constants = vm[name], self.choice.library.entry_points[name], self._constants

        def call(**given: Sequence[Any]) -> Any:
            values = given | constants
            return function(*[value for argument in arguments for value in values[argument]])

        return call

    def _summary(self, holding: str, details: Sequence[str] = ()) -> str:
        """Says which device was chosen and why. `holding` is such as "a context of 512 tokens"."""
        choice, threads = self.choice, "1 thread" if self.threads == 1 else f"{self.threads} threads"
        place = f"{choice.kind}:{choice.index} ({choice.card.name})" if choice.card else threads
        passed_over = [f"Passed over {reason}." for reason in choice.passed_over]
        running = f"Running {choice.library.target} on {place}, with {holding}."
        return "\n".join([*passed_over, running, *details, *choice.selection.summary])

    def _traced_vm(
        self, observe: Callable[[str, Any, bool, Sequence[Any]], bool | None], pooled: bool
    ) -> VirtualMachine:
        """A slow VM that calls observe(name, function, before, arguments) on both sides of each function.

        A true result before a function means that `observe` has called it.
        """

        def instrument(function: Any, name: str, before: bool, _: Any, *arguments: Any) -> int:
            called = observe(str(name).removeprefix(SLOT_PREFIX), function, before, arguments)
            return int(VMInstrumentReturnKind.SKIP_RUN if called else VMInstrumentReturnKind.NO_OP)

        vm = self._program.virtual_machine(pooled)
        vm.set_instrument(instrument)
        return vm

    def _need_workers(self) -> None:
        if not hasattr(self._local, "has_workers"):
            start_workers(self.threads)
            self._local.has_workers = True


def start_workers(threads: int) -> None:
    """Size the calling thread's pool. Left alone, TVM would take half the cores."""
    # It would also pin its threads, to cores that may not be ours. Unpinned, the list gives only the count.
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    cores = sorted(os.sched_getaffinity(0))
    listed = [str(cores[index % len(cores)]) for index in range(threads)]
    tvm.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, threads, listed)
