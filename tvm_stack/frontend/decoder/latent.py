"""Latent attention: caching a token's narrow latent, where one matrix expands that to all keys and values.

If a head's key is K @ latent and its value V @ latent, then query . key = (K.T @ query) . latent, and a
weighted sum of values is V @ (that sum of latents). So K moves to the queries and V to the result, and all
heads attend to one key: the latent, and then any elements that their keys share, such as the rotary ones.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.weights import HeadRows, Part, Weight
from tvm_stack.ir.calls import OpCall, as_rows, shape_of, token_axis, token_shape, tokens_first
from tvm_stack.ir.head_linear import every_head
from tvm_stack.ir.tensor_graph import TensorGraph, constant
from tvm_stack.ir.views import Indices, movement, view_of
from tvm_stack.ops import Attention, GroupedLinear, Heads, Linear, Matrix

_ZERO = -1  # the source of an element that is always zero
# Kernels take a key of any width up to the first, and up to the second in slabs of 32 columns.
_NARROW, _WIDEST, _SLAB = 128, 1152, 32


class _Elements(NamedTuple):
    """Where each element of a token's heads comes from. Both arrays are [heads, head_dim]."""

    sources: Indices
    columns: Indices


@dataclass(frozen=True)
class _Found:
    expansion: relax.Var  # the Linear that makes keys and values from the latent
    keys: HeadRows  # its rows that make keys
    values: HeadRows
    own: slice  # the elements of a query that meet those keys
    shared: slice  # the elements that meet what all keys share
    shared_source: relax.Var | None
    shared_columns: Indices


def cache_latents(mod: tvm.IRModule) -> tvm.IRModule:
    graph = TensorGraph(mod["main"])
    choices = functools.cache(lambda heads: graph.emit(every_head(heads, shape_of(graph.params[0])[0])))
    found = {var: each for var in graph.order if (each := _find(graph, var))}
    if not found:
        return mod
    _replace(graph, {var: _absorb(graph, var, each, choices) for var, each in found.items()})
    return tvm.IRModule({"main": graph.function().with_attr("global_symbol", "main")})


def _find(graph: TensorGraph, var: relax.Var) -> _Found | None:
    if (
        not (match := graph.match_op(var, Attention))
        or match[0].k.count != match[0].q.count
        or match[0].cross
    ):
        return None
    heads, sources = match[0].q.count, dict[relax.Var, int]()
    k, v = (_Elements(*_trace(graph, x, sources).reshape(2, heads, -1)) for x in match[2][1:])
    number, variables = int(v.sources[0, 0]), list(sources)
    if number == _ZERO or not (linear := graph.match_op(variables[number], Linear)):
        return None
    op, weight = linear[0], linear[1].weight
    if op != Linear(op.matrix) or not weight or weight.parts[0].transposed or op.matrix.rows % heads:
        return None
    if token_shape(variables[number])[0] > 1 or any((x.sources != x.sources[0]).any() for x in (k, v)):
        return None

    period, others = op.matrix.rows // heads, (k.sources[0] != number) & (k.sources[0] != _ZERO)
    own, filled = _run(k.sources[0] == number), _run(v.sources[0] == number)
    shared = _run(others) if others.any() else slice(0, 0)
    if not (own and filled and shared) or filled.start or (v.sources[0, filled.stop :] != _ZERO).any():
        return None
    keys, values = _head_rows(k.columns[:, own], period), _head_rows(v.columns[:, filled], period)
    columns, makers = k.columns[:, shared], set(k.sources[0, shared])
    if not (keys and values) or keys.count + values.count != period:
        return None
    latent, width = op.matrix.columns, op.matrix.columns + columns.shape[1]
    fits = width <= _NARROW or (width <= _WIDEST and math.gcd(latent, width) % _SLAB == 0)
    pays = width < k.columns.size  # it multiplies the arithmetic, so it must more than halve the cache
    if len(makers) > 1 or (columns != columns[0]).any() or not (fits and pays):
        return None
    source = variables[makers.pop()] if makers else None
    return _Found(variables[number], keys, values, own, shared, source, columns[0])


def _trace(graph: TensorGraph, var: relax.Var, sources: dict[relax.Var, int]) -> Indices:
    """[2, *shape]: each element's source, as `sources` numbers them, and its place among a token's there."""
    shape = token_shape(var)
    if move := movement(graph, var):
        return np.stack([move(each) for each in _trace(graph, graph.value(var).args[0], sources)])
    if (args := graph.match(var, "broadcast_to")) and graph.scalar(args[0]) == 0:
        return np.full((2, *shape), _ZERO)
    if (args := graph.match(var, "concat")) and isinstance(args[0], relax.Tuple):
        axis = int(graph.attrs(var).axis) % len(shape)
        if axis != token_axis(var):
            joined = np.concatenate([_trace(graph, x, sources) for x in args[0].fields], axis + 1)
            # One that joins only computed parts, as RoPE's halves, is a source itself.
            if any(graph.match_op(x, Linear) and number in joined[0] for x, number in sources.items()):
                return joined
    number = sources.setdefault(var, len(sources))
    return np.stack([np.full(shape, number), np.arange(math.prod(shape)).reshape(shape)])


