"""Torch's ordinary ops on tensors with a token axis, where TVM's converters are missing or unfit.

Integers are at most 32 bits wide, which every device has. A complex tensor gets a last axis of 2.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx
from tvm import relax, tirx
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_stack.frontend.decoder.token_axis import (
    BROADCASTS,
    COPIES,
    FILLS,
    RESHAPES,
    argument,
    fill_value,
    numbers_tokens,
    op_name,
)

_ARITHMETIC = {
    "add": relax.op.add,
    "sub": relax.op.subtract,
    "rsub": lambda a, b: relax.op.subtract(b, a),
    "mul": relax.op.multiply,
    "div": relax.op.divide,
    "floor_divide": relax.op.floor_divide,
    "remainder": relax.op.floor_mod,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_COMPARISONS = {
    "eq": relax.op.equal,
    "ne": relax.op.not_equal,
    "lt": relax.op.less,
    "le": relax.op.less_equal,
    "gt": relax.op.greater,
    "ge": relax.op.greater_equal,
}
COMPLEX_OPS = {*RESHAPES, *COPIES, "polar", "view_as_complex", "view_as_real", "mul"}
_LONGEST_UNROLLED_SUM = 16


class TokenOps(ExportedProgramImporter):
    def __init__(self) -> None:
        super().__init__()
        self.block_builder = relax.BlockBuilder()
        self.tokens = tirx.Var("n", "int64")
        self.positions = relax.Var("positions", relax.TensorType((self.tokens,), "int32"))
        # These return None where they do not apply, and TVM's converter is tried.
        self.own: dict[str, Callable[[fx.Node], Any]] = {
            **dict.fromkeys(RESHAPES, lambda node: self._shaped(self.env[node.args[0]], node)),
            **dict.fromkeys(COPIES, lambda node: self._operand(node.args[0], self._dtype(node))),
            **dict.fromkeys(BROADCASTS, lambda node: self._broadcast(node.args[0], node)),
            **dict.fromkeys(FILLS, self._fill),
            **dict.fromkeys(_ARITHMETIC, self._arithmetic),
            **dict.fromkeys(_COMPARISONS, self._compare),
            **dict.fromkeys(("split", "split_with_sizes", "chunk"), self._slices),
            **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), self._limit),
            **dict.fromkeys(("view_as_complex", "view_as_real"), lambda node: self.env[node.args[0]]),
            **dict.fromkeys(("t", "numpy_T"), lambda node: relax.op.permute_dims(self.env[node.args[0]])),
            **dict.fromkeys(("amax", "amin"), self._extreme),
            **dict.fromkeys(("var", "std"), self._spread),
            "copy": lambda node: self._broadcast(node.args[1], node),
            "where": lambda node: self._choose(node, *node.args),
            "masked_fill": lambda node: self._choose(node, node.args[1], node.args[2], node.args[0]),
            "polar": self._polar,
            "arange": lambda node: self._counted(argument(node, "start") or 0),
            "cumsum": self._running_sum,
            "sum": self._short_sum,
            "repeat_interleave": self._repeat_each,
            "pow": self._small_power,
            "select": self._pick,
            "slice": self._take_slice,
            "slice_scatter": self._replace_slice,
            "index": self._index,
            "gather": lambda node: self._take_along(
                self.env[node.args[0]], self.env[node.args[2]], node.args[1]
            ),
            "scatter": self._put_along,
            "getitem": lambda node: self.env[node.args[0]][node.args[1]],
        }

    def _emit(self, value: relax.Expr) -> relax.Var:
        return self.block_builder.emit(value)

    def _size(self, size: Any) -> Any:
        return self.tokens if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else int(size)

    def _shape(self, node: fx.Node) -> list[Any]:
        value = node.meta["val"]
        return [self._size(size) for size in value.shape] + [2] * value.is_complex()

    def _dtype(self, of: fx.Node | torch.dtype) -> str:
        dtype = of.meta["val"].dtype if isinstance(of, fx.Node) else of
        return "int32" if dtype == torch.int64 else self._convert_data_type(dtype.to_real())

    def _literal(self, value: torch.Tensor) -> relax.Expr:
        array = (torch.view_as_real(value) if value.is_complex() else value).contiguous().numpy()
        if array.dtype == np.int64 and not np.array_equal(array, array.astype(np.int32)):
            raise OverflowError("its integers need more than 32 bits")
        return relax.const(array.astype(self._dtype(value.dtype)), self._dtype(value.dtype))

    def _cast(self, value: relax.Expr, dtype: str) -> relax.Expr:
        return value if value.ty.dtype.dtype == dtype else self._emit(relax.op.astype(value, dtype))

    def _operand(self, arg: Any, dtype: str) -> relax.Expr:
        if isinstance(arg, fx.Node):
            return self._cast(self.env[arg], dtype)
        return relax.const(np.array(arg, dtype), dtype)

    def _shaped(self, value: relax.Expr, node: fx.Node) -> relax.Var:
        return self._emit(relax.op.reshape(value, relax.ShapeExpr(self._shape(node))))

    def _cut(self, value: relax.Expr, axis: int, start: int, end: int, step: int = 1) -> relax.Var:
        return self._emit(relax.op.strided_slice(value, [axis % value.ty.ndim], [start], [end], [step]))

    def _broadcast(self, source: Any, node: fx.Node) -> relax.Expr:
        value, shape = self._operand(source, self._dtype(node)), self._shape(node)
        if isinstance(source, fx.Node) and list(map(str, self._shape(source))) == list(map(str, shape)):
            return value
        return self._emit(relax.op.broadcast_to(value, relax.ShapeExpr(shape)))

    def _fill(self, node: fx.Node) -> relax.Expr:
        return self._broadcast(fill_value(node), node)

    def _arithmetic(self, node: fx.Node) -> relax.Expr:
        """TVM's converters drop `alpha`, and round a scalar to the type of an integer tensor."""
        name, dtype = op_name(node), self._dtype(node)
        if node.meta["val"].is_complex() and isinstance(node.args[1], fx.Node):
            return self._complex_product(node)
        values = [self._operand(arg, dtype) for arg in node.args[:2]]
        if (alpha := argument(node, "alpha")) not in (None, 1):
            scaled = 0 if name == "rsub" else 1
            values[scaled] = self._emit(relax.op.multiply(values[scaled], self._operand(alpha, dtype)))
        if rounding := argument(node, "rounding_mode"):
            if rounding == "floor":
                return relax.op.floor_divide(*values)
            return relax.op.trunc(relax.op.divide(*values)) if "float" in dtype else relax.op.divide(*values)
        if name in _NEUTRAL and node.args[1] == _NEUTRAL[name]:
            return values[0]
        if dtype == "bool":
            return {"add": relax.op.logical_or, "mul": relax.op.logical_and}[name](*values)
        return _ARITHMETIC[name](*values)

    def _compare(self, node: fx.Node) -> relax.Expr:
        dtype = self._dtype(torch.result_type(*fx.map_arg(node.args, lambda arg: arg.meta["val"])))
        return _COMPARISONS[op_name(node)](*(self._operand(arg, dtype) for arg in node.args))

    def _choose(self, node: fx.Node, condition: fx.Node, *choices: Any) -> relax.Expr:
        return relax.op.where(self.env[condition], *(self._operand(x, self._dtype(node)) for x in choices))

    def _limit(self, node: fx.Node) -> relax.Expr:
        """As maximum and minimum, which a matmul's epilogue can take."""
        value = self._operand(node.args[0], self._dtype(node))
        for name, apply in (("min", relax.op.maximum), ("max", relax.op.minimum)):
            if (bound := argument(node, name)) is not None:
                value = self._emit(apply(value, self._operand(bound, self._dtype(node))))
        return value

    def _extreme(self, node: fx.Node) -> relax.Expr:
        reduce = relax.op.max if op_name(node) == "amax" else relax.op.min
        return reduce(self.env[node.args[0]], argument(node, "dim") or None, argument(node, "keepdim"))

    def _spread(self, node: fx.Node) -> relax.Expr:
        """TVM's converters drop Bessel's correction."""
        source, axes = node.args[0], argument(node, "dim")
        given = [argument(node, name) for name in ("correction", "unbiased")]
        correction = next((float(value) for value in given if value is not None), 1.0)
        count = math.prod(self._shape(source)[axis] for axis in axes)
        variance = relax.op.variance(self.env[source], axes, argument(node, "keepdim"))
        variance = variance * self._operand(count / (count - correction), self._dtype(node))
        return variance if op_name(node) == "var" else relax.op.sqrt(variance)

    def _polar(self, node: fx.Node) -> relax.Expr:
        length, angle = (self.env[arg] for arg in node.args)
        return relax.op.stack([length * relax.op.cos(angle), length * relax.op.sin(angle)], axis=-1)

    def _complex_product(self, node: fx.Node) -> relax.Expr:
        def parts(arg: fx.Node) -> list[relax.Expr]:
            if arg.meta["val"].is_complex():
                return [self._cut(self.env[arg], -1, part, part + 1) for part in (0, 1)]
            dtype = self._dtype(node)
            return [self._emit(relax.op.expand_dims(self._operand(arg, dtype), -1)), self._operand(0, dtype)]

        (a, b), (c, d) = map(parts, node.args)
        return relax.op.concat([a * c - b * d, a * d + b * c], axis=-1)

    def _counted(self, start: int) -> relax.Expr:
        return self._emit(self.positions + relax.const(start, "int32")) if start else self.positions

    def _running_sum(self, node: fx.Node) -> relax.Expr | None:
        if not numbers_tokens(node):
            return None
        shape, dtype = [size if size is self.tokens else 1 for size in self._shape(node)], self._dtype(node)
        count = self._emit(relax.op.reshape(self._cast(self._counted(1), dtype), shape))
        return relax.op.multiply(self._operand(node.args[0], dtype), count)

    def _short_sum(self, node: fx.Node) -> relax.Expr | None:
        """A few whole rows, such as the chosen experts' results, as additions that fuse with what follows."""
        axes, shape = list(argument(node, "dim") or ()), self._shape(node.args[0])
        if len(axes) != 1 or axes[0] % len(shape) == len(shape) - 1 or shape[axes[0]] > _LONGEST_UNROLLED_SUM:
            return None
        value = self._operand(node.args[0], self._dtype(node))
        rows = [self._cut(value, axes[0], row, row + 1) for row in range(shape[axes[0]])]
        return self._shaped(functools.reduce(lambda a, b: self._emit(a + b), rows), node)

    def _repeat_each(self, node: fx.Node) -> relax.Expr:
        return relax.op.repeat(self.env[node.args[0]], node.args[1], argument(node, "dim"))

    def _small_power(self, node: fx.Node) -> relax.Expr | None:
        """As products, which fuse and vectorize."""
        base, exponent = node.args
        if not isinstance(base, fx.Node) or exponent not in (2, 3):
            return relax.op.power(*(self._operand(arg, self._dtype(node)) for arg in node.args))
        value = self._operand(base, self._dtype(node))
        square = self._emit(relax.op.multiply(value, value))
        return square if exponent == 2 else relax.op.multiply(square, value)

    def _pick(self, node: fx.Node) -> relax.Var:
        value, axis, index = self.retrieve_args(node)
        size = self._shape(node.args[0])[axis]
        if size > 1:
            value = self._cut(value, axis, index % size, index % size + 1)
        return self._shaped(value, node)

    def _bounds(self, node: fx.Node, size: int) -> tuple[int, int, int]:
        return slice(*(argument(node, name) for name in ("start", "end", "step"))).indices(size)

    def _take_slice(self, node: fx.Node) -> relax.Expr:
        value, axis = self.env[node.args[0]], argument(node, "dim")
        if numbers_tokens(node):
            return relax.op.take(value, self._counted(argument(node, "start") or 0), axis, mode="clip")
        size = self._shape(node.args[0])[axis]
        if size is self.tokens or size == self._shape(node)[axis]:  # the token axis is only ever taken whole
            return value
        return self._cut(value, axis, *self._bounds(node, size))

    def _replace_slice(self, node: fx.Node) -> relax.Expr:
        base, axis = self.env[node.args[0]], argument(node, "dim") % node.meta["val"].dim()
        part, size = self._operand(node.args[1], self._dtype(node)), self._shape(node)[axis]
        if size is self.tokens or size == self._shape(node.args[1])[axis]:
            return part
        start, end, step = self._bounds(node, size)
        if step != 1:
            order, places = np.arange(size, dtype=np.int32), range(start, end, step)
            order[places] = size + np.arange(len(places))
            return relax.op.take(relax.op.concat([base, part], axis), relax.const(order), axis, mode="clip")
        before = [self._cut(base, axis, 0, start)] if start else []
        after = [self._cut(base, axis, end, size)] if end < size else []
        return relax.op.concat([*before, part, *after], axis)

    def _slices(self, node: fx.Node) -> list[relax.Var]:
        value, axis, start, parts = self.env[node.args[0]], argument(node, "dim"), 0, []
        for part in node.meta["val"]:
            parts.append(self._cut(value, axis, start, start + part.shape[axis]))
            start += part.shape[axis]
        return parts

    def _index(self, node: fx.Node) -> relax.Expr | None:
        given = [(axis, index) for axis, index in enumerate(node.args[1]) if index is not None]
        if len(given) != 1 or self._dtype(given[0][1]) != "int32":
            return None
        return relax.op.take(self.env[node.args[0]], self.env[given[0][1]], given[0][0], mode="wrap")

    def _take_along(self, value: relax.Expr, indices: relax.Expr, axis: int) -> relax.Var:
        axis %= value.ty.ndim
        last = relax.const(int(value.ty.shape[axis]) - 1, "int32")
        safe = relax.op.minimum(relax.op.maximum(indices, relax.const(0, "int32")), last)
        return self._emit(relax.op.gather_elements(value, safe, axis))

    def _put_along(self, node: fx.Node) -> relax.Expr:
        """As one comparison for each index, since a scatter is a serial loop that fuses with nothing."""
        base, axis, indices, source = node.args
        shape = self._shape(node)
        axis %= len(shape)
        others = [[str(s) for a, s in enumerate(self._shape(x)) if a != axis] for x in (base, indices)]
        if argument(node, "reduce") or others[0] != others[1]:
            raise NotImplementedError("only plain scatters over whole rows are known")
        places = relax.const(
            np.arange(shape[axis], dtype=np.int32).reshape(-1, *[1] * len(shape[axis + 1 :]))
        )
        value, new = self.env[base], self._operand(source, self._dtype(node))
        for column in range(self._shape(indices)[axis]):
            hit = relax.op.equal(self._cut(self.env[indices], axis, column, column + 1), places)
            item = self._cut(new, axis, column, column + 1) if new.ty.ndim else new
            value = self._emit(relax.op.where(hit, item, value))
        return value
