"""Running a tensor model as it will ship: its f32 library, with each matmul and lookup rounded in NumPy.

An input is rounded as every kind of target would round it, in turn. So one run stands for the worst of
them, and for a target that is added later.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import tvm

from tvm_stack.artifact.manifest import TensorManifest
from tvm_stack.artifact.weights import Weight
from tvm_stack.compiler.tensor.formats import Plan, Site, Storage
from tvm_stack.compiler.tensor.graph import Array
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.errors import RequestError
from tvm_stack.formats import Format, dequantize, quantize
from tvm_stack.frontend.tensor_source import Tensors
from tvm_stack.kernels import reference
from tvm_stack.kernels.dense_ops import DenseOp
from tvm_stack.kernels.ops import AnyOp, Embed, Linear
from tvm_stack.quant.shifts import factors
from tvm_stack.runtime.tensor_runner import TensorRunner

Take = Callable[[str, Any, Sequence[Any]], bool]  # as `TensorRunner.trace` takes it
Trace = Callable[[Tensors, Take], Tensors]

_SAMPLED_ROWS = 128  # of a matmul's input, from each call


def rounded_rows(rows: Array, form: Format) -> Array:
    """NaN if the format cannot hold them."""
    with contextlib.suppress(OverflowError):
        return dequantize(quantize(rows, form), form, rows.shape[1])
    return rows * np.nan


def rounded_input(x: Array, form: Format) -> Array:
    """What a matmul with a matrix in that format reads."""
    if form.bits < 32:
        x = reference.narrow(x, "bfloat16" if form.name == "bf16" else "float16")
    return reference.round_activations(x) if form.quantized else x


class Shipped:
    """`trace` runs the `runner`, whose library is the f32 graph's."""

    def __init__(
        self, manifest: TensorManifest, runner: TensorRunner, trace: Trace, constants: Constants
    ) -> None:
        library, weights = runner.choice.library, {weight.name: weight for weight in manifest.weights}
        ops = {name: msgspec.json.decode(spec, type=AnyOp | DenseOp) for name, spec in library.kernel_specs}
        self._ops = {name: op for name, op in ops.items() if isinstance(op, Linear | Embed)}
        owners = (weights[each.weight] for each in library.parameters for _ in each.arrays)
        self._owners = {x.data_ptr(): weight for x, weight in zip(runner.weights, owners, strict=True)}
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
        """None if the rounding makes it fail, as by an index that leaves its range."""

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
            tensors = [tensor for tensor in arguments[:-1] if isinstance(tensor, tvm.runtime.Tensor)]
            extras = [tensor.numpy() for tensor in tensors[len(tensors) - op.bias - op.residual :]]
            out.copyfrom(np.ascontiguousarray(reference.linear_epilogue(op, product, *extras), np.float32))
            return True

        with contextlib.suppress(RequestError):
            return self._trace(inputs, take)
        return None

    def weight(self, site: Site, storage: Storage) -> Weight:
        if (site, storage) not in self._weights:
            self._weights[site, storage] = storage.weight(self.constants, site)
        return self._weights[site, storage]

    def _site(self, name: str, arguments: Sequence[Any]) -> Site:
        return Site(self._owners[arguments[1].data_ptr()], isinstance(self._ops[name], Embed))

    def _slices(self, weight: Weight) -> Iterator[Array]:
        return (dequantize(run, weight.format, weight.shape[1]) for run in self.constants.encoded(weight))
