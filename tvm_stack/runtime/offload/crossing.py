"""Activations on their way between the card and the host, in the middle of a step."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tvm_stack.ops import GROUP
from tvm_stack.ops.narrow import narrowed
from tvm_stack.runtime.queue import Queue, Staging, Tensor
from tvm_stack.runtime.tensors import aligned

Array = NDArray[Any]
_UPLOADS = 6  # places that are used in turn, so that the host need not wait for the last matmul's uploads
_SMALL = 2**18  # elements; larger uploads share one place, as a wait is nothing beside their arithmetic
_TYPES = {name: np.dtype(name) for name in ("float32", "float16", "int32", "uint32")}
_TYPES |= dict.fromkeys(("uint16", "bfloat16"), np.dtype(ml_dtypes.bfloat16))  # kernels keep bf16 as bits
_LARGEST = {_TYPES[name]: float(ml_dtypes.finfo(_TYPES[name]).max) for name in ("float16", "bfloat16")}


class Crossing:
    """Its methods are called within the queue's `current`."""

    def __init__(self, queue: Queue, weights: Iterable[Tensor]) -> None:
        """`weights` are the tensors on the card that never change."""
        self.queue = queue
        self._weights = {tensor.data_ptr() for tensor in weights}
        self._constants: dict[tuple[int, int], Array] = {}
        self._stagings: dict[str | int, Staging] = {}
        self._turns = itertools.cycle(range(_UPLOADS))
        # What the last crossing took and gave. Each tensor of a step is new, and is written only once.
        self._known: dict[Tensor, Array] = {}

    def fetch(self, tensors: Mapping[str, Tensor], remember: bool = True) -> dict[str, Array]:
        """Gives their values. It waits for the card only if the host does not have them all."""
        found, pending = dict[str, Array](), []
        for name, tensor in tensors.items():
            if tensor in self._known:
                found[name] = self._known[tensor]
            elif tensor.data_ptr() in self._weights:
                found[name] = self._constant(tensor)
            else:
                staging, view = self._staging(name, tensor)
                staging.download(tensor, view.nbytes // 4)
                pending.append((name, staging, view))
        for name, staging, view in pending:
            staging.wait()
            found[name] = _copy(view)
        self._known = {tensors[name]: values for name, values in found.items() if remember}
        return found

    def send(self, tensor: Tensor, values: Array) -> None:
        """Queues f32 values for a tensor, rounded to its type as a kernel would round them."""
        staging, view = self._staging(next(self._turns) if values.size <= _SMALL else "large", tensor)
        if view.dtype in _LARGEST and not np.abs(values).max() <= _LARGEST[view.dtype]:
            values = narrowed(values, view.dtype.name)
        view[...] = values
        self._known[tensor] = _copy(view)
        staging.upload(tensor, view.nbytes // 4)

    def _constant(self, tensor: Tensor) -> Array:
        if (key := (tensor.data_ptr(), math.prod(tensor.shape))) not in self._constants:
            self._constants[key] = _copy(tensor.numpy())
        return self._constants[key]

    def _staging(self, key: str | int, tensor: Tensor) -> tuple[Staging, Array]:
        """Memory that the device is done with, and a view of it in the tensor's shape."""
        shape, dtype = tensor.shape, _TYPES[str(tensor.dtype)]
        words = math.prod(shape) * dtype.itemsize // 4
        if staging := self._stagings.get(key):
            staging.wait()
        if not staging or len(staging.array) < words:
            staging = self._stagings[key] = self.queue.staging(1 << (words - 1).bit_length())
        return staging, np.ndarray(shape, dtype, staging.array)


def _copy(array: Array) -> Array:
    """Aligned, unless it has 16-bit floats, which no CPU kernel takes."""
    if array.itemsize == 2:
        return array.copy()
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def floats(x: Array) -> Array:
    """As f32, in memory that a kernel can take."""
    if x.dtype == np.float32:
        return x
    wide = aligned(x.shape, _TYPES["float32"])
    wide[...] = x
    return wide


def unquantized(x: Array, parts: int, width: int) -> Array:
    """The f32 values of a GPU's int8 activations, whose layout `kernels/gpu/quantized.py` gives."""
    groups, rows = -(-width // GROUP), x.reshape(len(x) * parts, -1)
    levels = rows.view(np.int8)[:, : groups * GROUP].reshape(len(rows), groups, GROUP)
    scales = rows.view(np.float32)[:, groups * GROUP // 4 :][:, :groups, None]
    return _copy((levels * scales).reshape(len(rows), -1)[:, :width].reshape(len(x), -1))
