"""Putting a checked tensor model on a device."""

from pathlib import Path
from typing import TYPE_CHECKING

from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.devices import Choice, first_that_loads
from tvm_stack.runtime.memory import SHARE_OF_FREE, format_bytes, parameter_bytes, parse_bytes
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.preparer import Preparer
from tvm_stack.runtime.tensor.memory import StepMemory
from tvm_stack.support.host import thread_count
from tvm_stack.support.tvm_import import import_tvm

if TYPE_CHECKING:
    from tvm_stack.runtime.tensor.runner import TensorRunner


def load_tensor_step(
    folder: Path, manifest: Manifest, options: LoadOptions, preparer: Preparer
) -> "TensorRunner":
    threads = thread_count(options.threads)

    def load(choice: Choice) -> "TensorRunner":
        choice = preparer.prepared(folder, manifest, choice, threads)
        check_room(choice.library, choice.free_memory(), options.memory)
        import_tvm()
        from tvm_stack.runtime.tensor.runner import TensorRunner

        return TensorRunner(folder, manifest, choice, threads, options.deterministic)

    return first_that_loads(
        manifest, options.device, load, lambda choice: preparer.seconds(folder, manifest, choice, threads)
    )


def check_room(library: Library, free: int, limit: int | str | None) -> None:
    """Raises unless the weights fit. What a run needs beside them depends on its shapes."""
    needed = parameter_bytes(library)
    budget = free if limit is None else min(parse_bytes(limit), free)
    if needed > budget:
        raise DeviceError(
            f"The weights take {format_bytes(needed)}, and only {format_bytes(budget)} is "
            f"{'free' if budget == free else 'allowed by --memory'}. "
            "Give it more memory, or build with a smaller --quant."
        )


def step_memory(manifest: Manifest, choice: Choice, limit: int | str | None) -> StepMemory:
    """Measures the room for a step, once the model is on its device."""
    free, library = choice.free_memory(), choice.library
    room = free * SHARE_OF_FREE if limit is None else min(parse_bytes(limit) - parameter_bytes(library), free)
    return StepMemory(manifest.tensors, library.buffers, room, library.packed_buffers)
