"""How a decoder's ordinary ops differ from a tensor model's, as a table that is tried before the shared one.

A decoder's program is not reduced to core ATen ops, which would triple the time of its trace. So the table
also has the other names of common ops, and the forms that the compiler's passes can fuse.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import fx
from tvm import relax
from tvm.relax import op

from tvm_stack.frontend.builder import Builder
from tvm_stack.frontend.decoder.token_axis import (
    BROADCASTS,
    COPIES,
    FILLS,
    RESHAPES,
    fill_value,
    numbers_tokens,
    op_name,
)
from tvm_stack.frontend.torch.context import (
    CONVERTERS,
    Context,
    Converter,
    argument,
    converts,
    outer_dtype,
    to_numpy,
)
from tvm_stack.frontend.torch.dimensions import Symbols
from tvm_stack.frontend.torch.movement import cut, regroup
from tvm_stack.frontend.torch.pointwise import divide, where
from tvm_stack.ir.calls import dtype_of, shape_of
from tvm_stack.ir.sizes import Size, equal, same_shape
from tvm_stack.ir.tensor_graph import constant

COMPLEX_OPS = {*RESHAPES, *COPIES, "polar", "view_as_complex", "view_as_real", "mul"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_LONGEST_UNROLLED_SUM = 16
_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # as NumPy's
_OTHER_NAMES = {
    **dict.fromkeys(BROADCASTS, "expand"),
    "concat": "cat",
    "softmax.int": "_softmax",
    "max.other": "maximum",
    "min.other": "minimum",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
}

TOKEN_OPS: dict[str, Converter] = {
    **{name: CONVERTERS[shared] for name, shared in _OTHER_NAMES.items()},
    **dict.fromkeys((RESHAPES - {"view"}) | {"view.default", "view_as_complex", "view_as_real"}, regroup),
    **dict.fromkeys(COPIES, lambda c, x, *_: c.tensor(x)),
    **dict.fromkeys(FILLS, lambda c, *_: c.graph.broadcast(c.tensor(fill_value(c.node)), c.shape)),
    **dict.fromkeys(("t", "numpy_T"), lambda c, x: c.graph.permute(x, range(x.ty.ndim)[::-1])),
    "repeat": lambda c, x, counts: op.tile(x, counts),
    "stack": lambda c, parts, axis: op.stack(list(map(c.tensor, parts)), axis),
    "repeat_interleave.self_int": lambda c, x, times, axis, _: op.repeat(x, times, axis),
    "index_select": lambda c, x, axis, indices: op.take(x, indices, axis, mode="clip"),
    "masked_fill": lambda c, x, mask, value: where(c, mask, value, x),
    "floor_divide": lambda c, a, b: divide(c, a, b, "floor"),
    "square": lambda c, x: op.multiply(c.tensor(x), c.tensor(x)),
    "round.decimals": lambda c, x, digits: op.round(x * c.tensor(10.0**digits)) / c.tensor(10.0**digits),
    "softplus": lambda c, x, beta, threshold: op.nn.softplus(x, float(beta), float(threshold)),
    # Activations use these on whole rows, where the shared forms' last digits near 0 cost ten more ops.
    "expm1": lambda c, x: op.subtract(op.exp(c.tensor(x)), c.tensor(1)),
    "log1p": lambda c, x: op.log(op.add(c.tensor(x), c.tensor(1))),
    "polar": lambda c, length, angle: op.stack([length * op.cos(angle), length * op.sin(angle)], -1),
    "arange": lambda c, *_: c.counted(argument(c.node, "start") or 0),
}
_overrides = functools.partial(converts, table=TOKEN_OPS)


class TokenContext(Context):
    """Integers are at most 32 bits wide, which every device has. A complex tensor gets a last axis of 2."""

    index_dtype = "int32"

    def __init__(self, graph: Builder, dimensions: Symbols, node: fx.Node, positions: relax.Var) -> None:
        super().__init__(graph, dimensions, node)
        self._positions = positions

    def dtype_of(self, dtype: torch.dtype) -> str:
        return outer_dtype(dtype.to_real()).replace("int64", "int32")

    def shape_of(self, tensor: torch.Tensor) -> list[Size]:
        shape = super().shape_of(tensor)
        return [*shape, 2] if tensor.is_complex() else shape

    def literal(self, tensor: torch.Tensor) -> relax.Expr:
        if tensor.dtype == torch.int64:
            _require_32_bits(to_numpy(tensor))
        return super().literal(torch.view_as_real(tensor) if tensor.is_complex() else tensor)

    def tensor(self, value: Any, dtype: str | None = None) -> relax.Expr:
        if isinstance(value, int) and (dtype or self.dtype) == "int32":
            _require_32_bits(np.array(value))
        return super().tensor(value, dtype)

    def arange(self, count: Size, axis: int = 0, rank: int = 1) -> relax.Expr:
        """Along the token axis, it gives each token's position in its own sequence."""
        if isinstance(count, int):
            return super().arange(count, axis, rank)
        return self.graph.reshape(self._positions, [count if a == axis % rank else 1 for a in range(rank)])

    def counted(self, start: int) -> relax.Expr:
        """Gives each token's position plus `start`."""
        return self.emit(self._positions + self.integer(start)) if start else self._positions

    def integer(self, size: Size) -> relax.Expr:
        if not isinstance(size, int):
            raise NotImplementedError("it reads the number of tokens")
        return self.tensor(size, "int32")

    def checked_indices(self, indices: relax.Expr, size: Size, wraps: bool = False) -> relax.Expr:
        """A step serves many requests and must not fail, so indices are clamped to the axis."""
        least, most = self.integer(-size if wraps else 0), self.integer(size - 1)
        return self.emit(op.minimum(op.maximum(indices, least), most))

    def forbid(self, faults: relax.Expr, problem: str) -> None:
        """A step serves many requests and must not fail, so a model that could make it is refused."""
        raise NotImplementedError(f"nothing rules out that it {problem}")


