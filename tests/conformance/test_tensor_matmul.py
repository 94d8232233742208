"""Linear layers on 16-bit activations, which a GPU with a matrix unit takes."""

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

from tests.conformance.rotation import in_turns
from tests.conformance.targets import on_gpu_profiles, on_gpus, on_matrix_units
from tests.conformance.test_matmul import GATED, random_matrix
from tvm_stack.formats import FORMATS, dequantize, quantize
from tvm_stack.ops import Linear, Matrix, Narrow, Norm, Quantize
from tvm_stack.ops.narrow import narrowed

TOKENS = [1, 2, 5, 8, 9, 19, 37, 131]  # both GEMVs and each tile, with a ragged last block
FUSED = {"bias": True, "activation": GATED, "residual": True}
CASES = {  # the columns wrap around each pipeline, and end within a stage
    "f16": (Matrix(77, 1064, FORMATS["f16"]), {}),
    "bf16": (Matrix(2 * 70, 328, FORMATS["bf16"], paired=True), FUSED),
    "q8": (Matrix(132, 1216, FORMATS["q8"]), {"residual": True}),
    "q4": (Matrix(2 * 43, 2240, FORMATS["q4"], paired=True), FUSED),
    "one stage": (Matrix(1, 64, FORMATS["q8"]), {}),
}
WITH_RESIDUAL = ["bf16", "q8", "q4"]  # in turns, each profile gets one


def tensor_op(target, case):
    matrix, options = CASES[case]
    bf16 = "bfloat16" if target.has("bf16 matrices") else "float32"
    assert target.input_dtype(matrix) == (bf16 if case == "bf16" else "float16")
    return Linear(matrix, x_dtype=target.input_dtype(matrix), **options)


def random_inputs(op, n, rng):
    matrix = op.matrix
    shapes = [(n, matrix.columns)] + [matrix.rows] * op.bias + [(n, matrix.outputs)] * op.residual
    x, *extras = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return x.astype(op.x_dtype), extras


@on_matrix_units
@pytest.mark.parametrize("case", CASES)
@in_turns
def test_every_kernel_matches_numpy(target, case):
    rng, op = np.random.default_rng(0), tensor_op(target, case)
    packed, exact = random_matrix(target, op.matrix, rng)
    for n in TOKENS:
        x, extras = random_inputs(op, n, rng)
        # A GEMV multiplies by the exact weights. A matrix unit takes them rounded to 16 bits.
        values = exact if n <= target.gemv_tokens(op) else narrowed(exact, op.x_dtype)
        expected = op.epilogue(x.astype(np.float64) @ values.T, *extras)
        # NVIDIA's units round towards zero as they add each 16 products, so those errors do not cancel.
        drift = op.matrix.columns / 16 * 2**-23
        np.testing.assert_allclose(target.call("linear", op, x, *packed, *extras), expected, drift, 3e-5)


@on_gpu_profiles
@pytest.mark.parametrize("case", WITH_RESIDUAL)
@in_turns
def test_deterministic_rows_have_the_same_bits_in_any_batch(target, case):
    rng, (matrix, options) = np.random.default_rng(1), CASES[case]
    quantized = matrix.format.quantized and target.quantizes_activations
    op = Linear(matrix, x_dtype=target.input_dtype(matrix), quantized_input=quantized, **options)
    packed, _ = random_matrix(target, matrix, rng)
    x, (*bias, residual) = random_inputs(op, 67, rng)
    x = target.call("quantize", Quantize(matrix.columns), x) if quantized else x

    def run(rows):
        return target.call("linear", op, x[rows], *packed, *bias, residual[rows], deterministic=True)

    whole = run(slice(None))
    for rows in (slice(66, 67), slice(3, 5), slice(20, 29)):
        np.testing.assert_array_equal(run(rows), whole[rows])


@on_matrix_units
@pytest.mark.parametrize("case", ["q8", "q4"])
def test_every_stored_integer_is_unpacked_to_its_place(target, case):
    """One-hot rows read the matrix back."""
    matrix = replace(CASES[case][0], rows=256, columns=64, paired=False)
    data, scales = quantize(np.ones((256, 64), np.float32), matrix.format)
    data = ((np.arange(256)[:, None] + 37 * np.arange(data.shape[1])) % 256).astype(np.uint8).view(data.dtype)
    scales = np.random.default_rng(2).choice([-3, 2**-20, 0.37, 500], scales.shape).astype(np.float16)
    values, op = dequantize([data, scales], matrix.format, 64).T, Linear(matrix, x_dtype="float16")
    packed, x = target.pack(matrix, [data, scales]), np.eye(64, dtype=np.float16)
    np.testing.assert_array_equal(target.call("linear", op, x, *packed), values.astype(np.float16))
    few = values[21:23] if target.gemv_tokens(op) else values[21:23].astype(np.float16)
    np.testing.assert_array_equal(target.call("linear", op, x[21:23], *packed), few)


@on_matrix_units
@pytest.mark.parametrize("tokens", [2, 20, 70])
@pytest.mark.parametrize("case", WITH_RESIDUAL)
@in_turns
def test_a_non_finite_activation_reaches_only_its_own_row(target, case, tokens):
    rng, op = np.random.default_rng(3), tensor_op(target, case)
    packed, _ = random_matrix(target, op.matrix, rng)
    x, extras = random_inputs(op, tokens, rng)
    x[1, 0] = np.nan  # just past the end of row 0, which ends within a stage
    finite = np.isfinite(target.call("linear", op, x, *packed, *extras))
    assert np.delete(finite, 1, axis=0).all() and not finite[1].any()


@on_gpus
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrowing_rounds_to_nearest_even_and_overflows_to_nan(target, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)[::7]
    with np.errstate(invalid="ignore", over="ignore"):
        half_step = np.spacing(every.astype(dtype)).astype(np.float32) / 2
        largest = np.float32(ml_dtypes.finfo(np.dtype(dtype)).max)
        x = np.stack([every, every + half_step, every + half_step * 1.01, every * 0 + largest * 1.001])
    x[3, :3] = np.inf, -np.inf, np.uint32(0x7FFFFFFF).view(np.float32)
    result = target.call("narrow", Narrow(x.shape[1], dtype), x)
    assert result.dtype == dtype and np.isnan(result[3].astype(np.float32)).all()
    np.testing.assert_array_equal(result.astype(np.float32), narrowed(x, dtype))


@on_matrix_units
@pytest.mark.parametrize("case", WITH_RESIDUAL)
@in_turns
def test_fusing_the_narrowing_changes_no_bit(target, case):
    rng, op = np.random.default_rng(4), tensor_op(target, case)
    packed, _ = random_matrix(target, op.matrix, rng)
    rows = rng.standard_normal((3, 576), np.float32)
    calls = [("norm", Norm(576, 1e-5, weight=True), [rows, rows[0] * 3e4])]
    for n in (1, 19):
        x, extras = random_inputs(op, n, rng)
        extras[-1][0, 0] = 1e5
        calls.append(("linear", op, [x, *packed, *extras]))
    for template, spec, inputs in calls:
        fused = target.call(template, replace(spec, out_dtype=op.x_dtype), *inputs).astype(np.float32)
        np.testing.assert_array_equal(fused, narrowed(target.call(template, spec, *inputs), op.x_dtype))
        assert np.isnan(fused).any() == (op.x_dtype == "float16")
