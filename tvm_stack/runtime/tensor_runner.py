"""A tensor model on the Relax VM."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray
from tvm.runtime.vm import VMInstrumentReturnKind

from tvm_stack.artifact.conditions import evaluate
from tvm_stack.artifact.manifest import TensorManifest
from tvm_stack.errors import RequestError
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import byte_size, format_bytes
from tvm_stack.runtime.program import Program, kernel_name, loading
from tvm_stack.runtime.runner import start_workers
from tvm_stack.runtime.tensors import load_weights

# TVM's pool lends a buffer again only for the very same size, so each new shape adds a set of them.
_POOLED_SHAPES = 4


class TensorRunner:
    def __init__(
        self,
        folder: Path,
        manifest: TensorManifest,
        choice: Choice,
        threads: int,
        deterministic: bool = False,
    ) -> None:
        library = choice.library
        self.choice, self.threads = choice, threads
        self._program = program = Program(folder, choice)
        self._device = program.device
        with loading(folder, choice):
            self._main = program.virtual_machine(pooled=True)["main"]
            weights = load_weights(folder, manifest, library, program, threads)
        self.weights = tvm_ffi.Array(weights)
        self._constants = [self.weights, int(deterministic)]
        self._info = manifest.tensors
        self._dtypes = [spec.dtype for spec in manifest.tensors.outputs]
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()
        self._local = threading.local()

    @property
    def summary(self) -> str:
        choice, threads = self.choice, f"{self.threads} thread{'s' * (self.threads > 1)}"
        place = f"{choice.kind}:{choice.index} ({choice.card.name})" if choice.card else threads
        weights = sum(byte_size(array) for each in choice.library.parameters for array in each.arrays)
        lines = [
            *(f"Passed over {reason}." for reason in choice.passed_over),
            f"Running {choice.library.target} on {place}, with {format_bytes(weights)} of weights.",
        ]
        return "\n".join([*lines, *choice.selection.summary])

    def run(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        return self._run(self._main, inputs)

    def trace(
        self, inputs: Sequence[NDArray[Any]], take: Callable[[str, Any, Sequence[Any]], bool]
    ) -> list[NDArray[Any]]:
        """A slow run that offers each call to take(name, function, arguments), which says if it made it."""

        def instrument(function: Any, name: str, before: bool, _: Any, *arguments: Any) -> int:
            taken = before and take(kernel_name(name), function, arguments)
            return int(VMInstrumentReturnKind.SKIP_RUN if taken else VMInstrumentReturnKind.NO_OP)

        vm = self._program.virtual_machine(pooled=True)
        vm.set_instrument(instrument)
        return self._run(vm["main"], inputs)

    def synchronize(self) -> None:
        self._device.sync()

    def function(self, name: str) -> Any:
        return self._program.function(name)

    def _run(self, main: Any, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        if not hasattr(self._local, "has_workers"):
            start_workers(self.threads)
            self._local.has_workers = True
        shapes = tuple(array.shape for array in inputs)
        if shapes not in self._shapes and len(self._shapes) >= _POOLED_SHAPES:
            self.empty_pool()
        self._shapes.add(shapes)
        # A library takes and gives bf16 as f32.
        arrays = [
            np.asarray(x, np.float32 if x.dtype.name == "bfloat16" else None, order="C") for x in inputs
        ]
        outputs = main(*(tvm.runtime.tensor(x, self._device) for x in arrays), *self._constants)
        if self._info.checks:
            outputs, count = list(outputs), len(self._dtypes)
            self._check_values(shapes, outputs[count:])
            del outputs[count:]
        return [x.numpy().astype(dtype, copy=False) for x, dtype in zip(outputs, self._dtypes, strict=True)]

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
        self._main, self.weights, self._constants = None, None, []
        self.empty_pool()

    def empty_pool(self) -> None:
        """It frees only buffers that no model is using."""
        self._shapes.clear()
        tvm.get_global_func("vm.builtin.memory_manager.clear")()