def _require_32_bits(array: Any) -> None:
    if not np.array_equal(array, array.astype(np.int32)):
        raise OverflowError("its integers need more than 32 bits")


@_overrides(*_NEUTRAL)
def _arithmetic(c: Context, a: Any, b: Any, option: Any = None) -> relax.Expr | None:
    """Drops `x * 1` and its like, and multiplies complex numbers. `option` is alpha or a rounding mode."""
    if isinstance(b, int | float):
        return c.tensor(a) if b == _NEUTRAL[op_name(c.node)] and not isinstance(option, str) else None
    if not c.result.is_complex():
        return None

    def parts(x: relax.Expr, source: fx.Node) -> list[relax.Expr]:
        if source.meta["val"].is_complex():
            return [cut(c, x, -1, part, 1) for part in (0, 1)]
        return [c.graph.reshape(c.tensor(x), [*shape_of(x), 1]), c.tensor(0)]

    (p, q), (r, s) = map(parts, (a, b), c.node.args)
    return op.concat([p * r - q * s, p * s + q * r], axis=-1)


@_overrides("transpose.int")
def _transpose(c: Context, x: relax.Expr, first: int, second: int) -> relax.Expr:
    order = list(range(x.ty.ndim))
    order[first], order[second] = order[second], order[first]
    return c.graph.permute(x, order)


@_overrides("split", "chunk", "unbind")
def _parts(c: Context, x: relax.Expr, *_: object) -> list[relax.Expr]:
    axis, start, parts = argument(c.node, "dim"), 0, []
    for part in c.node.meta["val"]:
        count = part.shape[axis] if part.dim() == x.ty.ndim else 1
        parts.append(c.graph.reshape(cut(c, x, axis, start, count), c.shape_of(part)))
        start += count
    return parts


@_overrides("cumsum")
def _running_sum(c: TokenContext, x: relax.Expr, *_: object) -> relax.Expr | None:
    """A running sum of a constant along the tokens is that constant times the position plus 1."""
    if not numbers_tokens(c.node):
        return None
    shape = [1 if isinstance(size, int) else size for size in c.shape]
    return op.multiply(c.tensor(x), c.graph.reshape(c.tensor(c.counted(1)), shape))


