"""A tensor model's program of core ATen ops into Relax, with its assertions as conditions and checks."""

from collections.abc import Mapping
from typing import Any

import torch
import tvm
from torch import fx
from tvm import relax

from tvm_stack.artifact.tensors import ValueCheck
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.builder import Builder
from tvm_stack.frontend.torch.context import dtype_name, module_of, name_of
from tvm_stack.frontend.torch.dimensions import Dimensions, expression_of
from tvm_stack.frontend.torch.walker import Walker

_ASSERTIONS = ("_assert_scalar", "_assert_async")


class Importer(Walker):
    dimensions: Dimensions

    def __init__(self, program: Any, inputs: Mapping[str, fx.Node], dimensions: Dimensions) -> None:
        params = {}
        for name, node in inputs.items():
            kind = relax.TensorType(dimensions.shapes.get(name, []), dtype_name(node.meta["val"].dtype))
            params[node] = relax.Var(node.name, kind)
        super().__init__(program, params, Builder(list(params.values())), dimensions)

    def run(self) -> tuple[tvm.IRModule, list[int], tuple[ValueCheck, ...]]:
        """Gives the module, the indices of the program's outputs that it returns, and its checks."""
        outputs = {
            index: node
            for index, node in enumerate(self.program.graph.output_node().args[0])
            if isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)
        }
        if not outputs:
            raise UnsupportedModelError("it returns no tensor")
        assertions = {node for node in self.program.graph.nodes if name_of(node).startswith(_ASSERTIONS)}
        for node in self.needed([*outputs.values(), *assertions]):
            if node in assertions:
                self._assert(node)
            else:
                self.visit(node)
        places: dict[str, dict[str, None]] = {}  # the modules that have each problem, in order
        for node, detail in self.problems.items():
            problem = f"{name_of(node)} ({detail})" if detail else name_of(node)
            places.setdefault(problem, {})[module_of(node)] = None
        if places:
            listed = (f"{op} in {', '.join(list(at)[:3])}" for op, at in places.items())
            raise UnsupportedModelError(f"it uses ops that cannot be imported: {'; '.join(listed)}")
        module, checks = self.graph.checked_module(list(map(self.in_relax, outputs.values())))
        return module, list(outputs), checks

    def _assert(self, node: fx.Node) -> None:
        """An assertion about sizes becomes a condition, and one about values is checked by each run."""
        context, claim = self.context(node), node.args[0]
        if name_of(node).startswith("_assert_async"):
            if not isinstance(claim, fx.Node) or claim not in self.values:  # an op before it was refused
                return
            holds = self.graph.cast(self.in_relax(claim), "bool")
        else:
            claim = expression_of(claim.meta["val"] if isinstance(claim, fx.Node) else claim)
            of_values = {symbol for symbol in claim.free_symbols if str(symbol).startswith(("u", "zu"))}
            if not of_values:
                self.dimensions.require(claim)
            items = {
                symbol
                for item, x in self.dimensions.items.items()
                if x is not None
                for symbol in item.free_symbols
            }
            if not of_values or of_values - items:  # or about the size of a result that nothing reads
                return
            holds = context.truth(claim)
        if not (self.graph.is_constant(holds) and self.graph.array(holds).all()):
            words = str(node.args[1]).partition("\n")[0].rstrip(".") if len(node.args) > 1 else "no message"
            context.forbid(self.graph.emit(relax.op.logical_not(holds)), f"fails its assertion ({words})")
