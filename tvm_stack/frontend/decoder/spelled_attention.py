"""Attention that a model spells out as matmul, softmax and matmul, made into our op.

Whatever lies between the first matmul and the softmax is not read but run: on made-up products, for queries
throughout the context. It must come to a scale, a window, and ALiBi's slopes if any.
"""

import math
from typing import Any

import torch
from torch import fx

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.evaluation import Evaluation, VariesError
from tvm_stack.frontend.decoder.interfaces import attend
from tvm_stack.frontend.decoder.masks import IRREGULAR, Window, edge_queries, probe_window
from tvm_stack.frontend.decoder.rewriting import rewrite
from tvm_stack.frontend.decoder.token_axis import (
    BROADCASTS,
    COPIES,
    RESHAPES,
    fill_value,
    op_name,
    token_axes,
)
from tvm_stack.frontend.torch.context import argument
from tvm_stack.frontend.torch.walker import is_random

_PRODUCTS = ("matmul", "bmm", "baddbmm")
_ELEMENTWISE = {*COPIES, "where", "masked_fill", "rsub", "__and__", "__or__"}  # beside those that torch tags
_HIDDEN = -5000.0  # a score this low hides a key; the oldest models add -10000
_HIDDEN_WITH_SLOPES = -1e30  # ALiBi alone takes the scores of far keys below the other
_LARGEST_MASK = 2**28  # elements, of one that can only be made whole
_ROUNDING = 1e-6  # of a score's terms; some ulps of f32
_NOT_POSITIONAL = "its attention's mask or bias depends on more than positions"
_NOT_LINEAR = "its attention scores are not scaled products with a bias in proportion to the distance"


def replace_spelled_attention(program: Any, context: int) -> None:
    """Adds to `attention_calls`. What is not recognized stays, and is refused as mixing tokens."""
    graph = program.graph
    for node in [node for node in graph.nodes if op_name(node) == "scaled_dot_product_attention"]:
        if not is_random(node):
            _spell_out(node)
    lengths = sorted({2, 3, context // 2 + 1, context})
    evaluations = [Evaluation(program, length) for length in lengths]
    for node in list(graph.nodes):
        if op_name(node) in ("matmul", "bmm") and _is_square(node.args[0]):
            if (scores := _softmax_input(node.args[0])) and (product := _product_in(scores)):
                _replace(node, _Scores(scores, product, evaluations))


def _spell_out(node: fx.Node) -> None:
    scale = argument(node, "scale")

    def spelled(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *masks: torch.Tensor) -> torch.Tensor:
        if argument(node, "enable_gqa"):
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = torch.ops.aten.bmm(q.flatten(0, -3), k.expand(*q.shape[:-2], -1, -1).flatten(0, -3).mT)
        scores = scores.unflatten(0, q.shape[:-2]) * (q.shape[-1] ** -0.5 if scale is None else scale)
        if argument(node, "is_causal"):
            masks = (torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2])[:, None],)
        for mask in masks:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        return scores.softmax(-1) @ v

    rewrite(node, spelled, *node.args[:3], *filter(None, [argument(node, "attn_mask")]))


def _is_square(node: Any) -> bool:
    """Whether it is [..., tokens, tokens]."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, torch.Tensor) or token_axes(value) != [value.dim() - 2, value.dim() - 1]:
        return False
    queries, keys = (size.node.expr for size in value.shape[-2:])
    return bool(queries.is_Symbol and queries == keys)


def _softmax_input(node: fx.Node) -> fx.Node | None:
    if not _is_square(node) or node.meta["val"].dtype != torch.float32 or is_random(node):
        return None
    if op_name(node) in ("softmax", "_softmax"):
        return node.args[0] if argument(node, "dim") in (-1, node.meta["val"].dim() - 1) else None
    return _softmax_input(node.args[0]) if _only_regroups(node) else None


def _only_regroups(node: fx.Node) -> bool:
    """Whether it has its first operand's matrices in the same order."""
    if op_name(node) not in {*COPIES, *RESHAPES, *BROADCASTS} or is_random(node):
        return False
    before, after = node.args[0].meta["val"], node.meta["val"]
    same_matrices = list(map(str, before.shape[-2:])) == list(map(str, after.shape[-2:]))
    return same_matrices and _count(node) == _count(node.args[0]) and before.dtype == after.dtype


