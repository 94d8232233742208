"""MXFP4 and NVFP4: two e2m1 numbers in a byte, the first in its low half, and a scale for each group."""

import torch

from tvm_stack.checkpoints.checkpoint import COLUMNS, Computed, Encoding, LazyTensor
from tvm_stack.checkpoints.quantized.layer import Layer, as_floats
from tvm_stack.formats.fp4 import TWICE_E2M1

_LEVELS = torch.tensor(TWICE_E2M1, dtype=torch.float32)
_PAIRS = torch.stack([_LEVELS.repeat(16), _LEVELS.repeat_interleave(16)], dim=1)  # by byte


def fp4_matrix(layer: Layer, packed: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """NVFP4 has FP8 scales for groups of 16, and one more for the whole tensor. MXFP4 has powers of two."""
    rows, columns = packed.shape[0], 2 * packed.shape[1]
    name, size = ("NVFP4", 16) if scales.dtype == "F8_E4M3" else ("MXFP4", 32)
    known = scales.dtype in ("F8_E4M3", "F8_E8M0", "U8")
    layer.require(known and columns % size == 0 and scales.shape == (rows, columns // size), packed, scales)
    whole = _tensor_scale(layer) if name == "NVFP4" else 1.0

    def steps(some: slice) -> torch.Tensor:
        return as_floats(scales).read(some).float()[..., None]

    def values(some: slice) -> torch.Tensor:
        levels = _PAIRS[packed.read(some).view(torch.uint8).int()].reshape(-1, columns // size, size)
        return (levels * (steps(some) * (whole / 2))).flatten(1)

    def factors(factor: str, some: slice) -> torch.Tensor:
        if factor == COLUMNS:
            return torch.arange(columns).int().expand(rows, columns)[some]
        each = steps(some)
        if factor == "scales":
            each = torch.full_like(each, whole / 2) if name == "NVFP4" else each / 2
        return each.expand(-1, -1, size).flatten(1)

    encoding = Encoding(name, name.lower())
    return Computed(packed.file, packed.key, (rows, columns), "F32", values, factors, encoding=encoding)


def _tensor_scale(layer: Layer) -> float:
    """ModelOpt stores the scale, and compressed-tensors its inverse."""
    inverse = layer.optional("weight_global_scale")
    stored = inverse or layer.take("weight_scale_2")
    layer.require(stored.shape in ((), (1,)), stored)
    value = stored.read().float()
    return float(1 / value if inverse else value)