def _run(mask: Indices) -> slice | None:
    """The places where it is true, if there are some and they are adjacent."""
    places = np.flatnonzero(mask).tolist()
    return slice(places[0], places[-1] + 1) if places and places[-1] - places[0] < len(places) else None


def _head_rows(rows: Indices, period: int) -> HeadRows | None:
    (heads, count), start = rows.shape, int(rows[0, 0])
    expected = np.arange(heads)[:, None] * period + start + np.arange(count)
    return HeadRows(heads, start, count) if np.array_equal(rows, expected) else None


def _absorb(
    graph: TensorGraph, var: relax.Var, found: _Found, choices: Callable[[int], relax.Var]
) -> relax.Expr:
    """Gives the attention's result as [tokens, heads, elements]."""
    attention, expansion = graph.match_op(var, Attention), graph.match_op(found.expansion, Linear)
    assert attention and expansion and expansion[1].weight
    (op, call, (q, *_)), (latent,), whole = attention, expansion[2], expansion[1].weight
    tokens, heads, latent_dim, name = shape_of(var)[0], op.q.count, whole.shape[1], whole.parts[0].source

    def project(x: relax.Expr, rows: HeadRows, transposed: bool) -> relax.Expr:
        height, columns = (latent_dim, rows.count) if transposed else (rows.count, latent_dim)
        form, part = whole.format, Part(name, heads * height, transposed, head_rows=rows)
        weight = Weight(name + (":keys" if transposed else ":values"), (part.rows, columns), form, (part,))
        each = GroupedLinear(Linear(Matrix(height, columns, form)), heads, heads, shared_input=False)
        out = graph.call(OpCall(each, weight), [as_rows(graph.emit, x), choices(heads)], (tokens, part.rows))
        return graph.reshape(out, (tokens, heads, height))

    def of_queries(part: slice) -> relax.Var:
        split = graph.reshape(q, (tokens, heads, op.head_dim))
        return graph.emit(relax.op.strided_slice(split, [2], [part.start], [part.stop], [1]))

    queries, key = project(of_queries(found.own), found.keys, transposed=True), latent
    if found.shared_source is not None:
        queries = graph.emit(relax.op.concat([queries, of_queries(found.shared)], axis=2))
        key = graph.emit(relax.op.concat([key, _take(graph, found.shared_source, found.shared_columns)], 1))
    width = shape_of(key)[1]
    q_heads, k_heads = (Heads(count, count * width, 0, width) for count in (heads, 1))
    narrow = replace(op, q=q_heads, k=k_heads, v=None, head_dim=width, latent_dim=latent_dim)
    inputs = [as_rows(graph.emit, queries), key]
    mixed = graph.call(replace(call, op=narrow), inputs, (tokens, heads * latent_dim))
    return project(mixed, found.values, transposed=False)


def _take(graph: TensorGraph, source: relax.Var, columns: Indices) -> relax.Var:
    rows, start, end = as_rows(graph.emit, source), int(columns[0]), int(columns[0]) + len(columns)
    if np.array_equal(columns, np.arange(start, end)):
        return graph.emit(relax.op.strided_slice(rows, [1], [start], [end], [1]))
    return graph.emit(relax.op.take(rows, constant(columns.astype(np.int32)), 1, mode="clip"))


def _replace(graph: TensorGraph, results: dict[relax.Var, relax.Expr]) -> None:
    """An attention may have zeros after each head of its result. A view that drops them is the result."""
    for var in graph.order:
        if tokens_first(var) and (view := view_of(graph, var)).source in results:
            _, heads, size = shape_of(results[view.source])
            kept = np.arange(shape_of(view.source)[1]).reshape(heads, -1)[:, :size]
            if var not in results and np.array_equal(view.indices.ravel(), kept.ravel()):
                graph.define_reshaped(var, results[view.source])
    for var, result in results.items():
        tokens, heads, size = shape_of(result)
        if missing := shape_of(var)[1] // heads - size:
            zeros = graph.broadcast(constant(np.float32(0)), (tokens, heads, missing))
            result = graph.emit(relax.op.concat([result, zeros], axis=2))
        graph.define_reshaped(var, result)
