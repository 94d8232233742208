"""The shape and format of a weight matrix, as part of an op's spec."""

import math

import msgspec
import numpy as np

from tvm_stack.formats import Format, array_types


class Matrix(msgspec.Struct, frozen=True):
    rows: int
    columns: int
    format: Format
    paired: bool = False  # rows i and i + rows / 2 feed output i, as gate and up projections do

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.paired else self.rows

    @property
    def stored_bytes(self) -> int:
        arrays = array_types((self.rows, self.columns), self.format)
        return sum(math.prod(array.shape) * np.dtype(array.dtype).itemsize for array in arrays)


class Stack(Matrix, frozen=True):
    """Equal matrices, one after another. `rows` counts those of all, and `paired` holds within each."""

    count: int = 1

    @property
    def one(self) -> Matrix:
        return Matrix(self.rows // self.count, self.columns, self.format, self.paired)
