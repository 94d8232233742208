"""What each converter is given: one node of the program, and the graph that is being built."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx
from tvm import relax

from tvm_stack.artifact.tensors import ValueCheck
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.builder import Builder
from tvm_stack.frontend.torch.dimensions import Symbols, expression_of
from tvm_stack.ir.calls import shape_of
from tvm_stack.ir.sizes import Size, as_term, is_one, simplified
from tvm_stack.ir.tensor_graph import constant

# Called with the op's arguments in the order of its schema, defaults filled in. Among them, a tensor is a
# Relax expression, and a size that is not static is torch's own symbolic number. It gives None to
# leave the op to the next table.
Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}  # by ATen's name, with the overload where it matters

_DTYPES = {"bool", "int8", "int16", "int32", "int64", "uint8", "float16", "bfloat16", "float32", "float64"}
_FLOAT_FUNCTIONS: dict[str, Any] = {
    "Add": relax.op.add,
    "Mul": relax.op.multiply,
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), relax.op.divide),
    **dict.fromkeys(("Pow", "FloatPow"), relax.op.power),
}
_LOGIC = {"And": relax.op.logical_and, "Or": relax.op.logical_or}
_RELATIONS = {"==": relax.op.equal, "!=": relax.op.not_equal, "<": relax.op.less, "<=": relax.op.less_equal}
_RELATIONS |= {">": relax.op.greater, ">=": relax.op.greater_equal}


def converts(*names: str, table: dict[str, Converter] = CONVERTERS) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        table.update(dict.fromkeys(names, converter))
        return converter

    return register


def dtype_name(dtype: torch.dtype) -> str:
    """Names the type that a tensor has in the graph. bf16 becomes f32, since not every device has it."""
    return outer_dtype(dtype).replace("bfloat16", "float32")


def outer_dtype(dtype: torch.dtype) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise UnsupportedModelError(f"it computes with {name}")
    return name


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    tensor, dtype = tensor.detach().cpu(), outer_dtype(tensor.dtype)
    return tensor.float().numpy().astype(dtype) if dtype == "bfloat16" else tensor.numpy()


def to_torch(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(array, np.float32)).bfloat16()
    return torch.from_numpy(np.array(array, order="C")).clone()  # aligned, or MKL's sums could vary


class Context:
    index_dtype = "int64"  # of the indices and sizes that converters make

    def __init__(self, graph: Builder, dimensions: Symbols, node: fx.Node) -> None:
        self.graph, self.emit, self.dimensions, self.node = graph, graph.emit, dimensions, node

    @property
    def origin(self) -> str:
        """The op that this one is, or is a part of, such as index_add."""
        return str(self.node.meta.get("original_aten") or self.node.target).split(".")[1]

    def checked_indices(self, indices: relax.Expr, size: Size, wraps: bool = False) -> relax.Expr:
        """Makes a run fail on an index outside an axis. With `wraps`, a negative one counts from the end."""
        least, most = as_term(simplified(0 - size)) if wraps else 0, as_term(simplified(size - 1))
        problem = f"{self.origin} in {module_of(self.node)} got the index"
        self.graph.checks.append((ValueCheck(problem, least, most), indices))
        return indices

    def forbid(self, faults: relax.Expr, problem: str) -> None:
        """Makes a run fail if any of these bools is true. `problem` follows the module's name."""
        self.graph.forbid(faults, f"{module_of(self.node)} {problem}")

    @property
    def result(self) -> torch.Tensor:
        """Torch's description of the node's result, or of its first."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    @property
    def dtype(self) -> str:
        return self.dtype_of(self.result.dtype)

    @property
    def shape(self) -> list[Size]:
        return self.shape_of(self.result)

    def dtype_of(self, dtype: torch.dtype) -> str:
        return dtype_name(dtype)

    def shape_of(self, tensor: torch.Tensor) -> list[Size]:
        return self.sizes(tensor.shape)

    def literal(self, tensor: torch.Tensor) -> relax.Expr:
        return self.graph.literal(to_numpy(tensor).astype(self.dtype_of(tensor.dtype), copy=False))

    def sizes(self, sizes: Sequence[Any]) -> list[Size]:
        return [self.dimensions.size(size) for size in sizes]

    def tensor(self, value: Any, dtype: str | None = None) -> relax.Expr:
        """Turns a tensor or a number into a tensor of `dtype`, which defaults to the result's."""
        dtype = dtype or self.dtype
        if isinstance(value, bool | int | float):
            with np.errstate(all="ignore"):
                return constant(np.array(value).astype(dtype))
        if isinstance(value, torch.SymInt | torch.SymFloat):
            value = self._number(expression_of(value))
        return self.graph.cast(value, dtype)

    def apply(self, op: Callable[..., relax.Expr], *operands: relax.Expr) -> relax.Var:
        """Applies an elementwise op. Equal sizes get one spelling first, or Relax would lose the shape."""
        rank = max(x.ty.ndim for x in operands)
        shapes = [[*[1] * (rank - x.ty.ndim), *shape_of(x)] for x in operands]
        full = [
            min(sizes, key=lambda size: (is_one(size), not isinstance(size, int)))
            for sizes in zip(*shapes, strict=True)
        ]
        aligned = [
            self.graph.reshape(
                x, [1 if is_one(s) else f for s, f in zip(shape, full, strict=True)][rank - x.ty.ndim :]
            )
            for x, shape in zip(operands, shapes, strict=True)
        ]
        return self.emit(op(*aligned))

    def arange(self, count: Size, axis: int = 0, rank: int = 1) -> relax.Expr:
        """Gives the numbers 0 to count - 1, along one axis of a tensor of `rank` axes."""
        steps = (
            constant(np.arange(count, dtype=self.index_dtype))
            if isinstance(count, int)
            else self.emit(relax.op.arange(0, count, 1, "int64"))
        )
        return self.graph.reshape(steps, [count if other == axis % rank else 1 for other in range(rank)])

    def integer(self, size: Size) -> relax.Expr:
        """Gives a size as a scalar tensor of integers."""
        if isinstance(size, int):
            return constant(np.int64(size))
        return self.graph.reshape(self.emit(relax.op.arange(size, size + 1, 1, "int64")), [])

    def truth(self, claim: Any) -> relax.Expr:
        """Turns a SymPy claim about sizes and the results of `.item()` into a bool tensor."""
        if claim in self.dimensions.items:
            return self.graph.cast(self._number(claim), "bool")
        if (kind := type(claim).__name__) in _LOGIC:
            parts = [self.truth(arg) for arg in claim.args]
            return self.emit(functools.reduce(_LOGIC[kind], parts))
        if not claim.is_Relational:
            raise UnsupportedModelError(f"it asserts {claim}")
        dtype = "int64" if all(side.is_integer for side in claim.args) else "float32"
        return self.emit(
            _RELATIONS[claim.rel_op](*(self.graph.cast(self._number(x), dtype) for x in claim.args))
        )

    def _number(self, value: Any) -> relax.Expr:
        if value in self.dimensions.items:
            return self.graph.reshape(self.dimensions.items[value], [])
        if value.is_integer and value.free_symbols & self.dimensions.items.keys():
            if (kind := type(value).__name__) in ("Add", "Mul"):
                parts = [self.graph.cast(self._number(arg), "int64") for arg in value.args]
                return self.emit(functools.reduce(_FLOAT_FUNCTIONS[kind], parts))
        if value.is_integer:
            return self.integer(self.dimensions.size(value))
        if value.is_Number:
            return constant(np.float32(value))
        args, kind = (
            [self.graph.cast(self._number(arg), "float32") for arg in value.args],
            type(value).__name__,
        )
        if kind == "ToFloat":
            return args[0]
        if kind == "OpaqueUnaryFn_sqrt":
            return self.emit(relax.op.sqrt(args[0]))
        if kind not in _FLOAT_FUNCTIONS:
            raise UnsupportedModelError(f"it computes {value} from its sizes")
        return self.emit(functools.reduce(_FLOAT_FUNCTIONS[kind], args))


def name_of(node: fx.Node) -> str:
    """Names the node's op with its overload, such as add.Tensor."""
    return "getitem" if node.target is operator.getitem else str(node.target).removeprefix("aten.")


def module_of(node: fx.Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0] if stack else "") or "the top module"


def argument(node: fx.Node, name: str) -> Any:
    """Finds an argument by its name in the op's schema, or gives None if the op has no such argument."""
    for index, declared in enumerate(node.target._schema.arguments):
        if declared.name == name:
            return (
                node.args[index] if index < len(node.args) else node.kwargs.get(name, declared.default_value)
            )
    return None
