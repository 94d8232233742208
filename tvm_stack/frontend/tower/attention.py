"""A tower's attention while it is recorded: one op, whose form does not depend on the size of the input."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tvm_stack.errors import UnsupportedModelError

# For a name with "flash" in it, a tower gives the ends of its windows, where it would loop over them.
_PLAIN, _IN_SEGMENTS = "tvm_stack_recorded", "tvm_stack_recorded_flash"
WAYS = _IN_SEGMENTS, _PLAIN, "eager"  # a tower may compute with its mask, or refuse the first
_LARGEST_WINDOW = 32  # cells along a side

torch.library.define(
    "tvm_stack::segmented_attention", "(Tensor q, Tensor k, Tensor v, Tensor ends, float? scale) -> Tensor"
)
torch.library.register_fake(
    "tvm_stack::segmented_attention", lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1])
)
SEGMENTED = torch.ops.tvm_stack.segmented_attention.default


@contextlib.contextmanager
def recordable_attention(model: Any, way: str) -> Iterator[None]:
    """It is for the parts of the model that go through Transformers' attention interface."""
    model.set_attn_implementation("eager")
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    configs = [part.config for part in parts if part._can_set_attn_implementation()]
    for config in configs:
        is_tower = config.get_text_config() is not model.config.get_text_config()
        config._attn_implementation_internal = way if is_tower else _PLAIN
    try:
        yield
    finally:
        for config in configs:
            config._attn_implementation_internal = "eager"


def _attention(module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **options: Any) -> Any:
    if (ends := options.get("cu_seq_lens_q")) is None:
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    return SEGMENTED(q, k, v, ends, options.get("scaling")).transpose(1, 2), None


def _mask(**options: Any) -> Any:
    """Transformers would leave a mask out for the inputs where it hides nothing."""
    return sdpa_mask(**options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def attend_in_segments(seen: Sequence[Any], q: Any, k: Any, v: Any, ends: Any, scale: float | None) -> Any:
    """Tokens [1, heads, tokens, width] attend within runs. `seen` has each recording's `ends`, from 0."""
    if all(len(each) == 2 for each in seen):
        return functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=q.size(1) > k.size(1))
    longest, count, ends = max(int(np.diff(each).max()) for each in seen), q.size(2), ends.long()
    starts, ends, tokens = ends[:-1], ends[1:], torch.arange(count)
    torch._assert_async((ends - starts <= longest).all(), "a window is longer than any that the build saw")
    places = starts[:, None] + torch.arange(longest)  # [runs, longest]
    inside = places < ends[:, None]
    places = torch.where(inside, places, 0)
    q, k, v = (x[0].transpose(0, 1)[places].transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, inside[:, None, None], scale=scale)
    run = torch.zeros_like(tokens).scatter(0, starts, 1).cumsum(0) - 1
    return out.transpose(1, 2).flatten(0, 1)[run * longest + tokens - starts[run]].transpose(0, 1)[None]


def window_ends(seen: Sequence[Any], grids: Sequence[Sequence[int]] | None, grid: Any) -> torch.Tensor:
    """Makes a list that the tower builds in Python, if it has the ends of square windows over the grid."""

    def cells(library: Any, size: Sequence[Any], side: int) -> Any:
        """How many lie in each window and those before it. The library is NumPy or torch."""
        down, across = ((n - library.arange((n + side - 1) // side) * side).clip(max=side) for n in size)
        return (down[:, None] * across).flatten().cumsum(0)

    if grids and all(each is not None and each.ndim == 1 and len(each) > 1 for each in seen):
        unit = int(seen[0][-1]) // (grids[0][0] * grids[0][1])
        for side in range(1, _LARGEST_WINDOW + 1):
            pairs = zip(seen, grids, strict=True)
            if all(each.tolist() == [0, *(cells(np, size, side) * unit)] for each, size in pairs):
                return functional.pad(cells(torch, grid.shape, side) * unit, (1, 0)).int()
    raise UnsupportedModelError("it takes or builds a table that depends on the input, by a rule not found")


for _name in (_PLAIN, _IN_SEGMENTS):
    transformers.AttentionInterface.register(_name, _attention)
    transformers.AttentionMaskInterface.register(_name, _mask)
