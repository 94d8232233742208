"""Experts that a model runs on every token, made into matmuls of the chosen ones alone.

Such a model scales an expert's input or output by its router's score, which is zero unless it was chosen,
and sums over all experts. Its tensors are [experts, tokens, width], perhaps flattened. Ours are
[tokens, k, width].
"""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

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


class _NoMatchError(Exception):
    pass


def replace_dense_experts(program: Any) -> None:
    """What is not recognized stays, and is computed as it is written or refused."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList):
        value = node.args[0].meta["val"]
        if token_axes(value) == [1] and value.dim() == 3 and node.args[1:] == ([0],) and not node.kwargs:
            try:
                mixture = _Mixture(node.args[0], program.graph_signature.inputs_to_parameters)
            except _NoMatchError:
                continue
            rewrite(node, mixture.of_chosen, mixture.chosen, *mixture.inputs)


class _Mixture:
    """The ops from the tokens, the scores and the experts' matrices to each expert's result."""

    def __init__(self, result: fx.Node, parameters: Collection[str]) -> None:
        self._result, self._parameters = result, parameters
        self._experts, self._tokens = result.meta["val"].shape[0], result.meta["val"].shape[1].node.expr
        self._inside: set[fx.Node] = set()
        self._spread: dict[fx.Node, fx.Node] = {}  # the rows of the tokens, by the node that repeats them
        self._scores: dict[fx.Node, fx.Node] = {}  # [tokens, experts], by the node that transposes them
        self._matrices: list[fx.Node] = []
        self._collect(result)
        choices = {source: _choice(source) for source in self._scores.values()}
        if not self._matrices or len({chosen for chosen, _ in choices.values()}) != 1:
            raise _NoMatchError
        self.chosen = next(iter(choices.values()))[0]
        self.inputs = list(dict.fromkeys([*self._spread.values(), *choices, *self._matrices]))
        if self._of_another({source: value for source, (_, value) in choices.items()}).any():
            raise _NoMatchError

    def of_chosen(self, chosen: torch.Tensor, *values: torch.Tensor) -> torch.Tensor:
        given = dict(zip(self.inputs, values, strict=True))
        rows = {x: given[source].flatten(0, -2)[:, None] for x, source in self._spread.items()}
        scores = {x: given[source].gather(1, chosen)[..., None] for x, source in self._scores.items()}

        def multiply(x: torch.Tensor, matrices: fx.Node) -> torch.Tensor:
            x = x.squeeze(1) if x.shape[1] == 1 else x  # one row for all of a token's choices
            return torch.ops.tvm_stack.grouped_linear(x, given[matrices], None, chosen, True)

        return self._run(rows | scores, multiply).sum(dim=1)

    def _of_another(self, scores: dict[fx.Node, torch.Tensor]) -> torch.Tensor:
        """The result of an expert that was not chosen, on made-up numbers."""
        random = functools.partial(torch.randn, 64, 1, generator=torch.Generator().manual_seed(0))
        rows = {x: random(x.meta["val"].shape[-1]) for x in self._spread}
        return self._run(
            rows | {x: scores[source].expand(64, 1, 1) for x, source in self._scores.items()},
            lambda x, matrices: random(matrices.meta["val"].shape[-1]) * x.any(),
        )

    def _run(
        self, values: dict[fx.Node, Any], multiply: Callable[[torch.Tensor, fx.Node], torch.Tensor]
    ) -> torch.Tensor:
        for node in sorted(self._inside - values.keys()):
            name, first = op_name(node), values.get(node.args[0])
            if name == "bmm":
                values[node] = multiply(values[node.args[0]], node.args[1])
            elif name in RESHAPES or name in COPIES:
                values[node] = first
            elif name in ("chunk", "split", "split_with_sizes"):
                values[node] = node.target(first, node.args[1], -1)
            elif name == "slice":
                values[node] = node.target(first, -1, *node.args[2:], **node.kwargs)
            else:
                args, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **options)
        return values[self._result]

    def _collect(self, node: fx.Node) -> None:
        if node in self._inside:
            return
        self._inside.add(node)
        name, width = op_name(node), self._width(node)
        source: Any = node.args[0] if node.args else None
        if node.target is operator.getitem:
            source, self._inside = source.args[0], self._inside | {source}
            if op_name(node.args[0]) not in ("chunk", "split", "split_with_sizes"):
                raise _NoMatchError
        if not width or not isinstance(source, fx.Node) or is_random(node):
            raise _NoMatchError
        before = source.meta["val"]
        if name in ("getitem", "slice"):
            axis = argument(node.args[0] if name == "getitem" else node, "dim")
            if axis not in (-1, before.dim() - 1) or token_axes(before) == [before.dim() - 1]:
                raise _NoMatchError
            self._collect(source)
        elif name in {"repeat", *BROADCASTS} and _rows(before) == (self._tokens, width):
            self._spread[node] = source
        elif name in ("transpose", "t", "permute", "numpy_T") and _rows(before) == (
            self._tokens,
            self._experts,
        ):
            self._scores[node] = source
        elif name == "bmm" and node.args[1].name in self._parameters:
            self._matrices.append(node.args[1])
            self._collect(source)
        elif name in {*RESHAPES, *COPIES} and self._width(source) == width:
            self._collect(source)
        elif name == "silu" or name == "gelu" or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            for operand in node.all_input_nodes:
                self._collect(operand)
        else:
            raise _NoMatchError

    def _width(self, node: fx.Node) -> int:
        """The elements for each expert and token, or 0 unless it is laid out so at f32."""
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
            return 0
        shape = _sizes(value)
        for leading in ([self._experts, self._tokens], [self._experts * self._tokens]):
            if shape[: len(leading)] == leading and len(rest := shape[len(leading) :] or [1]) == 1:
                return rest[0] if isinstance(rest[0], int) else 0
        return 0


def _sizes(value: torch.Tensor) -> list[Any]:
    return [size if isinstance(size, int) else size.node.expr for size in value.shape]


def _rows(value: torch.Tensor) -> tuple[Any, ...]:
    """Its shape, without a leading 1."""
    shape = _sizes(value)
    return tuple(shape[1:] if len(shape) == 3 and shape[0] == 1 else shape)


def _choice(scores: fx.Node) -> tuple[fx.Node, torch.Tensor]:
    """Each token's experts [tokens, k], and the score of every other expert."""
    name = op_name(scores)
    if name == "scatter" and argument(scores, "dim") in (1, -1):
        fill, chosen = fill_value(scores.args[0]), scores.args[2]
        if fill is not None and op_name(chosen) == "getitem" and op_name(chosen.args[0]) == "topk":
            return chosen, torch.tensor(float(fill))
    elif (name in COPIES or torch.Tag.pointwise in getattr(scores.target, "tags", ())) and not is_random(
        scores
    ):
        if len(scores.all_input_nodes) == 1:
            chosen, value = _choice(scores.args[0])
            return chosen, scores.target(value, *scores.args[1:], **scores.kwargs)
    raise _NoMatchError
