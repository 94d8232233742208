"""What the `onnx` package knows of an op: its schema, its definition as a function, and its result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tvm_stack.frontend.onnx.protos import domain_of
from tvm_stack.frontend.onnx.values import Value, known


def schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(domain_of(node), 1), domain_of(node))
    except onnx.defs.SchemaError:
        return None


def definition(
    schema: Any, node: onnx.NodeProto, inputs: Sequence[Value | None], opsets: Mapping[str, int]
) -> Any:
    """The function that the standard defines an op by, if there is one."""
    opset = opsets[domain_of(node)]

    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        types = [
            helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(x.dtype), [s if isinstance(s, int) else None for s in x.shape]
            )
            if x
            else onnx.TypeProto()
            for x in inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [entry.SerializeToString() for entry in types],
        )
    elif schema.has_function:
        body = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    else:
        return None
    return onnx.FunctionProto.FromString(body) if body else None


def evaluate(
    node: onnx.NodeProto, inputs: Sequence[Value | None], opsets: Mapping[str, int]
) -> list[Value | None]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    feeds = {name: value.constant for name, value in zip(node.input, inputs, strict=True) if value}
    untyped = helper.make_empty_tensor_value_info
    graph = helper.make_graph([node], "fold", [*map(untyped, feeds)], [untyped(n) for n in node.output if n])
    with np.errstate(all="ignore"):
        results = iter(ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds))
    return [known(next(results)) if name else None for name in node.output]
