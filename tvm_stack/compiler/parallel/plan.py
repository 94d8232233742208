"""Which matmuls are split by their columns, where, and how far their partial sums travel.

Such a matmul follows attention or another matmul. Each rank multiplies some of its columns, and so needs only
that part of what comes before. Whatever is chosen here, the result is right: it only decides what is saved.
"""

import itertools
import math

from msgspec.structs import replace
from tvm import relax

from tvm_stack.compiler.passes.activations import match_matmul
from tvm_stack.formats import codec_of
from tvm_stack.ir.calls import call_op, operator_name, shape_of, token_axis, token_shape
from tvm_stack.ir.formulas import ELEMENTWISE
from tvm_stack.ir.graph import Graph
from tvm_stack.ir.head_linear import match_head_linear
from tvm_stack.ir.views import Indices, movement
from tvm_stack.ops import Attention, GroupedLinear, Linear, Load, Norm

POINTWISE = {*ELEMENTWISE, "abs", "log", "power", "sqrt", "rsqrt", "nn.softplus"}
_DEEPEST = 24  # ops between the two ends of a block; it bounds the walk up a residual stream
_FLOAT_COLUMNS = 8  # a float matrix is cut at multiples of a vector


def linear_of(op: Linear | GroupedLinear) -> Linear:
    return op.linear if isinstance(op, GroupedLinear) else op


def column_order(graph: Graph, var: relax.Var) -> Indices | None:
    """The columns that `var` takes of a [tokens, columns] value, if a constant lists them."""
    args = graph.match(var, "take")
    if not args or not graph.is_constant(args[1]) or (args[0].ty.ndim, args[1].ty.ndim) != (2, 1):
        return None
    order, along_columns = graph.array(args[1]), token_axis(args[0]) == 0 and graph.attrs(var).axis == 1
    return order if along_columns and 0 <= order.min() <= order.max() < shape_of(args[0])[1] else None


def is_row_norm(graph: Graph, var: relax.Var) -> bool:
    """A norm of each head, say, as opposed to one of a token's whole width."""
    return graph.match_op(var, Norm) is not None and token_shape(var)[0] > 1


