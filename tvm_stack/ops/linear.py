"""Linear: a product with a weight matrix, and its bias, activation and residual."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from tvm_stack.ops.base import Array, Call, Cost, Op, present
from tvm_stack.ops.formula import NUMPY, Formula, Functions
from tvm_stack.ops.matrix import Matrix
from tvm_stack.ops.narrow import round_to_e4m3
from tvm_stack.ops.norm import Norm
from tvm_stack.ops.quantize import Quantize, round_activations, rounding_slack
from tvm_stack.ops.tolerance import TOLERANCE, coarsest

T = TypeVar("T", bound=Any)  # a NumPy array or a torch tensor

NORM_PREFIX = "norm_"
_TANH_ERROR = 3e-7  # made from exp, tanh is off by a few steps of 1.0 even where it is near zero
_ROUNDINGS = {"int8": round_activations, "e4m3": round_to_e4m3}


class Linear(Op, frozen=True):
    """(x [n, columns], matrix, bias [rows]?, residual [n, outputs]?, out [n, outputs]).

    out = activation(x @ matrix.T + bias) + residual, which then goes through `after`. A paired matrix gives
    the activation two inputs.

    With a `norm` of `out`, that op's other inputs follow the residual, as norm_weight and so on. Its outputs
    come before `out`, and the last of them is `normed`.
    """

    name = "linear"

    matrix: Matrix
    bias: bool = False
    activation: Formula | None = None
    residual: bool = False
    quantized_input: bool = False  # `x` is the result of Quantize
    x_dtype: str = "float32"  # any other means that `x` is the result of Narrow
    out_dtype: str = "float32"
    after: Formula | None = None  # only with a residual, and only on CPU
    rounds_to: str = ""  # int8 or e4m3: a kernel may round a narrowed `x` further, to that type, or may not
    norm: Norm | None = None  # only on GPUs, and not one that quantizes

    @property
    def quantizing(self) -> Quantize | None:
        """The op that makes `x`, if that is int8."""
        return Quantize(self.matrix.columns) if self.quantized_input else None

    @property
    def parameters(self) -> list[str]:
        return ["x", "matrix", *present(bias=self.bias, residual=self.residual), *self.norm_parameters]

    @property
    def norm_parameters(self) -> list[str]:
        return [NORM_PREFIX + name for name in self.norm.parameters[1:]] if self.norm else []

    @property
    def side_outputs(self) -> list[str]:
        return [*self.norm.side_outputs, "normed"] if self.norm else []

    @property
    def precision(self) -> str:
        return coarsest(self.x_dtype, self.out_dtype)

    def reference(
        self, x: Array, matrix: Array, bias: Array | None = None, residual: Array | None = None, **_: Array
    ) -> Array:
        return self.epilogue(x @ matrix.T, *(each for each in (bias, residual) if each is not None))

    def side_results(self, out: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if not self.norm:
            return {}
        own = self.norm.bind([out, *(inputs[name] for name in self.norm_parameters)])
        normed = self.norm.reference(**own)
        return {**self.norm.side_results(normed, own), "normed": normed}

    def epilogue(self, product: T, *extras: T, functions: Functions = NUMPY) -> T:
        """Finishes x @ matrix.T. `extras` are the bias and the residual, where the op has them."""
        named = dict(zip(present(bias=self.bias, residual=self.residual), extras, strict=True))
        out: Any = product + named["bias"] if self.bias else product
        if self.activation:
            width = out.shape[1] // 2 if self.matrix.paired else 0
            inputs = [out[:, :width], out[:, width:]] if self.matrix.paired else [out]
            with np.errstate(over="ignore"):
                out = self.activation.evaluate(inputs, functions)
        result: T = out + named["residual"] if self.residual else out
        return self.after.evaluate([result], functions) if self.after else result

    def cost(self, call: Call) -> Cost:
        moved, matrix = call.bytes_of("x", "residual", "norm_residual", "out"), self.matrix
        if self.norm:
            each = 4 * bool(self.norm.inner) + (4 if self.norm.out_dtype == "float32" else 2)
            moved += call.shapes["out"][0] * matrix.outputs * each
        integer = self.quantized_input or (call.on_cpu and matrix.format.integer)
        products = call.shapes["out"][0] * matrix.rows * matrix.columns
        return Cost(moved + matrix.stored_bytes, 2 * products, "int8" if integer else "f32")


class Products:
    """The products of some inputs with some rows of a matrix, from which a Linear's outputs follow."""

    def __init__(self, op: Linear, x: Array, weights: Array) -> None:
        self._op = replace(op, residual=False, after=None)
        self._readings = [  # for each way to take `x`: its products, and what near ties may add to them
            (
                (_ROUNDINGS[kind](x) if kind else x).astype(np.float64) @ weights.T,
                rounding_slack(x) @ np.abs(weights).T if kind == "int8" else None,
            )
            for kind in (["int8"] if op.quantized_input else dict.fromkeys(["", op.rounds_to]))
        ]

    def outputs(self, bias: list[Array], rows: Array | slice = slice(None)) -> tuple[Array, Array]:
        """The outputs of those rows before any residual, and the error that is allowed in each."""
        (values, allowed), *others = (
            self._outputs(products[:, rows], None if slack is None else slack[:, rows], bias)
            for products, slack in self._readings
        )
        for other, its_allowed in others:  # the range that holds both
            half = np.where(other == values, 0, other - values) / 2
            values, allowed = values + half, np.maximum(allowed, its_allowed) + np.abs(half)
        return values, allowed

    def _outputs(self, product: Array, slack: Array | None, bias: list[Array]) -> tuple[Array, Array]:
        op = self._op
        values = op.epilogue(product, *bias)
        allowed = op.tolerance(values)
        if op.activation and op.activation.uses("tanh"):
            shifted = op.epilogue(
                product, *bias, functions={**NUMPY, "tanh": lambda x: np.tanh(x) + _TANH_ERROR}
            )
            allowed = allowed + np.abs(shifted - values)
        if slack is not None:
            count, parts = product.shape[1], 1 + op.matrix.paired
            for part in np.arange(count) * parts // count == np.arange(parts)[:, None]:
                moved = [op.epilogue(product + way * part * slack, *bias) for way in (-1, 1)]
                allowed = allowed + 2 * np.abs(np.stack(moved) - values).max(axis=0)
        return values, allowed


def with_residual(op: Linear, values: Array, allowed: Array, residual: Array) -> tuple[Array, Array]:
    """Adds the residual to `Products.outputs`. A large one must not hide an error in the product."""
    total = values + residual
    allowed = allowed + np.abs(total) * (1e-6 if op.out_dtype == "float32" else TOLERANCE[op.out_dtype])
    if not op.after:
        return total, allowed
    with np.errstate(over="ignore"):
        low, result, high = (op.after.evaluate([total + way * allowed], NUMPY) for way in (-1, 0, 1))
    return result, np.maximum(abs(low - result), abs(high - result)) + 1e-6 * abs(result) + _TANH_ERROR