def _count(node: fx.Node) -> int:
    """How many matrices it has."""
    return math.prod(node.meta["val"].shape[:-2])


def _product_in(scores: fx.Node) -> fx.Node | None:
    """The one product of queries and keys that these scores are made from."""
    seen, waiting, products = {scores}, [scores], []
    while waiting:
        if op_name(node := waiting.pop()) in _PRODUCTS:
            products.append(node)
        else:
            waiting += (new := {x for x in node.all_input_nodes if _is_square(x)} - seen)
            seen |= new
    return products[0] if len(products) == 1 and _count(products[0]) == _count(scores) else None


def _replace(node: fx.Node, scores: "_Scores") -> None:
    q, k = scores.product.args[1:3] if op_name(scores.product) == "baddbmm" else scores.product.args
    v, heads = node.args[1], _count(node)
    if any(len(token_axes(x.meta["val"])) != 1 for x in (q, k, v)) or {_count(q), scores.heads} != {heads}:
        return
    if not _serves_runs(k, scores.product) or not _serves_runs(v, node):
        return
    (keys, turned), (values, values_turned) = _unrepeated(k), _unrepeated(v)
    if _count(keys) != _count(values):
        keys, turned, values, values_turned = k, False, v, False
    try:
        (scale, slopes, window), problems = scores.read(), []
    except UnsupportedModelError as error:
        (scale, slopes, window), problems = (1.0, (), Window()), [str(error)]

    def ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        k, v = k if turned else k.mT, v.mT if values_turned else v
        q, k, v = (x.reshape(1, -1, *x.shape[-2:]) for x in (q, k, v))
        out = attend(q, k, v, scale, slopes=slopes, window=window, problems=problems).transpose(1, 2)
        return out.reshape(*node.meta["val"].shape[:-2], *out.shape[-2:])

    rewrite(node, ours, q, keys, values)


def _serves_runs(operand: fx.Node, product: fx.Node) -> bool:
    """Whether broadcasting gives each of its matrices to a run of adjacent heads, as our op does."""
    shape, whole = operand.meta["val"].shape[:-2], product.meta["val"].shape[:-2]
    owners = torch.arange(math.prod(shape)).view(shape).expand(whole).flatten()
    return bool((owners.diff() >= 0).all())


def _unrepeated(node: fx.Node, turned: bool = False) -> tuple[fx.Node, bool]:
    """Keys or values before each head was repeated, and whether they were transposed since."""
    rank = node.meta["val"].dim()
    if _only_regroups(node):
        return _unrepeated(node.args[0], turned)
    if op_name(node) == "transpose" and {axis % rank for axis in node.args[1:]} == {rank - 2, rank - 1}:
        return _unrepeated(node.args[0], not turned)
    if op_name(node) in BROADCASTS and _serves_runs(node.args[0], node):
        if list(map(str, node.args[0].meta["val"].shape[-2:])) == list(map(str, node.meta["val"].shape[-2:])):
            return node.args[0], turned
    return node, turned


