"""Matmuls on all cores within `one_thread`. Shapes alone decide the blocks, and so the bits."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tvm_stack.support.host import usable_cores

_BLOCK = 128  # rows or columns of a result
_LEAST_WORK = 1 << 24  # multiplications; fewer are not worth a thread


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return add_product(a.new_zeros(len(a), b.shape[1]), _aligned(a), _aligned(b))


def wide_product(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """x @ rows.T, summed in f64. Rounded to f32, it is nearly always the same on any processor."""
    out, wide = x.new_empty(len(x), len(rows)), x.double()
    in_blocks(lambda part: out[:, part].copy_(wide @ rows[part].double().T), len(rows), x.numel())
    return out


def add_product(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """out += a @ b"""
    if len(out) >= out.shape[1]:
        in_blocks(lambda part: out[part].addmm_(a[part], b), len(out), b.numel())
    else:
        in_blocks(lambda part: out[:, part].addmm_(a, b[:, part]), out.shape[1], a.numel())
    return out


def in_blocks(work: Callable[[slice], object], length: int, cost: int) -> None:
    """Calls `work` on parts of range(length), of which each element takes `cost` multiplications."""
    if length * cost < _LEAST_WORK or torch.get_num_threads() > 1:
        work(slice(None))
        return
    blocks = [slice(start, start + _BLOCK) for start in range(0, length, _BLOCK)]
    list(_pool(os.getpid()).map(work, blocks))


class SharedMatmuls(TorchDispatchMode):
    """Spreads over all cores the matmuls of code that is not ours, and of its backward pass."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default:
            return product(args[0].detach(), args[1].detach())
        if op is torch.ops.aten.addmm.default and not kwargs:
            return product(args[1].detach(), args[2].detach()).add_(args[0].detach())
        return op(*args, **(kwargs or {}))


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """MKL may order a sum by its operands' addresses, and those of NumPy's arrays vary."""
    return x if x.untyped_storage().resizable() else x.clone()


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """A forked child needs its own pool."""
    return ThreadPoolExecutor(usable_cores(), "matmul", _start_thread)


def _start_thread() -> None:
    torch.get_num_threads()  # a thread's first use would otherwise take the process's count, later
    torch.set_num_threads(1)
