"""A whole model: its inputs, the walk over its graph, and its outputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tvm import relax

from tvm_stack.artifact.conditions import Term
from tvm_stack.artifact.manifest import Source
from tvm_stack.artifact.tensors import IndexRange, TensorSpec
from tvm_stack.frontend.builder import Builder
from tvm_stack.frontend.onnx import arrays, ops  # noqa: F401  (`ops` registers the converters)
from tvm_stack.frontend.onnx.dimensions import Dimensions, Learned, name_axes
from tvm_stack.frontend.onnx.examples import make_examples
from tvm_stack.frontend.onnx.files import ModelFile
from tvm_stack.frontend.onnx.node import numpy_type
from tvm_stack.frontend.onnx.reference import Reference
from tvm_stack.frontend.onnx.refusals import Refusals, Refused
from tvm_stack.frontend.onnx.values import Graph, Value, emit, run_time_type, shape_expr, widened
from tvm_stack.frontend.onnx.walk import Walker
from tvm_stack.frontend.tensor_source import TensorSource

# The inputs that hold a cache, to whose third axis these ops append.
_CACHES = {"GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7), "Attention": (4, 5)}


def import_onnx(path: Path) -> TensorSource:
    file, refusals = ModelFile(path), Refusals()
    specs = _declared_inputs(file, refusals)
    for output in file.model.graph.output:
        try:
            if output.type.WhichOneof("value"):
                _element_type(output)
        except Refused as refused:
            refusals.add("An output", output.name, refused)
    walker = Walker(file, refusals)
    walker.survey(specs)
    refusals.raise_any(str(path))
    declared = [spec for spec in specs.values() if spec]
    stated = {entry.name: _shape(entry) for entry in (*file.model.graph.input, *file.model.graph.output)}
    learned: dict[str, int | str | Term] = {}
    while True:
        dimensions = Dimensions(learned, _may_be_empty(file.model.graph, declared))
        try:
            inputs, parameters = _parameters(declared, dimensions)
            graph = Graph(Builder(parameters), dimensions, stated)
            with graph.entered():
                pairs = zip(declared, parameters, strict=True)
                values = {spec.name: _input_value(graph, spec, parameter) for spec, parameter in pairs}
                results = _results(graph.builder, file, walker.outputs(values), refusals)
            break
        except Learned as found:
            learned[found.name] = found.size
    refusals.raise_any(str(path))
    module, checks = graph.builder.checked_module(list(results.values()))
    # The Hub keeps exports in a subfolder, beside the tokenizer.
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent
    return TensorSource(
        name=path.stem,
        source=Source(str(path.absolute()), None),
        model_type="onnx",
        module=module,
        inputs=inputs,
        outputs=tuple(dict.fromkeys(output.name for output in file.model.graph.output)),
        dimensions=graph.dimensions.described(),
        reference=Reference(file),
        made_up=make_examples(graph, inputs),
        folder=path.parent if (path.parent / "tokenizer.json").is_file() else folder,
        conditions=tuple(graph.dimensions.conditions),
        indices=tuple(IndexRange(name, *limits) for name, limits in graph.index_ranges.items()),
        rounds_to_half=graph.rounds_to_half,
        checks=checks,
    )


def _element_type(entry: onnx.ValueInfoProto) -> np.dtype[Any]:
    if (kind := entry.type.WhichOneof("value")) != "tensor_type":
        raise Refused(f"its type is {str(kind).removesuffix('_type')}, not tensor")
    dtype = numpy_type(entry.type.tensor_type.elem_type or onnx.TensorProto.FLOAT)
    if dtype != "float16":
        run_time_type(dtype)
    return dtype


def _declared_inputs(file: ModelFile, refusals: Refusals) -> dict[str, TensorSpec | None]:
    graph = file.model.graph
    weights = {tensor.name for tensor in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    entries = [entry for entry in graph.input if entry.name not in weights]
    if len({entry.name for entry in entries}) < len(entries):
        raise file.damaged("two of its inputs have one name")
    shapes = name_axes([(entry.name, _shape(entry)) for entry in entries])
    specs: dict[str, TensorSpec | None] = {}
    for entry in entries:
        try:
            dtype = _element_type(entry)
            if not entry.type.tensor_type.HasField("shape") or not entry.type.tensor_type.elem_type:
                raise Refused("the file does not give its type and its number of axes")
            specs[entry.name] = TensorSpec(entry.name, dtype.name, tuple(shapes[entry.name]))
        except Refused as refused:
            refusals.add("An input", entry.name, refused)
            specs[entry.name] = None
    return specs


def _shape(entry: onnx.ValueInfoProto) -> list[int | str | None]:
    return [_axis(dim) for dim in entry.type.tensor_type.shape.dim]


def _axis(dim: Any) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    if dim.dim_param.isascii() and dim.dim_param.isdigit():
        return int(dim.dim_param)
    return None if dim.dim_param in ("", "?", "None", "-1") else dim.dim_param


def _may_be_empty(graph: onnx.GraphProto, inputs: list[TensorSpec]) -> set[str]:
    """The dimensions that are only ever appended to, as the past of a KV cache is. They may be 0."""
    specs = {spec.name: spec for spec in inputs}
    appended, other = set[str](), set[str]()
    for node in graph.node:
        for index, spec in enumerate(map(specs.get, node.input)):
            if not spec or not spec.shape or node.op_type == "Shape":
                continue
            axis = None
            if node.op_type == "Concat":
                axis = next((a.i % len(spec.shape) for a in node.attribute if a.name == "axis"), None)
            elif index in _CACHES.get(node.op_type, ()):
                axis = len(spec.shape) - 2
            for place, size in enumerate(spec.shape):
                if isinstance(size, str):
                    (appended if place == axis else other).add(size)
    return appended - other


def _parameters(
    declared: list[TensorSpec], dimensions: Dimensions
) -> tuple[tuple[TensorSpec, ...], list[relax.Var]]:
    """Gives the inputs with the sizes learned so far, and a parameter of `main` for each."""
    specs, parameters = [], []
    for index, spec in enumerate(declared):
        shape = [size if isinstance(size, int) else dimensions.declare(size) for size in spec.shape]
        parameters.append(relax.Var(f"input_{index}", relax.TensorType(shape_expr(shape), spec.dtype)))
        specs.append(
            TensorSpec(spec.name, spec.dtype, tuple(s if isinstance(s, int) else str(s) for s in shape))
        )
    return tuple(specs), parameters


def _input_value(graph: Graph, spec: TensorSpec, parameter: relax.Var) -> Value:
    shape = [size if isinstance(size, int) else graph.dimensions.size(size) for size in spec.shape]
    if 0 in shape:
        return arrays.full(shape, 0, spec.dtype)
    value = emit(graph.builder.cast(parameter, widened(spec.dtype).name), shape)
    value.view_of, value.sources = spec.name, frozenset([spec.name])
    return value


def _results(
    builder: Builder, file: ModelFile, values: list[Value | None], refusals: Refusals
) -> Mapping[str, relax.Expr]:
    results = {}
    for output, value in zip(file.model.graph.output, values, strict=True):
        if value is None:
            continue
        try:
            stated = _element_type(output) if output.type.tensor_type.elem_type else value.dtype
            if widened(stated) != value.dtype:
                raise Refused(f"the file gives its type as {stated}, but the graph makes {value.dtype}")
            results[output.name] = builder.cast(value.expr, stated.name)
        except Refused as refused:
            refusals.add("An output", output.name, refused)
    return results
