"""Ops that have no converter, rewritten as torch's own definitions of them where those can be converted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table

from tvm_stack.frontend.decoder.rewriting import inline, traced_ops
from tvm_stack.frontend.decoder.token_axis import mixes_tokens

_DEEPEST = 4  # definitions in terms of other definitions


def decompose_unknown(graph: fx.Graph, known: Callable[[fx.Node], bool]) -> None:
    """An op stays whole if a part is unknown or mixes tokens, so a refusal names what the model wrote."""
    for node in list(graph.nodes):
        unknown = node.op == "call_function" and node.users and not known(node)
        if unknown and (parts := _definition(node, known, _DEEPEST)):
            inline(node, parts, node.all_input_nodes)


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
        parts = traced_ops(run, node.all_input_nodes, node)
    except Exception:  # it has no definition, or none for a symbolic size
        return None
    for part in list(parts.nodes):
        if part.op == "get_attr":
            return None
        if part.op == "call_function" and not known(part):
            if not (smaller := _definition(part, known, depth - 1)):
                return None
            inline(part, smaller, part.all_input_nodes)
        elif part.op == "call_function" and mixes_tokens(part):
            return None
    return parts
