"""Running a fused graph on whole sequences of tokens at once, one op and one weight at a time."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
import tvm
from msgspec.structs import replace
from numpy.typing import NDArray

from tvm_stack.artifact.weights import Weight
from tvm_stack.ir.calls import OpCall
from tvm_stack.ops import Attention, GroupedLinear, Linear, Recurrent, WriteSource
from tvm_stack.ops.attention import round_heads
from tvm_stack.ops.narrow import narrowed
from tvm_stack.ops.recurrent import NO_SLOT, plan_runs
from tvm_stack.quant.interpreter import Array, ExpertReader, Interpreter, layer_inputs, write_sources
from tvm_stack.quant.store import WeightSource

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda value: torch.tensor(float(value)),
    **{name: getattr(torch, name) for name in ("maximum", "minimum", "exp", "tanh", "erf")},
}


class _Finished(Exception):
    pass


class SequenceRunner(Interpreter):
    """Subclasses supply the matmuls. Given `wanted`, the run ends with the last of those weights."""

    def __init__(self, source: WeightSource, wanted: Collection[Weight] = ()) -> None:
        super().__init__(source)
        self.pending, self._ends_early = set(wanted), bool(wanted)
        self._length = 0
        self._sources: dict[int, list[Array]] = {}  # what each cross-attention makes its K and V from

    def linear(self, op: Linear, weight: Weight, x: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def expert(
        self,
        op: GroupedLinear,
        weight: Weight,
        index: int,
        matrix: Array,
        x: torch.Tensor,
        *bias: torch.Tensor,
    ) -> torch.Tensor:
        """`x` has the rows that chose this expert, in order, and may have none."""
        raise NotImplementedError

    def run(
        self,
        mod: tvm.IRModule,
        sequences: NDArray[np.int32],
        encoded: Array | None = None,
        opt_level: int = 1,
    ) -> Array | None:
        """The logits, unless it ends early. `sequences` is [count, length], and `encoded` their sources."""
        count, self._length = sequences.shape
        positions = np.tile(np.arange(self._length, dtype=np.int32), count)
        with contextlib.suppress(_Finished), self.running(mod, opt_level) as vm:
            write_sources(vm, encoded)
            lengths = np.full_like(positions, self._length)
            states = vm["layers"](*layer_inputs(mod, sequences.ravel(), positions, lengths))
            logits = vm["head"](tvm.runtime.tensor(np.arange(sequences.size, dtype=np.int32)), *states)
            return np.asarray(logits.numpy()).reshape(sequences.size, -1)
        return None

    def evaluate(self, call: OpCall, inputs: list[Array]) -> Array:
        op, weight = call.op, call.weight
        if self._ends_early and not self.pending:
            raise _Finished
        if isinstance(op, WriteSource):
            self._sources[call.layer] = inputs
            return np.zeros((len(inputs[0]), 1))
        if isinstance(op, Attention):
            return self.attention(call, inputs, "float32")
        if isinstance(op, Recurrent):
            sequences = np.arange(len(inputs[0])) // self._length
            runs, slots = (
                plan_runs(sequences, np.full(sequences[-1] + 1, NO_SLOT)),
                np.full_like(sequences, NO_SLOT),
            )
            return op.reference(
                runs, slots, op.empty_pool(1, "float32"), **dict(zip(op.sources, inputs, strict=True))
            )
        if isinstance(op, Linear) and weight:
            result = self.linear(op, weight, *map(torch.from_numpy, inputs))
        elif isinstance(op, GroupedLinear) and weight:
            result = self._grouped(op, weight, *map(torch.from_numpy, inputs))
        else:
            return super().evaluate(call, inputs)
        self.pending.discard(weight)
        return result.numpy()

    def attention(self, call: OpCall, inputs: list[Array], kv_dtype: str) -> Array:
        assert isinstance(call.op, Attention)
        op = replace(call.op, kv_dtype=kv_dtype)
        weight = torch.from_numpy(self.whole(call.weight)) if call.weight else None
        count = len(inputs[0]) // self._length
        sequences = zip(
            *(np.split(x, count) for x in (*inputs, *self._sources.get(call.layer, ()))), strict=True
        )
        return np.concatenate([self._attend(op, list(sequence), weight) for sequence in sequences])

    def _attend(self, op: Attention, inputs: list[Array], weight: torch.Tensor | None) -> Array:
        """Attends within one sequence, in torch, since the reference takes one token at a time."""
        heads = [*op.heads(inputs[:1]), *op.for_writing.heads(inputs[1:])] if op.cross else op.heads(inputs)
        if op.quantized:
            heads[1:] = (round_heads(x, op.kv_dtype) for x in heads[1:])
        if op.kv_dtype != "float32":  # a GPU's matrix unit takes Q, K and V as f16, also from quantized pages
            heads = [narrowed(x, "float16") for x in heads]
        q, *sides = (torch.tensor(x).transpose(0, 1) for x in heads)
        k, v = (
            x[:, None].expand(-1, op.q.count // op.k.count, -1, -1).flatten(0, 1)  # no copy of a lone head
            for x in (sides[0], sides[-1][..., : op.value_dim])
        )
        behind = torch.arange(self._length)[:, None] - torch.arange(self._length)
        positions = np.arange(self._length)
        seen = (behind >= 0) & torch.from_numpy(positions >= op.first_seen(positions)[:, None])
        seen, sinks = torch.tensor([[True]]) if op.cross else seen, weight if op.sinks else None
        if op.softcap or op.slopes or op.latent_dim or weight is not None:
            scores = q @ k.mT * op.scale
            scores = op.softcap * torch.tanh(scores / op.softcap) if op.softcap else scores
            scores = scores - torch.tensor(op.slopes)[:, None, None] * behind if op.slopes else scores
            if op.distances and weight is not None:
                scores = scores + weight[:, behind.clamp(0, op.distances - 1)]
            scores = scores.masked_fill(~seen, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, self._length, 1)], dim=-1)
            out = scores.softmax(dim=-1)[..., : v.shape[1]] @ v
        else:
            batch = (x[None].contiguous() for x in (q, k, v))
            out = torch.nn.functional.scaled_dot_product_attention(*batch, seen, scale=op.scale)[0]
        return out.transpose(0, 1).flatten(1).numpy()

    def _grouped(
        self, op: GroupedLinear, weight: Weight, x: torch.Tensor, chosen: torch.Tensor, *bias: torch.Tensor
    ) -> torch.Tensor:
        matrix = op.linear.matrix
        reader, rows = ExpertReader(self.source.slices(weight), matrix.rows), x.view(-1, matrix.columns)
        out = torch.full((chosen.numel(), matrix.outputs), torch.nan)
        for index in range(op.experts):
            taken = (chosen.ravel() == index).nonzero()[:, 0]
            own = [part.view(op.experts, -1)[index] for part in bias]
            inputs = rows[taken // op.k if op.shared_input else taken]
            out[taken] = self.expert(op, weight, index, reader.read(index), inputs, *own)
        return out.view(len(x), -1)


def epilogue(op: Linear, product: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
    """Finishes a Linear in torch, since NumPy's erf is too slow for thousands of tokens."""
    return op.epilogue(product, *extras, functions=_FUNCTIONS)
