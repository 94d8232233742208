"""An exported program into Relax: our ops where they apply, and ordinary ones for the rest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import tvm
from torch import fx
from tvm import relax

from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.checkpoints.refusals import Refusals
from tvm_stack.errors import UnsupportedModelError, first_line
from tvm_stack.formats import FORMATS, Format
from tvm_stack.frontend.decoder.decompose import decompose_unknown
from tvm_stack.frontend.decoder.integers import overflowing
from tvm_stack.frontend.decoder.interfaces import AttentionCall
from tvm_stack.frontend.decoder.masks import NOT_POSITIONAL, window_of
from tvm_stack.frontend.decoder.simplify import is_random, simplify
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.decoder.token_axis import argument, fill_value, mixes_tokens, op_name
from tvm_stack.frontend.decoder.token_ops import COMPLEX_OPS, TokenOps
from tvm_stack.ir.calls import OpCall, as_rows, call_op
from tvm_stack.ops import AnyOp, Attention, Embed, GroupedLinear, Heads, Linear, Load, Matrix, Norm, TopK

_MATMULS = ("linear", "addmm", "matmul", "mm")
_LACKING = "it uses ops that TVM lacks"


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
    return {name for name, value in source.module.named_parameters() if id(value) in ids}


def to_relax(
    source: SourceModel,
    program: torch.export.ExportedProgram,
    layers: list[AttentionCall],
    precision: Precision,
) -> tvm.IRModule:
    """`main(tokens, positions)` gives logits. Weights are named in the ops, and are no parameters yet.

    If RoPE follows the length of the text, `lengths` is a third parameter.
    """
    return _Importer(source, program, layers, precision).run()


class _Importer(TokenOps):
    def __init__(
        self,
        source: SourceModel,
        program: torch.export.ExportedProgram,
        layers: list[AttentionCall],
        precision: Precision,
    ) -> None:
        super().__init__()
        self.source, self.program, self.layers, self.precision = source, program, layers, precision
        self.refusals = Refusals()
        # Tied parameters go by one name.
        names = {id(value): name for name, value in source.module.named_parameters()}
        self.parameters = {
            placeholder: names[id(source.module.get_parameter(target.removeprefix("model.")))]
            for placeholder, target in program.graph_signature.inputs_to_parameters.items()
        }
        self.vocabulary = vocabulary_names(source)
        self.own |= {
            **dict.fromkeys(_MATMULS, self._matmul),
            **dict.fromkeys(("topk", "max", "argmax"), self._rank),
            "embedding": self._lookup,
            "layer_norm": self._normalize,
            "rms_norm": self._normalize,
            "attention": self._attend,
            "grouped_linear": self._experts,
        }
        decompose_unknown(program.graph, self._has_converter)
        self.nodes, self.constants = simplify(program)
        self.routers = _routers(self.nodes)

    def run(self) -> tvm.IRModule:
        self._survey([n for n in self.nodes if n.op == "call_function" and n not in self.constants])
        names = ["tokens", "lengths"] if self.source.rotary.rule else ["tokens"]
        tokens, *lengths = inputs = [relax.Var(name, self.positions.ty) for name in names]
        given = dict(zip(self.program.graph_signature.user_inputs, inputs, strict=False))
        builder = self.block_builder
        with builder.function("main", [tokens, self.positions, *lengths]):
            with builder.dataflow():
                for node in self.nodes[:-1]:
                    self.env[node] = given[node.name] if node.name in given else self._convert_or_note(node)
                logits = builder.emit_output(self.env[self.nodes[-1].args[0][-1]])
            builder.emit_func_output(logits)
        self.refusals.raise_any()
        return builder.get()

    def _survey(self, nodes: list[fx.Node]) -> None:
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
        context, vocabulary = self.source.max_context, len(self.source.module.get_input_embeddings().weight)
        largest = dict(zip(self.program.graph_signature.user_inputs, (vocabulary - 1, context), strict=True))
        for node in overflowing(self.nodes, self.constants, largest, context):
            self.refusals.add_op("its integers need more than 32 bits", node)

    def _survey_attention(self, node: fx.Node) -> None:
        layer, sinks = self.layers[node.args[5]], node.args[3]
        problems = list(layer.problems)
        if sinks is not None and (sinks.name not in self.parameters or self._shape(sinks) != [layer.heads]):
            problems.append("its attention sinks are not one stored number for each head")
        try:
            self._window(node)
        except UnsupportedModelError as error:
            problems.append(str(error))
        for problem in problems:
            self.refusals.add(problem, node)

    def _window(self, node: fx.Node) -> int:
        mask, fills = self.layers[node.args[5]].mask, tuple(fill_value(tensor) for tensor in node.args[4])
        if None in fills:
            raise UnsupportedModelError(NOT_POSITIONAL)
        return window_of(mask, self.source.max_context, fills) if mask else 0

    def _has_converter(self, node: fx.Node) -> bool:
        values = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
        if isinstance(values[0], torch.SymInt):
            return True
        if any(isinstance(value, torch.Tensor) and value.is_complex() for value in values):
            return op_name(node) in COMPLEX_OPS
        if is_random(node) or op_name(node) == "einsum":  # its parts show whether an einsum mixes tokens
            return False
        return op_name(node) in self.own or node.target.__name__ in self.convert_map

    def _convert_or_note(self, node: fx.Node) -> Any:
        """A node that cannot be converted gives zeros, so that the ones after it are tried too."""
        if node not in self.refusals:
            try:
                return self._convert(node)
            except Exception as error:  # TVM's converters assert what they do not handle
                self.refusals.add_op(_LACKING, node, first_line(error))

        def zeros(value: torch.Tensor) -> relax.Var:
            shape = [self._size(size) for size in value.shape] + [2] * value.is_complex()
            return self._emit(relax.op.zeros(relax.ShapeExpr(shape), self._dtype(value.dtype)))

        return torch.utils._pytree.tree_map_only(torch.Tensor, zeros, node.meta.get("val"))

    def _convert(self, node: fx.Node) -> Any:
        value = node.meta["val"]
        if node in self.constants:
            return torch.utils._pytree.tree_map_only(torch.Tensor, self._literal, self.constants[node])
        if node.op == "placeholder":
            return self._load(node, tuple(value.shape))
        if isinstance(value, torch.SymInt):
            return self._size(value)  # the ops that may read a length take it from their own shape
        result = self.own[op_name(node)](node) if op_name(node) in self.own else None
        if result is None:
            result = self._convert_with_tvm(node)
        if not isinstance(value, torch.Tensor):
            return result
        result = self._emit(result) if isinstance(result, relax.Call | relax.TupleGetItem) else result
        return self._cast(result, self._dtype(node))

    def _convert_with_tvm(self, node: fx.Node) -> Any:
        if node.target.__name__ not in self.convert_map:
            raise NotImplementedError("in this form")
        value, saved = node.meta["val"], {x: self.env[x] for x in node.all_input_nodes}
        if torch.Tag.pointwise in node.target.tags and getattr(value, "dtype", None) == torch.float32:
            self.env.update({x: self._operand(x, "float32") for x in saved})  # as torch takes log(integers)
        try:
            return self.convert_map[node.target.__name__](node)
        finally:
            self.env.update(saved)

    def _stored(self, node: fx.Node, shape: tuple[int, ...]) -> Weight:
        """A parameter at f32, as it is or with its first two axes as one."""
        name, whole = self.parameters[node.name], shape == tuple(node.meta["val"].shape)
        suffix = ":flat" if not whole else ":f32" if len(shape) > 1 else ""
        return Weight(name + suffix, shape, FORMATS["f32"], (Part(name, (*shape, 1)[0]),))

    def _load(self, node: fx.Node, shape: tuple[int, ...]) -> relax.Var:
        return self._emit(call_op(OpCall(Load(), self._stored(node, shape)), [], shape))

    def _matrix(self, node: fx.Node, transposed: bool = False, exact: bool = False) -> tuple[Matrix, Weight]:
        """Of a stack of experts: one expert's matrix, and the weight of them all."""
        name, shape = self.parameters[node.name], node.meta["val"].shape
        rows, columns = shape[-2:][:: -1 if transposed else 1]
        form = self.precision.vocabulary if name in self.vocabulary else self.precision.matrices
        form = self.precision.kept.get(name) or (FORMATS["f32"] if exact else form)
        form = form if exact else self.precision.chosen.get(name, form)
        total, suffix = rows * math.prod(shape[:-2]), ":T" * transposed + ":router" * exact
        weight = Weight(name + suffix, (total, columns), form, (Part(name, total, transposed),))
        return Matrix(rows, columns, form), weight

    def _per_row(
        self, x: fx.Node, op: AnyOp, width: int, weight: Weight | None = None, *extras: fx.Node | None
    ) -> relax.Var | None:
        """Apply an op to the last axis, or Embed to each element. None unless another axis has the tokens."""
        outer = self._shape(x) if isinstance(op, Embed) else self._shape(x)[:-1]
        axes = [axis for axis, size in enumerate(outer) if size is self.tokens]
        if not axes or self._dtype(x) != ("int32" if isinstance(op, Embed) else "float32"):
            return None
        axis, others = axes[0], [size for size in outer if size is not self.tokens]
        rows, value = self.tokens * math.prod(others), as_rows(self._emit, self.env[x])
        value = self._emit(relax.op.reshape(value, (rows, *self._shape(x)[len(outer) :])))
        inputs = [value, *(self.env[extra] for extra in extras if extra is not None)]
        dtype = "int32" if isinstance(op, TopK) else "float32"
        result = self._emit(call_op(OpCall(op, weight), inputs, (rows, width), dtype))
        if math.prod(others[:axis]) == 1:
            return self._emit(relax.op.reshape(result, (*outer, width)))
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(outer) + 1)]
        return self._emit(
            relax.op.permute_dims(relax.op.reshape(result, (self.tokens, *others, width)), order)
        )

    def _matmul(self, node: fx.Node) -> relax.Var | None:
        name = op_name(node)
        if name == "addmm" and node.kwargs:
            return None
        bias, x, w = node.args if name == "addmm" else (argument(node, "bias"), *node.args[:2])
        transposed = name != "linear"
        if _is_transpose(w):
            w, transposed = w.args[0], not transposed
        if w.name not in self.parameters or w.meta["val"].dim() != 2:
            return None
        matrix, weight = self._matrix(w, transposed, exact=node in self.routers)
        if bias is not None and self._shape(bias) != [matrix.rows]:
            return None
        return self._per_row(x, Linear(matrix, bias=bias is not None), matrix.rows, weight, bias)

    def _lookup(self, node: fx.Node) -> relax.Var | None:
        table, indices = node.args[:2]
        if table.name not in self.parameters:
            return relax.op.take(self.env[table], self.env[indices], 0, mode="clip")
        matrix, weight = self._matrix(table)
        return self._per_row(indices, Embed(matrix), matrix.columns, weight)

    def _normalize(self, node: fx.Node) -> relax.Var | None:
        (x, shape), weight, bias = node.args[:2], argument(node, "weight"), argument(node, "bias")
        epsilon = torch.finfo(torch.float32).eps if argument(node, "eps") is None else argument(node, "eps")
        op = Norm(shape[0], epsilon, op_name(node) == "layer_norm", weight is not None, bias is not None)
        return self._per_row(x, op, shape[0], None, weight, bias) if len(shape) == 1 else None

    def _rank(self, node: fx.Node) -> Any:
        """The largest of each row, and where they are."""
        x, axis, k = node.args[0], argument(node, "dim"), argument(node, "k")
        if axis not in (-1, x.meta["val"].dim() - 1) or argument(node, "largest") is False:
            return None
        indices = self._per_row(x, TopK(self._shape(x)[-1], k or 1), k or 1)
        if indices is None:
            return None
        results = [self._take_along(self.env[x], indices, -1), indices]
        if k is None and not argument(node, "keepdim"):
            results = [self._emit(relax.op.reshape(part, self._shape(x)[:-1])) for part in results]
        return results[1] if op_name(node) == "argmax" else results

    def _experts(self, node: fx.Node) -> relax.Var:
        x, w, bias, chosen, transposed = node.args
        if any(part is not None and part.name not in self.parameters for part in (w, bias)):
            raise NotImplementedError("the experts' weights are computed, not stored")
        matrix, weight = self._matrix(w, transposed)
        linear, k = Linear(matrix, bias=bias is not None), self._shape(chosen)[1]
        op = GroupedLinear(linear, self._shape(w)[0], k, shared_input=x.meta["val"].dim() == 2)
        inputs = [as_rows(self._emit, self.env[x]), self.env[chosen]]
        inputs += [] if bias is None else [self._load(bias, weight.shape[:1])]
        result = self._emit(call_op(OpCall(op, weight), inputs, (self.tokens, k * matrix.rows)))
        return self._shaped(result, node)

    def _attend(self, node: fx.Node) -> relax.Var:
        *inputs, sinks, _, index = node.args
        layer = self.layers[index]
        q, kv = (
            Heads(count, count * layer.head_dim, 0, layer.head_dim) for count in (layer.heads, layer.kv_heads)
        )
        op = Attention(
            *(q, kv, kv, layer.head_dim, layer.scale, self.precision.kv_dtype),
            window=self._window(node),
            softcap=layer.softcap,
            sinks=sinks is not None,
        )
        call = OpCall(op, None if sinks is None else self._stored(sinks, (layer.heads,)), index)
        return self._emit(call_op(call, [self.env[x] for x in inputs], (self.tokens, q.width)))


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
