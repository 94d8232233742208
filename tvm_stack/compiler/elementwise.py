"""The Relax operators that a formula can express, by name."""

from collections.abc import Callable

from tvm_stack.kernels import formula
from tvm_stack.kernels.formula import Formula, apply

ELEMENTWISE: dict[str, Callable[..., Formula]] = {
    **{
        name: lambda *args, name=name: apply(name, *args)
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "exp", "tanh", "erf")
    },
    "negative": lambda x: apply("multiply", x, -1.0),
    "square": lambda x: apply("multiply", x, x),
    "sigmoid": formula.sigmoid,
    "nn.relu": lambda x: apply("maximum", x, 0.0),
    "nn.silu": formula.silu,
    "nn.gelu": formula.gelu,
    "nn.gelu_tanh": formula.gelu_tanh,
}
