"""GroupedLinear: the matmuls of a mixture of experts."""

from collections.abc import Callable

import numpy as np

from tvm_stack.ops.base import Array, Call, Cost, Op, present
from tvm_stack.ops.linear import Linear
from tvm_stack.ops.matrix import Stack
from tvm_stack.ops.quantize import Quantize


class GroupedLinear(Op, frozen=True):
    """(x, matrix, chosen int32 [n, k], bias [experts * rows]?, out [n, k * outputs]).

    Each token goes through the `linear` of its k chosen experts, and no other expert's rows are read.
    `x` is [n, columns] with `shared_input`, or else [n, k * columns]: a row for each choice. Expert e owns
    rows e * rows to (e + 1) * rows of the matrix and the bias. A choice out of range gives NaN.
    """

    name = "grouped_linear"

    linear: Linear  # one expert's, with no residual
    experts: int
    k: int
    shared_input: bool

    @property
    def matrix(self) -> Stack:
        """The matrices of all the experts, as they are stored."""
        one = self.linear.matrix
        return Stack(self.experts * one.rows, one.columns, one.format, one.paired, self.experts)

    @property
    def inputs(self) -> int:
        """How many input rows a token has. Quantize takes that as its `parts`."""
        return 1 if self.shared_input else self.k

    @property
    def quantizing(self) -> Quantize | None:
        """The op that makes `x`, if that is int8."""
        return Quantize(self.linear.matrix.columns, self.inputs) if self.linear.quantized_input else None

    @property
    def parameters(self) -> list[str]:
        return ["x", "matrix", "chosen", *present(bias=self.linear.bias)]

    def reference(
        self, x: Array, matrix: Callable[[int], Array], chosen: Array, bias: Array | None = None
    ) -> Array:
        """`matrix` gives one expert's [rows, columns]. Experts are asked for in rising order."""
        one = self.linear.matrix
        rows = np.repeat(x, self.k, axis=0) if self.shared_input else x.reshape(-1, one.columns)
        out = np.full((len(rows), one.outputs), np.nan, np.float32)
        for index in np.intersect1d(chosen, np.arange(self.experts)):
            taken = chosen.ravel() == index
            own_bias = None if bias is None else bias.reshape(self.experts, -1)[index]
            out[taken] = self.linear.reference(rows[taken], matrix(int(index)), own_bias)
        return out.reshape(len(x), -1)

    def cost(self, call: Call) -> Cost:
        one = self.linear.cost(call)
        others = (len(np.unique(call.read("chosen"))) - 1) * self.linear.matrix.stored_bytes
        return Cost(one.bytes + others + call.bytes_of("chosen"), one.operations * self.k, one.arithmetic)
