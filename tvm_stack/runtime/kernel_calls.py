"""Reading the calls that a trace of a library shows: each kernel's op, and its arguments by name."""

from collections.abc import Sequence
from typing import Any

import tvm

from tvm_stack.artifact.manifest import Library
from tvm_stack.runtime.specs import kernel_ops


class KernelCalls:
    def __init__(self, library: Library, weights: Sequence[Any]) -> None:
        """`weights` are the arrays of the library's parameters, on the device."""
        self.ops = kernel_ops(library)
        places = [(each.weight, index) for each in library.parameters for index in range(len(each.arrays))]
        by_tensor = dict(zip(weights, places, strict=True))  # tensors compare by identity
        self.weight_names = {tensor: name for tensor, (name, _) in by_tensor.items()}
        self._later_arrays = {tensor for tensor, (_, index) in by_tensor.items() if index}

    def operands(self, name: str, arguments: Sequence[Any]) -> dict[str, Any]:
        """The call's tensors by their op's names for them, and `out`. A matrix is its first array."""
        tensors = [tensor for tensor in tensors_in(arguments) if tensor not in self._later_arrays]
        return self.ops[name].bind(tensors) | {"out": tensors[-1]}


def tensors_in(arguments: Sequence[Any]) -> list[Any]:
    return [argument for argument in arguments if isinstance(argument, tvm.runtime.Tensor)]
