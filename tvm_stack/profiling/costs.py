"""The bytes and operations of a kernel's call, from its op and its arguments. No layout is looked into.

An op is read as the JSON that the manifest holds, so fields with their default value are absent.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tvm

from tvm_stack.artifact.manifest import Library
from tvm_stack.formats import Format, array_types
from tvm_stack.profiling.report import Cost
from tvm_stack.runtime.batch import Batch
from tvm_stack.runtime.memory import byte_size

Op = dict[str, Any]
_KV_SCALE_BYTES = 2  # of a head's key or value in an int8 pool
_SELECTING = re.compile("take|gather|index|^strided_slice")  # TVM's ops that read only as much as they write


def is_kernel(name: str, arguments: Sequence[Any]) -> bool:
    """The VM also calls its own functions, and those that work out shapes."""
    return not name.startswith(("vm.builtin.", "shape_func")) and bool(_tensors(arguments))


class Costs:
    def __init__(self, library: Library, weights: Iterable[Any]) -> None:
        self._ops: dict[str, Op] = {name: json.loads(spec) for name, spec in library.kernel_specs if spec}
        self._weights = set(weights)  # tensors compare by identity
        self._on_cpu = library.requires.device == "cpu"

    def of(self, name: str, arguments: Sequence[Any], batch: Batch | None = None) -> Cost:
        """It reads the choice of experts, so the arguments must hold what the call gets."""
        op, tensors = self._ops.get(name, {}), _tensors(arguments)
        kind, out = op.get("op"), tensors[-1]
        if kind == "Attention" and batch:
            return _page_write(op, batch) if name.startswith("write_pages") else _attention(op, batch)
        if kind not in ("Embed", "Linear", "GroupedLinear"):
            sizes = [_size(tensor) for tensor in set(tensors)]
            if not op and _SELECTING.search(name):
                sizes = [min(size, _size(out)) for size in sizes]
            return Cost(sum(sizes), _dense_operations(op, tensors))
        rows = int(out.shape[0])
        # Not a GPU kernel's scratch memory, whose shape is fixed.
        activations = [x for x in tensors if x not in self._weights and x.shape[0] == rows]
        linear = op.get("linear", op)
        matrix = linear["matrix"]
        stored = array_types((matrix["rows"], matrix["columns"]), Format(**matrix["format"]))
        moved, weights = sum(map(_size, activations)), sum(map(byte_size, stored))
        if kind == "Embed":
            return Cost(moved + weights * rows // matrix["rows"])
        if kind == "GroupedLinear":
            chosen = [x for x in activations if x.dtype == "int32" and tuple(x.shape) == (rows, op["k"])][-1]
            weights *= len(np.unique(chosen.numpy()))
        integer = linear.get("quantized_input") or (self._on_cpu and matrix["format"]["group_size"])
        products = rows * op.get("k", 1) * matrix["rows"] * matrix["columns"]
        return Cost(moved + weights, 2 * products, "int8" if integer else "f32")


def _tensors(arguments: Sequence[Any]) -> list[Any]:
    return [argument for argument in arguments if isinstance(argument, tvm.runtime.Tensor)]


def _size(tensor: Any) -> int:
    return math.prod(tensor.shape) * int(tvm.DataType(str(tensor.dtype)).itemsize)


def _token_bytes(op: Op) -> int:
    """Of one token's keys and values in a pool."""
    dtype = np.dtype(op["kv_dtype"])
    return 2 * op["k"]["count"] * (op["head_dim"] * dtype.itemsize + _KV_SCALE_BYTES * (dtype == np.int8))


def _page_write(op: Op, batch: Batch) -> Cost:
    """It reads Q, K and V, and writes Q and the pool."""
    heads = 2 * op["q"]["count"] + op["k"]["count"] + op["v"]["count"]
    return Cost(len(batch.tokens) * (4 * heads * op["head_dim"] + _token_bytes(op)))


def _attention(op: Op, batch: Batch) -> Cost:
    """A key is read once for all the tokens of a step that see it."""
    ends = batch.positions.astype(np.int64) + 1
    starts = np.maximum(ends - op["window"], 0) if op.get("window") else np.zeros_like(ends)
    owners = (batch.sequences == sequence for sequence in np.unique(batch.sequences))
    keys = sum(int(ends[own].max() - starts[own].min()) for own in owners)
    width = op["q"]["count"] * op["head_dim"]
    return Cost(keys * _token_bytes(op) + 2 * 4 * len(ends) * width, 4 * width * int((ends - starts).sum()))


def _dense_operations(op: Op, tensors: list[Any]) -> int:
    kind, outputs = op.get("op"), math.prod(tensors[-1].shape)
    if kind == "BatchMatmul":
        return 2 * outputs * int(tensors[0].shape[-1])
    if kind == "GroupedConv":
        return 2 * outputs * math.prod(op["window"]["size"]) * op["channels"] // op["groups"]
    if kind == "DenseAttention":
        batch, queries, keys = *map(int, tensors[0].shape[:2]), int(tensors[1].shape[1])
        seen = sum(min(query + 1, keys) for query in range(queries)) if op.get("causal") else queries * keys
        return 2 * batch * op["q"]["count"] * seen * (op["head_dim"] + op["value_dim"])
    return 0
