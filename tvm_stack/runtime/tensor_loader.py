"""Putting a checked tensor model on a device."""

from pathlib import Path

from tvm_stack.artifact.manifest import Library, TensorManifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.devices import Choice, first_that_loads
from tvm_stack.runtime.host import thread_count
from tvm_stack.runtime.loader import import_tvm
from tvm_stack.runtime.memory import byte_size, format_bytes, parse_bytes
from tvm_stack.runtime.tensor_step import TensorStep


def load_tensor_step(
    folder: Path,
    manifest: TensorManifest,
    device: str,
    threads: int | None,
    memory: int | str | None,
    deterministic: bool,
) -> TensorStep:
    count = thread_count(threads)

    def load(choice: Choice) -> TensorStep:
        check_room(choice.library, choice.free_memory(), memory)
        import_tvm()
        from tvm_stack.runtime.tensor_runner import TensorRunner

        return TensorRunner(folder, manifest, choice, count, deterministic)

    return first_that_loads(manifest, device, load)


def check_room(library: Library, free: int, limit: int | str | None) -> None:
    """For the weights. What a run needs beside them depends on its shapes."""
    needed = sum(byte_size(array) for parameter in library.parameters for array in parameter.arrays)
    budget = free if limit is None else min(parse_bytes(limit), free)
    if needed > budget:
        raise DeviceError(
            f"The weights take {format_bytes(needed)}, and only {format_bytes(budget)} is "
            f"{'free' if budget == free else 'allowed by --memory'}. "
            "Give it more memory, or build with a smaller --quant."
        )
