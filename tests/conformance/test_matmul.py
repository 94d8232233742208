import numpy as np
import pytest
from msgspec.structs import replace

from tests.conformance.rotation import in_turns
from tests.conformance.targets import on_all_profiles, on_all_targets, on_cpus, on_wide_gpus
from tvm_stack.formats import CHOICES, FORMATS, dequantize, quantize
from tvm_stack.ops import Embed, Linear, Matrix, Quantize, formula
from tvm_stack.ops.formula import Formula, apply
from tvm_stack.ops.quantize import round_activations

FIRST, SECOND = Formula("input", value=0), Formula("input", value=1)
ACTIVATIONS = {
    "silu": formula.silu(FIRST),
    "gelu": formula.gelu(FIRST),
    "gelu_tanh": formula.gelu_tanh(FIRST),
    "relu6": apply("minimum", apply("maximum", FIRST, 0.0), 6.0),
}
GATED = apply("multiply", formula.silu(FIRST), SECOND)
FORMS = [name for name in CHOICES if name != "fp8"]  # test_formats.py gives that one every code
TOKENS = [1, 3, 6, 16, 17, 70]  # on both sides of the switch from GEMV to GEMM


def linear_op(target, form, rows, columns, paired=False, **options):
    matrix = Matrix(rows, columns, FORMATS[form], paired)
    return Linear(matrix, quantized_input=matrix.format.integer and target.quantizes_activations, **options)


def random_matrix(target, matrix, rng):
    """As the kernels take it, and the floats that it stands for."""
    values = rng.standard_normal((matrix.rows, matrix.columns), np.float32) / np.float32(matrix.columns**0.5)
    stored = quantize(values, matrix.format)
    return target.pack(matrix, stored), dequantize(stored, matrix.format, matrix.columns)


def run(target, op, x, packed, *extras):
    if op.quantized_input:
        x = target.call("quantize", Quantize(op.matrix.columns), x)
    return target.call("linear", op, x, *packed, *extras)


def expected(op, x, values, *extras):
    x = round_activations(x) if op.quantized_input else x
    return op.epilogue(x.astype(np.float64) @ values.T, *extras)


def check(target, op):
    rng, matrix = np.random.default_rng(0), op.matrix
    packed, values = random_matrix(target, matrix, rng)
    for n in TOKENS:
        shapes = [(n, matrix.columns)] + [matrix.rows] * op.bias + [(n, matrix.outputs)] * op.residual
        x, *extras = (rng.standard_normal(shape, np.float32) for shape in shapes)
        if op.quantized_input:  # a value halfway between two levels may round either way
            x = round_activations(x).copy()
        result = run(target, op, x, packed, *extras)
        np.testing.assert_allclose(result, expected(op, x, values, *extras), atol=3e-5)


@on_all_targets
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "columns"), [(77, 172), (1, 5), (9, 1120)])
@in_turns
def test_matmul_matches_numpy(target, form, rows, columns):
    check(target, linear_op(target, form, rows, columns))


@on_all_profiles
@pytest.mark.parametrize(("form", "columns"), [("q4", 70), ("q8", 576), ("f16", 40)])
@in_turns
def test_gated_activation_bias_and_residual(target, form, columns):
    check(target, linear_op(target, form, 86, columns, True, bias=True, activation=GATED, residual=True))


@on_cpus
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "columns"), [(77, 172), (1, 5), (64, 4544)])
def test_many_rows_match_numpy_and_gemv_has_the_bits_of_gemm(target, form, rows, columns):
    rng = np.random.default_rng(0)
    op = linear_op(target, form, rows, columns)
    packed, values = random_matrix(target, op.matrix, rng)
    x = rng.standard_normal((131, columns), np.float32)  # several blocks of rows, at the widest
    whole = run(target, op, x, packed)
    np.testing.assert_allclose(whole, expected(op, x, values), atol=3e-5)
    for start, count in [(0, 1), (130, 1), (3, 2), (7, 3), (11, 5), (20, 9), (40, 17)]:
        part = slice(start, start + count)
        np.testing.assert_array_equal(run(target, op, x[part], packed), whole[part])


