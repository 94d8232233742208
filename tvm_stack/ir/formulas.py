"""Reading a graph's elementwise arithmetic as a formula, which a matmul's epilogue can compute."""

import math
from collections.abc import Callable, Iterator

from tvm import relax

from tvm_stack.ir.calls import dtype_of
from tvm_stack.ir.graph import Graph
from tvm_stack.ops import formula
from tvm_stack.ops.formula import Formula, apply

_LARGEST_FORMULA = 32  # ops, counting each use; it bounds the walk up a residual stream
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
    "clip": lambda x, low, high: apply("minimum", apply("maximum", x, low), high),
    "nn.relu6": lambda x: apply("minimum", apply("maximum", x, 0.0), 6.0),
    "nn.leakyrelu": lambda x, slope: apply(
        "add", apply("maximum", x, 0.0), apply("multiply", apply("minimum", x, 0.0), slope)
    ),
}


def formula_roots(graph: Graph, absorbed: set[relax.Var]) -> Iterator[relax.Var]:
    """Yields the last first, so that the largest formula is found first. The caller adds to `absorbed`."""
    for var in reversed(graph.order):
        if var not in absorbed and graph.name(var) in ELEMENTWISE and dtype_of(var) == "float32":
            yield var


def read_formula(
    graph: Graph, x: relax.Expr, input_index: Callable[[relax.Expr], int | None], inner: list[relax.Var]
) -> Formula | None:
    """Adds each variable that it computes to `inner`.

    `input_index` numbers each tensor that it starts from, or refuses one by None.
    """
    if (number := graph.scalar(x)) is not None:
        return Formula("constant", value=number) if math.isfinite(number) else None  # JSON has no infinity
    if (name := graph.name(x)) not in ELEMENTWISE:
        index = input_index(x) if isinstance(x.ty, relax.TensorType) else None
        return None if index is None else Formula("input", value=index)
    inner.append(x)
    args: list[Formula] = []
    for arg in graph.value(graph.resolve(x)).args:
        if len(inner) > _LARGEST_FORMULA or (part := read_formula(graph, arg, input_index, inner)) is None:
            return None
        args.append(part)
    if name == "nn.leakyrelu":
        args.append(Formula("constant", value=float(graph.attrs(x).alpha)))
    if name in ("multiply", "divide", "nn.leakyrelu") and Formula("constant", value=0) in args:
        return None  # in a formula, TVM would fold these to 0, also for NaN and infinity
    return ELEMENTWISE[name](*args)
