"""The walk over a program's ATen ops. Whatever needs no input is computed here, by torch itself."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from tvm import relax

from tvm_stack.errors import UnsupportedModelError, first_line
from tvm_stack.frontend.builder import Builder
from tvm_stack.frontend.torch.context import CONVERTERS, Context, Converter, argument, name_of
from tvm_stack.frontend.torch.dimensions import Symbols
from tvm_stack.ir.calls import shape_of

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


class Walker:
    """Gives each node a value. It goes on past a node that it cannot convert, so that all are listed."""

    largest_folded: float = 1 << 16  # elements, for a constant that is larger than what it is made from

    def __init__(
        self, program: Any, inputs: Mapping[fx.Node, relax.Var], graph: Builder, dimensions: Symbols
    ) -> None:
        signature = program.graph_signature
        if changed := [str(s.target) for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT]:
            raise UnsupportedModelError(f"it changes {', '.join(changed[:3])} in place")
        self.program, self.graph, self.dimensions = program, graph, dimensions
        self.tables: list[Mapping[str, Converter]] = [CONVERTERS]  # tried in order
        self.problems: dict[fx.Node, str] = {}  # why each was refused; empty if its op has no converter
        self.values: dict[fx.Node, Any] = {}  # a torch tensor if it is constant, and otherwise Relax's
        self._literals: dict[int, relax.Expr] = {}
        stored = {**program.state_dict, **program.constants}
        for spec, node in zip(signature.input_specs, program.graph.nodes, strict=False):
            if spec.kind != InputKind.USER_INPUT:
                self.values[node] = stored[spec.target]
            else:
                self.values[node] = inputs[node] if node in inputs else spec.arg.value

    def context(self, node: fx.Node) -> Context:
        return Context(self.graph, self.dimensions, node)

    def converters(self, node: fx.Node) -> list[Converter]:
        name = name_of(node)
        found = (table.get(name) or table.get(name.rpartition(".")[0]) for table in self.tables)
        return list(filter(None, found))

    def needed(self, roots: Iterable[fx.Node]) -> list[fx.Node]:
        """Lists the calls that `roots` depend on, in order. Reading a size needs no tensor computed."""
        live = set(roots)
        for node in reversed(self.program.graph.nodes):
            if node in live and not name_of(node).startswith("sym_size"):
                live.update(node.all_input_nodes)
        return [node for node in self.program.graph.nodes if node in live and node.op == "call_function"]

    def visit(self, node: fx.Node) -> None:
        described = node.meta.get("val")
        if isinstance(described, SYMBOLIC):
            self.values[node] = described
            if name_of(node).split(".")[0] in ("item", "_local_scalar_dense"):  # an operand, never a size
                self.dimensions.items[described.node.expr] = self.in_relax(node.args[0])
            return
        try:
            self._give_value(node)
        except Exception as error:  # TVM refuses what it cannot infer with errors of many kinds
            self.problems[node] = first_line(error)
        if (
            node not in self.values
            and (stand_in := self._stand_in(self.context(node), described)) is not None
        ):
            self.values[node] = stand_in

    def in_relax(self, node: fx.Node) -> Any:
        """Gives the node's value, or None. A torch tensor becomes a Relax constant."""
        value = self.values.get(node)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._literals:
            self._literals[id(value)] = self.context(node).literal(value)
        return self._literals[id(value)]

    def _give_value(self, node: fx.Node) -> None:
        known = all(source in self.values for source in node.all_input_nodes)
        if name_of(node) == "getitem":
            if known and node.args[1] >= len(self.values[node.args[0]]):
                self.problems[node.args[0]] = f"its result {node.args[1]}"
            elif known:
                self.values[node] = self.values[node.args[0]][node.args[1]]
        elif known and self._is_constant(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            with torch.no_grad():
                value = node.target(*args, **kwargs)
            self.values[node] = value.zero_() if "empty" in name_of(node) else value
        elif not self.converters(node):
            self.problems[node] = "random" if is_random(node) else ""
        elif known:
            self.values[node] = self._convert(node)

    def _stand_in(self, c: Context, described: Any) -> Any:
        """Makes a placeholder for the result of a refused op, so that later ops can be tried."""
        if isinstance(described, tuple | list):
            return [self._stand_in(c, part) for part in described]
        try:
            return relax.Var("missing", relax.TensorType(c.shape_of(described), c.dtype_of(described.dtype)))
        except (UnsupportedModelError, AttributeError):
            return None

    def _is_constant(self, node: fx.Node) -> bool:
        operands, name = [self.values[source] for source in node.all_input_nodes], name_of(node).split(".")[0]
        if not isinstance(node.target, torch._ops.OpOverload) or is_random(node):
            return False
        if any(x is None or isinstance(x, relax.Expr | SYMBOLIC) for x in operands):
            return False
        largest = max([x.numel() for x in operands if isinstance(x, torch.Tensor)], default=0)
        spreads = name in ("expand", "full", "repeat") or "empty" in name
        return not (spreads and node.meta["val"].numel() > max(largest, self.largest_folded))

    def _convert(self, node: fx.Node) -> Any:
        if any(self.values[source] is None for source in node.all_input_nodes):
            return None
        c, schema = self.context(node), node.target._schema.arguments
        given = [*node.args, *(node.kwargs.get(a.name, a.default_value) for a in schema[len(node.args) :])]
        args = fx.node.map_arg(given, self.in_relax)
        for converter in self.converters(node):
            results = converter(c, *args)
            if isinstance(results, list):
                return [_conform(c, *pair) for pair in zip(results, node.meta["val"], strict=False)]
            if results is not None:
                return _conform(c, results, node.meta["val"])
        raise NotImplementedError("in this form")


def is_random(node: fx.Node) -> bool:
    if name_of(node) == "dropout.default":
        return bool(node.args[1] and node.args[2])  # its probability, and whether it trains
    if name_of(node).startswith("scaled_dot_product_attention"):
        return bool(argument(node, "dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _conform(c: Context, x: relax.Expr, described: torch.Tensor) -> relax.Expr:
    """Gives a result the type and the sizes that torch found for it, which later ops expect."""
    x, wanted = c.emit(x) if isinstance(x, relax.Call) else x, c.shape_of(described)
    if x.ty.shape is None or x.ty.ndim != len(wanted):
        raise NotImplementedError("its shape cannot be inferred")
    pairs = list(zip(shape_of(x), wanted, strict=True))
    if any(isinstance(ours, int) and isinstance(theirs, int) and ours != theirs for ours, theirs in pairs):
        raise NotImplementedError(f"it gives the shape {shape_of(x)}, and torch gives {wanted}")
    x = c.graph.reshape(x, [ours if isinstance(ours, int) else theirs for ours, theirs in pairs])
    return c.graph.cast(x, c.dtype_of(described.dtype))
