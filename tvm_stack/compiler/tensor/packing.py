"""A text encoder's second function, which runs texts of unequal length end to end, without their padding.

An op that treats each token alone runs on the real tokens, and so does attention within each text. Any other
op still reads [batch, tokens, ...], in which a text's last token stands in for its padding.
"""

import tvm
from msgspec.structs import replace
from tvm import relax, tirx

from tvm_stack.artifact.entry_points import PACKED, PACKED_TOKENS
from tvm_stack.compiler.tensor.conv import POINTWISE
from tvm_stack.ir.calls import dtype_of, parse_call, shape_of
from tvm_stack.ir.sizes import Size, equal, is_one, is_static, same_shape
from tvm_stack.ir.tensor_graph import TensorGraph
from tvm_stack.ops import BatchMatmul, DenseAttention, Embed, Linear, Norm

_PACKING = Linear, Norm, Embed, DenseAttention


@tvm.transform.module_pass(opt_level=0, name="AddPacked")
def add_packed(mod: tvm.IRModule, _: object) -> tvm.IRModule:
    graph = TensorGraph(mod["main"])
    if not _takes_texts(graph) or (function := _Packing(graph).function()) is None:
        return mod
    packed = relax.utils.copy_with_new_vars(function).with_attr("global_symbol", PACKED)
    return relax.transform.CanonicalizeBindings()(tvm.IRModule({"main": mod["main"], PACKED: packed}))


def _takes_texts(graph: TensorGraph) -> bool:
    """Whether it takes ids and a mask, and perhaps more: all are integers [batch, tokens], both dynamic."""
    if len(graph.params) < 2 or any("int" not in dtype_of(x) or x.ty.ndim != 2 for x in graph.params):
        return False
    sizes = shape_of(graph.params[0])
    dynamic = all(map(tvm.ir.is_prim_var, sizes)) and not equal(*sizes)
    return dynamic and all(same_shape(shape_of(x), sizes) for x in graph.params)


