"""Building small PyTorch modules, and comparing them with PyTorch."""

from collections import Counter

import numpy as np
import torch
import tvm

from tvm_stack.ir.calls import module_calls, operator_name
from tvm_stack.machine import best_cpu_profile

CPU = best_cpu_profile().name


def randomized(module, seed=0):
    """Norms, biases and running statistics too, whose usual ones and zeros would hide faults."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                spread = 0.3 if tensor.ndim < 2 else tensor[0].numel() ** -0.5
                tensor.copy_(torch.randn(tensor.shape, generator=random) * spread)
                if name.endswith("running_var") or (tensor.ndim == 1 and name.endswith("weight")):
                    tensor.abs_().add_(0.5)
    return module.eval()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def expected(module, inputs):
    with torch.no_grad():
        results = module(**inputs)
    results = {"output": results} if isinstance(results, torch.Tensor) else results
    return {name: tensor.numpy() for name, tensor in results.items()}


def assert_same(ours, theirs, tolerance=1e-4):
    assert list(ours) == list(theirs)
    for name, array in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (array.dtype, array.shape), name
        np.testing.assert_allclose(ours[name], array, tolerance, tolerance, err_msg=name)


def stored_ops(artifact):
    """Our ops but Load, and a count of Relax's own."""
    graph = tvm.ir.load_json((artifact / "graph.json").read_text())
    names = Counter(operator_name(b.value) for block in graph["main"].body.blocks for b in block.bindings)
    return [call.op for call in module_calls(graph) if type(call.op).__name__ != "Load"], names
