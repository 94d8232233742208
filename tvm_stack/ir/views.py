"""Seeing through reshapes, transposes and slices, by applying them to an array of indices.

Each token is computed alone, so one token's indices say what happens to all.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import relax

from tvm_stack.ir.calls import operator_name, token_axis, token_shape
from tvm_stack.ir.graph import Graph

Indices = NDArray[Any]


@dataclass(frozen=True)
class View:
    source: relax.Expr
    indices: Indices  # into one token's elements of the source
    chain: tuple[relax.Var, ...]  # the variables on the way, both ends included

    @property
    def span(self) -> range | None:
        """The source's columns, if the view takes adjacent ones in order."""
        flat = self.indices.ravel()
        columns = range(int(flat[0]), int(flat[0]) + len(flat))
        return columns if np.array_equal(flat, np.arange(columns.start, columns.stop)) else None

    @property
    def whole(self) -> bool:
        return self.span == range(math.prod(token_shape(self.source)))


def view_of(graph: Graph, var: relax.Expr) -> View:
    if move := movement(graph, var):
        inner = view_of(graph, graph.value(var).args[0])
        return View(inner.source, move(inner.indices), (*inner.chain, var))
    shape = token_shape(var)
    return View(var, np.arange(math.prod(shape), dtype=np.int32).reshape(shape), (var,))


def movement(graph: Graph, var: relax.Expr) -> Callable[[Indices], Indices] | None:
    """What the op that defines `var` does to an array, if all that it does is to move a token's elements."""
    value = graph.value(var)
    name = operator_name(value)
    if name not in _MOVES or token_axis(value.args[0]) is None:
        return None
    if name == "permute_dims":
        return lambda x: x.transpose(
            None if value.attrs.axes is None else [int(axis) for axis in value.attrs.axes]
        )
    if name == "broadcast_to":
        return lambda x: np.broadcast_to(x, token_shape(var))
    if name == "strided_slice":
        axes, *bounds = ([int(item) for item in field.fields] for field in value.args[1:])
        cuts = {axis % var.ty.ndim: slice(*bound) for axis, *bound in zip(axes, *bounds, strict=True)}
        return lambda x: x[tuple(cuts.get(axis, slice(None)) for axis in range(x.ndim))]
    return lambda x: x.reshape(token_shape(var))


_MOVES = {"reshape", "permute_dims", "broadcast_to", "strided_slice", "expand_dims", "squeeze"}


def both_orders(args: list[relax.Expr] | None) -> list[tuple[relax.Expr, relax.Expr]]:
    """Gives two operands in both orders, for matching an op that commutes."""
    return [(args[0], args[1]), (args[1], args[0])] if args else []
