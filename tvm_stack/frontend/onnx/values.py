"""A tensor while it is imported: known, a table of sizes, or computed at run time."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray
from tvm import relax

from tvm_stack.artifact.tensors import ValueCheck
from tvm_stack.frontend.builder import Builder
from tvm_stack.frontend.onnx import sizes
from tvm_stack.frontend.onnx.dimensions import Dimensions
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import Dim, Size

Array: TypeAlias = NDArray[Any]
Span: TypeAlias = tuple[Dim, Dim]

HALVES = ("float16", "bfloat16")  # computed as f32
RUN_TIME_TYPES = ("bool", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))

_OPERATORS = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "//": "floor_divide",
    "min": "minimum",
    "max": "maximum",
}


@dataclass
class Graph:
    """The function that is being built."""

    builder: Builder
    dimensions: Dimensions
    stated: Mapping[str, Sequence[int | str | None]]  # the shapes that the file gives its inputs and outputs
    index_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # of inputs that select rows
    rounds_to_half: bool = False
    place: str = ""  # the node that is being converted, as an error names it
    # For the check: inputs that must hold one value, which may depend on the dimensions.
    example_values: dict[str, Dim] = field(default_factory=dict)
    single: set[str] = field(default_factory=set)  # and dimensions that must be 1

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _graph.set(self)
        try:
            yield
        finally:
            _graph.reset(token)


_graph: ContextVar[Graph] = ContextVar("graph")


def graph() -> Graph:
    return _graph.get()


def require_equal(a: Dim, b: Dim) -> None:
    graph().dimensions.require_equal(a, b)


def require_at_most(a: Dim, b: Dim) -> None:
    graph().dimensions.require_at_most(a, b)


@dataclass(eq=False)
class Value:
    dtype: np.dtype[Any]
    shape: tuple[Dim, ...]
    array: Array | None = None  # of objects, where some element is a Size
    var: relax.Expr | None = None
    span: Span | None = None  # bounds on an integer tensor's elements, where the graph implies them
    view_of: str | None = None  # the input whose every element this holds
    cast_to: str | None = None  # the 16-bit float type of the Cast that made it, which did not round
    sources: frozenset[str] = frozenset()  # the inputs whose values it depends on

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> Array | None:
        return None if self.array is None or self.array.dtype == object else self.array

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def expr(self) -> relax.Expr:
        if self.var is None:
            assert self.array is not None
            name = run_time_type(self.dtype)
            if self.constant is None:
                self.var = _sizes_tensor(self.array, name)
            else:
                self.var = graph().builder.literal(self.array)
        return self.var


def run_time_type(dtype: np.dtype[Any]) -> str:
    if dtype.name not in RUN_TIME_TYPES:
        raise Refused(f"it needs {'string' if dtype.kind in 'OSU' else dtype.name} tensors at run time")
    return dtype.name


def widened(dtype: DTypeLike) -> np.dtype[Any]:
    return np.dtype("float32" if np.dtype(dtype).name in HALVES else dtype)


def known(data: Any, dtype: DTypeLike | None = None) -> Value:
    """`dtype` is needed where `data` has sizes."""
    array = np.asarray(data)
    wanted = widened(array.dtype if dtype is None else dtype)
    if wanted.kind in "OSU":
        raise Refused("it works on strings")
    if array.dtype != object or not any(isinstance(item, Size) for item in array.flat):
        array = array.astype(wanted, copy=False)
    return Value(wanted, array.shape, array)


def emit(call: relax.Expr, shape: Sequence[Dim]) -> Value:
    """Emits an op, and spells its result's shape as `shape`, which Relax may not find to be the same."""
    builder = graph().builder
    var = call if isinstance(call, relax.Var) else builder.emit(call)
    dtype = np.dtype(str(var.ty.dtype))
    if 0 in shape and all(isinstance(size, int) for size in shape):
        return known(np.zeros(static(shape), dtype))
    if var.ty.shape is None or var.ty.ndim != len(shape):
        raise Refused(f"TVM cannot tell that its result has the shape {list(shape)}")
    spelled = [sizes.as_tir(size) if isinstance(size, Size) else size for size in shape]
    return Value(dtype, tuple(shape), var=builder.reshape(var, spelled))


def shape_expr(shape: Sequence[Dim]) -> relax.ShapeExpr:
    return relax.ShapeExpr([sizes.as_tir(size) for size in shape])


def static(shape: Sequence[Dim], what: str = "a size") -> list[int]:
    if dynamic := [size for size in shape if isinstance(size, Size)]:
        raise Refused(f"it needs {what} to be fixed, not {dynamic[0]}")
    return [size for size in shape if isinstance(size, int)]


def span_of(x: Value) -> Span | None:
    if x.constant is not None and x.constant.size and x.dtype.kind in "biu":
        return int(x.constant.min()), int(x.constant.max())
    if x.array is not None and x.array.size == 1 and x.dtype.kind in "iu":
        return x.array.item(), x.array.item()
    return (0, 1) if x.dtype.kind == "b" else x.span


def require_within(x: Value, least: Dim, most: Dim, what: str) -> None:
    """Makes a run refuse values outside a range. `what` names one in the error, such as "index"."""
    span = span_of(x)
    if 0 in x.shape or (span and sizes.at_most(least, span[0]) and sizes.at_most(span[1], most)):
        return
    if x.view_of and isinstance(least, int) and isinstance(most, int):
        low, high = graph().index_ranges.get(x.view_of, (least, most))
        graph().index_ranges[x.view_of] = max(low, least), min(high, most)
    else:
        check = ValueCheck(f"{graph().place} got the {what}", sizes.as_term(least), sizes.as_term(most))
        graph().builder.checks.append((check, x.expr))


def forbid(faults: Value, problem: str) -> None:
    """Makes a run fail if any of these bools is true. `problem` follows the node's name in the error."""
    if faults.constant is None:
        graph().builder.forbid(faults.expr, f"{graph().place} {problem}")
    elif faults.constant.any():
        raise Refused(f"it {problem}")


def _sizes_tensor(array: Array, dtype: str) -> relax.Expr:
    """Makes a tensor of sizes that take part in the arithmetic, such as a mean's divisor."""

    def leaf(item: int | sizes.Variable) -> relax.Expr:
        if isinstance(item, int):
            return relax.const(item, "int64")
        # Counted, since FuseTIR fails on a kernel that takes one size as a number and others as shapes.
        return relax.op.sum(relax.op.ones(relax.ShapeExpr([item.tir]), "int64"))

    parts = []
    for size in array.flat:
        if isinstance(size, Size):
            divisor = sizes.denominator(size)
            part = sizes.spell(size * divisor, leaf, lambda op, a, b: getattr(relax.op, _OPERATORS[op])(a, b))
            part = part if dtype == "int64" else relax.op.astype(part, dtype)
            part = part if divisor == 1 else relax.op.divide(part, relax.const(divisor, dtype))
            parts.append(relax.op.reshape(part, [1]))
        else:
            parts.append(known([size], dtype).expr)
    joined = parts[0] if len(parts) == 1 else relax.op.concat(parts)
    return emit(relax.op.reshape(joined, shape_expr(array.shape)), array.shape).expr
