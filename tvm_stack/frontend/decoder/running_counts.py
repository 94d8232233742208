"""Counts that run over a text, as by which RoBERTa numbers the tokens that are not padding."""

import functools

import torch
from torch import fx

from tvm_stack.frontend.decoder.interfaces import attend
from tvm_stack.frontend.decoder.rewriting import rewrite
from tvm_stack.frontend.decoder.token_axis import COPIES, numbers_tokens, op_name, token_axes
from tvm_stack.frontend.torch.context import argument

_COUNTING_HEAD = 16  # elements; a size that every kernel takes whole


def replace_running_counts(graph: fx.Graph) -> None:
    """Makes attention of each count of the tokens so far that pass a test, such as not being padding."""
    for node in list(graph.nodes):
        if op_name(node) == "cumsum" and not numbers_tokens(node) and _holds_flags(node.args[0]):
            value = node.meta["val"]
            others = [size for size in value.shape if isinstance(size, int)]
            if token_axes(value) == [argument(node, "dim") % value.dim()] and set(others) <= {1}:
                rewrite(node, functools.partial(_running_count, value.dtype), node.args[0])


def _holds_flags(node: fx.Node) -> bool:
    return node.meta["val"].dtype == torch.bool or (op_name(node) in COPIES and _holds_flags(node.args[0]))


def _running_count(dtype: torch.dtype, flags: torch.Tensor) -> torch.Tensor:
    """With equal scores, attention gives the mean of the values so far, and the KV cache remembers them.

    A value is a token's flag, negated, and then ones. An int8 cache rounds both alike, so their ratio is
    exact.
    """
    missing = 1 - flags.float().reshape(1, 1, -1, 1)
    values = torch.cat([missing, torch.ones_like(missing).expand(-1, -1, -1, _COUNTING_HEAD - 1)], dim=-1)
    means = attend(torch.zeros_like(values), values, values, 1.0)[0, :, 0]
    tokens = (torch.arange(values.shape[2]) + 1).float()
    return (tokens - (means[:, 0] / means[:, 1] * tokens).round()).to(dtype).reshape(flags.shape)
