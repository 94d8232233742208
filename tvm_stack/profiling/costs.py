"""The bytes and operations of a kernel's call, from its op and its arguments."""

import math
import re
from collections.abc import Sequence
from typing import Any

import tvm

from tvm_stack.artifact.manifest import Library
from tvm_stack.ops.base import Array, Call, Cost
from tvm_stack.runtime.batch import Batch
from tvm_stack.runtime.kernel_calls import KernelCalls, tensors_in

_SELECTING = re.compile("take|gather|index|^strided_slice")  # TVM's ops that read only as much as they write


def is_kernel(name: str, arguments: Sequence[Any]) -> bool:
    """The VM also calls its own functions, and those that work out shapes."""
    return not name.startswith(("vm.builtin.", "shape_func")) and bool(tensors_in(arguments))


class Costs:
    def __init__(self, library: Library, weights: Sequence[Any]) -> None:
        self._calls, self._on_cpu = KernelCalls(library, weights), library.requires.device == "cpu"

    def of(self, name: str, arguments: Sequence[Any], batch: Batch | None = None) -> Cost:
        """This reads the choice of experts, so the arguments must hold what the call gets."""
        if name not in self._calls.ops:
            tensors = tensors_in(arguments)
            most = _size(tensors[-1]) if _SELECTING.search(name) else math.inf
            return Cost(int(sum(min(_size(tensor), most) for tensor in set(tensors))))
        operands = self._calls.operands(name, arguments)
        plan = {"positions": batch.positions, "sequences": batch.sequences} if batch else {}

        def read(key: str) -> Array:
            return plan[key] if key in plan else operands[key].numpy()

        shapes = {key: tuple(map(int, tensor.shape)) for key, tensor in operands.items()}
        distinct = {tensor: key for key, tensor in operands.items()}
        sizes = {key: _size(tensor) for tensor, key in distinct.items()}
        return self._calls.ops[name].cost(Call(shapes, sizes, read, self._on_cpu))


def _size(tensor: Any) -> int:
    return math.prod(tensor.shape) * int(tvm.DataType(str(tensor.dtype)).itemsize)
