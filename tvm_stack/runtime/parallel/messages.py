"""What rank 0 tells the others, as arrays of int32: an order, and after it the order's numbers."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from tvm_stack.runtime.batch import Batch


class Order(IntEnum):
    CLOSE = 0
    STEP = 1  # a batch without draws
    DRAWN_STEP = 2  # a batch with draws, which only rank 0 needs
    HEAD = 3  # on a GPU, after a STEP: how its wanted rows are cut into parts
    TRACE = 4  # a batch, to run as `trace` does


def encode(batch: Batch) -> NDArray[np.int32]:
    lists = batch.tokens, batch.positions, batch.sequences, batch.wanted, batch.lengths, batch.guesses
    return np.concatenate(
        [[*map(len, lists), *batch.tables.shape], *lists, batch.tables.ravel()], dtype=np.int32
    )


def decode(numbers: NDArray[np.int32]) -> Batch:
    sizes, shape, rest = np.split(numbers, [6, 9])
    tokens, positions, sequences, wanted, lengths, guesses, flat = np.split(rest, sizes.cumsum())
    return Batch(tokens, positions, sequences, flat.reshape(shape), wanted, lengths, guesses=guesses)
