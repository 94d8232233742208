"""What rank 0 tells the others, as arrays of int32: an order, and after it the order's numbers."""

import math
from dataclasses import fields
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.runtime.batch import Batch

_SENT = [field.name for field in fields(Batch)]


class Order(IntEnum):
    CLOSE = 0
    STEP = 1  # a batch without draws
    DRAWN_STEP = 2  # a batch with draws, which only rank 0 needs
    HEAD = 3  # on a GPU, after a STEP: how its wanted rows are cut into parts
    TRACE = 4  # a batch, to run as `trace` does


def encode(batch: Batch) -> NDArray[np.int32]:
    """Each array's rank and shape, and then its bits."""
    arrays = [getattr(batch, name) for name in _SENT]
    parts = (part for x in arrays for part in ((x.ndim, *x.shape), x.ravel().view(np.int32)))
    return np.concatenate(list(parts), dtype=np.int32)


def decode(numbers: NDArray[np.int32]) -> Batch:
    arrays, end = dict[str, Any](), 0
    for name in _SENT:
        start = end + 1 + int(numbers[end])
        shape = numbers[end + 1 : start].tolist()
        end = start + math.prod(shape)
        arrays[name] = numbers[start:end].reshape(shape).view(np.float32 if name == "media" else np.int32)
    return Batch(**arrays)
