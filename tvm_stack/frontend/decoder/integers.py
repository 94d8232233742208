"""Finding the integers that outgrow 32 bits, which may happen only far into the context."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx


def overflowing(
    nodes: list[fx.Node], constants: Mapping[fx.Node, Any], inputs: Mapping[str, int], context: int
) -> Iterator[fx.Node]:
    """It runs the integer ops that need no weights over the whole context.

    `inputs` gives each of the program's inputs its largest value, to which it rises from 0.
    """
    known = dict(constants)
    for node in nodes:
        value = node.meta.get("val")
        if node.name in inputs:
            known[node] = torch.linspace(0, inputs[node.name], context, dtype=torch.float64).int()
        elif isinstance(value, torch.SymInt):
            known[node] = int(value.node.expr.subs(dict.fromkeys(value.node.expr.free_symbols, context)))
        elif (
            node.op == "call_function"
            and getattr(value, "dtype", None) in (torch.int64, torch.int32, torch.bool)
            and node not in known
            and all(source in known for source in node.all_input_nodes)
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            result = node.target(*args, **kwargs)
            if torch.equal(result.long(), result.int().long()):
                known[node] = result
            else:
                yield node
