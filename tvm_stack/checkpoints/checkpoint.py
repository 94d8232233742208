"""A checkpoint's tensors, read one slice at a time."""

import functools
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tvm_stack.artifact.weights import HeadRows
from tvm_stack.errors import SourceError
from tvm_stack.formats.groups import narrowest_holding

_SLICE_ELEMENTS = 1 << 22
_MAPPED_BYTES = 256 << 20  # how much of a pickled file is read before its pages are let go
ALL = slice(None)
FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()} | {
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}

Reader = Callable[[slice], torch.Tensor]
COLUMNS = "columns"  # each value's column, in the order in which the groups that share a scale are adjacent


@dataclass(frozen=True)
class Encoding:
    """How a tensor came quantized."""

    name: str
    exact: str | None = None  # the smallest quantized format of ours that holds its values


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that stays on disk. Subclasses decode, rearrange or amend it as it is read."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    encoding: Encoding | None = field(default=None, kw_only=True)

    def read(self, rows: slice = ALL) -> torch.Tensor:
        """A range of the first axis."""
        raise NotImplementedError

    def read_factor(self, name: str, rows: slice) -> torch.Tensor:
        """That factor of the `exact` format, or `COLUMNS`, for each value that `read` gives."""
        raise NotImplementedError

    def heads(self, rows: HeadRows) -> "LazyTensor":
        """Those rows of a matrix, as [heads, rows, columns]."""
        return rearranged(self, rows.of)

    def factor(self, name: str) -> "LazyTensor":
        read = functools.partial(self.read_factor, name)
        return Computed(self.file, self.key, self.shape, "F32", read, self.read_factor, self.piecewise)

    @property
    def piecewise(self) -> bool:
        """Whether reading some rows is cheaper than reading all, which may then be too large."""
        return True

    def column_places(self, transposed: bool) -> NDArray[np.int64]:
        """`COLUMNS` of the matrix, or of each expert's: [matrices, columns]. It is -1 where rows disagree."""
        places = self.factor(COLUMNS)
        if len(self.shape) == 2 and self.piecewise and not transposed:  # its rows are as they are stored
            return places.read(slice(0, 1)).long().numpy()
        blocks = places._blocks(whole=len(self.shape) == 2)
        ranges = (block.aminmax(dim=-1 if transposed else -2) for block in blocks)
        return torch.vstack([low.where(low == high, -1) for low, high in ranges]).long().numpy()

    def regrouped_slices(self, transposed: bool, flat: bool) -> Iterator[NDArray[np.float32]]:
        """`slices`, with each matrix's columns in the order of `COLUMNS`."""
        orders, start = self.column_places(transposed).argsort(axis=1), 0
        for rows in self.slices(transposed, flat):
            yield rows.take(orders[start // self.shape[-1 if transposed else -2]], axis=1)
            start += len(rows)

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
        height = _rows_in_slice(self.shape)
        for start in range(0, self.shape[0], height):
            yield self.read(slice(start, min(start + height, self.shape[0])))


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """An entry of a safetensors file, which is opened for each read so that its pages do not stay mapped."""

    def read(self, rows: slice = ALL) -> torch.Tensor:
        with safe_open(self.file, "pt") as tensors:
            return take(tensors.get_tensor(self.key), rows)


@dataclass(frozen=True)
class Computed(LazyTensor):
    """A function of other tensors."""

    values: Reader
    factors: Callable[[str, slice], torch.Tensor] | None = None
    by_rows: bool = True

    @property
    def piecewise(self) -> bool:
        return self.by_rows

    def read(self, rows: slice = ALL) -> torch.Tensor:
        return self.values(rows)

    def read_factor(self, name: str, rows: slice) -> torch.Tensor:
        assert self.factors
        return self.factors(name, rows)


def rearranged(tensor: LazyTensor, move: Callable[[torch.Tensor], torch.Tensor]) -> LazyTensor:
    """The same values in other places."""
    return joined([tensor], move)


def joined(tensors: list[LazyTensor], move: Callable[..., torch.Tensor], by_rows: bool = False) -> LazyTensor:
    """The values of several tensors in one. With `by_rows`, `move` leaves the first axis alone."""

    def moved(sources: list[LazyTensor], rows: slice) -> torch.Tensor:
        if by_rows:
            return move(*(source.read(rows) for source in sources))
        return take(move(*(source.read() for source in sources)), rows)

    first = tensors[0]
    return Computed(
        first.file,
        " and ".join(tensor.key for tensor in tensors),
        tuple(move(*(torch.empty(tensor.shape, device="meta") for tensor in tensors)).shape),
        common_dtype(tensors),
        lambda rows: moved(tensors, rows),
        lambda name, rows: moved([tensor.factor(name) for tensor in tensors], rows),
        by_rows,
        encoding=common_encoding(tensors),
    )


def common_dtype(tensors: list[LazyTensor]) -> str:
    """An integer input stays visible, so that it is refused as it would be alone."""
    types = sorted({tensor.dtype for tensor in tensors}, key=lambda name: name in FLOAT_TYPES)
    return types[0] if len(types) == 1 or types[0] not in FLOAT_TYPES else "F32"


def common_encoding(tensors: list[LazyTensor]) -> Encoding | None:
    names = sorted({tensor.encoding.name for tensor in tensors if tensor.encoding})
    formats = {tensor.encoding.exact if tensor.encoding else None for tensor in tensors}
    exact = None if None in formats else narrowest_holding(filter(None, formats))
    return Encoding(" and ".join(names), exact) if names else None


class _Pickles:
    """The files that `torch.save` wrote for one checkpoint. Only one is open at a time."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._tensors: dict[str, torch.Tensor] = {}
        self._mapped, self._touched = False, 0

    def entries(self, file: Path) -> Iterator[LazyTensor]:
        self._open(file)
        for key, tensor in self._tensors.items():
            dtype = _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
            yield Computed(file, key, tuple(tensor.shape), dtype, functools.partial(self._read, file, key))

    def _read(self, file: Path, key: str, rows: slice) -> torch.Tensor:
        if file != self._file or (self._mapped and self._touched > _MAPPED_BYTES):
            self._open(file)
        tensor = take(self._tensors[key].detach(), rows)
        self._touched += tensor.nbytes
        return tensor

    def _open(self, file: Path) -> None:
        self._file, self._tensors, self._touched = None, {}, 0
        self._mapped = zipfile.is_zipfile(file)  # the format before torch 1.6 can only be read whole
        try:
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=self._mapped)
        except pickle.UnpicklingError as error:
            raise SourceError(
                f"{file} is damaged, or holds Python objects besides tensors. Loading those could run code, "
                "so it is never done. Download it again, or save the model as safetensors."
            ) from error
        except Exception as error:  # damaged files surface as almost any type
            raise SourceError(
                f"{file} is not a whole PyTorch file ({type(error).__name__}). Download or copy it again."
            ) from error
        if isinstance(tensors, dict):
            self._tensors = {key: value for key, value in tensors.items() if torch.is_tensor(value)}
        if not self._tensors:
            raise SourceError(f"{file} is not a state dict. Save the model with `save_pretrained`.")
        self._file = file


def take(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    return tensor if rows == ALL else tensor[rows]


def _rows_in_slice(shape: tuple[int, ...]) -> int:
    return max(_SLICE_ELEMENTS // max(math.prod(shape[1:]), 1), 1)


def _split(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.split(_rows_in_slice(tensor.shape))


def list_tensors(files: list[Path]) -> dict[str, LazyTensor]:
    found: dict[str, LazyTensor] = {}
    pickles = _Pickles()
    for file in files:
        if file.suffix == ".bin":
            found.update((tensor.key, tensor) for tensor in pickles.entries(file))
            continue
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
