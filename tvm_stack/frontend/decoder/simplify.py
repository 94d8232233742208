"""What is left to import of a traced program: its live nodes, with constants folded and idle copies gone."""

from typing import Any

import torch
from torch import fx

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.token_axis import COPIES, argument, op_name


def simplify(program: torch.export.ExportedProgram) -> tuple[list[fx.Node], dict[fx.Node, Any]]:
    """The nodes that the logits depend on, in order, and the values of those that are constant."""
    output = program.graph.output_node()
    if len(output.args[0]) > 1:
        raise UnsupportedModelError("it changes its own buffers as it runs")
    stored = {**program.state_dict, **program.constants}
    signature = program.graph_signature
    targets = {**signature.inputs_to_buffers, **signature.inputs_to_lifted_tensor_constants}
    constants: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.name in targets:
            constants[node] = stored[targets[node.name]].detach()
        elif node.op != "call_function" or is_random(node):
            continue
        elif op_name(node) in COPIES and node.meta["val"].dtype == node.args[0].meta["val"].dtype:
            node.replace_all_uses_with(node.args[0])  # so that `weight.float()` is still a parameter
        elif node.users and all(source in constants for source in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), constants.__getitem__)
            value = node.target(*args, **kwargs)
            constants[node] = value.zero_() if "empty" in op_name(node) else value
    live = {output}
    for node in reversed(program.graph.nodes):
        if node in live and node not in constants:
            live.update(node.all_input_nodes)
    return [node for node in program.graph.nodes if node in live], constants


def is_random(node: fx.Node) -> bool:
    if op_name(node) == "dropout":
        return bool(argument(node, "train") and argument(node, "p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
