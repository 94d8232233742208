"""The costs that depend on a step's data: windows and experts."""

from types import SimpleNamespace

import msgspec
import numpy as np
import tvm

from tvm_stack.artifact.manifest import Parameter
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Attention, DenseAttention, GroupedLinear, Heads, Linear, Matrix
from tvm_stack.ops.base import Cost
from tvm_stack.profiling.costs import Costs
from tvm_stack.runtime.batch import Batch


def cost(op, arguments, weights=(), batch=None):
    specs = (("kernel", msgspec.json.encode(op).decode()),)
    parameters = [Parameter("matrix", (None,) * len(weights), None)]
    library = SimpleNamespace(
        kernel_specs=specs, parameters=parameters, requires=SimpleNamespace(device="cuda")
    )
    return Costs(library, weights).of("kernel", arguments, batch)


def floats(*shape):
    return tvm.runtime.empty(shape, "float32")


def test_a_window_hides_keys():
    positions, sequences = np.array([1, 2, 3, 4, 5, 20], np.int32), np.array([0, 0, 0, 0, 0, 1], np.int32)
    seen = [
        {(s, key) for key in range(p + 1) if p - key < 4} for p, s in zip(positions, sequences, strict=True)
    ]
    op = Attention(Heads(6, 0, 0, 0), Heads(2, 0, 0, 0), Heads(2, 0, 0, 0), 8, 1.0, "int8", window=4)
    found = cost(
        op, [floats(6, 48) for _ in range(6)], batch=Batch(positions, positions, sequences, None, None)
    )
    cache = len(set.union(*seen)) * op.page_elements // 16
    assert found == Cost(cache + 2 * 6 * 48 * 4, sum(map(len, seen)) * 6 * 2 * (8 + 8))


def test_only_the_chosen_experts_are_read_and_scratch_is_not():
    op = GroupedLinear(Linear(Matrix(10, 32, FORMATS["f16"])), experts=8, k=2, shared_input=True)
    matrix = [floats(3, 1000), floats(3, 10)]
    chosen = tvm.runtime.tensor(np.array([[0, 5], [5, 7], [7, 0]], np.int32))
    found = cost(op, [floats(3, 32), *matrix, chosen, floats(4096), floats(3, 20)], matrix)
    assert found == Cost(3 * 10 * 32 * 2 + 4 * 3 * (32 + 2 + 20), 2 * 6 * 10 * 32)


def test_causal_attention_with_one_source():
    heads, source = Heads(2, 0, 0, 0), floats(3, 5, 48)
    op = DenseAttention(heads, heads, heads, 8, 8, 1.0, causal=True)
    found = cost(op, [source, source, source, floats(3, 5, 16)])
    assert found == Cost(4 * 15 * (48 + 16), 3 * 2 * int(np.tri(5).sum()) * 2 * (8 + 8))
