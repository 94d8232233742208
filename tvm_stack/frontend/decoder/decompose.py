"""Ops that have no converter, rewritten as torch's own definitions of them where those can be converted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx

from tvm_stack.frontend.decoder.token_axis import mixes_tokens

_DEEPEST = 4  # definitions in terms of other definitions


def decompose_unknown(graph: fx.Graph, known: Callable[[fx.Node], bool]) -> None:
    """An op stays whole if a part is unknown or mixes tokens, so a refusal names what the model wrote."""
    for node in list(graph.nodes):
        unknown = node.op == "call_function" and node.users and not known(node)
        if unknown and (parts := _definition(node, known, _DEEPEST)):
            _inline(node, parts)


def _definition(node: fx.Node, known: Callable[[fx.Node], bool], depth: int) -> fx.Graph | None:
    values = [source.meta.get("val") for source in node.all_input_nodes]
    if not depth or not all(isinstance(value, torch.Tensor) for value in (node.meta.get("val"), *values)):
        return None

    def run(*inputs: torch.Tensor) -> Any:
        given = dict(zip(node.all_input_nodes, inputs, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        # The tracer itself takes apart the ops that are only other names.
        is_alias = node.target._can_decompose()
        return (node.target if is_alias else decomposition_table[node.target])(*args, **kwargs)

    try:
        with detect_fake_mode([node.meta["val"], *values]):
            parts = make_fx(run)(*values).graph
    except Exception:  # it has no definition, or none for a symbolic size
        return None
    parts.eliminate_dead_code()
    for part in list(parts.nodes):
        if part.op == "get_attr":
            return None
        if part.op == "call_function" and not known(part):
            if not (smaller := _definition(part, known, depth - 1)):
                return None
            _inline(part, smaller)
        elif part.op == "call_function" and mixes_tokens(part):
            return None
    return parts


def _inline(node: fx.Node, parts: fx.Graph) -> None:
    copies = dict(zip(parts.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    given = set(copies)
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(parts, copies)
    for part in copies.keys() - given:
        copies[part].meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
