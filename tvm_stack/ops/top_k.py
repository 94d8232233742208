"""TopK: how a router chooses experts."""

import numpy as np

from tvm_stack.ops.base import Array, Op


class TopK(Op, frozen=True):
    """(scores [n, width], out int32 [n, k]): the columns of each row's largest scores, largest first.

    NaN ranks above every number, and the lower column wins a tie.
    """

    name = "top_k"

    width: int
    k: int

    @property
    def parameters(self) -> list[str]:
        return ["scores"]

    def reference(self, scores: Array) -> Array:
        return np.lexsort((-scores, ~np.isnan(scores)), axis=-1)[:, : self.k].astype(np.int32)

    def tolerance(self, values: Array) -> Array:
        return np.zeros(values.shape)
