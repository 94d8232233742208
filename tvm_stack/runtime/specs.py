"""The op that each of a library's kernels computes."""

import msgspec

from tvm_stack.artifact.manifest import Library
from tvm_stack.ops import AnyOp, Chain, Op, WritePages


def kernel_ops(library: Library) -> dict[str, Op]:
    """By the kernels' names. Those that TVM generated have none."""
    return {
        name: msgspec.json.decode(
            spec, type=WritePages if name.startswith(WritePages.name) else AnyOp | Chain
        )
        for name, spec in library.kernel_specs
        if spec
    }
