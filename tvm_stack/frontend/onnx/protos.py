"""Reading ONNX's graphs and nodes as they are stored."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto


def opsets_of(holder: Any) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in holder.opset_import}


def domain_of(holder: Any) -> str:
    return "" if holder.domain == "ai.onnx" else str(holder.domain)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def names_read(node: onnx.NodeProto) -> list[str]:
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        names += [name for inner in graph.node for name in names_read(inner)]
        names += [output.name for output in graph.output]
    return names


def live_nodes(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Lists the nodes that the outputs need, each after its inputs, in the file's order if that is valid."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [[makers[name] for name in names_read(node) if name in makers] for node in nodes]
    seen: set[int] = set()
    order: list[int] = []
    pending = [(makers[name], False) for name in outputs if name in makers]
    while pending:
        index, ready = pending.pop()
        if ready:
            order.append(index)
        elif index not in seen:
            seen.add(index)
            pending += [(index, True), *((need, False) for need in needs[index])]
    in_order = all(need < index for index in order for need in needs[index])
    return [nodes[index] for index in (sorted(order) if in_order else order)]


def with_arguments(node: onnx.NodeProto, arguments: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        if source := arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound
