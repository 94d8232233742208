"""Settings that act only when Transformers generates with a cache, which the trace and the check lack."""

import warnings
from collections.abc import Sequence
from typing import Any

from transformers.cache_utils import get_layer_types_and_kwargs

from tvm_stack.errors import UnsupportedModelError

# Each such key of config.json, with the value under which a cache changes nothing.
CACHE_SETTINGS = {"recurrent_kv_cache_mode": "per_loop"}


def refuse_cache_settings(config: Any) -> None:
    for name, exact in CACHE_SETTINGS.items():
        if (value := getattr(config, name, exact)) != exact:
            raise UnsupportedModelError(
                f"its config.json sets {name} to {value!r}, by which an answer depends on where the prompt "
                f"ended. Set it to {exact!r}, which computes what a pass over the whole text does"
            )


def context_with_cache(config: Any, windows: Sequence[int], context: int) -> int:
    """The longest text, up to `context`, for which Transformers' cache keeps every key that a mask shows.

    `windows` has the window of each attention's mask, or 0 for none. The cache takes its own from the
    config, even where the model's code ignores that key.
    """
    kept = [layer.get("sliding_window") or context for layer in get_layer_types_and_kwargs(config)[1]]
    shown = [window or context for window in windows]
    if len(kept) != len(
        shown
    ):  # layers run in a loop or share their keys, so only the narrowest can be paired
        kept, shown = [min(kept, default=context)], [min(shown, default=context)]
    limit: int = min(
        (size for size, window in zip(kept, shown, strict=True) if size < window), default=context
    )
    if limit < context:
        key = "sliding_window" if getattr(config, "sliding_window", None) == limit else "attention_chunk_size"
        warnings.warn(
            f"The context is {limit} tokens, not {context}. Transformers applies the {key} of config.json "
            "to this model as it generates but not as it reads a prompt, so a longer text has no one "
            "right answer. For full attention over the whole context, remove that key.",
            stacklevel=2,
        )
    return limit
