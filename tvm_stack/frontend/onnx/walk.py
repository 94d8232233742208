"""Importing a graph node by node: by a converter, by inlining a function, or by folding constants."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, helper

from tvm_stack.errors import TvmStackError
from tvm_stack.frontend.onnx.files import ModelFile
from tvm_stack.frontend.onnx.node import CONVERTERS, NOT_FOLDING, Node
from tvm_stack.frontend.onnx.protos import (
    domain_of,
    live_nodes,
    names_read,
    opsets_of,
    subgraphs,
    with_arguments,
)
from tvm_stack.frontend.onnx.refusals import NEVER_FOLDED, REASONS, Refusals, Refused
from tvm_stack.frontend.onnx.standard import definition, evaluate, schema_of
from tvm_stack.frontend.onnx.values import Value, graph, known

NEWEST_OPSET = 29  # the converters were written against this one
_DEEPEST = 48  # functions and subgraphs within each other


class _Failed(Exception):
    """Something that this needs was refused, and that is on record."""


# A weight is read when it is first needed. None stands for the output of a node that was refused.
_Entry: TypeAlias = Value | onnx.TensorProto | onnx.SparseTensorProto | None


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, _Entry]
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # a function's attributes
    absent: frozenset[str] = frozenset()  # its optional inputs that the caller left out
    caller: tuple[str, str] | None = None  # the op and place to blame, inside a standard op's definition
    depth: int = 0


class Walker:
    def __init__(self, file: ModelFile, refusals: Refusals) -> None:
        self._file, self._refusals = file, refusals
        self._functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}

    def outputs(self, inputs: Mapping[str, Value]) -> list[Value | None]:
        graph = self._file.model.graph
        scope = _Scope({**inputs, **_weights(graph)}, opsets_of(self._file.model))
        return self._block(graph.node, [output.name for output in graph.output], scope)

    def survey(self, inputs: Iterable[str]) -> None:
        """Notes the unsupported ops that read the data, which takes no work. Others may yet be folded."""
        graph, data = self._file.model.graph, set(inputs)
        scope, reached = _Scope({}, opsets_of(self._file.model)), []
        for node in live_nodes(graph.node, [output.name for output in graph.output]):
            reads_data = node.op_type not in ("Shape", "Size") and data.intersection(names_read(node))
            if reads_data or node.op_type in NEVER_FOLDED:
                reached.append(node)
                data.update(node.output)
        # Short of that, a branch that is never taken may hold any op.
        if not all(self._supported(node, scope) for node in reached):
            for node in reached:
                self._note_unsupported(node, scope)

    def _block(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Value | None]:
        nodes = live_nodes(nodes, outputs)
        last_use = {name: index for index, node in enumerate(nodes) for name in names_read(node)}
        last_use |= dict.fromkeys(outputs, len(nodes))
        for index, node in enumerate(nodes):
            results: Sequence[Value | None] = ()
            try:
                results = self._node(node, [name in last_use for name in node.output], scope)
            except _Failed:
                self._note_unsupported(node, scope)
            except Refused as refused:
                self._refusals.add(*_blame(node, scope), refused)
            scope.values.update(zip(node.output, [*results, *[None] * len(node.output)], strict=False))
            if scope.depth == 0:  # lets go of the copies of weights
                for name in node.input:
                    if last_use.get(name) == index:
                        scope.values.pop(name, None)
        return [self._lookup(name, scope) for name in outputs]

    def _lookup(self, name: str, scope: _Scope) -> Value | None:
        if name not in scope.values:
            raise self._file.damaged(f"nothing makes its tensor {name!r} before it is needed")
        entry = scope.values[name]
        if isinstance(entry, Value) or entry is None:
            return entry
        array = (
            self._file.read(entry) if isinstance(entry, onnx.TensorProto) else self._file.read_sparse(entry)
        )
        value = None
        try:
            value = known(array)
        except Refused as refused:
            self._refusals.add("A weight", name, refused)
        scope.values[name] = value
        return value

    def _node(self, proto: onnx.NodeProto, wanted: list[bool], scope: _Scope) -> Sequence[Value | None]:
        names = ["" if name in scope.absent else name for name in proto.input]
        if any(name and scope.values.get(name, name) is None for name in names):
            raise _Failed
        inputs = [self._lookup(name, scope) if name else None for name in names]
        if any(name and value is None for name, value in zip(names, inputs, strict=True)):
            raise _Failed
        proto = with_arguments(proto, scope.arguments)
        try:
            results = self._convert(proto, inputs, wanted, scope)
        except (Refused, _Failed, TvmStackError, MemoryError):
            raise
        except Exception as error:  # a node that breaks its op's rules can fail in any way, in TVM too
            reason = str(error).strip().partition("\n")[0][:200]
            raise Refused(
                f"its inputs or attributes are not valid ({type(error).__name__}: {reason})"
            ) from error
        sources = frozenset().union(*(value.sources for value in inputs if value))
        for value in results:
            if value and value.array is None and not value.sources:
                value.sources = sources
        return results

    def _convert(
        self, proto: onnx.NodeProto, inputs: list[Value | None], wanted: list[bool], scope: _Scope
    ) -> Sequence[Value | None]:
        key = (domain_of(proto), proto.op_type)
        if scope.depth > _DEEPEST:
            raise self._file.damaged(f"its function {proto.op_type} calls itself")
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._inline(function, proto, inputs, wanted, scope)
        if not key[0] and proto.op_type in NEVER_FOLDED:
            raise _unsupported(proto)
        schema = schema_of(proto, scope.opsets)
        if schema and schema.since_version > NEWEST_OPSET:
            raise Refused(f"its version {schema.since_version} is newer than opset {NEWEST_OPSET}")
        constant = all(value is None or value.constant is not None for value in inputs)
        if key in CONVERTERS and not (constant and key in NOT_FOLDING):
            return self._call_converter(proto, inputs, wanted, scope, schema)
        if key not in CONVERTERS and schema and (function := definition(schema, proto, inputs, scope.opsets)):
            defaults = {
                name: a.default_value for name, a in schema.attributes.items() if a.default_value.type
            }
            inner = replace(scope, caller=_blame(proto, scope))
            return self._inline(function, proto, inputs, wanted, inner, defaults)
        if constant and schema:
            return evaluate(proto, inputs, scope.opsets)
        raise _unsupported(proto)

    def _call_converter(
        self,
        proto: onnx.NodeProto,
        inputs: list[Value | None],
        wanted: list[bool],
        scope: _Scope,
        schema: Any,
    ) -> Sequence[Value | None]:
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        run = functools.partial(self._subgraph, scope)
        node = Node(proto, scope.opsets.get(domain_of(proto), 1), inputs, attributes, wanted, run)
        graph().place = " in ".join(_blame(proto, scope))
        converted = CONVERTERS[domain_of(proto), proto.op_type](node)
        results = [converted] if isinstance(converted, Value) else list(converted)
        for name in attributes.keys() - node.read - {"consumed_inputs"}:
            default = schema.attributes[name].default_value if schema and name in schema.attributes else None
            usual = [self._attribute(default)] if default and default.type else [] if schema else [0, "NONE"]
            if attributes[name] not in usual:
                raise Refused(f"its attribute {name} = {attributes[name]} is not supported")
        for index, value in enumerate(inputs):
            if value and index not in node.read:
                raise Refused(f"its input number {index + 1} is not supported")
        for index, needed in enumerate(wanted):
            if needed and (index >= len(results) or results[index] is None):
                raise Refused(f"its output number {index + 1} is not supported")
        return results

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return self._file.read(value)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return self._file.read_sparse(value)
        if attribute.type == AttributeProto.STRINGS:
            return [item.decode(errors="replace") for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        inputs: list[Value | None],
        wanted: list[bool],
        scope: _Scope,
        defaults: Mapping[str, AttributeProto] | None = None,
    ) -> list[Value | None]:
        if len(inputs) > len(function.input) or any(wanted[len(function.output) :]):
            raise Refused("it has more inputs or outputs than its function")
        given = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        arguments = {**(defaults or {}), **{a.name: a for a in (*function.attribute_proto, *call.attribute)}}
        opsets = {**scope.opsets, **opsets_of(function)}
        absent = frozenset(function.input) - given.keys()
        inner = _Scope(dict(given), opsets, arguments, absent, scope.caller, scope.depth + 1)
        needed = [name for name, used in zip(function.output, wanted, strict=False) if used]
        results = dict(zip(needed, self._block(function.node, needed, inner), strict=True))
        return [results.get(name) for name in function.output]

    def _subgraph(self, scope: _Scope, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
        given = {entry.name: value for entry, value in zip(graph.input, inputs, strict=False)}
        values: ChainMap[str, _Entry] = ChainMap({**_weights(graph), **given}, scope.values)
        inner = replace(scope, values=values, depth=scope.depth + 1)
        results = self._block(graph.node, [output.name for output in graph.output], inner)
        if None in results:
            raise _Failed
        return [value for value in results if value]

    def _supported(self, node: onnx.NodeProto, scope: _Scope) -> bool:
        if (node.domain, node.op_type, node.overload) in self._functions:
            return True
        if (domain_of(node), node.op_type) in CONVERTERS:
            return True
        schema = None if node.op_type in REASONS else schema_of(node, scope.opsets)
        return bool(schema and (schema.has_function or schema.has_context_dependent_function))

    def _note_unsupported(self, node: onnx.NodeProto, scope: _Scope) -> None:
        """For a node whose inputs are not there, all that can be judged is its op."""
        if not self._supported(node, scope):
            self._refusals.add(*_blame(node, scope), _unsupported(node))
        function = self._functions.get((node.domain, node.op_type, node.overload))
        if function and scope.depth > _DEEPEST:
            raise self._file.damaged(f"its function {node.op_type} calls itself")
        for body in (*subgraphs(node), *([function] if function else [])):
            for inner in body.node:
                self._note_unsupported(inner, replace(scope, depth=scope.depth + 1))


def _weights(graph: onnx.GraphProto) -> dict[str, _Entry]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {tensor.name: tensor for tensor in graph.initializer} | sparse


def _blame(node: onnx.NodeProto, scope: _Scope) -> tuple[str, str]:
    op = f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type
    if scope.caller:
        return scope.caller[0].partition(", by way of")[0] + f", by way of {op}", scope.caller[1]
    return op, node.name or f"the node that makes {next(filter(None, node.output), '')}"


def _unsupported(node: onnx.NodeProto) -> Refused:
    return Refused(REASONS.get(node.op_type, "the op is not supported"))
