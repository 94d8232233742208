"""Elementwise formulas, which carry any activation function into a matmul's epilogue."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

Functions = Mapping[str, Callable[..., Any]]

NUMPY: Functions = {
    "constant": np.float32,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
}
_ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


class Formula(msgspec.Struct, frozen=True, array_like=True):
    """`op` is input, constant, one of the four arithmetic ops, maximum, minimum, exp, tanh or erf."""

    op: str
    args: tuple["Formula", ...] = ()
    value: float = 0  # the constant, or the input's index

    def evaluate(self, inputs: Sequence[Any], functions: Functions) -> Any:
        """`functions` supplies the ops for the inputs' type. Arithmetic defaults to Python's operators."""
        if self.op == "input":
            return inputs[int(self.value)]
        if self.op == "constant":
            return functions["constant"](self.value)
        function = functions.get(self.op) or _ARITHMETIC[self.op]
        return function(*(arg.evaluate(inputs, functions) for arg in self.args))

    def uses(self, op: str) -> bool:
        return self.op == op or any(arg.uses(op) for arg in self.args)


def apply(op: str, *args: Formula | float) -> Formula:
    return Formula(op, tuple(a if isinstance(a, Formula) else Formula("constant", value=a) for a in args))


def sigmoid(x: Formula) -> Formula:
    return apply("divide", 1.0, apply("add", 1.0, apply("exp", apply("multiply", x, -1.0))))


def silu(x: Formula) -> Formula:
    return apply("divide", x, apply("add", 1.0, apply("exp", apply("multiply", x, -1.0))))


def gelu(x: Formula) -> Formula:
    return apply(
        "multiply", apply("multiply", x, 0.5), apply("add", 1.0, apply("erf", apply("multiply", x, 0.5**0.5)))
    )


def gelu_tanh(x: Formula) -> Formula:
    cubic = apply("multiply", x, apply("add", 1.0, apply("multiply", apply("multiply", x, x), 0.044715)))
    curve = apply("tanh", apply("multiply", cubic, 0.7978845608028654))
    return apply("multiply", apply("multiply", x, 0.5), apply("add", 1.0, curve))
