"""What runs in a GPU kernel's place when its matrix is on the host. Each takes that kernel's arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi

from tvm_stack.artifact.weights import Weight
from tvm_stack.formats import dequantize
from tvm_stack.ops import GroupedLinear, Linear
from tvm_stack.runtime.offload.crossing import Array, Crossing, floats, unquantized
from tvm_stack.runtime.offload.split import Twin
from tvm_stack.runtime.program import Program
from tvm_stack.runtime.queue import Tensor
from tvm_stack.runtime.tensors import aligned, host_tensor
from tvm_stack.runtime.threads import start_workers

_FLOAT32 = np.dtype(np.float32)


class HostTable:
    """Looks rows up in the stored arrays, which needs no CPU library."""

    def __init__(self, weight: Weight, arrays: Sequence[Array]) -> None:
        self._weight, self._arrays = weight, arrays

    def __call__(self, crossing: Crossing, arguments: Sequence[Any]) -> None:
        (rows, columns), form = self._weight.shape, self._weight.format
        # The runner's own buffer of tokens is written again in each step.
        ids = crossing.fetch({"indices": arguments[0]}, remember=False)["indices"]
        inside = (ids >= 0) & (ids < rows)
        values = dequantize([array[ids * inside] for array in self._arrays], form, columns)
        values[~inside] = np.nan
        crossing.send(arguments[-1], values)


class HostMatmul:
    """Multiplies with the CPU library's kernel, so that only activations cross."""

    def __init__(
        self,
        op: Linear | GroupedLinear,
        arrays: int,
        twin: Twin,
        matrix: Sequence[Tensor],
        cpu: Program,
        threads: int,
        most_rows: int,
    ) -> None:
        """`op` is the GPU's, whose kernel takes the matrix as so many arrays. `matrix` is the twin's."""
        self._op, self._matrix, self._threads, self._most_rows = op, matrix, threads, most_rows
        self._inputs = {"x": 0} | {name: place for place, name in enumerate(op.parameters[2:], 1 + arrays)}
        self._extras, self._multiply = twin.op.parameters[2:], cpu.function(str(twin.parameter.kernel))
        self._quantizer = twin.quantizer
        self._quantize = twin.quantizer and cpu.function(twin.quantizer.function)

    def __call__(self, crossing: Crossing, arguments: Sequence[Any]) -> None:
        inputs = crossing.fetch({name: arguments[place] for name, place in self._inputs.items()})
        step = self._op.quantizing
        x = unquantized(inputs["x"], step.parts, step.width) if step else floats(inputs["x"])
        out = aligned(arguments[-1].shape, _FLOAT32)
        start_workers(self._threads)
        for start in range(0, len(x), self._most_rows):
            rows = slice(start, start + self._most_rows)
            extras = (inputs[name] if name == "bias" else inputs[name][rows] for name in self._extras)
            tensors = map(tvm_ffi.from_dlpack, (*extras, out[rows]))
            self._multiply(self._input(x[rows]), *self._matrix, *tensors)
        if names := self._op.side_outputs:  # of a norm that the GPU's kernel applies
            with np.errstate(all="ignore"):
                results = self._op.side_results(out, inputs)
            for name, tensor in zip(names, arguments[-1 - len(names) : -1], strict=True):
                crossing.send(tensor, results[name])
        crossing.send(arguments[-1], out)

    def _input(self, x: Array) -> Tensor:
        if not self._quantizer or not self._quantize:
            return tvm_ffi.from_dlpack(x)
        levels = host_tensor((len(x), self._quantizer.words))[1]
        self._quantize(tvm_ffi.from_dlpack(x), levels)
        return levels

    @property
    def rounds(self) -> bool:
        """Whether it rounds activations to int8."""
        return bool(self._quantizer)


class CopiedMatmul:
    """Copies the matrix to the card and runs the GPU's own kernel, with the bits of a whole model."""

    def __init__(
        self,
        op: Linear | GroupedLinear,
        kernel: Any,
        arrays: Sequence[Array],
        window: Sequence[Tensor],
        packed: bool,
    ) -> None:
        self._kernel, self._window = kernel, window
        self._views = [to._create_view(x.shape, x.dtype.name) for x, to in zip(arrays, window, strict=False)]
        self._bytes = [array.reshape(-1).view(np.uint8) for array in arrays]
        # In the stored layout each expert is a run of rows, and those that no token chose are not read.
        self._experts = op.experts if isinstance(op, GroupedLinear) and not packed else 1

    def __call__(self, crossing: Crossing, arguments: Sequence[Any]) -> None:
        x, *rest = arguments[0], *arguments[1 + len(self._views) :]
        wanted = np.ones(1, bool)
        if self._experts > 1:
            wanted = np.isin(np.arange(self._experts), crossing.fetch({"chosen": rest[0]})["chosen"])
        runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2)
        # These copies are not in the queue's order. The last matmul may still be reading the window.
        crossing.queue.finish()
        for source, buffer in zip(self._bytes, self._window, strict=False):
            for start, end in (runs * (len(source) // self._experts)).tolist():
                buffer._create_view((end - start,), relative_byte_offset=start).copyfrom(source[start:end])
        self._kernel(x, *self._views, *rest)
