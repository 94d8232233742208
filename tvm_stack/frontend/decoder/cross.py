"""Finding cross-attention in a trace: attention whose keys and values come from an encoder's rows alone.

The trace has as many rows as tokens. That loses nothing once it is shown that the two meet only there, and
that a row is computed without its position.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.evaluation import operands
from tvm_stack.frontend.decoder.interfaces import NO_MASK, AttentionCall
from tvm_stack.frontend.decoder.masks import Mask
from tvm_stack.frontend.decoder.token_axis import numbers_tokens

_PROBED = 4096  # positions, of which a mask must show every pair


def find_cross_attention(program: Any, calls: list[AttentionCall]) -> None:
    """Marks those of `calls`. The program's last input is the rows."""
    *others, rows = (x for x in program.graph.nodes if x.name in program.graph_signature.user_inputs)
    from_rows, from_tokens = {rows}, set(others)
    for node in program.graph.nodes:
        if node.target is torch.ops.tvm_stack.attention.default and _crosses(node, from_rows, from_tokens):
            call = calls[node.args[5]]
            problems = [problem for problem in call.problems if problem != NO_MASK]
            if call.mask and not _shows_all(call.mask):
                problems.append("its cross-attention does not see the whole source")
            calls[node.args[5]] = replace(call, cross=True, mask=None, problems=tuple(problems))
            node.update_arg(4, [])
            from_tokens.add(node)
        elif node.op == "call_function":
            for marked in (from_rows, from_tokens):
                if not marked.isdisjoint(operands(node)):
                    marked.add(node)
            if numbers_tokens(node):
                from_tokens.add(node)
    leaks = not from_rows.isdisjoint(program.graph.output_node().all_input_nodes)
    if leaks or not any(call.cross for call in calls):
        raise UnsupportedModelError(
            "its decoder does not read the encoder through plain cross-attention in Transformers' "
            "attention interface"
        )


def _crosses(node: fx.Node, from_rows: set[fx.Node], from_tokens: set[fx.Node]) -> bool:
    q, k, v = node.args[:3]
    return q not in from_rows and {k, v} <= from_rows and from_tokens.isdisjoint({k, v})


def _shows_all(mask: Mask) -> bool:
    zero, places = torch.zeros((), dtype=torch.long), torch.arange(_PROBED)
    return not mask.tensors and bool(
        torch.as_tensor(mask.function(zero, zero, places[:, None], places)).all()
    )