class _Packing:
    def __init__(self, graph: TensorGraph) -> None:
        self._graph, self._sizes = graph, shape_of(graph.params[0])
        self._count = tirx.Var(PACKED_TOKENS, "int64")
        # As `packed_inputs` makes them.
        self._places = relax.Var("places", relax.TensorType([self._count], "int32"))
        self._spans = relax.Var("spans", relax.TensorType([self._sizes[0], 2], "int32"))
        self._sources = relax.Var("sources", relax.TensorType(self._sizes, "int32"))
        self._packed: dict[relax.Var, relax.Expr] = {}  # of each value that has a row for each token
        self._firsts: dict[relax.Var, relax.Expr] = {}  # of those that are read at each text's first token

    def function(self) -> relax.Function | None:
        """None unless it gives hidden states or a score, and no attention would still be padded."""
        graph = self._graph
        for var in (*graph.params, *graph.order):
            if isinstance(var.ty, relax.TensorType) and (packed := self._computed(var)) is not None:
                self._packed[var] = packed
            elif isinstance(var.ty, relax.TensorType) and self._rest(var) is not None:
                self._packed[var] = self._of(var)
        ours = {var: found[0].op for var in graph.order if (found := parse_call(graph.value(var)))}
        attending = [var for var, op in ours.items() if isinstance(op, DenseAttention | BatchMatmul)]
        outputs = list(graph.result.fields) if isinstance(graph.result, relax.Tuple) else []
        scores = any(same_shape(shape_of(x), [self._sizes[0], 1]) for x in outputs)
        if not attending or not (any(x.ty.ndim == 3 and self._rest(x) for x in outputs) or scores):
            return None
        computed = {var: self._packed[var] for var in ours if graph.match_op(self._packed.get(var), _PACKING)}
        if not all(var in computed for var in attending):
            return None
        late = graph.dependents(attending[-1]) if scores else set()
        sliced = {var: x for var in graph.order if var in late and (x := self._sliced(var)) is not None}
        firsts = {var: self._first_rows(x, late) for var, x in sliced.items()}
        for var, rows in firsts.items():
            graph.define(var, graph.reshape(rows, shape_of(var)))
        for var, packed in computed.items():
            spread = graph.emit(relax.op.take(packed, self._sources, axis=0))
            graph.define(var, graph.reshape(spread, shape_of(var)))
        result = relax.Tuple([self._of(x) if self._rest(x) is not None else x for x in outputs])
        return graph.function([*graph.params, self._places, self._spans, self._sources], result)

    def _sliced(self, var: relax.Var) -> relax.Expr | None:
        """The value of which `var` is each text's first token, as a classifier's head reads it."""
        if (args := self._graph.match(var, "strided_slice")) is None or args[0] not in self._packed:
            return None
        bounds = [[self._graph.scalar(each) for each in part.fields] for part in args[1:4]]
        return args[0] if bounds == [[1], [0], [1]] and self._rest(args[0]) is not None else None

    def _first_rows(self, x: relax.Expr, late: set[relax.Var]) -> relax.Expr:
        """[batch, ...]. The `late` ops, which follow the last attention, run on those tokens alone."""
        if x in self._firsts:
            return self._firsts[x]
        graph, whole = self._graph, self._of(x)
        shape = [self._sizes[0], *shape_of(whole)[1:]]
        if x in late and (found := graph.match_op(x, (Linear, Norm))) and found[2][0] in self._packed:
            inputs = [y if is_static(*shape_of(y)) else self._first_rows(y, late) for y in found[2]]
            rows = graph.call(found[1], inputs, shape)
        elif x in late and (args := graph.match(x, "reshape")) and args[0] in self._packed:
            rows = graph.reshape(self._first_rows(args[0], late), shape)
        else:
            starts = graph.reshape(graph.emit(relax.op.strided_slice(self._spans, [1], [0], [1])), shape[:1])
            rows = graph.emit(relax.op.take(whole, starts, axis=0))
        return self._firsts.setdefault(x, rows)

    def _rest(self, x: relax.Expr) -> list[Size] | None:
        """The static sizes after [batch, tokens], if those are its first."""
        shape = shape_of(x)
        return shape[2:] if same_shape(shape[:2], self._sizes) and is_static(*shape[2:]) else None

    def _of(self, x: relax.Expr) -> relax.Expr:
        """The real tokens of [batch, tokens, ...], or of the same as [batch * tokens, ...]."""
        if isinstance(x, relax.Var) and x in self._packed:
            return self._packed[x]
        rest = shape_of(x)[1:] if (found := self._rest(x)) is None else found
        rows = self._graph.reshape(x, [self._sizes[0] * self._sizes[1], *rest])
        return self._graph.emit(relax.op.take(rows, self._places, axis=0))

    def _computed(self, var: relax.Var) -> relax.Expr | None:
        """Its op on the real tokens alone, if that gives the same."""
        graph, shape, rest = self._graph, shape_of(var), self._rest(var)
        flat = bool(shape) and equal(shape[0], self._sizes[0] * self._sizes[1]) and is_static(*shape[1:])
        if rest is None and not flat:
            return None
        packed_shape = [self._count, *(shape[1:] if rest is None else rest)]
        if found := graph.match_op(var, DenseAttention):
            op, call, inputs = found
            if any(self._rest(x) is None for x in inputs[:3]):
                return None
            inputs = [*map(self._of, inputs[:3]), self._spans, *inputs[3:]]
            return graph.call(replace(call, op=replace(op, packed=True)), inputs, packed_shape)
        # Rows of the right number may be in another order, so they count only if they come from known ones.
        if (found := graph.match_op(var, _PACKING)) and found[2][0] in self._packed:
            op, call, inputs = found
            inputs = [x if is_static(*shape_of(x)) else self._of(x) for x in inputs]
            return graph.call(call, inputs, packed_shape)
        if (args := graph.match(var, "reshape")) and args[0] in self._packed:
            return graph.reshape(self._packed[args[0]], packed_shape)
        if rest is not None and graph.name(var) in POINTWISE:
            return graph.again(var, [self._operand(x, var.ty.ndim) for x in graph.args(var)])
        return None

    def _operand(self, x: relax.Expr, rank: int) -> relax.Expr:
        if not isinstance(x.ty, relax.TensorType) or x.ty.ndim == 0:
            return x
        graph, (batch, tokens, *rest) = self._graph, shape_of(self._graph.with_rank(x, rank))
        if is_one(batch) and is_one(tokens):
            return graph.reshape(x, [1, *rest])
        return self._of(graph.broadcast(x, [*self._sizes, *rest]))
