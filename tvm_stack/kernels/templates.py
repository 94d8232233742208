"""What the compiler asks of a family of kernel templates."""

from typing import Protocol

from tvm import tirx

from tvm_stack.formats import ArrayType
from tvm_stack.kernels.ops import (
    Attention,
    Embed,
    GroupedLinear,
    Linear,
    Matrix,
    Narrow,
    Norm,
    Quantize,
    TopK,
)


class Templates(Protocol):
    """Kernels for one profile, already scheduled. `ops` gives each one's parameters.

    bf16 arrays reach kernels as uint16, their bit pattern.
    """

    quantizes_activations: bool  # whether a Linear on integer weights takes the result of Quantize
    fuses_head_norms: bool  # whether write_pages applies an Attention's q_norm and k_norm

    def input_dtype(self, matrix: Matrix) -> str:
        """The `x_dtype` that a Linear on this matrix is fastest with."""

    def matrix_arrays(self, matrix: Matrix) -> list[ArrayType]:
        """The layout on the device."""

    def pack(self, matrix: Matrix) -> tirx.PrimFunc | None:
        """A kernel (*stored arrays, *device arrays) that runs at load, or None if the two are the same."""

    def embed(self, op: Embed) -> tirx.PrimFunc: ...

    def norm(self, op: Norm) -> tirx.PrimFunc: ...

    def quantize(self, op: Quantize) -> tirx.PrimFunc: ...

    def narrow(self, op: Narrow) -> tirx.PrimFunc: ...

    def linear(self, op: Linear) -> tirx.PrimFunc: ...

    def top_k(self, op: TopK) -> tirx.PrimFunc: ...

    def grouped_linear(self, op: GroupedLinear) -> tirx.PrimFunc: ...

    def write_pages(self, op: Attention) -> tirx.PrimFunc: ...

    def attention(self, op: Attention) -> tirx.PrimFunc: ...
