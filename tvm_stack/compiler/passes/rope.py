"""RoPE, and the slices that pick out Q, K and V, fused into attention's page write.

Models spell RoPE in many ways, so it is recognized by what it computes: each element of a head is
expanded into terms of the form sign * x[i] * factor[j], and the indices are compared with RoPE's.
Any other rotation stays in the graph, and runs as ordinary ops.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from tvm import relax

from tvm_stack.ir.calls import as_rows, call_op, shape_of, token_axis, token_shape
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.views import Indices, both_orders, movement, view_of
from tvm_stack.ops import Attention, Heads

# For each (x, factor or None): the arrays sign, i and j. Where the term is absent, all three are 0.
Terms = dict[tuple[relax.Var, relax.Var], list[Indices]]
_DEEPEST = 24  # ops between attention and the matmul; it bounds the walk


@dataclass(frozen=True)
class _Input:
    source: relax.Var
    heads: Heads
    angles: tuple[relax.Var, ...] = ()  # cos and sin, for the whole rotated part or for half of it
    rotary_dim: int = 0


@graph_pass("FuseRope")
def fuse_rope(graph: Graph) -> None:
    activations = graph.dependents(graph.params[0])
    doubled: dict[relax.Var, relax.Var] = {}

    def whole(angles: relax.Var, width: int) -> relax.Var:
        if _width(angles) < width and angles not in doubled:
            doubled[angles] = graph.emit(relax.op.concat([as_rows(graph.emit, angles)] * 2, axis=1))
        return doubled[angles] if _width(angles) < width else angles

    for var in graph.order:
        if not (match := graph.match_op(var, Attention)):
            continue
        op, call, inputs = match
        if op.cross:  # it takes its queries as they are
            keys, values = (_plain(graph, x, op.k, op.head_dim) for x in inputs[1:])
            rows = [as_rows(graph.emit, x) for x in (inputs[0], keys.source, values.source)]
            op = replace(op, k=keys.heads, v=values.heads)
            graph.define(var, call_op(replace(call, op=op), rows, shape_of(var)))
            continue
        pairs = list(zip(inputs, op.layouts.values(), strict=True))
        q, k, *v = (_plain(graph, x, heads, op.head_dim) for x, heads in pairs)
        turned = [
            _rotated(_expand(graph, x, activations, _DEEPEST), heads, op.head_dim) for x, heads in pairs[:2]
        ]
        if (
            turned[0]
            and turned[1]
            and turned[0].rotary_dim == turned[1].rotary_dim
            and all(a.same_as(b) for a, b in zip(turned[0].angles, turned[1].angles, strict=True))
        ):
            q, k = turned[0], turned[1]
        op = replace(op, q=q.heads, k=k.heads, v=v[0].heads if v else None, rotary_dim=q.rotary_dim)
        angles = [whole(x, q.rotary_dim) for x in q.angles]
        rows = [as_rows(graph.emit, x) for x in (*(each.source for each in (q, k, *v)), *angles)]
        graph.define(var, call_op(replace(call, op=op), rows, shape_of(var)))


def _width(var: relax.Var) -> int:
    return math.prod(token_shape(var))


def locate_heads(source: relax.Var, indices: Indices) -> Heads | None:
    """`indices` is [heads, head_dim]."""
    count, dim = indices.shape
    offset, stride = int(indices[0, 0]), int(indices[1, 0] - indices[0, 0]) if count > 1 else dim
    expected = offset + np.arange(count)[:, None] * stride + np.arange(dim)
    return (
        Heads(count, _width(source), offset, stride)
        if stride > 0 and np.array_equal(indices, expected)
        else None
    )


def _plain(graph: Graph, var: relax.Var, heads: Heads, dim: int) -> _Input:
    view = view_of(graph, var)
    found = locate_heads(view.source, view.indices.reshape(heads.count, dim))
    return _Input(view.source, found) if found else _Input(var, heads)


def _rotated(terms: Terms, heads: Heads, dim: int) -> _Input | None:
    arrays = {key: np.stack(parts).reshape(3, heads.count, dim) for key, parts in terms.items()}
    factored = sorted((key for key in arrays if key[1] is not None), key=lambda key: -arrays[key][0, 0, 0])
    if len(factored) != 2 or len({key[0] for key in arrays}) != 1:
        return None
    (source, cos), (_, sin) = factored
    size, period = int(np.count_nonzero(arrays[source, cos][0, 0])), _width(cos)
    if (
        period != _width(sin)
        or size % 2
        or period not in (size, size // 2)
        or {str(x.ty.dtype.dtype) for x in (source, cos, sin)} != {"float32"}
    ):
        return None
    rest = arrays.get((source, None), np.zeros((3, heads.count, dim), int))
    columns = arrays[source, cos][1] + rest[1]
    j = np.arange(dim)
    inside, partner = j < size, np.where(j < size // 2, j + size // 2, j - size // 2)
    expected: list[tuple[Indices, Indices, tuple[Indices | int, ...]]] = [
        (arrays[source, cos], inside, (1, columns, j % period)),
        (
            arrays[source, sin],
            inside,
            (np.where(j < size // 2, -1, 1), columns[:, partner % dim], j % period),
        ),
        (rest, ~inside, (1, columns, 0)),
    ]
    for found, present, parts in expected:
        if not all((got == part * present).all() for got, part in zip(found, parts, strict=True)):
            return None
    located = locate_heads(source, columns)
    return _Input(source, located, (cos, sin), size) if located else None


def _expand(graph: Graph, var: relax.Var, activations: set[relax.Var], depth: int) -> Terms:
    shape = token_shape(var)
    terms = _expand_op(graph, var, activations, depth - 1) if depth else None
    if terms is None:
        indices = np.arange(math.prod(shape)).reshape(shape)
        return {(var, None): [np.ones_like(indices), indices, np.zeros_like(indices)]}
    return _each(terms, lambda x: np.broadcast_to(x, shape))


def _expand_op(graph: Graph, var: relax.Var, activations: set[relax.Var], depth: int) -> Terms | None:
    def expand(operand: relax.Var) -> Terms:
        return _expand(graph, operand, activations, depth)

    def varies(operand: relax.Expr) -> bool:
        return isinstance(operand, relax.Var) and operand in activations

    if move := movement(graph, var):
        return _each(expand(graph.value(var).args[0]), move)
    if args := graph.match(var, "negative"):
        return _negated(expand(args[0]))
    if (args := graph.match(var, "add") or graph.match(var, "subtract")) and all(map(varies, args)):
        left, right = (_each(expand(arg), lambda x: np.broadcast_to(x, token_shape(var))) for arg in args)
        return _merge([left, right if graph.match(var, "add") else _negated(right)])
    if (
        (args := graph.match(var, "concat"))
        and isinstance(args[0], relax.Tuple)
        and all(map(varies, args[0].fields))
    ):
        axis, start, parts = int(graph.value(var).attrs.axis) % var.ty.ndim, 0, []
        for part in args[0].fields:
            end = start + token_shape(part)[axis]
            widths = [
                (start, token_shape(var)[axis] - end) if a == axis else (0, 0) for a in range(var.ty.ndim)
            ]
            parts.append({key: [np.pad(x, widths) for x in arrays] for key, arrays in expand(part).items()})
            start = end
        return _merge(parts)
    for x, factor in both_orders(graph.match(var, "multiply")):
        if varies(x) and not varies(factor) and token_axis(factor) is not None:
            view, terms = view_of(graph, factor), expand(x)
            if all(key[1] is None for key in terms):
                return {
                    (key[0], view.source): [s, i, view.indices * (s != 0)] for key, (s, i, _) in terms.items()
                }
    return None


def _negated(terms: Terms) -> Terms:
    return {key: [-sign, i, j] for key, (sign, i, j) in terms.items()}


def _each(terms: Terms, change: Callable[[Indices], Indices]) -> Terms:
    return {key: [change(array) for array in arrays] for key, arrays in terms.items()}


def _merge(parts: list[Terms]) -> Terms | None:
    """Their sum, unless an element would get two terms of one kind."""
    total: Terms = {}
    for key, arrays in (item for terms in parts for item in terms.items()):
        if key in total and (total[key][0] * arrays[0]).any():
            return None
        total[key] = [a + b for a, b in zip(total[key], arrays, strict=True)] if key in total else arrays
    return total
