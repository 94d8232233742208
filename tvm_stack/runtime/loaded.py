"""A library and its weights on a device, which the runners of language and tensor models build on."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm.runtime.vm import VirtualMachine, VMInstrumentReturnKind

from tvm_stack.artifact.manifest import SLOT_PREFIX, Manifest
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.program import Program, loading
from tvm_stack.runtime.tensors import load_weights


class LoadedProgram:
    _externals: Mapping[str, Any] = {}  # the functions that the library calls and does not hold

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
        self._device = program.device
        with loading(folder, choice):
            self._vm = program.virtual_machine(pooled, self._externals)
            self._short_vms = {
                most: program.virtual_machine(pooled, self._externals, most)
                for most in choice.selection.short
            }
            self.weights = tvm_ffi.Array(self._load_weights(folder, manifest))
        # The arguments that are the same in every call.
        self._constants: dict[str, list[Any]] = {
            "weights": [self.weights],
            "deterministic": [int(deterministic)],
        }

    def synchronize(self) -> None:
        self._device.sync()

    def function(self, name: str) -> Any:
        return self._program.function(name)

    def _load_weights(self, folder: Path, manifest: Manifest) -> list[Any]:
        return load_weights(folder, manifest, self.choice.library, self._program, self.threads)

    def _entry_point(self, name: str, vm: VirtualMachine) -> Callable[..., Any]:
        """The function takes a list of values for each argument's name, and passes those in the manifest."""
        function, arguments, constants = vm[name], self.choice.library.entry_points[name], self._constants

        def call(**given: Sequence[Any]) -> Any:
            values = given | constants
            return function(*[value for argument in arguments for value in values[argument]])

        return call

    def _sized_entry_point(self, name: str, counted: str) -> Callable[..., Any]:
        """Each call takes the variants that were selected for the length of that argument."""
        usual = self._entry_point(name, self._vm)
        short = {most: self._entry_point(name, vm) for most, vm in self._short_vms.items()}

        def call(**given: Sequence[Any]) -> Any:
            count = given[counted][0].shape[0]
            return next((own for most, own in short.items() if count <= most), usual)(**given)

        return call if short else usual

    def _summary(self, holding: str, details: Sequence[str] = ()) -> str:
        """Says which device was chosen and why. `holding` is such as "a context of 512 tokens"."""
        choice, threads = self.choice, "1 thread" if self.threads == 1 else f"{self.threads} threads"
        place = f"{choice.kind}:{choice.index} ({choice.card.name})" if choice.card else threads
        passed_over = [f"Passed over {reason}." for reason in choice.passed_over]
        running = f"Running {choice.library.target} on {place}, with {holding}."
        return "\n".join([*passed_over, running, *details, *choice.selection.summary])

    def _traced_vm(
        self,
        observe: Callable[[str, Any, bool, Sequence[Any]], bool | None],
        pooled: bool,
        tokens: int | None = None,
    ) -> VirtualMachine:
        """A slow VM that calls observe(name, function, before, arguments) on both sides of each function.

        A true result before a function means that `observe` has called it.
        """

        def instrument(function: Any, name: str, before: bool, _: Any, *arguments: Any) -> int:
            called = observe(str(name).removeprefix(SLOT_PREFIX), function, before, arguments)
            return int(VMInstrumentReturnKind.SKIP_RUN if called else VMInstrumentReturnKind.NO_OP)

        vm = self._program.virtual_machine(pooled, self._externals, tokens)
        vm.set_instrument(instrument)
        return vm
