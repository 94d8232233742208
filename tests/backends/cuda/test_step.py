"""The host's side of a GPU step, and the compiler's test for whether one can be recorded."""

import numpy as np
import pytest
from tvm import relax, te, topi

from tests.backends.cuda.harness import backend
from tvm_stack.compiler.step import _allocates
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.runtime.batch import Batch
from tvm_stack.runtime.gpu_runner import buckets
from tvm_stack.runtime.packet import Packer, packet_size, records_start


def test_buckets_end_at_the_largest_batch():
    assert buckets(1) == [1]
    assert buckets(70) == [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 70]


def test_packets_carry_the_changes_of_the_block_table_and_no_more():
    rng, packer = np.random.default_rng(0), Packer(5, 9, 1)
    out, table = np.zeros(packet_size(1, 5, 9), np.int32), rng.integers(99, size=(5, 9), dtype=np.int32)
    device, one = np.full_like(table, -7), np.zeros(1, np.int32)
    for _ in range(200):
        rows, width = rng.integers(1, 6), rng.integers(1, 10)
        table[rng.integers(5), rng.integers(9)] = rng.integers(99)
        if rng.random() < 0.1:
            device[:] = -7
            packer.forget()
        batch = Batch(one, one, one, table[None, :rows, :width], one[:0])
        sent = out[: packer.write(out, batch, [])]
        for row, (column, length, source) in enumerate(sent[3 : records_start(1, rows)].reshape(3, rows).T):
            device[row, column : column + length] = sent[source : source + length]
        np.testing.assert_array_equal(device[:rows, :width], batch.tables[0])
        assert packer.write(out, batch, []) == records_start(1, rows)


def kernel(scope):
    b = GpuBuilder(backend("ordinary").templates.gpu)
    b.alloc("workspace", (4,), scope=scope)
    return b.finish()


def stock(op):
    x = te.placeholder((4, 8))
    return te.create_prim_func([x, op(x)])


@pytest.mark.parametrize(
    ("function", "unplanned", "allocates"),
    [
        (lambda: kernel("local"), False, False),
        (lambda: kernel("local"), True, True),
        (lambda: kernel("global"), False, True),
        (lambda: stock(topi.exp), False, False),
        (lambda: stock(topi.nn.softmax), False, True),
    ],
)
def test_a_step_that_allocates_is_noticed(function, unplanned, allocates):
    builder = relax.BlockBuilder()
    builder.add_func(function(), "kernel")
    for name in ("layers", "head"):
        x = relax.Var("x", relax.TensorType((4,), "float32"))
        with builder.function(name, [x], pure=False):
            made = relax.op.builtin.alloc_tensor(relax.ShapeExpr([4]), "float32", 0)
            builder.emit_func_output(builder.emit(made) if unplanned else x)
    assert _allocates(builder.get()) == allocates
