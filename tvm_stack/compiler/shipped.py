"""Running a graph as it will ship: with its rounded weights, its targets' activations and its KV format."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.weights import Weight
from tvm_stack.compiler.calls import OpCall
from tvm_stack.compiler.interpreter import Array
from tvm_stack.compiler.store import WeightSource
from tvm_stack.compiler.windows import WindowRunner, epilogue
from tvm_stack.kernels import reference
from tvm_stack.kernels.ops import Attention, GroupedLinear, Linear, Matrix, TopK
from tvm_stack.kernels.templates import Templates
from tvm_stack.quant.products import product


def shipped_logits(
    mod: tvm.IRModule,
    weights: WeightSource,
    targets: Collection[Templates],
    tokens: NDArray[np.int32],
    routes: Sequence[Array] = (),
) -> Array:
    """[tokens, vocabulary] for one sequence. `routes` replace the routers' own choices, in turn."""
    logits = _Shipped(weights, targets, routes).run(mod, tokens[None], opt_level=0)
    assert logits is not None
    return logits


def rounded_inputs(x: Array, matrix: Matrix, targets: Collection[Templates]) -> Array:
    """With the rounding of every target in turn, so that one run stands for the worst of them."""
    for dtype in sorted({target.input_dtype(matrix) for target in targets} - {"float32"}):
        x = reference.narrow(x, dtype)
    if matrix.format.quantized and any(target.quantizes_activations for target in targets):
        x = reference.round_activations(x)
    return x


class _Shipped(WindowRunner):
    def __init__(
        self, weights: WeightSource, targets: Collection[Templates], routes: Sequence[Array]
    ) -> None:
        super().__init__(weights)
        self._targets, self._routes = targets, list(routes)

    def evaluate(self, call: OpCall, inputs: list[Array]) -> Array:
        if isinstance(call.op, Attention):
            return self.attention(call, inputs, call.op.kv_dtype)
        if isinstance(call.op, TopK) and self._routes:
            return self._routes.pop(0)
        return super().evaluate(call, inputs)

    def linear(self, op: Linear, weight: Weight, x: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        x = torch.from_numpy(rounded_inputs(x.numpy(), op.matrix, self._targets))
        parts = [product(x, torch.from_numpy(rows).T) for rows in self.source.slices(weight)]
        return epilogue(op, torch.cat(parts, dim=1), *extras)

    def expert(
        self,
        op: GroupedLinear,
        weight: Weight,
        index: int,
        matrix: Array,
        x: torch.Tensor,
        *bias: torch.Tensor,
    ) -> torch.Tensor:
        if len(x):
            x = torch.from_numpy(rounded_inputs(x.numpy(), op.linear.matrix, self._targets))
        return epilogue(op.linear, product(x, torch.from_numpy(matrix).T), *bias)
