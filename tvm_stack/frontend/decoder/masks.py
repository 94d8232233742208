"""Reading a layer's window off the mask function that Transformers would apply."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from tvm_stack.errors import UnsupportedModelError

_WHOLE = (Ellipsis, slice(None), slice(0, None))
NOT_POSITIONAL = "its attention mask depends on more than positions"


class Mask:
    """Stands in for the mask tensor on its way from the model to the attention function."""

    def __init__(self, mask_function: Callable[..., Any], attention_mask: Any = None, **_: object) -> None:
        self.function, self.padding = mask_function, attention_mask
        # The traced tensors that shape it: the padding, and such as each token's image, or -1 for text.
        self.tensors = _tensors_in((attention_mask, mask_function))

    def __getitem__(self, index: Any) -> "Mask":
        parts = index if isinstance(index, tuple) else [index]
        if not all(isinstance(part, slice | type(Ellipsis)) and part in _WHOLE for part in parts):
            raise TypeError("a Mask can only be taken whole")
        return self


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """Through tuples, lists and the closures of functions."""
    if isinstance(value, torch.Tensor):
        return [value]
    cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    parts = value if isinstance(value, tuple | list) else [cell for cell in cells if cell is not value]
    return [tensor for part in parts for tensor in _tensors_in(part)]


def is_mask_misuse(error: Exception) -> bool:
    """Whether a model failed because it took the stand-in for a tensor."""
    return isinstance(error, AttributeError | TypeError) and bool(re.search(r"\bMask\b", str(error)))


class _Replacing(TorchFunctionMode):
    def __init__(self, by_id: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._by_id = by_id

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda arg: self._by_id.get(id(arg), arg), (args, kwargs or {}))
        return function(*args, **kwargs)


@functools.lru_cache(maxsize=8)
def window_of(mask: Mask, context: int, fills: tuple[float, ...]) -> int:
    """0 for plain causal attention. It probes the whole context, which no short check reaches.

    Each of the mask's tensors holds one value throughout, which `fills` gives.
    """
    real = {
        id(tensor): torch.full([s if isinstance(s, int) else context for s in tensor.shape], fill).to(
            tensor.dtype
        )
        for tensor, fill in zip(mask.tensors, fills, strict=True)
    }
    if mask.padding is not None and not real[id(mask.padding)].all():
        raise UnsupportedModelError("its attention mask hides every token")
    keys, zero = torch.arange(context), torch.zeros((), dtype=torch.long)
    near_powers = {2**power + step for power in range(context.bit_length()) for step in (-1, 0, 1)}
    try:
        with _Replacing(real):
            window = int(mask.function(zero, zero, keys[-1], keys).sum())
            for query in {*range(8), *near_powers, window - 1, window, window + 1, context - 1}:
                if 0 <= query < context:
                    seen = mask.function(zero, zero, keys[query], keys).expand(context)
                    if not torch.equal(seen, (keys <= query) & (keys > query - window)):
                        break
            else:
                return window if window < context else 0
    except Exception as error:  # it reaches tensors of the traced batch in some other way
        raise UnsupportedModelError(NOT_POSITIONAL) from error
    raise UnsupportedModelError("its attention mask is neither causal nor a causal sliding window")
