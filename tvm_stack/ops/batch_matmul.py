"""BatchMatmul: a product of two activations."""

import math

from tvm_stack.ops.base import Array, Call, Op


class BatchMatmul(Op, frozen=True):
    """(a [batch, rows, depth], b [batch, depth, columns], out [batch, rows, columns]), neither a weight."""

    name = "batch_matmul"

    depth: int = 0  # 0 where it is known only at run time
    columns: int = 0
    transposed: bool = False  # `b` is [batch, columns, depth]

    @property
    def parameters(self) -> list[str]:
        return ["a", "b"]

    def reference(self, a: Array, b: Array) -> Array:
        return a @ (b.swapaxes(1, 2) if self.transposed else b)

    def operations(self, call: Call) -> int:
        return 2 * math.prod(call.shapes["out"]) * call.shapes["a"][-1]
