"""The sampling kernels alone. This runs in the emulator's process."""

import numpy as np

from tests.emulator import device
from tvm_stack.runtime.packet import id_mask, needs_search, settings_of


def sample(library, workspace, logits, draws, allowed, both_orders):
    import tvm

    arrays = logits, settings_of(draws), id_mask(allowed, logits.shape[1])
    inputs, results = [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays], []
    for backwards in range(1 + both_orders):
        device._set_order(backwards)
        spare = [tvm.runtime.empty(kind.shape, kind.dtype, tvm.cuda()) for kind in workspace]
        drawn = tvm.runtime.tensor(np.full(len(draws) + 1, 7, np.int32), tvm.cuda())
        device._module(library)["sample"](*inputs, *spare, 1, int(needs_search(draws)), drawn)
        results.append(drawn.numpy().tolist())
    assert results[0] == results[-1] and results[0][0] == 7
    return results[0][1:]
