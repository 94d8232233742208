"""Inputs for the check, for a model that would refuse random ones."""

from collections.abc import Sequence

import numpy as np

from tvm_stack.artifact.conditions import evaluate, nearest_sizes
from tvm_stack.artifact.tensors import TensorSpec
from tvm_stack.frontend.onnx.sizes import as_term
from tvm_stack.frontend.onnx.values import Array, Graph
from tvm_stack.frontend.tensor_source import Tensors


def make_examples(graph: Graph, inputs: Sequence[TensorSpec]) -> tuple[Tensors, ...]:
    if not graph.example_values:
        return ()
    ranges = {dimension.name: (dimension.least, dimension.most) for dimension in graph.dimensions.described()}
    # One sequence: ONNX Runtime takes several new tokens after a past only then.
    wanted = {name: 1 if name in graph.single else 3 + 2 * (index % 3) for index, name in enumerate(ranges)}
    wanted = {name: min(max(size, ranges[name][0]), ranges[name][1] or size) for name, size in wanted.items()}
    sizes = nearest_sizes(graph.dimensions.conditions, ranges, wanted)
    if sizes is None:
        return ()
    random = np.random.default_rng(0)

    def example(spec: TensorSpec) -> Array:
        shape = [evaluate(size, sizes) for size in spec.shape]
        if spec.name in graph.example_values:
            return np.full(shape, evaluate(as_term(graph.example_values[spec.name]), sizes), spec.dtype)
        if "float" in spec.dtype:
            return np.asarray(random.standard_normal(shape), spec.dtype)
        most = graph.index_ranges.get(spec.name, (0, 1))[1]
        return np.asarray(random.integers(most + 1, size=shape), spec.dtype)

    return ({spec.name: example(spec) for spec in inputs},)
