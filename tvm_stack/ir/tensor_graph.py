"""A tensor model's graph, with constructors that fold constants and merge moves as they go."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from tvm_stack.ir.calls import OpCall, call_op, dtype_of, operator_name, shape_of
from tvm_stack.ir.graph import Graph
from tvm_stack.ir.sizes import Size, product, same_shape

Array = NDArray[Any]


def constant(array: Any) -> relax.Expr:
    array = np.asarray(array, order="C")
    return relax.const(tvm.runtime.tensor(array), array.dtype.name)


class TensorGraph(Graph):
    def emit(self, value: relax.Expr, name: str = "lv") -> relax.Var:
        """Calls among its arguments get variables of their own."""
        if isinstance(value, relax.Call):
            value = relax.Call(value.op, list(map(self._operand, value.args)), value.attrs, value.ty_args)
        return super().emit(value, name)

    def _operand(self, x: relax.Expr) -> relax.Expr:
        if isinstance(x, relax.Tuple):
            return relax.Tuple(list(map(self._operand, x.fields)))
        return self.emit(x) if operator_name(x) else x

    def match(self, var: relax.Expr, name: str) -> list[relax.Expr] | None:
        args = super().match(self.resolve(var), name)
        return args and [self.resolve(arg) for arg in args]

    def args(self, x: relax.Expr) -> list[relax.Expr]:
        return self.match(x, name) or [] if (name := self.name(x)) else []

    def order_of(self, x: relax.Expr) -> list[int] | None:
        """Gives the axes of the transposition that defines `x`, if one does."""
        if self.name(x) != "permute_dims":
            return None
        rank, axes = x.ty.ndim, self.attrs(x).axes
        return list(range(rank))[::-1] if axes is None else [int(axis) % rank for axis in axes]

    def reshape(self, x: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
        x, shape = self.resolve(x), list(shape)
        while not same_shape(shape_of(x), shape):
            if self.is_constant(x) and all(isinstance(size, int) for size in shape):
                return constant(self.array(x).reshape(shape))
            if any(isinstance(size, int) and size == 0 for size in shape):
                # Relax's reshape would read a 0 as "keep this axis's size".
                return self.emit(relax.op.zeros(relax.ShapeExpr(shape), dtype_of(x)))
            if not (inner := self.match(x, "reshape")):
                return self.emit(relax.op.reshape(x, relax.ShapeExpr(shape)))
            x = inner[0]
        return x

    def permute(self, x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
        x = self.resolve(x)
        if self.is_constant(x):
            return constant(self.array(x).transpose(axes))
        if (inner := self.order_of(x)) is not None:
            return self.permute(self.args(x)[0], [inner[axis] for axis in axes])
        return x if list(axes) == sorted(axes) else self.emit(relax.op.permute_dims(x, list(axes)))

    def swap_last(self, x: relax.Expr) -> relax.Expr:
        rank = x.ty.ndim
        return self.permute(x, [*range(rank - 2), rank - 1, rank - 2])

    def cast(self, x: relax.Expr, dtype: str) -> relax.Expr:
        if dtype_of(x) == dtype:
            return x
        if self.is_constant(x):
            with np.errstate(all="ignore"):
                return constant(self.array(x).astype(dtype))
        return self.emit(relax.op.astype(x, dtype))

    def broadcast(self, x: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
        x = self.with_rank(x, len(shape))
        return x if same_shape(shape_of(x), list(shape)) else self.emit(relax.op.broadcast_to(x, list(shape)))

    def with_rank(self, x: relax.Expr, rank: int) -> relax.Expr:
        return self.reshape(x, [*[1] * (rank - x.ty.ndim), *shape_of(x)])

    def rows(self, x: relax.Expr) -> relax.Expr:
        """Reshapes a tensor into a matrix, keeping its last axis."""
        *leading, width = shape_of(x)
        return self.reshape(x, [product(leading), width])

    def call(self, call: OpCall, inputs: Sequence[relax.Expr], shape: Sequence[Size]) -> relax.Var:
        return self.emit(call_op(call, inputs, shape))

    def again(self, var: relax.Var, args: Sequence[relax.Expr]) -> relax.Var:
        """Emits the op that defines `var` again, on other arguments."""
        value = self.value(var)
        return self.emit(relax.Call(value.op, list(args), value.attrs))


def tensor_pass(name: str, edit: Callable[[TensorGraph], None]) -> tvm.transform.Pass:
    def transform(mod: tvm.IRModule, _: object) -> tvm.IRModule:
        graph = TensorGraph(mod["main"])
        edit(graph)
        function = graph.function().with_attr("global_symbol", "main")
        return relax.transform.CanonicalizeBindings()(tvm.IRModule({"main": function}))

    return tvm.transform.module_pass(transform, opt_level=0, name=name)


def rewrite_pass(
    name: str, *rules: Callable[[TensorGraph, relax.Var], relax.Expr | None]
) -> tvm.transform.Pass:
    """Operands first, each variable takes the value of the first rule that gives one."""

    def edit(graph: TensorGraph) -> None:
        for var in graph.order:
            for rule in rules:
                if (value := rule(graph, var)) is not None:
                    graph.define(var, value)
                    break

    return tensor_pass(name, edit)
