"""A tensor model on the Relax VM."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from numpy.typing import NDArray
from tvm.runtime.vm import VirtualMachine, VMInstrumentReturnKind

from tvm_stack.artifact.conditions import evaluate
from tvm_stack.artifact.entry_points import PACKED
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import RequestError
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.loaded import LoadedProgram
from tvm_stack.runtime.memory import format_bytes, parameter_bytes
from tvm_stack.runtime.program import loading
from tvm_stack.runtime.tensors import host_tensor
from tvm_stack.runtime.threads import Workers, helped

# TVM's pool lends a buffer again only for the very same size, so each new shape adds a set of them.
_POOLED_SHAPES = 4


class TensorRunner(LoadedProgram):
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        choice: Choice,
        threads: int,
        deterministic: bool = False,
    ) -> None:
        super().__init__(folder, manifest, choice, threads, deterministic, pooled=True)
        with loading(folder, choice):
            self._functions = {
                name: self._entry_point(name, self._vm) for name in choice.library.entry_points
            }
        self.packs = PACKED in self._functions
        self._workers = Workers(threads)
        self.on_any_thread = choice.kind == "cpu" and self._workers.are_shared
        self._info = manifest.tensors
        self._dtypes = [np.dtype(spec.dtype) for spec in manifest.tensors.outputs]
        self._pauses: list[Callable[[], None]] = []  # of the run in progress
        self._pausing: VirtualMachine | None = None
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()

    @property
    def summary(self) -> str:
        return self._summary(f"{format_bytes(parameter_bytes(self.choice.library))} of weights")

    def run(
        self, inputs: Sequence[NDArray[Any]], pause: Callable[[], None] | None = None
    ) -> list[NDArray[Any]]:
        if pause is None:
            return self._run(self._functions[self._name(inputs)], inputs)
        self._pausing = self._pausing or self._pausing_vm()
        self._pauses[:] = [pause]
        try:
            return self._run(self._entry_point(self._name(inputs), self._pausing), inputs)
        finally:
            self._pauses.clear()

    def trace(
        self, inputs: Sequence[NDArray[Any]], take: Callable[[str, Any, Sequence[Any]], bool]
    ) -> list[NDArray[Any]]:
        """A slow run that offers each call to take(name, function, arguments), which says if it made it."""

        def observe(name: str, function: Any, before: bool, arguments: Sequence[Any]) -> bool:
            return before and take(name, function, arguments)

        return self._run(self._entry_point(self._name(inputs), self._traced_vm(observe, pooled=True)), inputs)

    def _pausing_vm(self) -> VirtualMachine:
        # Python cannot collect a cycle that passes through the VM, so this does not keep the runner.
        pauses, gpu = self._pauses, None if self.choice.kind == "cpu" else self._device
        go_on = int(VMInstrumentReturnKind.NO_OP)

        def instrument(_: Any, name: str, before: bool, *arguments: Any) -> int:
            if not before and not name.startswith("vm.builtin."):
                if gpu is not None:
                    gpu.sync()
                pauses[0]()
            return go_on

        vm = self._program.virtual_machine(pooled=True)
        vm.set_instrument(instrument)
        return vm

    def _name(self, inputs: Sequence[NDArray[Any]]) -> str:
        return PACKED if len(inputs) > len(self._info.inputs) else "main"

    def _run(self, main: Any, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        shapes = tuple(array.shape for array in inputs)
        if shapes not in self._shapes and len(self._shapes) >= _POOLED_SHAPES:
            self.empty_pool()
        self._shapes.add(shapes)
        # A library takes and gives bf16 as f32.
        arrays = [x.astype(np.float32) if x.dtype == ml_dtypes.bfloat16 else x for x in inputs]
        with helped(self._workers):
            outputs = main(inputs=list(map(self._to_device, arrays)))
        if self._info.checks:
            outputs, count = list(outputs), len(self._dtypes)
            self._check_values(shapes[: len(self._info.inputs)], outputs[count:])
            del outputs[count:]
        return [self._to_host(x, dtype) for x, dtype in zip(outputs, self._dtypes, strict=True)]

    def _to_device(self, array: NDArray[Any]) -> Any:
        if self.choice.kind == "cpu" and array.size:  # a kernel refuses the strides of an empty array
            copy, tensor = host_tensor(array.shape, array.dtype)
            copy[...] = array
            return tensor
        return tvm.runtime.tensor(np.asarray(array, order="C"), self._device)

    def _to_host(self, tensor: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        """A copy, as the tensor's memory belongs to the pool or the weights."""
        if self.choice.kind == "cpu":
            return np.from_dlpack(tensor).astype(dtype)
        return tensor.numpy().astype(dtype, copy=False)

    def _check_values(self, shapes: Sequence[Sequence[int]], extremes: Sequence[Any]) -> None:
        """Each of the `extremes` is the largest of some computed values, and -1 less the smallest."""
        pairs = (
            zip(spec.shape, shape, strict=True) for spec, shape in zip(self._info.inputs, shapes, strict=True)
        )
        sizes = {name: size for axes in pairs for name, size in axes if isinstance(name, str)}
        for check, found in zip(self._info.checks, extremes, strict=True):
            high, flipped = found.numpy().tolist()
            least, most = evaluate(check.least, sizes), evaluate(check.most, sizes)
            if high > most or ~flipped < least:
                value = f" {high if high > most else ~flipped}, which must be from {least} to {most}"
                raise RequestError(
                    f"The model cannot run on these inputs: {check.problem}{'' if check.flags else value}. "
                    "Correct the inputs that this is computed from.",
                    "inputs",
                )

    def close(self) -> None:
        self._vm, self._functions, self.weights, self._constants = None, {}, None, {}
        self._pausing = None
        self._workers = Workers(1)  # which ends the others
        self.empty_pool()

    def empty_pool(self) -> None:
        """Frees the pooled buffers that no model is using."""
        self._shapes.clear()
        tvm.get_global_func("vm.builtin.memory_manager.clear")()
