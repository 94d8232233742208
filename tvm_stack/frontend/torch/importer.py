"""A program of core ATen ops into Relax. Whatever needs no input is computed here, by torch itself."""

from collections.abc import Mapping
from typing import Any

import torch
import tvm
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from tvm import relax

from tvm_stack.artifact.tensors import ValueCheck
from tvm_stack.errors import UnsupportedModelError, first_line
from tvm_stack.frontend.builder import Builder
from tvm_stack.frontend.torch import layers, movement, pointwise, reductions  # noqa: F401  (converters)
from tvm_stack.frontend.torch.context import Context, converter_of, dtype_name, module_of, name_of, to_numpy
from tvm_stack.frontend.torch.dimensions import Dimensions, expression_of
from tvm_stack.ir.calls import shape_of

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_ASSERTIONS = ("_assert_scalar", "_assert_async")
_LARGEST_FOLDED = 1 << 16  # elements, for a constant that is larger than what it is made from


class Importer:
    def __init__(self, program: Any, inputs: Mapping[str, fx.Node], dimensions: Dimensions) -> None:
        self._program, self._dimensions = program, dimensions
        self._values: dict[fx.Node, Any] = {}  # a torch tensor if it is constant, and otherwise Relax's
        for name, node in inputs.items():
            kind = relax.TensorType(dimensions.shapes.get(name, []), dtype_name(node.meta["val"].dtype))
            self._values[node] = relax.Var(node.name, kind)
        self._graph = Builder(list(self._values.values()))
        self._constants: dict[int, relax.Expr] = {}

    def run(self) -> tuple[tvm.IRModule, list[int], tuple[ValueCheck, ...]]:
        """The module, which of the program's outputs are tensors and so are its results, and its checks."""
        signature, nodes = self._program.graph_signature, list(self._program.graph.nodes)
        if changed := [str(s.target) for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT]:
            raise UnsupportedModelError(f"it changes {', '.join(changed[:3])} in place")
        stored = {**self._program.state_dict, **self._program.constants}
        for spec, node in zip(signature.input_specs, nodes, strict=False):
            if node not in self._values:
                self._values[node] = (
                    spec.arg.value if spec.kind == InputKind.USER_INPUT else stored[spec.target]
                )
        outputs = {
            index: node
            for index, node in enumerate(nodes[-1].args[0])
            if isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)
        }
        if not outputs:
            raise UnsupportedModelError("it returns no tensor")
        problems: dict[str, list[str]] = {}
        for node in _needed(nodes, list(outputs.values())):
            if problem := self._visit(node):
                problems.setdefault(problem, []).append(module_of(node))
        if problems:
            listed = (f"{op} in {', '.join(list(dict.fromkeys(at))[:3])}" for op, at in problems.items())
            raise UnsupportedModelError(f"it uses ops that cannot be imported: {'; '.join(listed)}")
        module, checks = self._graph.checked_module(
            [self._in_relax(self._values[x]) for x in outputs.values()]
        )
        return module, list(outputs), checks

    def _visit(self, node: fx.Node) -> str | None:
        """Gives the node a value if it can, and otherwise may say why. It goes on, so as to list every op."""
        described, name = node.meta.get("val"), name_of(node)
        if isinstance(described, _SYMBOLIC):
            self._values[node] = described
            if name.split(".")[0] in ("item", "_local_scalar_dense"):  # usable as an operand, never as a size
                self._dimensions.items[described.node.expr] = self._in_relax(self._values.get(node.args[0]))
            return None
        if name.startswith(_ASSERTIONS):
            return self._assert(node)
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not converter_of(node):
            return f"{name} (random)"
        known = all(source in self._values for source in node.all_input_nodes)
        try:
            if known and name == "getitem":
                results = self._values[node.args[0]]
                if node.args[1] >= len(results):
                    return f"{name_of(node.all_input_nodes[0])} (its result {node.args[1]})"
                self._values[node] = results[node.args[1]]
            elif known and self._is_constant(node):
                with torch.no_grad():
                    args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
                    self._values[node] = node.target(*args, **kwargs)
            elif name != "getitem" and not converter_of(node):
                return name
            else:
                self._values[node] = self._convert(node) if known else self._stand_in(described)
        except Exception as error:  # TVM refuses what it cannot infer with errors of many kinds
            return f"{name} ({first_line(error)})"
        finally:
            if node not in self._values and (stand_in := self._stand_in(described)) is not None:
                self._values[node] = stand_in
        return None

    def _assert(self, node: fx.Node) -> str | None:
        """One about sizes becomes a condition, and one about values is checked by each run."""
        context, claim = Context(self._graph, self._dimensions, node), node.args[0]
        if name_of(node).startswith("_assert_async"):
            if not isinstance(claim, fx.Node) or claim not in self._values:  # an op before it was refused
                return None
            holds = self._graph.cast(self._in_relax(self._values[claim]), "bool")
        else:
            claim = expression_of(claim.meta["val"] if isinstance(claim, fx.Node) else claim)
            of_values = {symbol for symbol in claim.free_symbols if str(symbol).startswith(("u", "zu"))}
            if not of_values:
                self._dimensions.require(claim)
            items = {
                symbol
                for item, x in self._dimensions.items.items()
                if x is not None
                for symbol in item.free_symbols
            }
            if not of_values or of_values - items:  # or about the size of a result that nothing reads
                return None
            holds = context.truth(claim)
        if not (self._graph.is_constant(holds) and self._graph.array(holds).all()):
            words = str(node.args[1]).partition("\n")[0].rstrip(".") if len(node.args) > 1 else "no message"
            context.forbid(self._graph.emit(relax.op.logical_not(holds)), f"fails its assertion ({words})")
        return None

    def _stand_in(self, described: Any) -> Any:
        """For the result of an op that is refused, so that later ones can be tried."""
        if isinstance(described, tuple | list):
            return [self._stand_in(part) for part in described]
        try:
            shape = [self._dimensions.size(size) for size in described.shape]
            return relax.Var("missing", relax.TensorType(shape, dtype_name(described.dtype)))
        except (UnsupportedModelError, AttributeError):
            return None

    def _is_constant(self, node: fx.Node) -> bool:
        operands, described = [self._values[source] for source in node.all_input_nodes], node.meta.get("val")
        if not isinstance(node.target, torch._ops.OpOverload) or name_of(node).startswith("empty"):
            return False
        if any(x is None or isinstance(x, relax.Expr | _SYMBOLIC) for x in operands):
            return False
        largest = max([x.numel() for x in operands if isinstance(x, torch.Tensor)], default=0)
        spreads = name_of(node).split(".")[0] in ("expand", "full", "repeat")
        return not (spreads and described.numel() > max(largest, _LARGEST_FOLDED))

    def _convert(self, node: fx.Node) -> Any:
        context, converter = Context(self._graph, self._dimensions, node), converter_of(node)
        assert converter
        schema = node.target._schema.arguments
        given = [*node.args, *(node.kwargs.get(a.name, a.default_value) for a in schema[len(node.args) :])]
        if any(self._values[source] is None for source in node.all_input_nodes):
            return None
        results = converter(
            context, *fx.node.map_arg(given, lambda source: self._in_relax(self._values[source]))
        )
        if isinstance(results, list):
            return [
                self._conform(x, described) for x, described in zip(results, node.meta["val"], strict=False)
            ]
        return self._conform(results, node.meta["val"])

    def _conform(self, x: relax.Expr, described: torch.Tensor) -> relax.Expr:
        """To torch's own type and sizes, so that later ops meet what torch had in mind."""
        wanted = [self._dimensions.size(size) for size in described.shape]
        if x.ty.shape is None or x.ty.ndim != len(wanted):
            raise NotImplementedError("its shape cannot be inferred")
        pairs = list(zip(shape_of(x), wanted, strict=True))
        if any(
            isinstance(ours, int) and isinstance(theirs, int) and ours != theirs for ours, theirs in pairs
        ):
            raise NotImplementedError(f"it gives the shape {shape_of(x)}, and torch gives {wanted}")
        x = self._graph.reshape(x, [ours if isinstance(ours, int) else theirs for ours, theirs in pairs])
        return self._graph.cast(x, dtype_name(described.dtype))

    def _in_relax(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._constants:
            self._constants[id(value)] = self._graph.literal(
                to_numpy(value).astype(dtype_name(value.dtype), copy=False)
            )
        return self._constants[id(value)]


def _needed(nodes: list[fx.Node], outputs: list[fx.Node]) -> list[fx.Node]:
    """The calls that the outputs depend on, and assertions. A size needs no tensor computed."""
    live = {*outputs, *(node for node in nodes if name_of(node).startswith(_ASSERTIONS))}
    for node in reversed(nodes):
        if node in live and not name_of(node).startswith("sym_size"):
            live.update(node.all_input_nodes)
    return [node for node in nodes if node in live and node.op == "call_function"]
