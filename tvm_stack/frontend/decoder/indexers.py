"""Layers that attend only to the keys that an indexer ranks highest, as in DeepSeek V3.2.

In a text no longer than the indexer's budget, it chooses every key. So such a model is built without its
indexers, and with that budget as its context.
"""

import contextlib
import sys
import typing
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers.masking_utils import causal_mask_function

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.decoder.masks import Mask

_BUDGETS = "index_topk", "indexer_budget"  # the keys of config.json that count the chosen tokens
_MASK_MAKER = "build_attention_mask_from_topk"
# Stands in for an indexer's choice. A layer that borrows another's refuses None, and as an option it is off.
_NO_CHOICE = False


def context_with_indexers(config: Any, context: int) -> int:
    """The longest text, up to `context`, in which any indexers choose every key."""
    if "indexed_attention" not in (getattr(config, "layer_types", None) or ()):
        return context
    key = next((name for name in _BUDGETS if getattr(config, name, None)), None)
    if key is None:
        raise UnsupportedModelError(
            f"its layers choose their keys with an indexer, and its config has no {' or '.join(_BUDGETS)}"
        )
    budget: int = getattr(config, key)
    if budget < context:
        warnings.warn(
            f"The context is {budget} tokens, not {context}. In a longer text this model attends only to "
            f"the keys that an indexer chooses ({key} in config.json), which tvmstack cannot do.",
            stacklevel=2,
        )
    return min(budget, context)


@contextlib.contextmanager
def without_indexers(model: torch.nn.Module) -> Iterator[None]:
    """Within it, layers that have or borrow an indexer get a causal mask."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            file, indexer = sys.modules[type(module).__module__], getattr(module, "indexer", None)
            if isinstance(indexer, torch.nn.Module) and hasattr(file, _MASK_MAKER):
                results = typing.get_type_hints(indexer.forward).get("return")
                several = typing.get_origin(results) is tuple
                choice = (_NO_CHOICE,) * len(typing.get_args(results)) if several else _NO_CHOICE
                stack.enter_context(mock.patch.object(indexer, "forward", return_value=choice))
                stack.enter_context(
                    mock.patch.object(file, _MASK_MAKER, return_value=Mask(causal_mask_function))
                )
        yield
