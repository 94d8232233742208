"""Load: a weight as a value in the graph."""

from tvm_stack.ops.base import Op


class Load(Op, frozen=True):
    """A stored f32 tensor, such as a norm's weight or a bias. It needs no kernel."""
