"""Putting other ops in the place of a traced node, by tracing a Python function."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx


def traced_ops(function: Callable[..., Any], inputs: Sequence[fx.Node], node: fx.Node) -> fx.Graph:
    """The ops that `function` runs on the tensors of `inputs`, to stand for `node`."""
    values = [source.meta["val"] for source in inputs]
    with detect_fake_mode([node.meta["val"], *values]):
        parts = make_fx(function)(*values).graph
    parts.eliminate_dead_code()
    return parts


def inline(node: fx.Node, parts: fx.Graph, inputs: Sequence[fx.Node]) -> None:
    """The new nodes count as those of the old one's module, which a refusal names."""
    copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    given = set(copies)
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(parts, copies)
    for part in copies.keys() - given:
        copies[part].meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def rewrite(node: fx.Node, function: Callable[..., Any], *inputs: fx.Node) -> None:
    inline(node, traced_ops(function, inputs, node), inputs)