@on_cpus
@pytest.mark.parametrize("form", ["q4", "q8", "f32"])
def test_an_epilogue_has_the_same_bits_in_any_batch(target, form):
    rng = np.random.default_rng(1)
    op = linear_op(target, form, 2 * 43, 40, paired=True, bias=True, activation=GATED, residual=True)
    packed, values = random_matrix(target, op.matrix, rng)
    x, bias, residual = (rng.standard_normal(shape, np.float32) for shape in [(15, 40), 86, (15, 43)])
    whole = run(target, op, x, packed, bias, residual)
    np.testing.assert_allclose(whole, expected(op, x, values, bias, residual), atol=1e-5)
    for row in range(15):
        alone = run(target, op, x[row : row + 1], packed, bias, residual[row : row + 1])
        np.testing.assert_array_equal(alone[0], whole[row])


@on_all_targets
@pytest.mark.parametrize("name", ACTIVATIONS)
@in_turns
def test_activations_over_their_whole_range(target, name):
    op = linear_op(target, "f32", 1, 1, activation=ACTIVATIONS[name])
    one = np.ones((1, 1), np.float32)
    x = np.float32([*np.linspace(-12, 12, 481), -1e4, -100, -88, 88, 100, 1e4, np.nan])[:, None]
    result = run(target, op, x, target.pack(op.matrix, [one]))
    np.testing.assert_allclose(result, expected(op, x, one), atol=1e-6, rtol=1e-6)


@on_all_targets
@pytest.mark.parametrize("form", ["q4", "q8"])
def test_extreme_integers_do_not_saturate(target, form):
    op = linear_op(target, form, 77, 172)
    values = np.ones((77, 172), np.float32) * np.where(np.arange(77) % 2, 1, -1)[:, None].astype(np.float32)
    values[40:, ::32] *= -1.001  # for q4, puts the other weights at the top level
    stored = quantize(values, op.matrix.format)
    x = np.array([[1.0] * 172, [-1.0] * 172, [0.0] * 172], np.float32)
    result = run(target, op, x, target.pack(op.matrix, stored))
    np.testing.assert_allclose(result, x @ dequantize(stored, op.matrix.format, 172).T, rtol=1e-5)


@on_all_targets
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("tokens", [3, 20])
def test_non_finite_activations_reach_only_their_own_row(target, bad, tokens):
    op = linear_op(target, "q8", 77, 172)
    packed, _ = random_matrix(target, op.matrix, np.random.default_rng(2))
    for column in (0, 170):  # the first is just past the end of row 0, where the weights are padding
        x = np.ones((tokens, 172), np.float32)
        x[1, column] = bad
        finite = np.isfinite(run(target, op, x, packed))
        assert np.delete(finite, 1, axis=0).all() and not finite[1].any()


@on_all_targets
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("columns", [171, 172, 2080])
@in_turns
def test_embedding_reads_the_matmul_layout(target, form, columns):
    matrix = Matrix(77, columns, FORMATS[form])
    packed, values = random_matrix(target, matrix, np.random.default_rng(3))
    indices = np.array([*range(77), *range(77), -1, 77, 2**31 - 1], np.int32)
    result = target.call("embed", Embed(matrix), indices, *packed)
    np.testing.assert_array_equal(result[:-3], values[indices[:-3]])
    assert np.isnan(result[-3:]).all()


@on_all_targets
def test_every_f16_value_is_widened_exactly(target):
    matrix = Matrix(256, 256, FORMATS["f16"])
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    packed = target.pack(matrix, [values])
    result = target.call("embed", Embed(matrix), np.arange(256, dtype=np.int32), *packed)
    np.testing.assert_array_equal(result, values.astype(np.float32))


@on_wide_gpus  # packing it for a CPU would touch every page
def test_a_matrix_beyond_two_to_the_31_elements(target):
    matrix = Matrix(2**19 + 3, 4096, FORMATS["f16"])
    rows = np.random.default_rng(3).standard_normal((3, 4096)).astype(np.float16)
    (tail,) = target.pack(replace(matrix, rows=3), [rows])
    before = 2**19 // 128 if target.packs(matrix) else 2**19  # rows of the array; a packed one holds 128
    result = target.call("embed", Embed(matrix), np.int32([matrix.rows - 1]), target.keep(tail, before))
    np.testing.assert_array_equal(result, rows[-1:])
