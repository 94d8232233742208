"""Running a model whose parameters are placeholders: each op reads the weights that it needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tvm_stack.checkpoints.checkpoint import LazyTensor


@contextlib.contextmanager
def streamed_weights(stored: dict[int, LazyTensor], scale: float) -> Iterator[None]:
    """`stored` is keyed by each placeholder's id. Every weight is multiplied by `scale`."""
    with _MatricesInSlices(stored, scale), _WholeTensors(stored, scale):
        yield


class _WholeTensors(TorchDispatchMode):
    def __init__(self, stored: dict[int, LazyTensor], scale: float) -> None:
        super().__init__()
        self._stored, self._scale = stored, scale

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def real(tensor: torch.Tensor) -> torch.Tensor:
            stored = self._stored.get(id(tensor))
            return stored.read().float() * self._scale if stored else tensor

        if op is torch.ops.aten.select.int and args[1] == 0 and (stack := self._stored.get(id(args[0]))):
            index = range(stack.shape[0])[args[2]]  # one expert of many
            return stack.read(slice(index, index + 1))[0].float() * self._scale
        args, kwargs = tree_map_only(torch.Tensor, real, (args, kwargs or {}))
        return op(*args, **kwargs)


class _MatricesInSlices(TorchFunctionMode):
    """A vocabulary's matrix can be gigabytes at f32, as can a stack of experts, so no op widens one whole."""

    def __init__(self, stored: dict[int, LazyTensor], scale: float) -> None:
        super().__init__()
        self._stored, self._scale = stored, scale

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        stored = self._stored.get(id(args[1])) if len(args) > 1 else None
        if stored and function is functional.embedding and not kwargs.get("max_norm"):
            if not stored.piecewise:
                return function(args[0], stored.read()).float() * self._scale
            used, places = args[0].unique(return_inverse=True)
            table = torch.cat([stored.read(slice(row, row + 1)).float() for row in used.tolist()])
            return function(places, table) * self._scale
        if stored and function is functional.linear and len(stored.shape) == 2:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            parts = [function(args[0], torch.from_numpy(rows) * self._scale) for rows in stored.slices()]
            return torch.cat(parts, dim=-1) if bias is None else torch.cat(parts, dim=-1) + bias
        if stored and function is torch.bmm:  # one expert of many at a time
            return torch.stack([x @ args[1][index] for index, x in enumerate(args[0])])
        return function(*args, **kwargs)
