"""Reading a layer's window off the mask function that Transformers would apply."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from tvm_stack.errors import UnsupportedModelError


class Mask:
    """Stands in for the mask tensor on its way from the model to the attention function."""

    def __init__(self, mask_function: Callable[..., Any], **_: object) -> None:
        self._function = mask_function


def is_mask_misuse(error: Exception) -> bool:
    """Whether a model failed because it took the stand-in for a tensor."""
    return isinstance(error, AttributeError | TypeError) and bool(re.search(r"\bMask\b", str(error)))


@functools.lru_cache(maxsize=8)
def window_of(mask: Mask, context: int) -> int:
    """0 for plain causal attention. It probes the whole context, which no short check reaches."""
    keys, zero = torch.arange(context), torch.zeros((), dtype=torch.long)
    near_powers = {2**power + step for power in range(context.bit_length()) for step in (-1, 0, 1)}
    try:
        window = int(mask._function(zero, zero, keys[-1], keys).sum())
        for query in {*range(8), *near_powers, window - 1, window, window + 1, context - 1}:
            if 0 <= query < context:
                seen = mask._function(zero, zero, keys[query], keys).expand(context)
                if not torch.equal(seen, (keys <= query) & (keys > query - window)):
                    break
        else:
            return window if window < context else 0
    except Exception as error:  # it closes over tensors of the traced batch
        raise UnsupportedModelError("its attention mask depends on more than positions") from error
    raise UnsupportedModelError("its attention mask is neither causal nor a causal sliding window")