class _Scores:
    """The input of a softmax, as a function of the products of queries and keys."""

    def __init__(self, node: fx.Node, product: fx.Node, evaluations: list[Evaluation]) -> None:
        """`evaluations` are for texts from 2 tokens to the whole context."""
        self._node, self.product, self._evaluations = node, product, evaluations
        self.heads = _count(node)

    def read(self) -> tuple[float, tuple[float, ...], Window]:
        """The scale, the heads' slopes if any, and the window. Raises unless those are all there is."""
        try:
            pair, second, large = torch.arange(2), torch.tensor([1]), 4096.0
            plain, raised = (self._at(self._evaluations[0], second, pair, x)[:, 0] for x in (0.0, large))
            scale, slopes = float(raised[0, 1] - plain[0, 1]) / large, plain[:, 1] - plain[:, 0]
            hidden, longest = _HIDDEN_WITH_SLOPES if slopes.any() else _HIDDEN, self._evaluations[-1]
            window = probe_window(
                lambda query, key: (self._at(longest, query.ravel(), key.ravel())[0] > hidden).ravel(),
                longest.length,
            )
            if window is None:
                raise UnsupportedModelError(IRREGULAR)
            for evaluation in self._evaluations:
                self._verify(evaluation, scale, slopes, window, hidden)
        except VariesError as error:
            raise UnsupportedModelError(_NOT_POSITIONAL) from error
        return scale, tuple(slopes.tolist()) if slopes.any() else (), window

    def _verify(
        self, evaluation: Evaluation, scale: float, slopes: torch.Tensor, window: Window, hidden: float
    ) -> None:
        """A softmax ignores what is added to a whole row, so each row is compared from its own key."""
        keys = torch.arange(evaluation.length)
        queries = torch.tensor(edge_queries(window, evaluation.length))
        noise = torch.randn(self.heads, 1, len(keys), generator=torch.Generator().manual_seed(0))
        for rows in queries.split(8):
            shown, distances = window.shows(rows[:, None], keys), rows[:, None] - keys
            own = self._at(evaluation, rows, keys)[:, range(len(rows)), rows, None]
            for products in (noise, noise * 100):
                found = self._at(evaluation, rows, keys, products)
                if not torch.equal(found > hidden, shown.expand_as(found)):
                    raise UnsupportedModelError(IRREGULAR)
                terms = [own, products * scale, -slopes[:, None, None] * distances]
                allowed = _ROUNDING * (1 + sum(term.abs() for term in terms))
                if not (((found - sum(terms)).abs() <= allowed) | ~shown).all():
                    raise UnsupportedModelError(_NOT_LINEAR)

    def _at(
        self, evaluation: Evaluation, queries: torch.Tensor, keys: torch.Tensor, products: Any = 0.0
    ) -> torch.Tensor:
        """The scores [heads, queries, keys] at f64, given `products` that broadcast to that shape."""
        sizes = len(queries), len(keys)
        given = torch.as_tensor(products).expand(self.heads, *sizes)
        found: dict[fx.Node, Any] = {}

        def part(node: fx.Node) -> Any:
            if node not in found:
                found[node] = compute(node) if _is_square(node) else cut(node)
            return found[node]

        def cut(node: fx.Node) -> Any:
            value, traced = evaluation.value(node), node.meta["val"]
            for axis in token_axes(traced) if isinstance(traced, torch.Tensor) else ():
                if value.shape[axis] > 1:  # a size of 1 may be traced as a formula of the length
                    value = value.index_select(axis, keys if axis == traced.dim() - 1 else queries)
            return value

        def compute(node: fx.Node) -> Any:
            name, shape = op_name(node), (*node.meta["val"].shape[:-2], *sizes)
            if node is self.product:
                if name != "baddbmm":
                    return given.reshape(shape)
                return argument(node, "beta") * part(node.args[0]) + argument(node, "alpha") * given
            if (fill := fill_value(node)) is not None:
                return torch.full(shape, fill).to(node.meta["val"].dtype)
            if name in BROADCASTS:
                return part(node.args[0]).expand(shape)
            if name in RESHAPES and _is_square(node.args[0]):
                return part(node.args[0]).reshape(shape)
            if name == "slice" and _is_square(node.args[0]) and _count(node) == _count(node.args[0]):
                return part(node.args[0])
            if name == "type_as":
                return part(node.args[0]).to(node.meta["val"].dtype)
            tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
            if (tagged or name in _ELEMENTWISE or name in ("max", "min")) and not is_random(node):
                args, options = fx.map_arg((node.args, node.kwargs), part)
                return node.target(*args, **options)
            if evaluation.length**2 > _LARGEST_MASK:
                raise UnsupportedModelError(
                    f"its attention mask is made whole, which is too large to check for {evaluation.length} "
                    f"tokens (lower max_position_embeddings to {math.isqrt(_LARGEST_MASK)}),"
                )
            return cut(node)

        return part(self._node).reshape(self.heads, *sizes).double()
