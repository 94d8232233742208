"""All that stands in the way of one model, gathered into one error."""

from torch import fx

from tvm_stack.errors import UnsupportedModelError


class Refusals:
    """Each problem and each op is named once, with the first module that has it."""

    def __init__(self) -> None:
        self._nodes: set[fx.Node] = set()
        self._problems: dict[str, str] = {}
        self._ops: dict[str, dict[str, str]] = {}

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._nodes

    def add(self, problem: str, node: fx.Node) -> None:
        self._nodes.add(node)
        self._problems.setdefault(problem, _module(node))

    def add_op(self, heading: str, node: fx.Node, detail: str = "") -> None:
        self._nodes.add(node)
        name = str(getattr(node.target, "__name__", node.target))
        self._ops.setdefault(heading, {}).setdefault(name, _module(node) + (f" ({detail})" if detail else ""))

    def raise_any(self) -> None:
        reasons = [f"{problem} in {place}" for problem, place in self._problems.items()]
        for heading, places in self._ops.items():
            reasons.append(f"{heading}: {', '.join(f'{op} in {place}' for op, place in places.items())}")
        if reasons:
            raise UnsupportedModelError("; and ".join(reasons))


def _module(node: fx.Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return (stack[-1][0].removeprefix("model").lstrip(".") if stack else "") or "the top module"
