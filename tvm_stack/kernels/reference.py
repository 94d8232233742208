"""What each op means, in plain NumPy. Kernels are tested against these, and builds check graphs with them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tvm_stack.kernels.ops import (
    GROUP,
    PAGE_SIZE,
    Attention,
    GroupedLinear,
    HeadNorm,
    Heads,
    Linear,
    Norm,
    TopK,
)

Array = NDArray[Any]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "constant": np.float32,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "exp": np.exp,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
}


def norm(op: Norm, x: Array, *affine: Array) -> Array:
    if op.centered:
        x = x - x.mean(axis=-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + np.float32(op.epsilon))
    if op.weight:
        x = x * affine[0]
    return x + affine[-1] if op.bias else x


def round_activations(x: Array) -> Array:
    """The values that the result of Quantize stands for."""
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))).reshape(len(x), -1, GROUP)
    peak = np.maximum(np.abs(groups).max(axis=-1, keepdims=True), np.float32(1e-30))
    rounded = np.rint(groups * (np.float32(127) / peak)) * (peak / np.float32(127))
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


def narrow(x: Array, dtype: str) -> Array:
    """The values that the result of Narrow stands for."""
    kind = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    held = np.where(np.abs(x) <= float(ml_dtypes.finfo(kind).max), x, np.nan)
    return held.astype(kind).astype(np.float32)


def linear_epilogue(op: Linear, product: Array, *extras: Array, tanh_error: float = 0) -> Array:
    """The rest of a Linear, given x @ matrix.T. `extras` are the bias and the residual, where it has them."""
    functions = _FUNCTIONS | {"tanh": lambda x: np.tanh(x) + tanh_error}
    out = product + extras[0] if op.bias else product
    if op.activation:
        with np.errstate(over="ignore"):
            out = op.activation.evaluate(np.split(out, 2 if op.matrix.paired else 1, axis=1), functions)
    return out + extras[-1] if op.residual else out


def top_k(op: TopK, scores: Array) -> Array:
    return np.lexsort((-scores, ~np.isnan(scores)), axis=-1)[:, : op.k].astype(np.int32)


def grouped_linear(
    op: GroupedLinear, x: Array, chosen: Array, expert: Callable[[int], Array], *bias: Array
) -> Array:
    """`expert` gives one expert's matrix, [rows, columns]."""
    matrix = op.linear.matrix
    rows = np.repeat(x, op.k, axis=0) if op.shared_input else x.reshape(-1, matrix.columns)
    out = np.full((len(rows), matrix.outputs), np.nan, np.float32)
    for index in np.intersect1d(chosen, np.arange(op.experts)):
        taken, own = chosen.ravel() == index, [part.reshape(op.experts, -1)[index] for part in bias]
        out[taken] = linear_epilogue(op.linear, rows[taken] @ expert(int(index)).T, *own)
    return out.reshape(len(x), -1)


def empty_pool(op: Attention, pages: int) -> Array:
    dtype = "float32" if op.quantized else op.kv_dtype  # it holds what the integers stand for
    return np.full((pages, PAGE_SIZE, 2, op.k.count, op.head_dim), np.nan, dtype)


def round_heads(x: Array) -> Array:
    """The values that an int8 pool stands for."""
    exact = np.maximum(np.abs(x).max(axis=-1, keepdims=True), np.float32(1e-30)) / np.float32(127)
    mantissa, exponent = np.frexp(exact)
    scale = np.ldexp(np.ceil(mantissa * 256) / 256, exponent)  # bf16 has 8 significant bits
    return np.rint(x / scale) * scale


def attention_heads(op: Attention, inputs: list[Array]) -> tuple[Array, Array, Array]:
    """Q, K and V as [n, heads, head_dim], normalized and rotated."""
    q, k, v = (_heads(op, x, heads) for x, heads in zip(inputs, (op.q, op.k, op.v), strict=False))
    norm_weights = iter(inputs[5 if op.rotary_dim else 3 :])
    q, k = _head_norm(op.q_norm, q, norm_weights), _head_norm(op.k_norm, k, norm_weights)
    if op.rotary_dim:
        q, k = (_rotate(x, inputs[3][:, None], inputs[4][:, None]) for x in (q, k))
    return q, k, v


def attention(
    op: Attention,
    inputs: list[Array],
    plan: list[Array],
    pool: Array,
    sinks: Array | None = None,
    *,
    tokens: Array | None = None,
) -> Array:
    """Both kernels of the op. `inputs` are write_pages' parameters before the plan.

    Every token is written. With `tokens`, the result has only their rows.
    """
    positions, sequences, block_table = plan
    q, k, v = attention_heads(op, inputs)
    if op.quantized:
        k, v = round_heads(k), round_heads(v)
    pool[block_table[sequences, positions // PAGE_SIZE], positions % PAGE_SIZE] = np.stack([k, v], axis=1)

    tokens = np.arange(len(q)) if tokens is None else tokens
    starts = np.maximum(positions + 1 - op.window, 0) if op.window else np.zeros_like(positions)
    out = np.empty((len(tokens), *q.shape[1:]), np.float32)
    for sequence in np.unique(sequences[tokens]):
        rows = np.flatnonzero(sequences[tokens] == sequence)
        seen = np.arange(starts[tokens[rows]].min(), positions[tokens[rows]].max() + 1)
        cached = pool[block_table[sequence, seen // PAGE_SIZE], seen % PAGE_SIZE]
        keys, values = cached.transpose(1, 2, 0, 3).astype(np.float64, order="C")  # [heads, keys, head_dim]
        for row, token in zip(rows, tokens[rows], strict=True):
            own = slice(starts[token] - seen[0], positions[token] + 1 - seen[0])
            out[row] = _attend(op, q[token], keys[:, own], values[:, own], sinks)
    return out.reshape(len(out), -1)


def _attend(op: Attention, query: Array, keys: Array, values: Array, sinks: Array | None) -> Array:
    """One token's [heads, head_dim]."""
    with np.errstate(invalid="ignore"):
        scores = query.reshape(op.k.count, -1, op.head_dim) @ keys.swapaxes(1, 2) * op.scale
        if op.softcap:
            scores = op.softcap * np.tanh(scores / op.softcap)
        if op.sinks:
            assert sinks is not None
            scores = np.concatenate([scores, sinks.reshape(op.k.count, -1, 1)], axis=-1)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights = (weights / weights.sum(axis=-1, keepdims=True))[..., : keys.shape[1]]
        return (weights @ values).reshape(-1, op.head_dim)


def _heads(op: Attention, source: Array, heads: Heads) -> Array:
    return source[:, heads.offset + np.arange(heads.count)[:, None] * heads.stride + np.arange(op.head_dim)]


def _head_norm(op: HeadNorm | None, x: Array, weights: Iterator[Array]) -> Array:
    if op is None:
        return x
    x = norm(Norm(x.shape[-1], op.epsilon), x)
    return x * (next(weights) + np.float32(op.offset)) if op.weight else x


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    half = cos.shape[-1] // 2
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    rotated = x[..., : 2 * half] * cos + np.concatenate([-high, low], axis=-1) * sin
    return np.concatenate([rotated, rest], axis=-1)
