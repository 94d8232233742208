"""Checking kernels as a model runs. Each is compared with its reference on the very inputs that it got.

So errors do not add up from layer to layer, and the first kernel to disagree is the one at fault.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tvm

from tvm_stack.artifact.manifest import REFERENCE_PREFIX, AnyManifest
from tvm_stack.artifact.weight_files import WeightFiles
from tvm_stack.kernels import dense_reference, reference
from tvm_stack.kernels.dense_ops import BatchMatmul, DenseAttention, DenseOp, Patches
from tvm_stack.kernels.ops import AnyOp, Attention, Embed, GroupedLinear, Linear, Narrow, Norm, Quantize, TopK
from tvm_stack.measure.compare import (
    TOLERANCE,
    Array,
    Disagreement,
    Expected,
    Products,
    as_floats,
    as_matrix,
    compare,
    with_residual,
    within,
)
from tvm_stack.measure.worker import doing
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.runtime.tensor_runner import TensorRunner
from tvm_stack.selftest.result import SelfTest
from tvm_stack.selftest.weights import StoredWeights

_F16_STEP = 2.0**-11
_SAMPLED = 128, 64, 64  # outputs of a matmul: the first, the last, and some between
_ATTENDED, _MULTIPLIED = 80, 512  # tokens of a longer step that the references work out


class KernelChecker(ExitStack):
    """An observer for a runner's `trace`. Each step checks each kernel's first call. Close it afterwards."""

    def __init__(
        self, folder: Path, manifest: AnyManifest, runner: VmRunner | TensorRunner, pages: int
    ) -> None:
        super().__init__()
        library, files = runner.choice.library, self.enter_context(WeightFiles(folder, manifest))
        self._runner, self._pages = runner, pages
        self._weights = StoredWeights(files, manifest, library, runner.weights)
        self._ops: dict[str, Any] = {
            name: msgspec.json.decode(spec, type=AnyOp | DenseOp) if spec else None
            for name, spec in library.kernel_specs
        }
        self.names = self._ops.keys()  # of the kernels that have a reference
        self._attending = {name for name in self._ops if name.startswith("attention")}
        self._rng = np.random.default_rng(0)
        self._pools: dict[str, list[Array]] = {}
        self._written: tuple[str, Attention, list[Array]] | None = None  # the last page write
        self._quantized: list[tuple[Any, str, Callable[[], Array]]] = []  # a tensor, its maker, its values
        self._expected: Expected | None = None
        self._seen: set[str] = set()
        self._every_weight = self._overflowed = False
        self.checked: set[str] = set()
        self.first: Disagreement | None = None

    @property
    def result(self) -> SelfTest:
        if not (found := self.first):
            return SelfTest(len(self.checked))
        problem = f"the kernel {found.kernel} disagrees, given {found.tokens} rows: {found.detail}"
        return SelfTest(len(self.checked), found, problem=problem)

    def start_step(self, every_weight: bool) -> None:
        """With `every_weight`, later calls of a matmul are checked too."""
        self._seen, self._every_weight, self._overflowed = set(), every_weight, False

    def __call__(self, name: str, before: bool, arguments: Sequence[Any]) -> None:
        if name not in self._ops or self.first or self._overflowed:
            return
        tensors = [argument for argument in arguments if isinstance(argument, tvm.runtime.Tensor)]
        if before:
            doing(name)
            with np.errstate(all="ignore"):
                self._expected = self._expect(name, self._ops[name], arguments, tensors)
            self._seen.add(name)
            return
        self._runner.synchronize()  # so that a fault shows in the kernel that caused it
        if self._expected:
            self.checked |= {name, self._expected.also or name}
            self.first = compare(name, read(tensors[-1]), self._expected)

    def _expect(self, name: str, op: Any, arguments: Sequence[Any], tensors: list[Any]) -> Expected | None:
        inputs = tensors[:-1]
        if isinstance(op, Attention) and name.startswith("write_pages"):
            if not self._attending <= self._seen:  # a long step's inputs take long to read
                self._written = name, op, list(map(read, inputs[:-4]))
            return None
        if isinstance(op, Quantize) or (isinstance(op, Norm) and op.quantize):
            x, *affine = map(read, inputs)
            values: Callable[[], Array] = partial(x.reshape, -1, op.width)
            if isinstance(op, Norm):
                values = partial(reference.norm, op, x, *affine)
            self._quantized = [(tensors[-1], name, values), *self._quantized[:7]]
            return None
        if name in self._seen and not (self._every_weight and isinstance(op, Linear | GroupedLinear)):
            return None
        if not all(map(all, (tensor.shape for tensor in tensors))):  # there is nothing to compare
            return None
        if isinstance(op, DenseOp):
            dense = _dense(op, list(map(read, inputs)), tuple(tensors[-1].shape[1:3]))
            return within(as_matrix(dense), "float32")
        if isinstance(op, Linear):
            return self._linear(op, inputs)
        if isinstance(op, GroupedLinear):
            return self._grouped_linear(op, inputs)
        if isinstance(op, TopK):
            return Expected(reference.top_k(op, read(inputs[0])), np.zeros(1))
        if isinstance(op, Attention):
            return self._attention(name, op, list(map(read, inputs[1:4])), *map(read, inputs[5:6] * op.sinks))
        if isinstance(op, Embed):
            return within(self._weights.rows(inputs[1], read(inputs[0])), "float32")
        if isinstance(op, Norm):
            return within(reference.norm(op, *map(read, inputs)), op.out_dtype)
        if isinstance(op, Narrow):
            return within(read(inputs[0]), op.out_dtype)
        return self._generic(name, arguments)

    def _linear(self, op: Linear, inputs: list[Any]) -> Expected:
        (maker, x), (columns, rows) = self._activations(op, inputs[0]), self._sample(op)
        bias = [read(inputs[-1 - op.residual])[rows]] if op.bias else []
        tokens = self._some(len(x), _MULTIPLIED)
        values, allowed = Products(op, x[tokens], self._weights.rows(inputs[1], rows)).outputs(bias)
        if op.residual:
            values, allowed = with_residual(op, values, allowed, read(inputs[-1])[np.ix_(tokens, columns)])
        return Expected(values, allowed, columns, maker, tokens)

    def _grouped_linear(self, op: GroupedLinear, inputs: list[Any]) -> Expected:
        linear, matrix = op.linear, op.linear.matrix
        (maker, x), (columns, rows) = self._activations(linear, inputs[0]), self._sample(linear)
        x = np.repeat(x.reshape(-1, matrix.columns), op.k // op.inputs, axis=0)  # a row for each choice
        at = max(i for i, each in enumerate(inputs) if each.dtype == "int32" and len(each.shape) == 2)
        chosen, *bias = map(read, inputs[at : at + 1 + linear.bias])
        values, allowed = np.full((2, *chosen.shape, len(columns)), np.nan)
        for expert in np.intersect1d(chosen, np.arange(op.experts)):
            taken, own = chosen == expert, rows + expert * matrix.rows
            weights, shifts = self._weights.rows(inputs[1], own), [part[own] for part in bias]
            values[taken], allowed[taken] = Products(linear, x[taken.ravel()], weights).outputs(shifts)
        columns = (np.arange(op.k)[:, None] * matrix.outputs + columns).ravel()
        return Expected(values.reshape(len(chosen), -1), allowed.reshape(len(chosen), -1), columns, maker)

    def _activations(self, op: Linear, tensor: Any) -> tuple[str | None, Array]:
        """The kernel that quantized them, if one did, and their values before that."""
        if op.quantized_input:
            return next((name, x()) for own, name, x in self._quantized if own.same_as(tensor))
        return None, read(tensor)

    def _sample(self, op: Linear) -> tuple[Array, Array]:
        """Some outputs, and the rows of the matrix that feed them."""
        outputs, (first, last, between) = op.matrix.outputs, _SAMPLED
        picks = np.arange(first), outputs - 1 - np.arange(last), self._rng.integers(outputs, size=between)
        columns = np.unique(np.concatenate(picks).clip(0, outputs - 1))
        return columns, np.concatenate([columns, columns + outputs]) if op.matrix.paired else columns

    def _some(self, count: int, most: int) -> Array:
        """All of that many rows, or if they are more than `most`, about that many with the first and last."""
        if count <= most:
            return np.arange(count)
        return np.union1d([0, count - 1], self._rng.integers(count, size=most))

    def _attention(self, name: str, op: Attention, plan: list[Array], *sinks: Array) -> Expected | None:
        """A softmax magnifies rounding by as much as its scores are large, so a second run measures that."""
        assert self._written
        writer, whole, inputs = self._written
        whole = msgspec.structs.replace(whole, window=op.window, softcap=op.softcap, sinks=op.sinks)
        pools = self._pools.setdefault(name, [reference.empty_pool(whole, self._pages) for _ in range(2)])
        tokens = self._some(len(plan[0]), _ATTENDED)
        values = reference.attention(whole, inputs, plan, pools[0], *sinks, tokens=tokens)
        if np.isinf(pools[0]).any():
            # These tokens overflow the KV cache, which real text may not. The step then has no right values.
            self._overflowed = True
            return None
        step = 2.0**-22 if op.kv_dtype == "float32" else _F16_STEP
        shaken = [x * (1 + self._rng.uniform(-step, step, x.shape)).astype(np.float32) for x in inputs]
        again = reference.attention(whole, shaken, plan, pools[1], *sinks, tokens=tokens)
        moved = np.abs(again - values).max(axis=1, keepdims=True)
        allowed = within(values, max(op.kv_dtype, op.out_dtype, key=TOLERANCE.__getitem__)).allowed
        return Expected(values, allowed + 8 * moved, also=writer, rows=tokens)

    def _generic(self, name: str, arguments: Sequence[Any]) -> Expected:
        """The library also has it for the host, with no schedule."""
        function: Callable[..., None] = self._runner.function(REFERENCE_PREFIX + name)
        copies = [
            tvm.runtime.tensor(x.numpy()) if isinstance(x, tvm.runtime.Tensor) else x for x in arguments[:-1]
        ]
        out = tvm.runtime.empty(arguments[-1].shape, arguments[-1].dtype)
        function(*copies, out)
        return within(as_matrix(read(out)), "float32")


def _dense(op: DenseOp, inputs: list[Array], out_size: Any) -> Array:
    """`out_size` is the height and width of an image."""
    if isinstance(op, DenseAttention):
        return dense_reference.dense_attention(op, *inputs)
    if isinstance(op, BatchMatmul):
        return dense_reference.batch_matmul(op, *inputs)
    if isinstance(op, Patches):
        return dense_reference.patches(op, inputs[0], out_size)
    return dense_reference.grouped_conv(op, inputs[0], inputs[1], *inputs[2:], out_size)


def read(tensor: Any) -> Array:
    return as_floats(tensor.numpy())
