"""Rounding a matrix so that its outputs on sample inputs change least.

The rounding is GPTQ's (Frantar et al., 2022), with columns in the order of their inputs' size and the groups
left in place. Before it, a ridge regression may move the matrix towards the outputs that are wanted.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tvm_stack.formats import Format, groups_of
from tvm_stack.formats.groups import GroupCodec
from tvm_stack.quant.products import add_product, in_blocks, product

_BLOCK = 64  # columns whose errors are passed on in one matmul
_DAMPING = 0.01  # this share of the Hessian's diagonal is added to it
_SHRINKAGE = 3  # more damping: this times columns over samples
# Columns that share a Hessian. Its cost grows with their cube, and more of them than samples gain little.
_NARROWEST_PANEL, _WIDEST_PANEL = 2048, 8192
_SEARCH_COST = 1000  # finding a weight's scale takes as long as about this many multiplications


def round_with_feedback(
    values: torch.Tensor, x: torch.Tensor, missing: torch.Tensor | None, form: Format
) -> list[NDArray[Any]]:
    """Gives the arrays that store the [rows, columns] matrix in that quantized format.

    `x` is [samples, columns]. `missing` is [samples, rows]: the wanted outputs less x @ values.T. It is
    overwritten. Raises FloatingPointError if the samples are too large for f32.
    """
    codec, columns, levels, scales = groups_of(form), values.shape[1], [], []
    panels = -(-columns // min(max(len(x), _NARROWEST_PANEL), _WIDEST_PANEL))
    width = -(-columns // (panels * form.group_size)) * form.group_size
    for start in range(0, columns, width):
        own, inputs = values[:, start : start + width], x[:, start : start + width]
        found, scale = _round_panel(own, inputs, missing, codec)
        levels.append(found)
        scales.append(scale)
        if missing is not None and start + width < columns:  # later panels make up for this one's error
            rounded = found * scale.astype(np.float32).repeat(form.group_size, axis=1)[:, : found.shape[1]]
            add_product(missing, inputs, (own - torch.from_numpy(rounded)).T)
    return codec.pack(np.concatenate(levels, axis=1), {codec.scale[0]: np.concatenate(scales, axis=1)})


def _round_panel(
    values: torch.Tensor, x: torch.Tensor, missing: torch.Tensor | None, codec: GroupCodec
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The levels [rows, columns] and the scales [rows, groups]."""
    samples, columns = x.shape
    energy = x.square().sum(dim=0)
    if not (energy.isfinite().all() and (missing is None or missing.isfinite().all())):
        raise FloatingPointError
    # Few samples show correlations that are not there, so the diagonal counts for more.
    typical = energy[energy > 0].median().nan_to_num(nan=1)
    damping = (_DAMPING + _SHRINKAGE * columns / samples) * (energy + typical) / 2
    order = energy.argsort(descending=True, stable=True)
    backwards, restore = order.flip(0), order.argsort()
    inputs = x.index_select(1, backwards)
    hessian = _lower_gram(inputs)
    hessian.diagonal().add_(damping[backwards])
    factor = torch.linalg.cholesky(hessian)
    if missing is not None:  # the damping holds the regression near the matrix's own values
        values = values + _solve(product(inputs.T, missing), factor)[backwards.argsort()].T

    # With the Hessian as U D U.T, the loss is the sum of D[j] * (column j's rounding error)**2.
    pivots = factor.diagonal().flip(0)
    upper = factor.flip(0, 1).div_(pivots)
    scales = _scales(values.numpy(), pivots[restore].square().numpy(), codec)
    groups = (order // codec.format.group_size).tolist()
    target, by_group = values.T.contiguous()[order], scales.T.astype(np.float32, order="C")
    levels = _round(target, upper, by_group, groups, codec)
    return torch.from_numpy(levels)[restore].T.contiguous().numpy(), scales


def _lower_gram(x: torch.Tensor) -> torch.Tensor:
    """x.T @ x on and below the diagonal, which is all that a Cholesky factorization reads."""
    out = x.new_zeros(x.shape[1], x.shape[1])
    in_blocks(lambda part: out[part, : part.stop].addmm_(x.T[part], x[:, : part.stop]), len(out), x.numel())
    return out


def _solve(right: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """Overwrites `right` with `torch.cholesky_solve`'s result. That would copy the factor in each block."""

    def solve(part: slice) -> None:
        half = torch.linalg.solve_triangular(factor, right[:, part], upper=False)
        right[:, part] = torch.linalg.solve_triangular(factor.T, half, upper=True)

    in_blocks(solve, right.shape[1], factor.numel())
    return right


def _scales(values: NDArray[Any], importance: NDArray[Any], codec: GroupCodec) -> NDArray[Any]:
    (factor,), (rows, columns) = codec.scale, values.shape
    scales = np.empty((rows, factor.count(columns)), factor.dtype)

    def search(part: slice) -> None:
        scales[part] = codec.choose_factors(values[part], importance)[factor]

    in_blocks(search, rows, columns * _SEARCH_COST)
    return scales


def _round(
    target: torch.Tensor, upper: torch.Tensor, scale: NDArray[Any], groups: list[int], codec: GroupCodec
) -> NDArray[Any]:
    """Arrays are transposed: a row here is a matrix column, and `groups` gives its row of `scale`."""
    inverses = np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)
    levels = np.empty(target.shape, np.float32 if codec.float_levels else np.int8)
    errors = torch.empty_like(target)
    exact, made = target.numpy(), errors.numpy()
    for start in range(0, len(target), _BLOCK):
        end = min(start + _BLOCK, len(target))
        wanted = add_product(target[start:end].clone(), upper[:start, start:end].T, errors[:start])
        for row, weights, j in zip(wanted, upper[start:end, start:end].T, range(start, end), strict=True):
            value = row.addmv_(errors[start:j].T, weights[: j - start]).numpy()
            value *= inverses[groups[j]]
            levels[j] = value = codec.nearest(value)
            np.subtract(exact[j], np.multiply(value, scale[groups[j]], out=value), out=made[j])
    return levels
