"""What the rounding of each matrix costs, from one backward pass through the source for all of them.

With labels drawn from the model's own predictions, the square of (gradient . error) / 2 is an estimate of the
KL divergence that an error in the weights causes. Rows are rounded independently, so their squares are added.
"""

import collections
import weakref
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tvm_stack.artifact.weights import Part
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.quant.products import SharedMatmuls

TOKENS, LENGTH = 1024, 256  # a sequence's activations are held for every layer at once
_SLICE_ELEMENTS = 1 << 22

Floats = NDArray[np.float32]
Rounding = Callable[[Part, int, Floats], Floats]  # given a part's rows from this one on, as they are stored


def measure_losses(
    source: SourceModel,
    parts: Collection[Part],
    rounded: Rounding,
    sequences: NDArray[np.int32],
    advance: Callable[[int], None] = lambda _: None,
) -> dict[Part, float]:
    """The loss of each part, in nats per token, were it alone rounded."""
    source.module.set_attn_implementation("eager")
    source.module.set_experts_implementation("eager")
    generator, weights = torch.Generator().manual_seed(0), _MeasuredWeights(source, parts, rounded)
    for sequence in torch.from_numpy(sequences).long():
        hooks = torch.autograd.graph.saved_tensors_hooks(weights.pack, weights.unpack)
        with torch.enable_grad(), hooks, SharedMatmuls():
            with weights:
                logits = source.call(sequence[None])[0]
            labels = torch.multinomial(logits.detach().softmax(dim=1), 1, generator=generator)[:, 0]
            if logits.requires_grad:
                torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
        advance(len(sequence))
    return {part: weights.squares[part] / (2 * sequences.size) for part in parts}


class _Read(torch.autograd.Function):
    """A weight whose gradient is reported and dropped."""

    @staticmethod
    def forward(context: Any, _anchor: torch.Tensor, read: Callable[[], torch.Tensor], report: Any) -> Any:
        context.report = report
        return read()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        context.report(gradient)
        return None, None, None


class _MeasuredWeights(TorchFunctionMode):
    """Gives each op its real weights. The backward pass reads them again, so only one is in memory."""

    def __init__(self, source: SourceModel, parts: Collection[Part], rounded: Rounding) -> None:
        super().__init__()
        self._source, self._rounded = source, rounded
        self._names = {id(value): name for name, value in source.module.named_parameters()}
        self._parts: dict[str, list[Part]] = collections.defaultdict(list)
        for part in parts:
            self._parts[part.source].append(part)
        self._readers: dict[int, Callable[[], torch.Tensor]] = {}  # keyed by the storage of each live weight
        self.squares: dict[Part, float] = collections.defaultdict(float)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def real(tensor: torch.Tensor) -> torch.Tensor:
            return self._weight(self._names[id(tensor)]) if id(tensor) in self._names else tensor

        if args and (name := self._names.get(id(args[0]))):
            if function.__name__ == "__get__" and not torch.is_tensor(attribute := function(*args)):
                return attribute
            if function.__name__ == "__getitem__" and args[0].dim() == 3 and _is_index(args[1]):
                return self._weight(name, range(len(args[0]))[args[1]])
        if function is torch.nn.functional.embedding and not (kwargs or {}).get("max_norm"):
            if (name := self._names.get(id(args[1]))) and self._source.tensors[name].piecewise:
                used, places = args[0].unique(return_inverse=True)
                return function(places, self._table_rows(name, used.tolist()))
        args, kwargs = tree_map_only(torch.Tensor, real, (args, kwargs or {}))
        return function(*args, **kwargs)

    def pack(self, tensor: torch.Tensor) -> Any:
        if read := self._readers.get(tensor.untyped_storage().data_ptr()):
            return read, tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.detach()

    def unpack(self, packed: Any) -> torch.Tensor:
        return packed[0]().as_strided(*packed[1:]) if isinstance(packed, tuple) else packed

    def _table_rows(self, name: str, rows: list[int]) -> torch.Tensor:
        """Only those that are looked up, since a table and its gradient can be tens of gigabytes at f32."""
        stored, parts = self._source.tensors[name], [x for x in self._parts[name] if not x.transposed]
        values = torch.cat([stored.read(slice(row, row + 1)).float() for row in rows])

        def report(gradient: torch.Tensor) -> None:
            for part in parts:
                own = zip(rows, values.numpy(), strict=True)
                rounded = torch.from_numpy(np.concatenate([self._rounded(part, n, x[None]) for n, x in own]))
                self.squares[part] += float(((rounded - values) * gradient).sum(dim=1).square().sum())

        return _Read.apply(torch.zeros((), requires_grad=True), values.clone, report) if parts else values

    def _weight(self, name: str, expert: int | None = None) -> torch.Tensor:
        stored, parts = self._source.tensors[name], self._parts[name]

        def read() -> torch.Tensor:
            values = stored.read() if expert is None else stored.read(slice(expert, expert + 1))[0]
            return values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

        def report(gradient: torch.Tensor) -> None:
            for part in parts:
                measure(part, *(part.head_rows.of(x) if part.head_rows else x for x in (read(), gradient)))

        def measure(part: Part, *taken: torch.Tensor) -> None:
            values, gradient = ((x.mT if part.transposed else x).flatten(0, -2) for x in taken)
            height, first = max(_SLICE_ELEMENTS // values.shape[1], 1), (expert or 0) * len(values)
            for start in range(0, len(values), height):
                rows = values[start : start + height].contiguous()
                error = torch.from_numpy(self._rounded(part, first + start, rows.numpy())) - rows
                self.squares[part] += float(
                    (error * gradient[start : start + height]).sum(dim=1).square().sum()
                )

        weight = _Read.apply(torch.zeros((), requires_grad=True), read, report) if parts else read()
        storage = weight.untyped_storage()
        self._readers[storage.data_ptr()] = read
        weakref.finalize(storage, self._readers.pop, storage.data_ptr(), None)
        return weight


def _is_index(index: Any) -> bool:
    return isinstance(index, int) or (torch.is_tensor(index) and index.dim() == 0)
