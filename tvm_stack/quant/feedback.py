"""Rounding a matrix so that its outputs on sample inputs change least.

The rounding is GPTQ's (Frantar et al., 2022), with columns in the order of their inputs' size and the groups
left in place. Before it, a ridge regression moves the matrix towards the outputs that are wanted.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tvm_stack.formats import Format, groups_of
from tvm_stack.quant.products import add_product, in_blocks

_BLOCK = 64  # columns whose errors are passed on in one matmul
_DAMPING = 0.01  # this share of the Hessian's diagonal is added to it
_SHRINKAGE = 3  # more damping: this times columns over samples


class Moments:
    """Sums over samples of inputs x, and of the outputs y that are wanted for them."""

    def __init__(self, rows: int, columns: int) -> None:
        self.count = 0
        self.inputs = torch.zeros(columns, columns)  # x.T @ x
        self.outputs = torch.zeros(columns, rows)  # x.T @ y

    def add(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.count += len(x)
        add_product(self.outputs, x.T, y)
        half = x.shape[1] // 2  # it is symmetric, which saves a quarter
        add_product(self.inputs[:half], x.T[:half], x)
        add_product(self.inputs[half:, half:], x.T[half:], x[:, half:])
        self.inputs[half:, :half] = self.inputs[:half, half:].T


def round_with_feedback(values: torch.Tensor, moments: Moments, form: Format) -> list[NDArray[Any]]:
    """Gives the arrays that store the matrix in that integer format."""
    codec = groups_of(form)
    columns, energy = values.shape[1], moments.inputs.diagonal()
    order = energy.argsort(descending=True, stable=True)
    # Few samples show correlations that are not there, so the diagonal counts for more.
    typical = energy[energy > 0].median()
    damping = (_DAMPING + _SHRINKAGE * columns / moments.count) * (energy + typical) / 2
    backwards = order.flip(0)
    hessian = moments.inputs[backwards][:, backwards]
    hessian.diagonal().add_(damping[backwards])
    factor = torch.linalg.cholesky(hessian)
    # The damping holds the regression near the matrix's own values.
    pull = torch.addcmul(moments.outputs, damping[:, None], values.T)
    target = _solve(pull[backwards], factor).flip(0).contiguous()

    # With the Hessian as U D U.T, the loss is the sum of D[j] * (column j's rounding error)**2.
    pivots, restore = factor.diagonal().flip(0), order.argsort()
    upper = factor.flip(0, 1).div_(pivots)
    stored = codec.choose_factors(target[restore].T.contiguous().numpy(), pivots[restore].square().numpy())
    (scales,) = stored.values()
    by_group = scales.T.astype(np.float32, order="C")
    levels = _round(target, upper, by_group, (order // form.group_size).tolist(), codec.rounded_range)
    return codec.pack(levels[restore.numpy()].T, stored)


def _solve(right: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """Overwrites `right` with `torch.cholesky_solve`'s result. That would copy the factor in each block."""

    def solve(part: slice) -> None:
        half = torch.linalg.solve_triangular(factor, right[:, part], upper=False)
        right[:, part] = torch.linalg.solve_triangular(factor.T, half, upper=True)

    in_blocks(solve, right.shape[1], factor.numel())
    return right


def _round(
    target: torch.Tensor, upper: torch.Tensor, scale: NDArray[Any], groups: list[int], limits: tuple[int, int]
) -> NDArray[np.int8]:
    """Arrays are transposed: a row here is a matrix column, and `groups` gives its row of `scale`."""
    inverses = np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)
    levels, errors = np.empty(target.shape, np.int8), torch.empty_like(target)
    exact, made = target.numpy(), errors.numpy()
    for start in range(0, len(target), _BLOCK):
        end = min(start + _BLOCK, len(target))
        wanted = add_product(target[start:end].clone(), upper[:start, start:end].T, errors[:start])
        for row, weights, j in zip(wanted, upper[start:end, start:end].T, range(start, end), strict=True):
            value = row.addmv_(errors[start:j].T, weights[: j - start]).numpy()
            levels[j] = rounded = np.rint(value * inverses[groups[j]]).clip(*limits)
            made[j] = exact[j] - rounded * scale[groups[j]]
    return levels
