"""Returning the logits where the last matmul wrote them."""

import tvm_ffi

from tvm_stack.ir.calls import operator_name
from tvm_stack.ir.graph import Graph, graph_pass


@graph_pass("FoldResult")
def fold_result(graph: Graph) -> None:
    """TVM makes a view of any reshape but a function's result, which it copies."""
    value = graph.result
    while operator_name(value) == "reshape":
        source = value.args[0]
        if tvm_ffi.structural_equal(source.ty, graph.result.ty):
            graph.result = source
        value = graph.value(source)
