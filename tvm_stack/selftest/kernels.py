"""Checking kernels as a model runs. Each is compared with its reference on the very inputs that it got.

So errors do not add up from layer to layer, and the first kernel to disagree is the one at fault.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import REFERENCE_PREFIX, Manifest
from tvm_stack.artifact.weight_files import WeightFiles
from tvm_stack.formats import dequantize
from tvm_stack.measure.compare import (
    Array,
    Disagreement,
    Expected,
    as_floats,
    as_matrix,
    compare,
    within,
)
from tvm_stack.measure.side_outputs import compare_sides
from tvm_stack.measure.worker import doing
from tvm_stack.ops import (
    Attention,
    Chain,
    DenseAttention,
    Embed,
    GroupedLinear,
    Linear,
    Norm,
    Quantize,
    Recurrent,
    Winograd,
    WritePages,
    WriteSource,
)
from tvm_stack.ops.linear import Products, with_residual
from tvm_stack.runtime.kernel_calls import KernelCalls, tensors_in
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.runtime.tensor.runner import TensorRunner
from tvm_stack.selftest.result import SelfTest

_MATMULS = Linear, GroupedLinear, Winograd
_F16_STEP, _INT16_STEP = 2.0**-11, 2.0**-16
_SAMPLED = 128, 64, 64  # outputs of a matmul: the first, the last, and some between
_ATTENDED, _MULTIPLIED = 80, 512  # tokens of a longer step that the references work out


class _SourceWrite(NamedTuple):
    kernel: str
    op: WriteSource
    pool: Any
    inputs: list[Array]
    plan: list[Array]


class KernelChecker(ExitStack):
    """An observer for a runner's `trace`. Each step checks each kernel's first call. Close it afterwards."""

    def __init__(self, folder: Path, manifest: Manifest, runner: VmRunner | TensorRunner, pages: int) -> None:
        super().__init__()
        library, self._files = runner.choice.library, self.enter_context(WeightFiles(folder, manifest))
        self._runner, self._pages, self._calls = runner, pages, KernelCalls(library, runner.weights)
        self._weights = {weight.name: weight for weight in manifest.weights}
        self.names = dict(library.kernel_specs).keys()  # of the kernels that have a reference
        self._attending = {
            name for name, op in self._calls.ops.items() if type(op) is Attention and not op.cross
        }
        self._rng = np.random.default_rng(0)
        self._pools: dict[str, list[Array]] = {}
        self._written: tuple[str, Attention, list[Array]] | None = None  # the last page write
        self._sources: list[_SourceWrite] = []
        self._quantized: list[tuple[Any, str, Callable[[], Array]]] = []  # a tensor, its maker, its values
        self._expected: Expected | None = None
        self._sides = False  # whether the running call's side outputs are to be checked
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
        if name not in self.names or self.first or self._overflowed:
            return
        if isinstance(op := self._calls.ops.get(name), Chain):
            doing(name)
            if not before and name not in self._seen:
                self._check_chain(name, op, arguments)
            return
        if before:
            doing(name)
            with np.errstate(all="ignore"):
                self._expected = self._expect(name, arguments)
            self._sides = bool(op and op.side_outputs and (self._expected or name not in self._seen))
            self._seen.add(name)
            return
        self._runner.synchronize()  # so that a fault shows in the kernel that caused it
        if self._expected:
            self.checked |= {name, self._expected.also or name}
            self.first = compare(name, read(tensors_in(arguments)[-1]), self._expected)
        if not self.first and self._sides:
            self.first = self._compare_sides(name, arguments)

    def _check_chain(self, name: str, op: Chain, arguments: Sequence[Any]) -> None:
        """Each link is compared on what the ones before it wrote, since a near tie may go either way."""
        self._runner.synchronize()
        self._seen.add(name)
        self.checked |= {name, *(link.kernel for link in op.links)}
        arrays = [tensor.numpy() for tensor in tensors_in(arguments)]
        for link in op.links:
            *inputs, out = (
                arrays[at].reshape(shape) for at, shape in zip(link.places, link.shapes, strict=True)
            )
            if link.op:
                with np.errstate(all="ignore"):
                    result = as_matrix(link.op.result(link.op.bind(inputs), out.shape))
                expected = Expected(result, link.op.tolerance(result))
            else:
                expected = self._generic(link.kernel, [*map(tvm.runtime.tensor, inputs), out])
            if found := compare(name, as_floats(out), expected):
                self.first = replace(found, detail=f"in {link.kernel}, {found.detail}")
                return

    def _compare_sides(self, name: str, arguments: Sequence[Any]) -> Disagreement | None:
        op, operands = self._calls.ops[name], self._calls.operands(name, arguments)
        inputs = _read_all({key: x for key, x in operands.items() if key not in ("matrix", "out")})
        names = [*op.side_outputs, "out"]
        made = dict(zip(names, map(read, tensors_in(arguments)[-len(names) :]), strict=True))
        return compare_sides(name, op, inputs, made)

    def _expect(self, name: str, arguments: Sequence[Any]) -> Expected | None:
        op = self._calls.ops.get(name)
        inputs = self._calls.operands(name, arguments) if op else {}
        out = inputs.pop("out", None)
        if isinstance(op, WriteSource):
            # Only a kernel's first pool is kept, as only a kernel's first call is checked.
            if all(each.pool.same_as(inputs["pool"]) for each in self._sources if each.kernel == name):
                sources, plan = ([read(inputs[key]) for key in keys] for keys in (op.sources, op.plan))
                self._sources.append(_SourceWrite(name, op, inputs["pool"], sources, plan))
            return None
        if isinstance(op, WritePages):
            if not self._attending <= self._seen:  # a long step's inputs take long to read
                self._written = name, op, [read(inputs[key]) for key in op.sources]
            return None
        if isinstance(op, Quantize) or (isinstance(op, Norm) and op.quantize):
            arrays = _read_all(inputs)
            values: Callable[[], Array] = partial(arrays["x"].reshape, -1, op.width)
            if isinstance(op, Norm):
                values = partial(op.reference, **arrays)
            self._quantized = [(out, name, values), *self._quantized[:7]]
            return None
        if name in self._seen and not (self._every_weight and isinstance(op, _MATMULS)):
            return None
        if not all(all(tensor.shape) for tensor in tensors_in(arguments)):  # there is nothing to compare
            return None
        # Matrices are too large to read whole, and a pool's layout is the target's own.
        match op:
            case None:
                return self._generic(name, arguments)
            case Linear():
                return self._linear(op, inputs, *self._activations(op, inputs["x"]))
            case Winograd():
                patches = op.patches.result({"x": read(inputs["x"])}, tuple(out.shape))
                return self._linear(op.linear, inputs, None, patches.reshape(-1, op.matrix.columns))
            case GroupedLinear():
                return self._grouped_linear(op, inputs)
            case Embed():
                return within(self._rows(inputs["matrix"], read(inputs["indices"])), op.precision)
            case Attention():
                return self._attention(name, op, inputs)
            case DenseAttention(operand_dtype="float16" | "int16"):
                return self._rounded_attention(op, _read_all(inputs))
            case Recurrent():
                return self._recurrent(name, op, inputs)
        result = as_matrix(op.result(_read_all(inputs), tuple(out.shape)))
        return Expected(result, op.tolerance(result))

    def _rows(self, matrix: Any, rows: Array) -> Array:
        """Reads rows of a matrix on the device again, from the artifact's files."""
        weight = self._weights[self._calls.weight_names[matrix]]
        return dequantize(self._files.read_rows(weight, rows), weight.format, weight.shape[1])

    def _linear(self, op: Linear, inputs: dict[str, Any], maker: str | None, x: Array) -> Expected:
        columns, rows = self._sample(op)
        bias = [read(inputs["bias"])[rows]] if op.bias else []
        tokens = self._some(len(x), _MULTIPLIED)
        values, allowed = Products(op, x[tokens], self._rows(inputs["matrix"], rows)).outputs(bias)
        if op.residual:
            residual = read(inputs["residual"]).reshape(len(x), -1)[np.ix_(tokens, columns)]
            values, allowed = with_residual(op, values, allowed, residual)
        return Expected(values, allowed, columns, maker, tokens)

    def _grouped_linear(self, op: GroupedLinear, inputs: dict[str, Any]) -> Expected:
        linear, matrix = op.linear, op.linear.matrix
        (maker, x), (columns, rows) = self._activations(linear, inputs["x"]), self._sample(linear)
        x = np.repeat(x.reshape(-1, matrix.columns), op.k // op.inputs, axis=0)  # a row for each choice
        chosen, bias = read(inputs["chosen"]), [read(inputs["bias"])] if linear.bias else []
        values, allowed = np.full((2, *chosen.shape, len(columns)), np.nan)
        for expert in np.intersect1d(chosen, np.arange(op.experts)):
            taken, own = chosen == expert, rows + expert * matrix.rows
            weights, shifts = self._rows(inputs["matrix"], own), [part[own] for part in bias]
            values[taken], allowed[taken] = Products(linear, x[taken.ravel()], weights).outputs(shifts)
        columns = (np.arange(op.k)[:, None] * matrix.outputs + columns).ravel()
        return Expected(values.reshape(len(chosen), -1), allowed.reshape(len(chosen), -1), columns, maker)

    def _activations(self, op: Linear, tensor: Any) -> tuple[str | None, Array]:
        """The kernel that quantized them, if one did, and their values before that."""
        if op.quantized_input:
            return next((name, x()) for own, name, x in self._quantized if own.same_as(tensor))
        return None, read(tensor)

    def _sample(self, op: Linear) -> tuple[Array, Array]:
        """Picks some outputs, and gives the rows of the matrix that feed them."""
        outputs, (first, last, between) = op.matrix.outputs, _SAMPLED
        picks = np.arange(first), outputs - 1 - np.arange(last), self._rng.integers(outputs, size=between)
        columns = np.unique(np.concatenate(picks).clip(0, outputs - 1))
        return columns, np.concatenate([columns, columns + outputs]) if op.matrix.paired else columns

    def _some(self, count: int, most: int) -> Array:
        """All of that many rows, or if they are more than `most`, about that many with the first and last."""
        if count <= most:
            return np.arange(count)
        return np.union1d([0, count - 1], self._rng.integers(count, size=most))

    def _attention(self, name: str, op: Attention, operands: dict[str, Any]) -> Expected | None:
        """A softmax magnifies rounding by as much as its scores are large, so a second run measures that."""
        step = 2.0**-22 if op.kv_dtype == "float32" else _F16_STEP
        plan = [read(operands[key]) for key in op.plan]
        weight = next((read(operands[key]) for key in ("sinks", "biases") if key in operands), None)
        if op.cross:
            if not (writes := [each for each in self._sources if each.pool.same_as(operands["pool"])]):
                return None
            writer: str | None = writes[0].kernel
            whole, inputs = op, [read(operands["queries"])]
            pools = [op.empty_pool(max(each.plan[2].max() for each in writes) + 1) for _ in range(2)]
            for each in writes:
                each.op.reference(each.inputs, each.plan, pools[0])
                each.op.reference([self._shaken(x, step) for x in each.inputs], each.plan, pools[1])
        else:
            written = (None, op, [read(operands[key]) for key in op.sources]) if op.writes else self._written
            assert written
            writer, whole, inputs = written[0], op.written_by(written[1]), written[2]
            pools = self._pools.setdefault(name, [whole.empty_pool(self._pages) for _ in range(2)])
        tokens = self._some(len(plan[0]), _ATTENDED)
        values = whole.reference(inputs, plan, pools[0], weight, tokens=tokens)
        if np.isinf(pools[0]).any():
            # These tokens overflow the KV cache, which real text may not. The step then has no right values.
            self._overflowed = True
            return None
        shaken = [self._shaken(x, step) for x in inputs]
        again = whole.reference(shaken, plan, pools[1], weight, tokens=tokens)
        moved = np.abs(again - values).max(axis=1, keepdims=True)
        return Expected(values, op.tolerance(values) + 8 * moved, also=writer, rows=tokens)

    def _rounded_attention(self, op: DenseAttention, inputs: dict[str, Array]) -> Expected:
        """As for paged attention, a second run measures how far the softmax magnifies the rounding."""
        shaken = inputs | {key: self._shaken(inputs[key], _F16_STEP) for key in "qkv"}
        for key in "qk" if op.operand_dtype == "int16" else "":  # a step is a share of the head's length
            x, heads = shaken[key], getattr(op, key)
            columns = heads.split(np.arange(heads.width), op.head_dim)
            steps = np.linalg.norm(x[..., columns], axis=-1, keepdims=True) * _INT16_STEP
            x[..., columns] += steps * self._rng.uniform(-1, 1, x[..., columns].shape)
        values, again = (as_matrix(op.reference(**each)) for each in (inputs, shaken))
        moved = np.nan_to_num(np.abs(again - values), posinf=0).max(axis=1, keepdims=True)
        return Expected(values, op.tolerance(values) + 8 * moved)

    def _shaken(self, x: Array, step: float) -> Array:
        return x * (1 + self._rng.uniform(-step, step, x.shape)).astype(np.float32)

    def _recurrent(self, name: str, op: Recurrent, operands: dict[str, Any]) -> Expected:
        """The reference carries a state of its own from step to step, so a wrong write shows in the next."""
        inputs = _read_all({key: tensor for key, tensor in operands.items() if key != "pool"})
        (pool,) = self._pools.setdefault(name, [op.empty_pool(len(inputs["runs"]))])
        values = op.reference(pool=pool, **inputs)
        return Expected(values, op.tolerance(values))

    def _generic(self, name: str, arguments: Sequence[Any]) -> Expected:
        """The library also has it for the host, with no schedule."""
        function: Callable[..., None] = self._runner.function(REFERENCE_PREFIX + name)
        copies = [
            tvm.runtime.tensor(x.numpy()) if isinstance(x, tvm.runtime.Tensor) else x for x in arguments[:-1]
        ]
        out = tvm.runtime.empty(arguments[-1].shape, str(arguments[-1].dtype))
        function(*copies, out)
        return within(as_matrix(read(out)), "float32")


def _read_all(tensors: dict[str, Any]) -> dict[str, Array]:
    return {name: read(tensor) for name, tensor in tensors.items()}


def read(tensor: Any) -> Array:
    return as_floats(tensor.numpy())
