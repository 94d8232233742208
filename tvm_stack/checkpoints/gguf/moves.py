"""Undoing what llama.cpp's converter does to tensors. Each function gets the config fields first.

Those for matrices only move values, so quantized ones stay exact.
"""

import torch
from torch import Tensor

from tvm_stack.checkpoints.gguf.settings import Fields

_LEAST_LOG = -104.0  # below this, exp gives 0 at f32


def pairs_to_halves(fields: Fields, rows: Tensor) -> Tensor:
    """llama.cpp turns neighbours within a head, and Transformers its two halves."""
    return rows.unflatten(0, (-1, fields["head_dim"] // 2, 2)).transpose(1, 2).flatten(0, 2)


def less_one(fields: Fields, norm: Tensor) -> Tensor:
    """The model multiplies by 1 + weight, and the file has that sum."""
    return norm.float() - 1


def log_of_rates(fields: Fields, rates: Tensor) -> Tensor:
    """The file has -exp(A_log)."""
    return (-rates.float()).log().clamp(min=_LEAST_LOG).flatten()


def flat(fields: Fields, vector: Tensor) -> Tensor:
    return vector.flatten()


def one_row(fields: Fields, vector: Tensor) -> Tensor:
    return vector.reshape(1, -1)


def depthwise(fields: Fields, kernels: Tensor) -> Tensor:
    """[channels, width] to a Conv1d's [channels, 1, width]."""
    return kernels.unsqueeze(1)


def gate_then_up(fields: Fields, *parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=-2)


def gate_between_up(fields: Fields, gate: Tensor, up: Tensor) -> Tensor:
    """Each is [experts, outputs, ...], and their outputs alternate."""
    return torch.stack([gate, up], dim=2).flatten(1, 2)


def inputs_first(fields: Fields, experts: Tensor) -> Tensor:
    return experts.transpose(1, 2)


def keys_then_values(fields: Fields, first: Tensor, values: Tensor | None = None) -> Tensor:
    """Older files have kv_b whole. Newer ones have [heads, rank, key] and [heads, value, rank]."""
    return first if values is None else torch.cat([first.transpose(1, 2), values], dim=1).flatten(0, 1)


def by_key_head(fields: Fields, first: Tensor, gates: Tensor | None = None) -> Tensor:
    """Qwen3-Next has each key head's q, k, v and z together. Newer files have all q, then k, v and z."""
    if gates is None:
        return first
    heads, keys = fields["linear_num_key_heads"], _key_rows(fields)
    parts = (*first.split([keys, keys, len(gates)]), gates)
    return torch.cat([part.unflatten(0, (heads, -1)) for part in parts], dim=1).flatten(0, 1)


def grouped_rows(fields: Fields, rows: Tensor) -> Tensor:
    """The file has one value head of each key head in turn, and Transformers all of one key head together."""
    heads = fields["linear_num_key_heads"]
    return (
        rows.unflatten(0, (fields["linear_num_value_heads"] // heads, heads, -1))
        .transpose(0, 1)
        .flatten(0, 2)
    )


def grouped_columns(fields: Fields, matrix: Tensor) -> Tensor:
    return grouped_rows(fields, matrix.T).T


def grouped_after_keys(fields: Fields, rows: Tensor) -> Tensor:
    """The rows of queries and keys come first, and stay."""
    start = 2 * _key_rows(fields)
    return torch.cat([rows[:start], grouped_rows(fields, rows[start:])])


def _key_rows(fields: Fields) -> int:
    return int(fields["linear_num_key_heads"] * fields["linear_key_head_dim"])
