"""A Relax dataflow function as a graph that passes edit in place."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm
from numpy.typing import NDArray
from tvm import relax

from tvm_stack.ir.calls import OpCall, operator_name, parse_call, shape_of


class Graph:
    """A pass redefines variables and keeps their types. Order and dead code are settled in `function`."""

    def __init__(self, function: relax.Function) -> None:
        self.params: list[relax.Var] = list(function.params)
        bindings = [binding for block in function.body.blocks for binding in block.bindings]
        self._values = {binding.var: binding.value for binding in bindings}
        self._builder = relax.BlockBuilder()
        self.result: relax.Expr = self._values.pop(function.body.body)
        self.order = self.ancestors(self.result)
        self._users: dict[relax.Var, set[relax.Var | None]] = {
            var: {None} for var in operands_of(self.result)
        }
        for var in self.order:
            for operand in self.operands(var):
                self._users.setdefault(operand, set()).add(var)

    def value(self, var: relax.Expr) -> relax.Expr:
        """Gives the expression that defines a variable, or None for a parameter or a constant."""
        return self._values.get(var) if isinstance(var, relax.Var) else None

    def resolve(self, x: relax.Expr) -> relax.Expr:
        """Follows the variables that a pass has made mere names of other values."""
        while isinstance(value := self.value(x), relax.Var | tvm.ir.Constant):
            x = value
        return x

    def name(self, x: relax.Expr) -> str:
        return operator_name(self.value(self.resolve(x)))

    def attrs(self, x: relax.Expr) -> Any:
        return self.value(self.resolve(x)).attrs

    def is_constant(self, x: relax.Expr) -> bool:
        return isinstance(self.resolve(x), tvm.ir.Constant) and isinstance(x.ty, relax.TensorType)

    def array(self, x: relax.Expr) -> NDArray[Any]:
        """The values of a constant."""
        return self.resolve(x).value.numpy()

    def scalar(self, x: relax.Expr) -> float | None:
        """The number, if it is a constant of one element."""
        if isinstance(x, tvm.tirx.FloatImm | tvm.tirx.IntImm):
            return float(x.value)
        return float(self.array(x).item()) if self.is_constant(x) and math.prod(shape_of(x)) == 1 else None

    def operands(self, var: relax.Var) -> list[relax.Var]:
        return operands_of(self.value(var))

    def match(self, var: relax.Expr, name: str) -> list[relax.Expr] | None:
        """The arguments, if `var` is defined by that Relax operator."""
        value = self.value(var)
        return list(value.args) if operator_name(value) == name else None

    def match_op(
        self, var: relax.Expr, kind: type | tuple[type, ...]
    ) -> tuple[Any, OpCall, list[relax.Expr]] | None:
        """(spec, call, inputs), if `var` is defined by that op of ours."""
        parsed = parse_call(self.value(var))
        return (parsed[0].op, *parsed) if parsed and isinstance(parsed[0].op, kind) else None

    def only_feeds(self, inner: Iterable[relax.Var], root: relax.Var) -> bool:
        """Whether nothing but `root` needs the inner variables, as the graph stood when the pass began."""
        inner = set(inner)
        return all(self._users.get(var, set()) <= inner | {root} for var in inner)

    def dependents(self, source: relax.Var) -> set[relax.Var]:
        found = {source}
        for var in self.order:
            if not found.isdisjoint(self.operands(var)):
                found.add(var)
        return found

    def ancestors(
        self, value: relax.Expr, stop: Callable[[relax.Var], bool] = lambda _: False
    ) -> list[relax.Var]:
        """The defined variables that `value` needs, operands first. The search ends where `stop` holds."""
        order: list[relax.Var] = []
        seen: set[relax.Var] = set()
        stack = [(var, False) for var in reversed(operands_of(value))]
        while stack:
            var, ready = stack.pop()
            if ready:
                order.append(var)
            elif var not in seen and var in self._values:
                seen.add(var)
                stack.append((var, True))
                if not stop(var):
                    stack.extend((operand, False) for operand in reversed(self.operands(var)))
        return order

    def emit(self, value: relax.Expr, name: str = "lv") -> relax.Var:
        value = self._builder.normalize(value)
        var = relax.DataflowVar(name, value.ty)
        self._values[var] = value
        return var

    def define(self, var: relax.Var, value: relax.Expr) -> None:
        self._values[var] = self._builder.normalize(value)

    def define_reshaped(self, var: relax.Var, value: relax.Expr) -> None:
        source = value if isinstance(value, relax.Var) else self.emit(value)
        self.define(var, relax.op.reshape(source, var.ty.shape))

    def function(
        self, params: Sequence[relax.Var] | None = None, result: relax.Expr = None
    ) -> relax.Function:
        result = self._builder.normalize(self.result if result is None else result)
        output = relax.Var("result", result.ty)
        bindings = [relax.VarBinding(var, self._values[var]) for var in self.ancestors(result)]
        block = relax.DataflowBlock([*bindings, relax.VarBinding(output, result)])
        body = relax.SeqExpr([block], output)
        return self._builder.normalize(
            relax.Function(self.params if params is None else params, body, output.ty)
        )


def graph_pass(name: str) -> Callable[[Callable[[Graph], None]], tvm.transform.Pass]:
    """Make a Relax pass of a function that edits a Graph."""

    def decorate(edit: Callable[[Graph], None]) -> tvm.transform.Pass:
        def transform(function: relax.Function, *_: object) -> relax.Function:
            graph = Graph(function)
            edit(graph)
            return graph.function().with_attr(dict(function.attrs))

        return relax.transform.function_pass(transform, opt_level=0, name=name)

    return decorate


def operands_of(value: relax.Expr) -> list[relax.Var]:
    if isinstance(value, relax.Var):
        return [value] if not tvm.ir.is_prim_var(value) else []
    if isinstance(value, relax.TupleGetItem):
        return operands_of(value.tuple_value)
    parts = (
        value.args
        if isinstance(value, relax.Call)
        else value.fields
        if isinstance(value, relax.Tuple)
        else []
    )
    return [var for part in parts for var in operands_of(part)]
