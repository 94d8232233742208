"""What the compiler asks of a family of kernel templates."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.formats import ArrayType
from tvm_stack.ops import DenseAttention, Matrix, Op

Table = Mapping[type[Op], Callable[[Any, Any], tirx.PrimFunc]]  # each function takes (device, op)


class Templates(ABC):
    """Makes scheduled kernels for one profile. bf16 arrays reach them as uint16, their bit pattern."""

    table: ClassVar[Table]
    device: Any  # a dataclass that holds the profile and its schedule
    quantizes_activations: bool  # whether a Linear on integer weights takes the result of Quantize
    fuses_head_norms: bool  # whether write_pages applies an Attention's q_norm and k_norm

    def kernel(self, op: Op) -> tirx.PrimFunc:
        if not (kind := next((each for each in type(op).__mro__ if each in self.table), None)):
            raise BuildError(f"{self.device.profile.name} has no kernel for {op}.")
        return self.table[kind](self.device, op)

    # These are the names that the files of `tune --candidates` call.
    linear = grouped_linear = attention = causal_conv = delta_rule = selective_scan = kernel

    @property
    def schedule(self) -> Any:
        return self.device.schedule

    def with_schedule(self, schedule: object) -> Self:
        changed = copy.copy(self)
        changed.device = dataclasses.replace(self.device, schedule=schedule)
        return changed

    @abstractmethod
    def input_dtype(self, matrix: Matrix) -> str:
        """The `x_dtype` that a Linear on this matrix is fastest with."""

    def attention_dtype(self, op: DenseAttention) -> str:
        """The `operand_dtype` that it is fastest with."""
        return "float32"

    def rounds_to(self, matrix: Matrix) -> str:
        """The type to which some variant of a Linear on this matrix rounds a narrowed `x`, if any does."""
        return ""

    @abstractmethod
    def matrix_arrays(self, matrix: Matrix) -> list[ArrayType]:
        """The arrays that hold the matrix on the device."""

    @abstractmethod
    def pack(self, matrix: Matrix) -> tirx.PrimFunc | None:
        """A kernel (*stored arrays, *device arrays) that runs at load, or None if the two are the same."""
