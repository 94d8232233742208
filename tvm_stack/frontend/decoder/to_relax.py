"""An exported program into Relax: our ops where they apply, and ordinary ones for the rest."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
import tvm
from torch import fx
from tvm import relax, tirx

from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.checkpoints.checkpoint import rearranged
from tvm_stack.checkpoints.refusals import Refusals
from tvm_stack.formats import FORMATS, Format
from tvm_stack.frontend.builder import Builder
from tvm_stack.frontend.decoder.decompose import decompose_unknown
from tvm_stack.frontend.decoder.integers import overflowing
from tvm_stack.frontend.decoder.interfaces import AttentionCall
from tvm_stack.frontend.decoder.rows import RowReading
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.decoder.token_axis import COPIES, mixes_tokens, op_name
from tvm_stack.frontend.decoder.token_ops import COMPLEX_OPS, TOKEN_OPS, TokenContext
from tvm_stack.frontend.torch.context import Context, Converter, argument
from tvm_stack.frontend.torch.dimensions import Symbols, expression_of
from tvm_stack.frontend.torch.layers import layer_norm
from tvm_stack.frontend.torch.movement import gather
from tvm_stack.frontend.torch.walker import SYMBOLIC, Walker, is_random
from tvm_stack.ir.calls import OpCall, as_rows, call_op, dtype_of, shape_of, token_axis, token_shape
from tvm_stack.ops import AnyOp, Attention, Embed, GroupedLinear, Heads, Linear, Load, Matrix, Norm, TopK

_MATMULS = ("linear", "addmm", "matmul", "mm")
_LACKING = "it uses ops that cannot be imported"


@dataclass(frozen=True)
class Precision:
    matrices: Format
    vocabulary: Format  # embeddings and the output head, where rounding costs most
    kv_dtype: str
    kept: Mapping[str, Format] = field(default_factory=dict)  # by parameter: the checkpoint's own formats
    chosen: Mapping[str, Format] = field(default_factory=dict)  # these come first, but not for a router


def vocabulary_names(source: SourceModel) -> set[str]:
    """The parameters of the embeddings and the output head."""
    tables = [module for module in source.module.modules() if isinstance(module, torch.nn.Embedding)]
    ids = {id(getattr(module, "weight", None)) for module in [*tables, source.module.get_output_embeddings()]}
    return {name for name, value in source.named_parameters() if id(value) in ids}


def to_relax(
    source: SourceModel,
    program: torch.export.ExportedProgram,
    layers: list[AttentionCall],
    precision: Precision,
) -> tvm.IRModule:
    """`main(tokens, positions)` gives logits. Weights are named in the ops, and are no parameters yet.

    If RoPE follows the length of the text, `lengths` is a third parameter. A draft head takes its states
    after the positions, and gives a tuple. A model that reads rows takes `rotary` and `ends` if it needs
    them, and `media`.
    """
    return _Importer(source, program, layers, precision).run()


class _Importer(Walker):
    """Reads no weights: a parameter is named in the op that uses it, or else in a Load."""

    largest_folded = math.inf

    def __init__(
        self,
        source: SourceModel,
        program: torch.export.ExportedProgram,
        layers: list[AttentionCall],
        precision: Precision,
    ) -> None:
        self.tokens = tirx.Var("n", "int64")
        tokens, self.positions, lengths = (
            relax.Var(name, relax.TensorType((self.tokens,), "int32"))
            for name in ("tokens", "positions", "lengths")
        )
        given = [tokens, lengths] if source.rotary.rule else [tokens]
        for width in source.state_widths:
            given.append(relax.Var("state", relax.TensorType((self.tokens, width), "float32")))
        self._counts = len(given) - len(source.state_widths)  # the inputs that hold ids or lengths
        media = _media_parameters(source.rows, self.tokens) if source.rows else {}
        builder = Builder([tokens, self.positions, *given[1:], *media.values()])
        if source.rows:
            first = relax.const(source.input_vocab_size, "int32")
            rows = relax.op.take(media["media"], builder.emit(tokens - first), 0, mode="clip")
            given += [*([media["rotary"]] if "rotary" in media else []), builder.emit(rows)]
        nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        inputs = dict(zip(nodes, given, strict=True))
        symbols = Symbols({expression_of(node.meta["val"].shape[0]): self.tokens for node in inputs})
        super().__init__(program, inputs, builder, symbols)
        self.source, self.layers, self.precision = source, layers, precision
        self.refusals, self.recurrences = Refusals(), itertools.count()
        # Tied parameters go by one name.
        names = {id(value): name for name, value in source.named_parameters()}
        self.parameters = {
            placeholder: names[id(source.module.get_parameter(target.removeprefix("model.")))]
            for placeholder, target in program.graph_signature.inputs_to_parameters.items()
        }
        self.vocabulary = vocabulary_names(source)
        own: dict[str, Converter] = {
            **dict.fromkeys(_MATMULS, self._matmul),
            **dict.fromkeys(("topk", "max.dim", "argmax"), self._rank),
            **dict.fromkeys(("layer_norm", "rms_norm"), self._normalize),
            "embedding": self._lookup,
            "tvm_stack.attention": self._attend,
            "tvm_stack.recurrent": self._recur,
            "tvm_stack.grouped_linear": self._experts,
        }
        self.tables = [own, TOKEN_OPS, *self.tables]
        decompose_unknown(program.graph, self._has_converter)
        _skip_idle_copies(program.graph)
        self.outputs = program.graph.output_node().args[0]
        self.nodes = self.needed(self.outputs)
        self.routers = _routers(self.nodes)
        read = {x.name for node in self.nodes for x in node.all_input_nodes}
        source.text_parameters |= {name for node, name in self.parameters.items() if node in read}

    def context(self, node: fx.Node) -> Context:
        return TokenContext(self.graph, self.dimensions, node, self.positions)

    def run(self) -> tvm.IRModule:
        placeholders = self.program.graph.find_nodes(op="placeholder")
        varying = {
            x for x in placeholders if x.name in self.parameters or isinstance(self.values[x], relax.Var)
        }
        for node in self.nodes:  # constants come first, since the survey reads them
            is_size = isinstance(node.meta.get("val"), SYMBOLIC)
            if is_size or is_random(node) or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
            else:
                self.visit(node)
        nodes = [node for node in self.nodes if node in varying]
        self._survey(nodes, {x: value for x, value in self.values.items() if x not in varying})
        for node in placeholders:
            if node.name in self.parameters:
                self.values[node] = self._load(node, tuple(node.meta["val"].shape))
        for node in nodes:
            self.visit(node)
        for node, detail in self.problems.items():
            if node not in self.refusals:
                self.refusals.add_op(_LACKING, node, detail)
        self.refusals.raise_any()
        # Passes leave the op that gives the result alone, so it must not be the last matmul.
        first, *others = (relax.op.reshape(x, x.ty.shape) for x in map(self.in_relax, self.outputs))
        return self.graph.module(
            relax.Tuple(list(map(self.graph.emit, [first, *others]))) if others else first
        )

    def _survey(self, nodes: list[fx.Node], constants: Mapping[fx.Node, Any]) -> None:
        """Note all that is known to fail. A graph that mixes tokens has shapes that cannot be imported."""
        mixing = {node for node in nodes if mixes_tokens(node)}
        tainted: set[fx.Node] = set()  # their shapes are odd only because of an earlier op
        for node in nodes:
            inherits = not tainted.isdisjoint(node.all_input_nodes)
            if node in mixing or (inherits and op_name(node) == "getitem"):
                tainted.add(node)
            if node in mixing and not inherits:
                self.refusals.add_op("it mixes tokens outside attention", node)
            if not self._has_converter(node):
                self.refusals.add_op(_LACKING, node)
            if op_name(node) == "attention":
                self._survey_attention(node)
        if mixing:
            self.refusals.raise_any()
        context, vocabulary = self.source.max_context, self.source.input_vocab_size
        names = self.program.graph_signature.user_inputs[: self._counts]
        largest = dict(zip(names, (vocabulary - 1, context), strict=False))
        for node in overflowing(
            [*self.program.graph.find_nodes(op="placeholder"), *nodes], constants, largest, context
        ):
            self.refusals.add_op("its integers need more than 32 bits", node)

    def _survey_attention(self, node: fx.Node) -> None:
        layer, sinks = self.layers[node.args[5]], node.args[3]
        problems = list(layer.problems)
        if sinks is not None and not layer.buckets:
            if layer.cross or sinks.name not in self.parameters or sinks.meta["val"].shape != (layer.heads,):
                problems.append("its attention sinks are not one stored number for each head")
        for problem in problems:
            self.refusals.add(problem, node)

    def _has_converter(self, node: fx.Node) -> bool:
        values = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
        if isinstance(values[0], SYMBOLIC) or op_name(node) == "getitem":
            return True
        if any(isinstance(value, torch.Tensor) and value.is_complex() for value in values):
            return op_name(node) in COMPLEX_OPS
        return bool(self.converters(node)) and not is_random(node)

    def _stored(self, node: fx.Node, shape: tuple[int, ...]) -> Weight:
        """Describes a parameter stored at f32, in its own shape or with its first two axes joined."""
        name, whole = self.parameters[node.name], shape == tuple(node.meta["val"].shape)
        suffix = ":flat" if not whole else ":f32" if len(shape) > 1 else ""
        return Weight(name + suffix, shape, FORMATS["f32"], (Part(name, (*shape, 1)[0]),))

    def _load(self, node: fx.Node, shape: tuple[int, ...]) -> relax.Var:
        return self.graph.call(OpCall(Load(), self._stored(node, shape)), [], shape)

    def _matrix(self, node: fx.Node, transposed: bool = False, exact: bool = False) -> tuple[Matrix, Weight]:
        """For a stack of experts, the matrix is one expert's, and the weight holds them all."""
        name, shape = self.parameters[node.name], node.meta["val"].shape
        rows, columns = shape[-2:][:: -1 if transposed else 1]
        form = self.precision.vocabulary if name in self.vocabulary else self.precision.matrices
        form = self.precision.kept.get(name) or (FORMATS["f32"] if exact else form)
        form = form if exact else self.precision.chosen.get(name, form)
        total = rows * math.prod(shape[:-2])
        suffix = (":T" if transposed else "") + (":router" if exact else "")
        weight = Weight(name + suffix, (total, columns), form, (Part(name, total, transposed),))
        return Matrix(rows, columns, form), weight

    def _per_row(
        self, x: relax.Expr, op: AnyOp, width: int, weight: Weight | None = None, *extras: relax.Expr | None
    ) -> relax.Expr | None:
        """Apply an op to the last axis, or Embed to each element. None unless another axis has the tokens."""
        graph, outer = self.graph, shape_of(x) if isinstance(op, Embed) else shape_of(x)[:-1]
        axis, others = token_axis(x), token_shape(x)[: len(outer)]
        if (
            axis is None
            or axis == len(outer)
            or dtype_of(x) != ("int32" if isinstance(op, Embed) else "float32")
        ):
            return None
        rows = self.tokens * math.prod(others)
        value = graph.reshape(as_rows(graph.emit, x), (rows, *shape_of(x)[len(outer) :]))
        inputs = [value, *(extra for extra in extras if extra is not None)]
        dtype = "int32" if isinstance(op, TopK) else "float32"
        result = graph.emit(call_op(OpCall(op, weight), inputs, (rows, width), dtype))
        if math.prod(others[:axis]) == 1:
            return graph.reshape(result, (*outer, width))
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(outer) + 1)]
        first = (outer[axis], *outer[:axis], *outer[axis + 1 :], width)
        return graph.permute(graph.reshape(result, first), order)

    def _matmul(self, c: Context, *args: Any) -> relax.Expr | None:
        node, name = c.node, op_name(c.node)
        if name == "addmm" and node.kwargs:
            return None
        x, w, bias = args[0], node.args[1], args[2] if name == "linear" else None
        if name == "addmm":
            x, w, bias = args[1], node.args[2], args[0]
        if name == "matmul" and node.args[0].name in self.parameters and args[1].ty.ndim > 1:
            return self._left_matmul(node.args[0], args[1])
        transposed = name != "linear"
        if _is_transpose(w):
            w, transposed = w.args[0], not transposed
        if w.name not in self.parameters or w.meta["val"].dim() != 2:
            return None
        matrix, weight = self._matrix(w, transposed, exact=node in self.routers)
        if bias is not None and shape_of(bias) != [matrix.rows]:
            return None
        return self._per_row(x, Linear(matrix, bias=bias is not None), matrix.rows, weight, bias)

    def _left_matmul(self, w: fx.Node, x: relax.Expr) -> relax.Expr | None:
        """`weight @ x`, where the columns of `x` are the tokens."""
        if w.meta["val"].dim() != 2:
            return None
        (matrix, weight), order = self._matrix(w), [*range(x.ty.ndim - 2), x.ty.ndim - 1, x.ty.ndim - 2]
        result = self._per_row(self.graph.permute(x, order), Linear(matrix), matrix.rows, weight)
        return None if result is None else self.graph.permute(result, order)

    def _lookup(self, c: Context, table: relax.Expr, indices: relax.Expr, *_: object) -> relax.Expr | None:
        if c.node.args[0].name not in self.parameters:
            return relax.op.take(table, indices, 0, mode="clip")
        matrix, weight = self._matrix(c.node.args[0])
        return self._per_row(indices, Embed(matrix), matrix.columns, weight)

    def _normalize(self, c: Context, x: relax.Expr, shape: list[int], weight: Any, *rest: Any) -> relax.Expr:
        centered, epsilon = op_name(c.node) == "layer_norm", argument(c.node, "eps")
        bias, epsilon = (
            rest[0] if centered else None,
            torch.finfo(torch.float32).eps if epsilon is None else epsilon,
        )
        op = Norm(shape[0], epsilon, centered, weight is not None, bias is not None)
        result = self._per_row(x, op, shape[0], None, weight, bias) if len(shape) == 1 else None
        return layer_norm(c, x, shape, weight, bias, epsilon)[0] if result is None and centered else result

    def _rank(self, c: Context, x: relax.Expr, *_: object) -> Any:
        """Finds the largest elements of each row, and their indices, with our TopK."""
        axis, k = argument(c.node, "dim"), argument(c.node, "k") or 1
        if axis not in (-1, x.ty.ndim - 1) or argument(c.node, "largest") is False:
            return None
        indices = self._per_row(x, TopK(shape_of(x)[-1], k), k)
        if indices is None:
            return None
        results = [self.graph.reshape(part, c.shape) for part in (gather(c, x, -1, indices), indices)]
        return results[1] if op_name(c.node) == "argmax" else results

    def _experts(self, c: Context, x: relax.Expr, *rest: Any) -> relax.Expr:
        (_, w, bias, _, transposed), chosen = c.node.args, rest[2]
        if any(part is not None and part.name not in self.parameters for part in (w, bias)):
            raise NotImplementedError("the experts' weights are computed, not stored")
        matrix, weight = self._matrix(w, transposed)
        linear, k = Linear(matrix, bias=bias is not None), shape_of(chosen)[1]
        op = GroupedLinear(linear, len(w.meta["val"]), k, shared_input=x.ty.ndim == 2)
        inputs = [as_rows(c.emit, x), chosen]
        if bias is not None:
            inputs.append(self._load(bias, weight.shape[:1]))
        result = self.graph.call(OpCall(op, weight), inputs, (self.tokens, k * matrix.rows))
        return self.graph.reshape(result, c.shape)

    def _recur(self, c: Context, inputs: list[Any], spec: str, _: int) -> relax.Expr:
        call = OpCall(msgspec.json.decode(spec, type=AnyOp), layer=next(self.recurrences))
        return self.graph.call(call, list(map(c.tensor, inputs)), c.shape)

    def _attend(self, c: Context, *inputs: Any) -> relax.Expr:
        *_, sinks, _, index = c.node.args
        layer = self.layers[index]
        q, kv = (
            Heads(count, count * layer.head_dim, 0, layer.head_dim) for count in (layer.heads, layer.kv_heads)
        )
        op = Attention(
            *(q, kv, kv, layer.head_dim, layer.scale, self.precision.kv_dtype),
            window=layer.window.size,
            chunked=layer.window.chunked,
            two_way=self.source.rows is not None and bool(layer.window.size) in self.source.rows.two_way,
            slopes=layer.slopes,
            softcap=layer.softcap,
            sinks=sinks is not None and not layer.buckets,
            cross=layer.cross,
            distances=len(layer.buckets),
        )
        weight = sinks and (self._biases(sinks, layer) if layer.buckets else self._stored(sinks, (q.count,)))
        return self.graph.call(OpCall(op, weight, index), inputs[:3], (self.tokens, q.width))

    def _biases(self, table: fx.Node, layer: AttentionCall) -> Weight:
        """Each head's bias for each distance, which joins the source's tensors."""
        own, tensors = self.parameters[table.name], self.source.tensors
        name = f"{own}:distances"
        if own in tensors:
            tensors[name] = rearranged(tensors[own], lambda rows: rows[list(layer.buckets)].T)
        shape = layer.heads, len(layer.buckets)
        return Weight(f"{name}:f32", shape, FORMATS["f32"], (Part(name, layer.heads),))


