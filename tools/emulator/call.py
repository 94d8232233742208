"""A library's one kernel, on any arguments. This runs in the emulator's process."""

import numpy as np

from tools.emulator import device
from tvm_stack.formats import ArrayType


def call(library, arguments, both_orders, activations=()):
    """Returns the last argument. An ArrayType stands for memory that is unwritten.

    `activations` are the places of the arguments that a dependent launch may not read before its wait.
    """
    import tvm

    results = []
    for backwards in range(1 + both_orders):
        device._set_order(backwards)
        tensors = [
            tvm.runtime.empty(x.shape, x.dtype, device.gpu())
            if isinstance(x, ArrayType)
            else device._upload(x)
            for x in arguments
        ]
        for place in activations:
            device.mark_written(tensors[place])
        device._module(library)["kernel"](*tensors)
        results.append(tensors[-1].numpy())
    np.testing.assert_array_equal(results[0], results[-1], "depends on the threads' order")
    return results[0]
