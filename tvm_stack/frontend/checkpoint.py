"""A checkpoint's tensors, read one slice at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tvm_stack.errors import SourceError

_SLICE_ELEMENTS = 1 << 22
ALL = slice(None)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that stays on disk. Subclasses decode, rearrange or amend it as it is read."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it

    def read(self, rows: slice = ALL) -> torch.Tensor:
        """A range of the first axis."""
        raise NotImplementedError

    @property
    def piecewise(self) -> bool:
        """Whether reading some rows is cheaper than reading all, which may then be too large."""
        return True

    def slices(self, transposed: bool = False, flat: bool = False) -> Iterator[NDArray[np.float32]]:
        """The tensor as f32, a bounded number of rows at a time.

        With `flat`, the first axis counts experts, and each one's rows follow those of the one before.
        """
        for block in self._blocks(whole=transposed and not flat):
            for tensor in block if flat else [block]:
                for rows in _split(tensor.T if transposed else tensor):
                    values = rows.float().contiguous().numpy()
                    if not np.isfinite(values).all():
                        raise SourceError(
                            f"The tensor {self.key} in {self.file} holds NaN or infinity; it is damaged."
                        )
                    yield values

    def _blocks(self, whole: bool) -> Iterator[torch.Tensor]:
        if whole or not self.shape or not self.piecewise:
            yield torch.atleast_1d(self.read())
            return
        step = _rows_in_slice(self.shape)
        for start in range(0, self.shape[0], step):
            yield self.read(slice(start, min(start + step, self.shape[0])))


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """An entry of a safetensors file, which is opened for each read so that its pages do not stay mapped."""

    def read(self, rows: slice = ALL) -> torch.Tensor:
        with safe_open(self.file, "pt") as tensors:
            return take(tensors.get_tensor(self.key), rows)


def take(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    return tensor if rows == ALL else tensor[rows]


def _rows_in_slice(shape: tuple[int, ...]) -> int:
    return max(_SLICE_ELEMENTS // max(math.prod(shape[1:]), 1), 1)


def _split(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.split(_rows_in_slice(tensor.shape))


def list_tensors(files: list[Path]) -> dict[str, LazyTensor]:
    found: dict[str, LazyTensor] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():
                    entry = tensors.get_slice(key)
                    found[key] = StoredTensor(file, key, tuple(entry.get_shape()), entry.get_dtype())
        except (SafetensorError, OSError) as error:
            raise SourceError(
                f"{file} is not a whole safetensors file ({error}). Download or copy it again."
            ) from error
    return found
