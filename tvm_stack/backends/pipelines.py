"""Parts of the backends' TIR pipelines. Our kernels are final as written, so they skip TVM's own passes."""

from collections.abc import Callable, Sequence

import tvm
from tvm import tirx

from tvm_stack.kernels.builder import OWN_KERNEL

Step = Callable[[tvm.IRModule], tvm.IRModule]


def lowering_apart(own: Sequence[Step], others: Sequence[Step]) -> Step:
    """Runs the first steps on our own kernels, and the second on all other functions."""

    def lower(mod: tvm.IRModule) -> tvm.IRModule:
        lowered = _run(own, mod, lambda function: OWN_KERNEL in function.attrs)
        lowered.update(_run(others, mod, lambda function: OWN_KERNEL not in function.attrs))
        return lowered

    return lower


def on_device(*steps: Step) -> Step:
    """Runs steps on only the device's functions, once those have been split from the host's."""

    def lower(mod: tvm.IRModule) -> tvm.IRModule:
        mod.update(_run(steps, mod, lambda function: function.attrs["target"].kind.name != "llvm"))
        return mod

    return lower


def _run(steps: Sequence[Step], mod: tvm.IRModule, takes: Callable[[tirx.PrimFunc], bool]) -> tvm.IRModule:
    for step in (tirx.transform.Filter(takes), *steps):
        mod = step(mod)
    return mod
