"""An op's TIR as a list of loop nests, free of TVM's blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm_ffi import structural_map

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.generic.indices import found, loads, long, static, substitute, uses


class NotALoopNest(Exception):
    """The message names what was found, as in "a serial loop"."""


class Axis(NamedTuple):
    variable: Expr
    extent: Expr


@dataclass(eq=False)
class Nest:
    """At each point of `axes`, in any order, it sets `first`, then runs `stores` at each point of `reduced`.

    The stores take effect together. A nest with a `body` runs that statement instead.
    """

    axes: list[Axis]
    reduced: list[Axis] = field(default_factory=list)
    stores: list[tirx.BufferStore] = field(default_factory=list)
    first: list[Expr] = field(default_factory=list)  # a reduction's value for each store, before any term
    body: tirx.Stmt | None = None
    reshapes: bool = False

    @property
    def written(self) -> list[Expr]:
        return [store.buffer for store in self.stores or found(self.body, tirx.BufferStore)]

    def at(self, indices: list[Expr]) -> dict[Any, Expr]:
        """The axes' values at which the nest writes this element. The nest must be `aligned`."""
        pairs = zip(self.stores[0].indices, indices, strict=True)
        return {own: index for own, index in pairs if isinstance(own, tirx.Var)}

    @property
    def aligned(self) -> bool:
        """Whether it writes all of one buffer, whose axes are its own."""
        if len(self.stores) != 1:
            return False
        pairs = zip(self.stores[0].indices, self.stores[0].buffer.shape, strict=True)
        own = [index for index, size in pairs if static(size) != 1]
        return len(own) == len(self.axes) and all(map(tirx.Var.same_as, (a.variable for a in self.axes), own))


def read_nests(function: tirx.PrimFunc) -> tuple[list[Nest], list[Expr]]:
    """Returns the nests in the order that they run, and the buffers that the function allocates."""
    blocks = found(function.body, s_tir.SBlock)
    if any(block.match_buffers for block in blocks):
        raise NotALoopNest("a view of a buffer")
    return list(_nests(function.body)), [buffer for block in blocks for buffer in block.alloc_buffers]


def _nests(statement: Any) -> Iterator[Nest]:
    if isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from _nests(part)
    elif isinstance(statement, s_tir.SBlockRealize) and not statement.iter_values:
        yield from _nests(statement.block.body)
    elif isinstance(statement, tirx.AttrStmt) and statement.attr_key.startswith("pragma"):
        yield from _nests(statement.body)
    elif isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL:
        axes = []
        while isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL:
            axes.append(_axis(statement))
            statement = statement.body
        if isinstance(statement, tirx.BufferStore):
            yield Nest(_independent(axes), stores=[statement])
        else:
            yield Nest(_independent(axes), body=statement)
    elif not (isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)):
        yield _from_blocks(statement)


def _axis(loop: tirx.For) -> Axis:
    if static(loop.min) != 0 or (loop.step is not None and static(loop.step) != 1):
        raise NotALoopNest("a loop that does not count up from 0")
    return Axis(loop.loop_var, loop.extent)


def _independent(axes: list[Axis]) -> list[Axis]:
    if any(loads(axis.extent) or uses(axis.extent, other.variable) for axis in axes for other in axes):
        raise NotALoopNest("a loop whose length depends on data or on another loop")
    return axes


def _from_blocks(statement: Any) -> Nest:
    loops: list[Axis] = []
    values: dict[Any, Expr] = {}
    spatial: list[Expr] = []
    reducing: list[Expr] = []
    init, name = None, ""
    while isinstance(statement, tirx.For | s_tir.SBlockRealize):
        if isinstance(statement, tirx.For):
            variable, extent = _axis(statement)
            if static(extent) == 1:
                values[variable] = long(0)
            else:
                loops.append(Axis(variable, substitute(extent, values)))
            statement = statement.body
            continue
        block, kinds = statement.block, tirx.IterVar
        if static(statement.predicate) != 1:
            raise NotALoopNest("a block with a predicate")
        for axis, value in zip(block.iter_vars, statement.iter_values, strict=True):
            values[axis.var] = value = substitute(value, values)
            if axis.iter_type not in (kinds.DataPar, kinds.CommReduce):
                raise NotALoopNest("a serial loop")
            (spatial if axis.iter_type == kinds.DataPar else reducing).append(value)
        init, name, statement = block.init, str(block.name_hint), block.body
    axes = [axis for axis in loops if any(map(axis.variable.same_as, spatial))]
    reduced = [axis for axis in loops if any(map(axis.variable.same_as, reducing))]
    if len(axes) + len(reduced) != len(loops) or (reduced and init is None):
        raise NotALoopNest("a serial loop")
    stores = _stores(substitute(statement, values))
    first = {} if init is None else {s.buffer: s.value for s in _stores(substitute(init, values))}
    nest = Nest(_independent(axes), reduced, stores, [first[store.buffer] for store in stores if first])
    # topi.reshape gives this name. Its indices hide, behind divisions, that no element moves.
    only_loads = type(stores[0].value).__name__ == "TensorLoad"
    nest.reshapes = name.startswith("T_reshape") and only_loads and nest.aligned
    return nest


def _stores(statement: Any) -> list[tirx.BufferStore]:
    bound: dict[Any, Expr] = {}
    stores: list[tirx.BufferStore] = []
    for part in statement.seq if isinstance(statement, tirx.SeqStmt) else [statement]:
        if isinstance(part, tirx.Bind) and not stores:
            bound[part.var] = structural_map(part.value, (tirx.Var, lambda x: bound.get(x, x)))
        elif isinstance(part, tirx.BufferStore):
            stores.append(structural_map(part, (tirx.Var, lambda x: bound.get(x, x))) if bound else part)
        else:
            raise NotALoopNest(f"the statement {type(part).__name__} in a block")
    return stores
