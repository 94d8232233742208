"""Chain: small kernels that a GPU runs one after another, in one launch."""

import msgspec

from tvm_stack.ops.base import Op
from tvm_stack.ops.narrow import Narrow
from tvm_stack.ops.norm import Norm
from tvm_stack.ops.top_k import TopK


class Link(msgspec.Struct, frozen=True):
    kernel: str  # the name that it would have by itself
    op: Norm | TopK | Narrow | None  # None for one of TVM's, whose reference the library has under that name
    places: tuple[int, ...]  # of its inputs and then its output, among the chain's arguments
    shapes: tuple[tuple[int, ...], ...]  # as it views those; -1 is the size that follows the tokens


class Chain(Op, frozen=True):
    """(*inputs, *each link's output). Only lowering makes these, so no graph holds one."""

    name = "chain"

    links: tuple[Link, ...]

    @property
    def parameters(self) -> list[str]:
        return [f"x{place}" for place in range(self.links[-1].places[-1])]
