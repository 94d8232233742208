"""What each op of `dense_ops` means, in plain NumPy."""

from collections.abc import Iterator

import numpy as np

from tvm_stack.formats import FORMATS
from tvm_stack.kernels.dense_ops import BatchMatmul, DenseAttention, GroupedConv, Patches, Window
from tvm_stack.kernels.ops import Heads, Linear, Matrix
from tvm_stack.kernels.reference import Array, linear_epilogue


def dense_attention(op: DenseAttention, q: Array, k: Array, v: Array, bias: Array | None = None) -> Array:
    batch, queries, _ = q.shape
    q = _heads(q, op.q, op.head_dim)
    k = np.repeat(_heads(k, op.k, op.head_dim), op.q.count // op.k.count, axis=1)
    v = np.repeat(_heads(v, op.v, op.value_dim), op.q.count // op.v.count, axis=1)
    with np.errstate(over="ignore", invalid="ignore"):
        # In f32, where the lowest float absorbs any score.
        scores = q @ k.swapaxes(-1, -2) * np.float32(op.scale)
        if bias is not None:
            scores = scores + bias
        if op.causal:
            scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, np.float32(-np.inf))
        peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - peak)
        out = weights @ v / weights.sum(axis=-1, keepdims=True)
    if op.zero_empty_rows:
        out = np.where(peak == -np.inf, np.float32(0), out)
    result: Array = out.swapaxes(1, 2).reshape(batch, queries, op.q.count * op.value_dim)
    return result


def batch_matmul(op: BatchMatmul, a: Array, b: Array) -> Array:
    return a @ (b.swapaxes(1, 2) if op.transposed else b)


def patches(op: Patches, x: Array, out_size: tuple[int, int]) -> Array:
    return np.concatenate(list(_taps(op.window, x, out_size)), axis=-1)


def grouped_conv(op: GroupedConv, x: Array, weight: Array, *rest: Array | tuple[int, int]) -> Array:
    """`rest` is the bias, if there is one, and then `out_size`."""
    *bias, (height, width) = rest
    inputs = op.channels // op.groups
    weights = weight.reshape(-1, inputs, op.groups, op.outputs // op.groups).swapaxes(1, 2)
    out = np.zeros((op.groups, len(x) * height * width, op.outputs // op.groups), np.float32)
    for tap, matrices in zip(_taps(op.window, x, (height, width)), weights, strict=True):
        out += tap.reshape(-1, op.groups, inputs).swapaxes(0, 1) @ matrices
    linear = Linear(Matrix(op.outputs, inputs, FORMATS["f32"]), op.bias, op.activation)
    out = linear_epilogue(linear, out.swapaxes(0, 1).reshape(-1, op.outputs), *map(np.asarray, bias))
    return out.reshape(len(x), height, width, op.outputs)


def _heads(source: Array, heads: Heads, size: int) -> Array:
    """[batch, heads, tokens, size]."""
    columns = heads.offset + np.arange(heads.count)[:, None] * heads.stride + np.arange(size)
    return source[..., columns].swapaxes(1, 2)


def _taps(window: Window, x: Array, out_size: tuple[int, int]) -> Iterator[Array]:
    """For each place in the window, what every output pixel sees there."""
    padded = np.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))  # index -1 is then a zero

    def indices(axis: int, tap: int) -> Array:
        found = np.arange(out_size[axis]) * window.strides[axis] + tap * window.dilations[axis]
        found = found - window.before[axis]
        return np.where((found >= 0) & (found < x.shape[1 + axis]), found, -1)

    for row, column in np.ndindex(*window.size):
        yield padded[:, indices(0, row)[:, None], indices(1, column)]