class Plan:
    def __init__(self, graph: Graph, ranks: int) -> None:
        self.graph, self.ranks = graph, ranks
        self.columns: dict[relax.Var, list[range]] = {}  # of each split matmul, by rank
        self.sums: set[relax.Var] = set()  # values of which each rank holds one term
        self.unsplit: list[relax.Var] = []  # matmuls with too few columns
        self._place = {var: index for index, var in enumerate(graph.order)}
        for var in graph.order:
            if (start := self._block_start(var)) is not None:
                if columns := self._cut(var, start):
                    self.columns[var] = columns
                else:
                    self.unsplit.append(var)
        self.columns = {self._without_residual(var): parts for var, parts in self.columns.items()}
        graph.order = graph.ancestors(graph.result)
        for var in graph.order:
            if var in self.columns or self._is_sum(var):
                self.sums.add(var)

    def before_logits(self) -> relax.Var:
        """The input of the head's matmul, if no attention or sum lies outside it, or else the logits.

        Only rank 0's logits are read, so the other ranks may stop here.
        """
        graph = self.graph
        _, _, (x, *_) = next(filter(None, (match_matmul(graph, var) for var in reversed(graph.order))))
        shared = {var for var in graph.order if var in self.sums or graph.match_op(var, Attention)}
        return x if shared <= set(graph.ancestors(x)) else graph.result

    def _block_start(self, var: relax.Var) -> relax.Var | None:
        """The attention or matmul whose result only this matmul needs, if each rank can make a part of it."""
        graph = self.graph
        if not (match := match_matmul(graph, var)) or match_head_linear(graph, var):
            return None
        op, _, (x, *extras) = match
        linear = linear_of(op)
        if linear.activation or self._is_head(var):
            return None
        if linear.bias and not graph.match_op(extras[isinstance(op, GroupedLinear)], Load):
            return None
        between, starts, edge = set[relax.Var](), [], [x]
        for _ in range(_DEEPEST):
            edge = [v for v in dict.fromkeys(edge) if v not in between and token_axis(v) is not None]
            between.update(edge)
            starts += [v for v in edge if self._can_start(v)]
            edge = [operand for v in edge if self._passes_parts(v) for operand in graph.operands(v)]
        for start in sorted(starts, key=lambda v: not graph.match_op(v, Attention)):
            after = {start}
            for inner in sorted(between & self._place.keys(), key=self._place.__getitem__):
                if not after.isdisjoint(graph.operands(inner)):
                    after.add(inner)
            if graph.only_feeds(after, var):
                return start
        return None

    def _is_head(self, var: relax.Var) -> bool:
        """Summing logits would cost more than it saves."""
        return not any(match_matmul(self.graph, later) for later in self.graph.order[self._place[var] + 1 :])

    def _can_start(self, var: relax.Var) -> bool:
        if match := match_matmul(self.graph, var):
            return var not in self.columns and not linear_of(match[0]).residual
        return self.graph.match_op(var, Attention) is not None

    def _passes_parts(self, var: relax.Var) -> bool:
        name = operator_name(self.graph.value(var))
        moves = movement(self.graph, var) or column_order(self.graph, var) is not None
        return bool(name in POINTWISE or moves or is_row_norm(self.graph, var))

    def _cut(self, var: relax.Var, start: relax.Var) -> list[range] | None:
        match, attention = match_matmul(self.graph, var), self.graph.match_op(start, Attention)
        assert match
        width, group = match[0].matrix.columns, codec_of(match[0].matrix.format).column_step
        tries = [_even(width, self.ranks, step) for step in ([group] if group > 1 else [_FLOAT_COLUMNS, 1])]
        if attention and (op := attention[0]).q.count * op.head_dim == width:
            # Where a group of weights spans two heads, both ranks compute the head at the border.
            starts = _head_starts(op.q.count, op.k.count, self.ranks)
            tries.insert(0, [round(head * op.head_dim / group) * group for head in starts])
        for starts in tries:
            if all(parts := [range(*ends) for ends in itertools.pairwise([*starts, width])]):
                return parts
        return None

    def _without_residual(self, var: relax.Var) -> relax.Var:
        """Takes the residual out of the matmul, so that it is added once, after the ranks' terms."""
        if not (match := self.graph.match_op(var, Linear)) or not match[0].residual:
            return var
        op, call, (*inputs, residual) = match
        term = self.graph.emit(call_op(replace(call, op=replace(op, residual=False)), inputs, shape_of(var)))
        self.graph.define(var, relax.op.add(term, residual))
        return term

    def _is_sum(self, var: relax.Var) -> bool:
        """The later that terms are added up, the fewer and smaller are the all-reduces, as after experts."""
        graph, value = self.graph, self.graph.value(var)
        if self.sums.isdisjoint(graph.operands(var)) or not (name := operator_name(value)):
            return False
        terms = [isinstance(arg, relax.Var) and arg in self.sums for arg in value.args]
        return bool(
            movement(graph, var)
            or name == "sum"
            or (name in ("add", "subtract") and all(terms))
            or (name == "multiply" and not all(terms))
            or (name == "divide" and not terms[1])
        )


def _even(count: int, parts: int, step: int = 1) -> list[int]:
    """Gives the start of each of so many nearly equal parts, as multiples of `step`."""
    return [math.ceil(count / step) * part // parts * step for part in range(parts)]


def _head_starts(heads: int, kv_heads: int, ranks: int) -> list[int]:
    """A rank gets whole KV heads. With too few of them, several ranks share one and split its queries."""
    group = heads // kv_heads
    if kv_heads >= ranks:
        return [kv_head * group for kv_head in _even(kv_heads, ranks)]
    sharers = [end - start for start, end in itertools.pairwise([*_even(ranks, kv_heads), ranks])]
    return [kv_head * group + head for kv_head, count in enumerate(sharers) for head in _even(group, count)]
