"""Running a fused graph with our ops as Python functions. TVM compiles the other ops."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray
from tvm import relax

from tvm_stack.artifact.entry_points import CROSS
from tvm_stack.artifact.weights import Weight
from tvm_stack.ir.calls import PACKED_NAME, OpCall, decode_call, dtype_of, shape_of
from tvm_stack.ops import Embed, Load
from tvm_stack.quant.store import WeightSource

Array = NDArray[Any]

_registry_lock = threading.Lock()  # the packed function's name is global


@functools.lru_cache(maxsize=1)  # a build checks a graph, and then measures the same one
def _compiled(mod: tvm.IRModule, opt_level: int) -> Any:
    return relax.build(mod, tvm.target.Target({"kind": "llvm", "opt-level": opt_level}))


class Interpreter:
    _failure: BaseException | None = None  # an error loses its type on the way through the VM

    def __init__(self, source: WeightSource) -> None:
        self.source = source

    def evaluate(self, call: OpCall, inputs: list[Array]) -> Array:
        """Runs the op's reference. Subclasses take over the matmuls, and ops that keep state."""
        op, weight = call.op, call.weight
        if not weight:
            operands: dict[str, Any] = op.bind(inputs)
            return op.reference(**operands)
        if isinstance(op, Embed):
            return op.reference(inputs[0], self.source.slices(weight))
        assert isinstance(op, Load)
        return self.whole(weight)

    def whole(self, weight: Weight) -> Array:
        return np.concatenate(list(self.source.slices(weight))).reshape(weight.shape)

    @contextlib.contextmanager
    def running(self, mod: tvm.IRModule, opt_level: int) -> Iterator[Any]:
        """Yields a VM that calls `evaluate` for each of our ops."""
        executable = _compiled(mod, opt_level)
        with _registry_lock:
            tvm.register_global_func(PACKED_NAME, self._call, override=True)
            try:
                yield relax.VirtualMachine(executable, tvm.cpu(), memory_cfg="naive")
            except Exception as error:
                raise (self._failure or error) from None
            finally:
                tvm_ffi.remove_global_func(PACKED_NAME)

    def _call(self, spec: str, *inputs: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                result = self.evaluate(decode_call(str(spec)), [x.numpy() for x in inputs])
        except BaseException as error:
            self._failure = error
            raise
        dtype = np.int32 if result.dtype == np.int32 else np.float32
        return tvm.runtime.tensor(np.asarray(result, dtype, order="C"))


def layer_inputs(
    mod: tvm.IRModule, tokens: Array, positions: Array, lengths: Array, **others: Array
) -> list[Any]:
    """Picks, by their names, the arrays that `layers` takes. Those that are not given are as for text."""
    given = {"tokens": tokens, "positions": positions, "lengths": lengths, **others}

    def array(param: relax.Var) -> Array:
        name, (_, *columns) = str(param.name), shape_of(param)
        if name in given:
            return given[name]
        if name == "media":
            return np.zeros((1, *columns))
        return positions[:, None].repeat(columns[0], axis=1) if columns else positions

    return [tvm.runtime.tensor(np.ascontiguousarray(array(x), dtype_of(x))) for x in mod["layers"].params]


def write_sources(vm: Any, encoded: Array | None) -> None:
    """Runs `cross` on the rows [sequences, rows, width] of an encoder, if the model has one."""
    if encoded is not None:
        sequences, rows, width = encoded.shape
        positions = np.tile(np.arange(rows, dtype=np.int32), sequences)
        vm[CROSS](tvm.runtime.tensor(encoded.reshape(-1, width)), tvm.runtime.tensor(positions))


class ExpertReader:
    """Cuts experts, asked for in rising order, out of the slices of their weight."""

    def __init__(self, slices: Iterator[Array], rows: int) -> None:
        self._slices, self._rows = slices, rows
        self._held: Array = np.empty((0, 0))
        self._start = 0  # the row of the weight at which `_held` begins

    def read(self, expert: int) -> Array:
        first, end, parts = expert * self._rows, (expert + 1) * self._rows, []
        while True:
            if len(part := self._held[max(first - self._start, 0) : end - self._start]):
                parts.append(part)
            if self._start + len(self._held) >= end:
                return np.concatenate(parts)
            self._start += len(self._held)
            self._held = next(self._slices)
