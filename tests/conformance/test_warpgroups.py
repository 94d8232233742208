"""What only Hopper's kernels have: packed matrices, clusters that split K, and persistent blocks."""

import numpy as np
import pytest

from tests.conformance.specs import attention_op
from tests.conformance.targets import on_warpgroups
from tests.conformance.test_matmul import random_matrix
from tests.conformance.test_tensor_matmul import FUSED, random_inputs
from tvm_stack.formats import FORMATS
from tvm_stack.ops import PAGE_SIZE, Embed, Linear, Matrix
from tvm_stack.ops.narrow import narrowed

MATRICES = {  # each has more tiles than the emulated card has multiprocessors, and a ragged last one
    "q8": (Matrix(555, 128, FORMATS["q8"]), {"bias": True, "residual": True}),
    "q4": (Matrix(2 * 150, 192, FORMATS["q4"], paired=True), FUSED),
    "f16": (Matrix(258, 72, FORMATS["f16"]), {}),
}


@on_warpgroups
@pytest.mark.parametrize("case", MATRICES)
def test_many_tiles_match_numpy_and_have_the_bits_of_few(target, case):
    rng, (matrix, options) = np.random.default_rng(0), MATRICES[case]
    op = Linear(matrix, x_dtype="float16", **options)
    packed, values = random_matrix(target, matrix, rng)
    x, extras = random_inputs(op, 530, rng)
    expected = op.epilogue(x.astype(np.float64) @ narrowed(values, "float16").T, *extras)
    whole = target.call("linear", op, x, *packed, *extras)
    np.testing.assert_allclose(whole, expected, atol=3e-5)
    for count in (1, 12, 30, 50, 100):
        some = [each[:count] if each.ndim > 1 else each for each in extras]
        few = target.call("linear", op, x[:count], *packed, *some, deterministic=True)
        np.testing.assert_array_equal(few, whole[:count])


@on_warpgroups
@pytest.mark.parametrize("case", ["q8", "q4"])
def test_an_embedding_reads_packed_integers(target, case):
    matrix = MATRICES[case][0]
    packed, values = random_matrix(target, matrix, np.random.default_rng(1))
    indices = np.arange(matrix.rows, dtype=np.int32)
    np.testing.assert_array_equal(target.call("embed", Embed(matrix), indices, *packed), values)


@on_warpgroups
@pytest.mark.parametrize(
    "op",
    [attention_op(7, 1, 128), attention_op(2, 2, 64, window=200, softcap=4.0, sinks=True)],
    ids=["head of 128", "window"],
)
def test_prefill_goes_round_its_ring_and_reads_no_unwritten_slot(target, op):
    """A chunk far into a prompt, which starts and ends within pages, beside a short prompt."""
    rng, done, length = np.random.default_rng(2), 599, 645
    table = rng.permutation(2 * (length // PAGE_SIZE + 1)).reshape(2, -1).astype(np.int32)
    pool = op.empty_pool(table.size)
    pages = target.keep(np.full((table.size, op.page_elements), np.nan, op.kv_dtype))
    sinks = [rng.standard_normal(op.q.count, np.float32)] if op.sinks else []
    for positions, sequences in (
        (range(done), [1] * done),
        ([*range(done, length), *range(21)], [1] * (length - done) + [0] * 21),
    ):
        inputs = [rng.standard_normal((len(sequences), op.q.width), np.float32)] * 3
        plan = [np.int32(positions), np.int32(sequences), table]
        queries = target.call("write_pages", op, *inputs, *plan, pages)
        expected = op.reference(inputs, plan, pool, *sinks)
    result = target.call("attention", op, queries, *plan, pages, *sinks)
    np.testing.assert_allclose(result, expected, atol=2e-3)
