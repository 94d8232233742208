"""Embed: looking up rows of a matrix."""

from collections.abc import Iterable

import numpy as np

from tvm_stack.ops.base import Array, Call, Cost, Op
from tvm_stack.ops.matrix import Matrix


class Embed(Op, frozen=True):
    """(indices int32 [n], matrix, out [n, columns]). An index out of range gives a row of NaN."""

    name = "embed"

    matrix: Matrix

    @property
    def parameters(self) -> list[str]:
        return ["indices", "matrix"]

    def reference(self, indices: Array, matrix: Iterable[Array]) -> Array:
        """`matrix` comes in runs of rows, so that a large one is never held whole."""
        out, start = np.full((len(indices), self.matrix.columns), np.nan, np.float32), 0
        for rows in matrix:
            inside = (indices >= start) & (indices < start + len(rows))
            out[inside] = rows[indices[inside] - start]
            start += len(rows)
        return out

    def cost(self, call: Call) -> Cost:
        looked_up = self.matrix.stored_bytes * call.shapes["out"][0] // self.matrix.rows
        return Cost(call.bytes_of("indices", "out") + looked_up)
