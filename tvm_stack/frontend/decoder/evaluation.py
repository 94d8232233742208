"""Real values of the nodes of a traced program that need no weights, such as masks and positions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from tvm_stack.frontend.decoder.token_axis import fill_value, op_name
from tvm_stack.frontend.torch.walker import SYMBOLIC, is_random


class VariesError(Exception):
    """A value depends on the text, on a weight or on chance."""


class Evaluation:
    """For a text of `length` tokens. A value may depend on the text only if `text` gives it."""

    def __init__(self, program: Any, length: int, text: torch.Tensor | None = None) -> None:
        self.length = length
        stored, signature = {**program.state_dict, **program.constants}, program.graph_signature
        targets = {**signature.inputs_to_buffers, **signature.inputs_to_lifted_tensor_constants}
        self._inputs: Mapping[str, Any] = {name: stored[target] for name, target in targets.items()} | (
            {} if text is None else {signature.user_inputs[0]: text}
        )
        self._values: dict[fx.Node, Any] = {}
        self._varying: set[fx.Node] = set()

    def value(self, node: fx.Node) -> Any:
        if node not in self._values:
            for each in self._missing(node):
                self._values[each] = self._compute(each)
        return self._values[node]

    def shape(self, node: fx.Node) -> list[int]:
        return [self._number(size) for size in node.meta["val"].shape]

    def _missing(self, node: fx.Node) -> list[fx.Node]:
        """The nodes to compute, in order. It raises before any is computed, if one cannot be."""
        found, waiting = {node}, [node]
        while waiting:
            each = waiting.pop()
            absent = each.op != "call_function" and each.name not in self._inputs
            if absent or each in self._varying or is_random(each):
                self._varying.add(node)
                raise VariesError(node.name)
            new = [x for x in operands(each) if x not in found and x not in self._values]
            found.update(new)
            waiting += new
        return sorted(found)

    def _compute(self, node: fx.Node) -> Any:
        traced = node.meta.get("val")
        if node.op == "placeholder":
            return self._inputs[node.name]
        if isinstance(traced, SYMBOLIC):
            return self._number(traced)
        if (fill := fill_value(node)) is not None:
            return torch.tensor(fill, dtype=torch.float64).to(traced.dtype).expand(self.shape(node))
        read = operands(node)

        def real(x: fx.Node) -> Any:
            if x in read:
                return self._values[x]
            return torch.zeros((), dtype=x.meta["val"].dtype).expand(self.shape(x))

        args, options = fx.map_arg((node.args, node.kwargs), real)
        if op_name(node) == "view":  # a filled tensor is not contiguous here
            args = args[0].contiguous(), *args[1:]
        return node.target(*args, **options)

    def _number(self, traced: Any) -> Any:
        if not isinstance(traced, SYMBOLIC):
            return traced
        if not traced.node.has_hint():
            raise VariesError(str(traced))
        expression = traced.node.expr
        return traced.node.pytype(expression.subs(dict.fromkeys(expression.free_symbols, self.length)))


def operands(node: fx.Node) -> list[fx.Node]:
    """The inputs whose values it reads, and not only their shapes or types."""
    if isinstance(node.meta.get("val"), SYMBOLIC) or fill_value(node) is not None:
        return []
    return node.all_input_nodes[:1] if op_name(node).endswith("_as") else node.all_input_nodes
