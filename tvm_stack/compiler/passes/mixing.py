"""The weighted sum of a token's experts as one kernel, with the weights' own arithmetic and the residual add.

TVM fuses across neither a gather, a reduction nor these reshapes, which would cost a GPU five more launches
in each layer. The kernel is a tensor expression, so it is scheduled and self-tested as TVM's own are.
"""

import functools
import math
import operator
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax, te, tirx

from tvm_stack.ir.calls import as_rows, operator_name, shape_of, token_shape, tokens_first
from tvm_stack.ir.graph import Graph
from tvm_stack.ir.views import both_orders, movement, view_of

_MOST_CHOICES = 32  # they are unrolled
_MOST_INLINED = 12  # operators, of which one may be a sum: each use repeats its expression
_ARITHMETIC = {"add": operator.add, "multiply": operator.mul, "divide": operator.truediv}
_CLAMPS = {"maximum": tirx.max, "minimum": tirx.min}  # of indices; on floats they would drop a NaN


@tvm.transform.module_pass(opt_level=0, name="FuseMixing")
def fuse_mixing(mod: tvm.IRModule, _: object) -> tvm.IRModule:
    """It adds TIR functions, so it runs after LowerOps."""
    builder = relax.BlockBuilder(mod)
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            graph = Graph(function)
            sums = {var: found for var in graph.order if (found := _weighted_sum(graph, var))}
            for var in graph.order:
                if var in sums:
                    _mix(builder, graph, var, *sums[var])
                for residual, update in both_orders(graph.match(var, "add")) if sums else []:
                    if not all(_alike(x, var) for x in (residual, update)):
                        continue
                    view = view_of(graph, update)
                    total = next((link for link in view.chain if link in sums), None)
                    if total is not None and view.whole and graph.only_feeds(view.chain, var):
                        _mix(builder, graph, var, *sums[total], residual)
                        break
            if sums:
                builder.update_func(name, graph.function().with_attr(dict(function.attrs)))
    return builder.get()


def _alike(x: relax.Expr, y: relax.Expr) -> bool:
    return tokens_first(x) and tokens_first(y) and token_shape(x) == token_shape(y)


def _weighted_sum(graph: Graph, var: relax.Var) -> tuple[relax.Expr, relax.Expr] | None:
    """Results [n, k, width] and shares [n, k, 1], if `var` adds up their products in order."""
    terms: list[relax.Expr] = [var]
    while (args := graph.match(terms[0], "add")) and len(terms) <= _MOST_CHOICES:
        terms[:1] = args
    if not 1 < len(terms) <= _MOST_CHOICES or not all(_alike(term, var) for term in terms):
        return None
    views, width = [view_of(graph, term) for term in terms], math.prod(token_shape(var))
    product = views[0].source
    for i, view in enumerate(views):
        if not view.source.same_as(product) or view.span != range(i * width, (i + 1) * width):
            return None
    for results, shares in both_orders(graph.match(product, "multiply")):
        shapes = [token_shape(x) for x in (results, shares) if _one_row_each(x)]
        if shapes == [[1, len(terms), width], [1, len(terms), 1]] and product.ty.dtype.dtype == "float32":
            return results, shares
    return None


def _mix(
    builder: relax.BlockBuilder,
    graph: Graph,
    var: relax.Var,
    results: relax.Expr,
    shares: relax.Expr,
    *residual: relax.Expr,
) -> None:
    _, k, width = token_shape(results)
    inlined = _Inlined(graph, shares)
    sources = [results, *residual, *inlined.leaves]

    def mix(*rows: te.Tensor) -> te.Tensor:
        def element(token: Any, column: Any) -> Any:
            weights = inlined.elements(shares, token, dict(zip(sources, rows, strict=True))).ravel()
            products = (rows[0][token, i * width + column] * weights[i] for i in range(k))
            total = functools.reduce(operator.add, products)
            return rows[1][token, column] + total if residual else total

        return te.compute((rows[0].shape[0], width), element, name="mix")

    graph.define_reshaped(var, builder.call_te(mix, *(as_rows(graph.emit, source) for source in sources)))


class _Inlined:
    """One token's part of a small tensor, as an array of expressions that read the tensors before it."""

    def __init__(self, graph: Graph, root: relax.Expr) -> None:
        self._graph = graph
        self._inner: dict[relax.Expr, str] = {}  # each one's operator
        self.leaves: list[relax.Expr] = []
        waiting = [root]
        for var in waiting:
            if var in self._inner:
                continue
            name, args = operator_name(graph.value(var)), self._operands(var)
            full = len(self._inner) == _MOST_INLINED or (name == "sum" and name in self._inner.values())
            if args is None or full:
                self.leaves.append(var)
            else:
                self._inner[var] = name
                self.leaves += (graph.match(var, "gather_elements") or [])[:1]
                waiting += args
        self.leaves = list(dict.fromkeys(self.leaves))

    def _operands(self, var: relax.Expr) -> list[relax.Expr] | None:
        """Those that are inlined in turn. None for a tensor that is read from memory."""
        value = self._graph.value(var)
        name = operator_name(value)
        if movement(self._graph, var):
            args = [value.args[0]]
        elif name in (_ARITHMETIC if var.ty.dtype.dtype == "float32" else _CLAMPS):
            args = [arg for arg in value.args if self._graph.scalar(arg) is None]
        elif name == "sum" and [int(a) % value.args[0].ty.ndim for a in value.attrs.axis or []] == [1]:
            args = [value.args[0]]
        elif name == "gather_elements" and var.ty.ndim == 2 and int(value.attrs.axis) % 2 == 1:
            args = [value.args[1]] if _one_row_each(value.args[0]) else []
        else:
            return None
        small = all(_one_row_each(arg) and math.prod(token_shape(arg)) <= _MOST_CHOICES for arg in args)
        return args if args and small else None

    def elements(self, var: relax.Expr, token: Any, rows: dict[relax.Expr, te.Tensor]) -> NDArray[Any]:
        if (constant := self._graph.scalar(var)) is not None:
            dtype = var.ty.dtype.dtype
            return _each(lambda _: tirx.const(constant if "float" in dtype else int(constant), dtype), 0)
        if var not in self._inner:
            shape = token_shape(var)
            return _each(lambda i: rows[var](token, int(i)), np.arange(math.prod(shape)).reshape(shape))
        value, name = self._graph.value(var), self._inner[var]
        if name == "gather_elements":
            return _each(lambda i: rows[value.args[0]](token, i), self.elements(value.args[1], token, rows))
        first = self.elements(value.args[0], token, rows)
        if move := movement(self._graph, var):
            return move(first)
        if name == "sum":
            total = functools.reduce(lambda a, b: _each(operator.add, a, b), first.swapaxes(0, 1))
            return total.reshape(token_shape(var))
        return _each({**_ARITHMETIC, **_CLAMPS}[name], first, self.elements(value.args[1], token, rows))


def _one_row_each(var: relax.Expr) -> bool:
    """Whether its first axis is the tokens."""
    return var.ty.ndim > 1 and not isinstance(shape_of(var)[0], int) and token_shape(var)[0] == 1


def _each(function: Any, *arrays: Any) -> NDArray[Any]:
    """Applies a function to expressions, which NumPy must not look into."""
    cells = np.broadcast(*arrays)
    out = np.empty(cells.size, object)
    for i, args in enumerate(cells):
        out[i] = function(*args)
    return out.reshape(cells.shape)
