"""Counting one kernel's memory accesses. This runs in the emulator's process."""

from tools.emulator import call, counters
from tvm_stack.formats import ArrayType


def of_kernel(library, inputs, outputs):
    """Its launches. `outputs` is a list of (shape, dtype)."""
    return counters.count(call.call, library, [*inputs, *(ArrayType(*each) for each in outputs)], False)
