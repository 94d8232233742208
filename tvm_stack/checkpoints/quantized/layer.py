"""What the quantized layouts share: a matrix is (levels - zeros) * scales, from several tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tvm_stack.checkpoints.checkpoint import ALL, Computed, Encoding, LazyTensor, Reader
from tvm_stack.errors import SourceError, UnsupportedModelError

Tensors = dict[str, LazyTensor]


class UnknownKindError(Exception):
    """The message names the kind of quantization."""


@dataclass(frozen=True)
class Layer:
    """Takes one matrix's tensors out of the checkpoint's."""

    name: str
    tensors: Tensors
    found: LazyTensor

    def optional(self, suffix: str) -> LazyTensor | None:
        return self.tensors.pop(f"{self.name}.{suffix}", None)

    def take(self, suffix: str, dtypes: tuple[str, ...] = ()) -> LazyTensor:
        if not (tensor := self.optional(suffix)):
            raise SourceError(
                f"{self.found.file} has {self.found.key}, but the checkpoint lacks {self.name}.{suffix}. "
                "Download or copy it again."
            )
        if dtypes and (tensor.dtype not in dtypes or len(tensor.shape) != 2):
            raise UnsupportedModelError(
                f"The tensor {tensor.key} in {tensor.file} is {tensor.dtype} {list(tensor.shape)}, where "
                f"this quantization needs a matrix of {' or '.join(dtypes)}. Build from a float checkpoint."
            )
        return tensor

    def require(self, holds: bool, *tensors: LazyTensor | None) -> None:
        if not holds:
            shapes = ", ".join(f"{tensor.key} {list(tensor.shape)}" for tensor in tensors if tensor)
            raise SourceError(
                f"The tensors {shapes} in {self.found.file} do not fit each other and the "
                "quantization_config. Check that config.json belongs with these weights."
            )


Unpacker = tuple[tuple[str, ...], Callable[[Layer], LazyTensor]]  # the suffixes that mark a matrix, and how


def fields_of(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned fields along the last axis, lowest bits first."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def affine(
    stored: LazyTensor,
    name: str,
    shape: tuple[int, int],
    bits: int | None,
    levels: Reader,
    scales: Reader,
    zeros: Reader | None,
    groups: Callable[[], torch.Tensor],
) -> LazyTensor:
    """(levels - zeros) * scales. Those two are [rows, groups], and `groups` gives each column's.

    With `bits`, the levels are signed integers of that size.
    """

    def spread(rows: slice) -> torch.Tensor:
        return scales(rows).float()[:, groups()]

    def values(rows: slice) -> torch.Tensor:
        return (levels(rows).float() - (zeros(rows).float()[:, groups()] if zeros else 0)) * spread(rows)

    exact = None
    if bits:
        index, wide = groups(), scales(ALL).float()
        aligned = torch.equal(index, index[torch.arange(len(index)) // 32 * 32])
        if aligned and torch.equal(wide, wide.half().float()):
            least, most = map(int, zeros(ALL).aminmax()) if zeros else (0, 0)
            low, high = -(1 << bits - 1) - most, (1 << bits - 1) - 1 - least
            exact = "q4" if low >= -8 and high <= 7 else "q8" if low >= -128 and high <= 127 else None
    return Computed(stored.file, stored.key, shape, "F32", values, spread, encoding=Encoding(name, exact))


def even_groups(columns: int, size: int) -> torch.Tensor:
    return torch.arange(columns) // (size if size > 0 else columns)
