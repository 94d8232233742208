"""Changes to a row of logits, as data. The host makes them here, and a GPU in `kernels/gpu/logits.py`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LARGEST = float(np.finfo(np.float32).max / 4)  # leaves room to subtract the maximum
MOST_CHANGES = 4  # for one row


class Operation(IntEnum):
    ADD = 0
    PENALIZE = 1  # divides a positive logit by the value, and multiplies any other
    SET = 2


class Change(NamedTuple):
    operation: Operation
    ids: NDArray[np.integer[Any]]  # no id comes twice
    values: NDArray[np.floating[Any]]  # one for each id, or a single one for all


class Edits(NamedTuple):
    """The changes are made in order, and then only the allowed tokens are left."""

    changes: Sequence[Change] = ()
    allowed: NDArray[np.bool_] | None = None  # [vocab_size]; None allows all

    def applied(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """A new row, in which forbidden tokens have -inf."""
        logits = logits.copy()
        for operation, ids, values in self.changes:
            if operation is Operation.ADD:
                logits[ids] += values
            elif operation is Operation.PENALIZE:
                old = logits[ids].astype(np.float64)
                logits[ids] = np.where(old > 0, old / values, old * values).clip(-LARGEST, LARGEST)
            else:
                logits[ids] = values
        if self.allowed is not None:
            logits[~self.allowed] = -np.inf
        return logits
