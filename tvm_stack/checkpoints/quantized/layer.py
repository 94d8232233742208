"""What the quantized layouts share: a matrix is (levels - zeros) * scales, from several tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tvm_stack.checkpoints.checkpoint import ALL, COLUMNS, Computed, Encoding, LazyTensor, Reader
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


def as_floats(scales: LazyTensor) -> LazyTensor:
    """Scales that are stored as unsigned bytes are powers of two."""
    if scales.dtype != "U8":
        return scales
    return Computed(
        scales.file,
        scales.key,
        scales.shape,
        "F8_E8M0",
        lambda rows: scales.read(rows).view(torch.float8_e8m0fnu),
    )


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

    With `bits`, the levels are signed integers of that size, and otherwise FP8 numbers of the stored type.
    """

    def spread(reader: Reader, rows: slice) -> torch.Tensor:
        return reader(rows).float()[:, groups()]

    def values(rows: slice) -> torch.Tensor:
        return (levels(rows).float() - (spread(zeros, rows) if zeros else 0)) * spread(scales, rows)

    def factors(factor: str, rows: slice) -> torch.Tensor:
        if factor == COLUMNS:
            return groups().argsort(stable=True).argsort().int().expand(shape)[rows]
        if factor == "zeros":  # our levels of 4 bits are unsigned
            return spread(zeros or (lambda some: 0 * scales(some)), rows) + (8 if bits == 4 else 0)
        return spread(scales, rows)

    order = groups().sort().values
    size = next((n for n in (128, 32, 16) if torch.equal(order, order[torch.arange(len(order)) // n * n])), 0)
    if bits:
        exact = _integer_format(bits, size, scales(ALL).float(), zeros(ALL) if zeros else torch.zeros(1))
    else:
        exact = {128: "fp8", 32: "fp8_32"}.get(size) if stored.dtype == "F8_E4M3" and not zeros else None
    return Computed(stored.file, stored.key, shape, "F32", values, factors, encoding=Encoding(name, exact))


def _integer_format(bits: int, size: int, scales: torch.Tensor, zeros: torch.Tensor) -> str | None:
    """`size` columns at a time share a scale."""
    if not torch.equal(scales, scales.half().float()):
        return None
    least, most = map(int, zeros.aminmax())
    peak = max((1 << bits - 1) + most, (1 << bits - 1) - least)  # a weight is from -peak to peak - 1 scales
    if size >= 32 and peak <= 8:
        return "q4"
    if bits == 4:
        return {128: "q4z128", 32: "q4z", 16: "q4z16"}.get(size)
    return None if size < 32 else "q8" if peak <= 128 else "q8z"


def even_groups(columns: int, size: int) -> torch.Tensor:
    return torch.arange(columns) // (size if size > 0 else columns)