@_overrides("slice")
def _table_rows(c: TokenContext, x: relax.Expr, axis: int, start: Any, *_: object) -> relax.Expr | None:
    """`table[start : start + n]` takes the row of each token's position. The token axis is taken whole."""
    if numbers_tokens(c.node):
        return op.take(x, c.counted(start or 0), axis, mode="clip")
    return None if isinstance(shape_of(x)[axis], int) else x


@_overrides("sum.dim_IntList")
def _short_sum(c: Context, x: relax.Expr, axes: list[int] | None, *_: object) -> relax.Expr | None:
    """Sums a few rows, such as the chosen experts' results, by additions that fuse with what follows."""
    shape = shape_of(x)
    if not axes or len(axes) > 1 or axes[0] % len(shape) == len(shape) - 1:
        return None
    if shape[axes[0]] > _LONGEST_UNROLLED_SUM:
        return None
    x = c.tensor(x)
    rows = [cut(c, x, axes[0], row, 1) for row in range(shape[axes[0]])]
    return c.graph.reshape(functools.reduce(lambda a, b: c.emit(a + b), rows), c.shape)


@_overrides("slice_scatter")
def _replace_slice(c: Context, x: relax.Expr, part: relax.Expr, axis: int, *bounds: Any) -> relax.Expr | None:
    """Replaces part of a static axis by a concatenation, which FuseRope sees through."""
    part, size = c.tensor(part), shape_of(x)[axis]
    if equal(size, shape_of(part)[axis]):
        return part
    if not isinstance(size, int):
        return None
    start, end, step = slice(*bounds).indices(size)
    if step != 1:
        order, places = np.arange(size, dtype=np.int32), range(start, end, step)
        order[places] = size + np.arange(len(places))
        return op.take(op.concat([x, part], axis), constant(order), axis, mode="clip")
    before = [cut(c, x, axis, 0, start)] if start else []
    after = [cut(c, x, axis, end, size - end)] if end < size else []
    return op.concat([*before, part, *after], axis)


@_overrides("pad")
def _pad(c: Context, x: relax.Expr, pads: list[int], mode: str, value: float | None) -> relax.Expr:
    if mode == "constant":
        return CONVERTERS["constant_pad_nd"](c, x, pads, value or 0)
    for axis, *ends in zip(reversed(range(x.ty.ndim)), pads[::2], pads[1::2], strict=False):
        if any(ends):
            places = np.pad(np.arange(shape_of(x)[axis], dtype=np.int32), ends, _PAD_MODES[mode])
            x = c.emit(op.take(x, constant(places), axis, mode="clip"))
    return x


@_overrides("median.dim")
def _median(c: Context, x: relax.Expr, axis: int, _: object) -> list[relax.Expr]:
    middle = (shape_of(x)[axis] - 1) // 2
    ranked = CONVERTERS["sort.default"](c, x, axis, False)
    return [c.graph.reshape(cut(c, part, axis, middle, 1), c.shape) for part in ranked]


@_overrides("index.Tensor")
def _index(c: Context, x: relax.Expr, indices: list[Any]) -> relax.Expr | None:
    """Indexes by one tensor in one op, where the shared converter needs six."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or dtype_of(given[0][1]) != "int32":
        return None
    return op.take(x, given[0][1], given[0][0], mode="wrap")


@_overrides("scatter.src", "scatter.value")
def _put_along(c: Context, x: relax.Expr, axis: int, indices: relax.Expr, new: Any) -> relax.Expr | None:
    """Scatters by one comparison for each index, since Relax's op is a serial loop that never fuses."""
    shape, axis, new = shape_of(x), axis % x.ty.ndim, c.tensor(new)
    if not same_shape(*([s for a, s in enumerate(shape_of(y)) if a != axis] for y in (x, indices))):
        return None
    places = constant(np.arange(shape[axis], dtype=np.int32).reshape(-1, *[1] * len(shape[axis + 1 :])))
    for column in range(shape_of(indices)[axis]):
        hit = op.equal(cut(c, indices, axis, column, 1), places)
        x = c.emit(op.where(hit, cut(c, new, axis, column, 1) if new.ty.ndim else new, x))
    return x
