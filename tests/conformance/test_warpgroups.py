"""What only Hopper's kernels have: packed matrices, clusters that split K, and persistent blocks."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from tests.conformance.specs import attention_op
from tests.conformance.targets import on_warpgroups
from tests.conformance.test_matmul import random_matrix
from tests.conformance.test_tensor_matmul import FUSED, random_inputs
from tvm_stack.formats import FORMATS, dequantize, quantize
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


# Its columns go round the ring, and end within a stage. Steps of over 32 tokens round their activations.
FP8 = Linear(Matrix(2 * 70, 1216, FORMATS["fp8"], paired=True), x_dtype="float16", rounds_to="e4m3", **FUSED)


def as_e4m3(x):
    """Each token's largest value becomes 448."""
    x = x.astype(np.float32)
    factor = 448 / np.maximum(np.abs(x).max(axis=1, keepdims=True), np.float32(2**-24))
    return np.minimum(np.abs(x * factor), 448).astype(float8_e4m3fn).astype(np.float64) * np.sign(x) / factor


@on_warpgroups
@pytest.mark.parametrize("count", [37, 100, 300])  # a split tile, and each persistent one
def test_fp8_products_match_numpy_on_rounded_activations(target, count):
    rng, matrix = np.random.default_rng(count), FP8.matrix
    values = rng.standard_normal((matrix.rows, matrix.columns), np.float32) / 25
    values *= 0.5 ** rng.integers(4, size=(matrix.rows, 10)).repeat(128, axis=1)[:, : matrix.columns]
    stored = quantize(values, matrix.format)
    packed, values = target.pack(matrix, stored), dequantize(stored, matrix.format, matrix.columns)
    x, extras = random_inputs(FP8, count, rng)
    x[:3] *= np.float16([[0], [1e-5], [0.25]])
    x[3, -1], x[4, 0], x[5, 7], x[6, 9] = np.nan, np.inf, -65504, 30
    with np.errstate(all="ignore"):
        expected, plain = (FP8.epilogue(each @ values.T, *extras) for each in (as_e4m3(x), np.float64(x)))
    result = target.call("linear", FP8, x, *packed, *extras)
    assert np.isnan(result[3:5]).all() and np.abs(plain - expected)[7:].max() > 0.04
    np.testing.assert_allclose(result[5], expected[5], rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(np.delete(result, 5, 0), np.delete(expected, 5, 0), rtol=2e-3, atol=4e-3)


@on_warpgroups
def test_long_fp8_sums_are_added_in_f32(target):
    """A group's sum of these products is exact in Hopper's accumulator, and a whole row's would lose 1%."""
    matrix = FP8.matrix
    values = np.full((matrix.rows, matrix.columns), 1.375 / 1024, np.float32)
    x = np.full((100, matrix.columns), 1.375, np.float16)
    values[:, ::128], x[:, ::128], values[:, 1], x[:, 1] = 448 / 1024, 0, 0, 448  # these set the scales
    extras = np.zeros(matrix.rows, np.float32), np.zeros((100, matrix.outputs), np.float32)
    result = target.call("linear", FP8, x, *target.pack(matrix, quantize(values, matrix.format)), *extras)
    np.testing.assert_allclose(result, FP8.epilogue(np.float64(x) @ values.T, *extras), rtol=1e-5)


@on_warpgroups
def test_short_and_deterministic_steps_keep_their_f16_activations(target):
    rng = np.random.default_rng(3)
    packed, values = random_matrix(target, FP8.matrix, rng)
    for count, deterministic in ((32, False), (40, True)):
        x, extras = random_inputs(FP8, count, rng)
        result = target.call("linear", FP8, x, *packed, *extras, deterministic=deterministic)
        expected = FP8.epilogue(np.float64(x) @ narrowed(values, "float16").T, *extras)
        np.testing.assert_allclose(result, expected, atol=3e-5)


@on_warpgroups
def test_packed_floats_are_the_fragments_of_cutes_layout(target):
    """ALayout_64x16, for each warpgroup and step. Its rows r and r + 8 are adjacent rows of the matrix."""
    matrix = MATRICES["f16"][0]
    values = np.arange(matrix.rows * matrix.columns, dtype=np.uint16).reshape(matrix.rows, -1)
    (packed,) = target.pack(matrix, [values.view(np.float16)])
    found = packed[0, :4096].view(np.uint16).reshape(4, 2, 4, 8, 4, 2, 2, 2)
    step, group, t2, t1, t0, v2, v1, v0 = np.indices(found.shape)
    column, row = np.divmod(128 * t0 + t1 + 16 * t2 + 64 * v0 + 8 * v1 + 512 * v2, 64)
    own_row = 64 * group + row // 16 * 16 + row % 8 * 2 + row % 16 // 8
    np.testing.assert_array_equal(found, values[own_row, 16 * step + column])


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
