"""A test's call of one kernel, on arrays between the harness's guard bytes.

The emulators need none of this: they fault at any access past an array, and at a read of what is unwritten.
"""

import numpy as np
import tvm

from tvm_stack.formats import ArrayType
from tvm_stack.measure.compare import as_stored
from tvm_stack.measure.device import Guarded
from tvm_stack.runtime.memory import byte_size

# In each byte, it is large in every type. The harness's own pattern is NaN, which some tests expect.
_UNWRITTEN = 0x79


def call(device, function, arguments):
    """Returns the last argument. An ArrayType stands for unwritten memory. No other array may change."""

    def place(value):
        if isinstance(value, ArrayType):
            value = np.full(byte_size(value), _UNWRITTEN, np.uint8).view(value.dtype).reshape(value.shape)
        if not isinstance(value, np.ndarray):
            return value
        placed = Guarded(device, as_stored(value), on_host=device == tvm.cpu())
        if not value.size:  # NumPy gives such an array strides of 0, which a kernel refuses
            placed.tensor = tvm.runtime.tensor(placed.given, device)
        return placed

    placed = list(map(place, arguments))
    function(*(x.tensor if isinstance(x, Guarded) else x for x in placed))
    for index, (given, x) in enumerate(zip(arguments[:-1], placed, strict=False)):
        if isinstance(given, np.ndarray):
            x.check_unchanged(f"number {index}")
        elif isinstance(given, ArrayType):
            x.read(f"number {index}")
    return placed[-1].read("out")