def _media_parameters(reading: RowReading, tokens: tirx.Var) -> dict[str, relax.Var]:
    """In the order that `layers` takes them."""
    kinds = {
        "rotary": reading.rotary_axes and relax.TensorType((tokens, reading.rotary_axes), "int32"),
        "ends": len(reading.two_way) and relax.TensorType((tokens,), "int32"),
        "media": relax.TensorType((tirx.Var("media_rows", "int64"), reading.width), "float32"),
    }
    return {name: relax.Var(name, kind) for name, kind in kinds.items() if not isinstance(kind, int)}


def _skip_idle_copies(graph: fx.Graph) -> None:
    """Bypasses the copies that keep their type, so that `weight.float()` is still a parameter."""
    for node in graph.nodes:
        if node.op == "call_function" and op_name(node) in COPIES and not is_random(node):
            if node.meta["val"].dtype == node.args[0].meta["val"].dtype:
                node.replace_all_uses_with(node.args[0])


def _is_transpose(node: fx.Node) -> bool:
    if op_name(node) == "transpose":
        return node.args[1] % 2 != node.args[2] % 2
    if op_name(node) == "permute":
        return list(node.args[1]) == [1, 0]
    return op_name(node) in ("t", "numpy_T", "mT")


def _routers(nodes: list[fx.Node]) -> set[fx.Node]:
    """The matmuls that choose experts. They are small, and rounding them would choose others."""
    choosing = {node.args[3] for node in nodes if op_name(node) == "grouped_linear"}
    for node in reversed(nodes):
        if node in choosing and op_name(node) not in _MATMULS:
            choosing.update(node.all_input_nodes)
    return {node for node in choosing if op_name(node) in _MATMULS}
