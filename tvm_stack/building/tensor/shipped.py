"""Running a tensor model as it will ship: its f32 library, with each matmul and lookup rounded in NumPy.

An input is rounded as every kind of target would round it, in turn. So one run stands for the worst of
them, and for a target that is added later.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.weights import Weight
from tvm_stack.building.tensor.formats import Plan, Site, Storage
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.errors import RequestError
from tvm_stack.formats import Format, dequantize, quantize
from tvm_stack.frontend.tensor_source import Tensors
from tvm_stack.ir.tensor_graph import Array
from tvm_stack.ops import Embed, Linear
from tvm_stack.ops.quantize import rounded_input
from tvm_stack.quant.shifts import factors
from tvm_stack.runtime.kernel_calls import KernelCalls
from tvm_stack.runtime.tensor.runner import TensorRunner

Take = Callable[[str, Any, Sequence[Any]], bool]  # as `TensorRunner.trace` takes it
Trace = Callable[[Tensors, Take], Tensors]

_SAMPLED_ROWS = 128  # of a matmul's input, from each call


def rounded_rows(rows: Array, form: Format) -> Array:
    """Rounds the rows to that format. All are NaN if it cannot hold them."""
    with contextlib.suppress(OverflowError):
        return dequantize(quantize(rows, form), form, rows.shape[1])
    return rows * np.nan


class Shipped:
    """`trace` runs the `runner`, whose library is the f32 graph's."""

    def __init__(self, manifest: Manifest, runner: TensorRunner, trace: Trace, constants: Constants) -> None:
        self._calls = KernelCalls(runner.choice.library, runner.weights)
        self._ops = {name: op for name, op in self._calls.ops.items() if isinstance(op, Linear | Embed)}
        self._stored = {weight.name: weight for weight in manifest.weights}
        self._trace, self.constants = trace, constants
        self._weights: dict[tuple[Site, Storage], Weight] = {}

    def exact(self, inputs: Tensors) -> tuple[Tensors, dict[Site, Array]]:
        """The outputs at f32; and some rows of what each matmul reads, and of what each lookup gives."""
        seen: dict[Site, list[Array]] = {}

        def take(name: str, function: Any, arguments: Sequence[Any]) -> bool:
            if name in self._ops:
                function(*arguments)
                site = self._site(name, arguments)
                rows = arguments[-1 if site.is_table else 0].numpy()
                seen.setdefault(site, []).append(rows[:: -(-len(rows) // _SAMPLED_ROWS) or 1].copy())
            return name in self._ops

        outputs = self._trace(inputs, take)
        return outputs, {site: np.concatenate(parts) for site, parts in seen.items()}

    def run(self, inputs: Tensors, plan: Plan, round_inputs: bool = True) -> Tensors | None:
        """Gives the outputs, or None if rounding makes the run fail, as by an index that leaves its range."""

        def take(name: str, function: Any, arguments: Sequence[Any]) -> bool:
            if name not in self._ops or not all(arguments[-1].shape):
                return False
            op, site, out = self._ops[name], self._site(name, arguments), arguments[-1]
            storage = plan[site]
            if (weight := self.weight(site, storage)).format.bits == 32:
                return False
            if isinstance(op, Embed):
                function(*arguments)
                out.copyfrom(rounded_rows(out.numpy(), weight.format))
                return True
            x = arguments[0].numpy() / factors(storage.shifts, op.matrix.columns)
            x = rounded_input(x, weight.format) if round_inputs else x
            product = np.concatenate([x @ rows.T for rows in self._slices(weight)], axis=1)
            operands = self._calls.operands(name, arguments)
            extras = [operands[key].numpy() for key in ("bias", "residual") if key in operands]
            out.copyfrom(np.ascontiguousarray(op.epilogue(product, *extras), np.float32))
            return True

        with contextlib.suppress(RequestError):
            return self._trace(inputs, take)
        return None

    def weight(self, site: Site, storage: Storage) -> Weight:
        if (site, storage) not in self._weights:
            self._weights[site, storage] = storage.weight(self.constants, site)
        return self._weights[site, storage]

    def _site(self, name: str, arguments: Sequence[Any]) -> Site:
        matrix = self._calls.operands(name, arguments)["matrix"]
        return Site(self._stored[self._calls.weight_names[matrix]], isinstance(self._ops[name], Embed))

    def _slices(self, weight: Weight) -> Iterator[Array]:
        return (dequantize(run, weight.format, weight.shape[1]) for run in self.constants.encoded(weight))
