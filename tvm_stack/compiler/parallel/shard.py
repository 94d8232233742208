"""The pass. From the logits backwards it finds the elements that a rank needs, and then builds just those."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.manifest import ALL_REDUCE
from tvm_stack.artifact.weights import Weight
from tvm_stack.compiler.parallel.cuts import Cut
from tvm_stack.compiler.parallel.parts import Recipe, columns_of_matmul, recipe_for, size_of
from tvm_stack.compiler.parallel.plan import Plan
from tvm_stack.ir.calls import as_rows, call_op, shape_of
from tvm_stack.ir.graph import Graph, operands_of
from tvm_stack.ir.views import Indices, view_of
from tvm_stack.ops import Attention


class RankGraph:
    """One rank's graph, whose variables live beside the original ones in the plan's graph."""

    def __init__(self, plan: Plan, index: int, add_up: Callable[[relax.Var], relax.Var], apart: bool) -> None:
        """`add_up` gives the sum of all ranks' terms. Ranks that are `apart` can run in one function."""
        self._plan, self._graph, self._index, self._add_up, self._apart = (
            plan,
            plan.graph,
            index,
            add_up,
            apart,
        )
        self.tokens = shape_of(self._graph.params[0])[0]
        self.cuts: dict[str, Cut] = {}  # by the name of the weight that each makes
        self.values: dict[relax.Var, relax.Var] = {param: param for param in self._graph.params}
        self._names: dict[Cut, str] = {}
        self._wanted: dict[relax.Var, Indices | None] = {}  # None means the whole, in its own shape
        self._recipes: dict[relax.Var, Recipe] = {}
        self._in_sum = False
        self._want_whole(self._graph.result)
        for var in reversed(self._graph.order):
            if var in self._wanted:
                self._choose(var)

    def build(self, var: relax.Var) -> None:
        """Call this for the variables in the graph's order."""
        if var not in self._wanted:
            return
        self._in_sum = var in self._plan.sums and var not in self._plan.columns
        if recipe := self._recipes.get(var):
            self.values[var] = recipe.build(self)
        elif match := self._graph.match_op(var, Attention):
            call = replace(match[1], layer=self.layer(match[1].layer))
            self.values[var] = self.emit(call_op(call, list(map(self.whole, match[2])), shape_of(var)))
        else:
            self.values[var] = self.emit(self.whole(self._graph.value(var)))
        self._in_sum = False

    def emit(self, value: relax.Expr) -> relax.Var:
        return self._graph.emit(value)

    def whole(self, value: relax.Expr) -> relax.Expr:
        if isinstance(value, relax.Var) and value in self.values:
            return (
                self._add_up(value) if value in self._plan.sums and not self._in_sum else self.values[value]
            )
        if isinstance(value, relax.Tuple):
            return relax.Tuple(list(map(self.whole, value.fields)))
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(self.whole(value.tuple_value), value.index)
        if isinstance(value, relax.Call):
            return relax.Call(value.op, list(map(self.whole, value.args)), value.attrs, value.ty_args)
        return value

    def locate(self, var: relax.Var, indices: Indices) -> tuple[relax.Var, Indices]:
        source, indices = self._through_views(var, indices)
        if self._wanted.get(source) is None:
            return as_rows(self.emit, self.whole(source)), indices
        gives = self._recipes[source].gives
        order = np.argsort(gives)
        return self.values[source], order[np.searchsorted(gives, indices, sorter=order)]

    def gather(self, var: relax.Var, indices: Indices) -> relax.Var:
        source, columns = self.locate(var, indices)
        start, end = int(columns[0]), int(columns[0]) + len(columns)
        if not np.array_equal(columns, np.arange(start, end)):
            return self.emit(relax.op.take(source, relax.const(columns, "int32"), axis=1, mode="clip"))
        if len(columns) == size_of(source):
            return source
        return self.emit(relax.op.strided_slice(source, [1], [start], [end], [1]))

    def weight(self, cut: Cut) -> Weight:
        """Parts have the same names on all ranks, so that ranks of one shape can share a library."""
        if cut not in self._names:
            earlier = sum(other.whole.name == cut.whole.name for other in self._names)
            name = f"{cut.whole.name}:part{earlier or ''}" + (f"@{self._index}" if self._apart else "")
            self._names[cut], self.cuts[name] = name, cut
        return cut.weight(self._names[cut])

    def layer(self, index: int) -> int:
        return index * self._plan.ranks + self._index if self._apart else index

    def _choose(self, var: relax.Var) -> None:
        plan, wanted = self._plan, self._wanted[var]
        if var in plan.columns:
            recipe = columns_of_matmul(self._graph, var, plan.columns[var][self._index], not self._index)
            self._wanted[var] = None
        elif wanted is None or var in plan.sums or len(wanted) == size_of(var):
            recipe = None
        else:
            recipe = recipe_for(self._graph, var, wanted)
        if recipe is None:
            self._wanted[var] = None
            self._want_whole(self._graph.value(var))
            return
        self._recipes[var] = recipe
        for value in recipe.wholes:
            self._want_whole(value)
        for operand, indices in recipe.parts:
            source, indices = self._through_views(operand, indices)
            if (earlier := self._wanted.get(source, indices)) is not None:
                self._wanted[source] = np.union1d(earlier, indices) if source not in self.values else None

    def _want_whole(self, value: relax.Expr) -> None:
        self._wanted |= dict.fromkeys(operands_of(value))

    def _through_views(self, var: relax.Var, indices: Indices) -> tuple[relax.Var, Indices]:
        if var in self._plan.sums:  # all ranks must add up the same variable
            return var, indices
        view = view_of(self._graph, var)
        return view.source, view.indices.ravel()[indices]


@dataclass(frozen=True)
class Shard:
    module: tvm.IRModule  # with `main`
    cuts: dict[str, Cut]
    sums: list[relax.Var]  # what it all-reduces, in order


def shard(plan: Plan, index: int) -> Shard:
    graph, sums = plan.graph, dict[relax.Var, relax.Var]()

    def add_up(var: relax.Var) -> relax.Var:
        if var not in sums:
            term, last = rank.values[var], list(sums.values())[-1:]
            # Ranks must meet in one order, so each all-reduce depends on the one before, if only in name.
            after = [x for x in last if x not in set(graph.ancestors(term, stop=x.same_as))]
            sums[var] = graph.emit(relax.call_dps_packed(ALL_REDUCE, (term, *after), term.ty))
        return sums[var]

    rank = RankGraph(plan, index, add_up, apart=False)
    for var in graph.order:
        rank.build(var)
    # On one machine, a head on every rank would compete for the memory's bandwidth.
    result = plan.before_logits() if index else graph.result
    return Shard(_module(graph, rank.whole(result)), rank.cuts, list(sums))


def joined(plan: Plan) -> Shard:
    """Puts all the ranks in one function, with additions for all-reduces. The build checks this one."""
    graph = plan.graph

    @functools.cache
    def add_up(var: relax.Var) -> relax.Var:
        return functools.reduce(lambda a, b: graph.emit(relax.op.add(a, b)), (r.values[var] for r in ranks))

    ranks = [RankGraph(plan, index, add_up, apart=True) for index in range(plan.ranks)]
    for var in graph.order:
        for rank in ranks:
            rank.build(var)
    cuts = {name: cut for rank in ranks for name, cut in rank.cuts.items()}
    return Shard(_module(graph, ranks[0].whole(graph.result)), cuts, [])


def _module(graph: Graph, result: relax.Expr) -> tvm.IRModule:
    function = relax.utils.copy_with_new_vars(graph.function(result=result))
    return tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
