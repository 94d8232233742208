"""What the portable GEMM needs of a way to multiply, whether on floats or by integer dot products."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.feeding import Feed
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.schedule import GemmTile, Gpu
from tvm_stack.kernels.gpu.tile import Sums
from tvm_stack.ops import Linear


class Parts(NamedTuple):
    """One block's kernel, in pieces."""

    feeds: list[Feed]
    multiply: Callable[[Expr], None]  # adds the products of a stage
    sums: Sequence[Sums]  # [tokens, outputs], for each of the layer's parts


@dataclass(frozen=True)
class Tiling(ABC):
    gpu: Gpu
    op: Linear
    tile: GemmTile
    pipelined: bool  # it loads the next turn while it multiplies
    stages: int = 1

    @property
    def parts(self) -> int:
        return 1 + self.op.matrix.paired

    @property
    def outputs(self) -> int:
        return self.tile.rows // self.parts

    @property
    def least(self) -> int:
        """The fewest tokens and outputs that a tile can have."""
        return 1

    @property
    def slices(self) -> int:
        """How many ways a block splits K, which alone fixes the order of its sums."""
        return 1

    @property
    def least_cells(self) -> int:
        """The fewest sums that a thread can have."""
        return 1

    @property
    def splits(self) -> bool:
        """Whether K may be split among blocks, which needs every sum to be in just one thread of a slice."""
        held = self.tile.threads // self.slices * self.least_cells
        return self.tile.blocks > 1 and held <= self.tile.tokens * self.outputs

    @property
    @abstractmethod
    def depth(self) -> int:
        """The columns in a turn."""

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def start(self, b: GpuBuilder, layer: Layer, first_token: Expr, first_output: Expr) -> Parts:
        """Declares a block's tiles and sums."""
