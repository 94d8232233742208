"""Running a graph as it will ship: with its rounded weights, its rounded activations and its KV format.

A target can be added to an artifact later, so activations are rounded as by the coarsest target there is.
"""

from collections.abc import Sequence

import numpy as np
import torch
import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.weights import Weight
from tvm_stack.ir.calls import OpCall
from tvm_stack.ops import Attention, GroupedLinear, Linear, TopK
from tvm_stack.ops.quantize import rounded_input
from tvm_stack.quant.calibration_runner import SequenceRunner, epilogue
from tvm_stack.quant.interpreter import Array
from tvm_stack.quant.products import product
from tvm_stack.quant.store import WeightSource


def shipped_logits(
    mod: tvm.IRModule,
    weights: WeightSource,
    tokens: NDArray[np.int32],
    routes: Sequence[Array],
    encoded: Array | None = None,
) -> Array:
    """[tokens, vocabulary] for one sequence. `routes` replace the routers' own choices, in turn."""
    logits = _Shipped(weights, routes).run(mod, tokens[None], encoded, opt_level=0)
    assert logits is not None
    return logits


class _Shipped(SequenceRunner):
    def __init__(self, weights: WeightSource, routes: Sequence[Array]) -> None:
        super().__init__(weights)
        self._routes = list(routes)

    def evaluate(self, call: OpCall, inputs: list[Array]) -> Array:
        if type(call.op) is Attention:
            return self.attention(call, inputs, call.op.kv_dtype)
        if isinstance(call.op, TopK) and self._routes:
            return self._routes.pop(0)
        return super().evaluate(call, inputs)

    def linear(self, op: Linear, weight: Weight, x: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        x = torch.from_numpy(rounded_input(x.numpy(), weight.format))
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
            x = torch.from_numpy(rounded_input(x.numpy(), weight.format))
        return epilogue(op.linear, product(x, torch.from_numpy(matrix).T), *bias)
