"""The formats that keep a quantized checkpoint's values, with random codes and factors of every sign."""

import numpy as np
import pytest

from tests.conformance import test_experts as experts
from tests.conformance.rotation import has_turn
from tests.conformance.targets import CPUS, PROFILES, Gpu
from tests.conformance.test_matmul import FORMS, GATED, expected, linear_op, run
from tvm_stack.formats import FORMATS, dequantize, groups_of
from tvm_stack.formats.factors import E4M3
from tvm_stack.ops import Embed, Matrix
from tvm_stack.ops.narrow import narrowed
from tvm_stack.ops.quantize import round_activations

KEPT = [name for name in FORMATS if name not in FORMS]
GPUS = list(map(Gpu, PROFILES))
COLUMNS = 576  # whole slabs for a matrix unit, which end within a span of 128 or 256 and within a stage


def in_rotation(targets, turns, forms=KEPT):
    """Every pair compiles its own kernels, so each target takes one format in `turns`."""
    pairs = [
        (t, form) for i, t in enumerate(targets) for j, form in enumerate(forms) if has_turn(j, 5 * i, turns)
    ]
    return pytest.mark.parametrize(("target", "form"), pairs, ids=lambda x: getattr(x, "name", x))


def random_arrays(matrix, rng):
    """Stored arrays and their values, which are about 1 / sqrt(columns). Many f16 factors are subnormal."""
    codec, shape = groups_of(matrix.format), (matrix.rows, matrix.columns)
    levels = rng.integers(*codec.level_range, shape, endpoint=True)
    if codec.float_levels:
        levels = np.nan_to_num(E4M3)[rng.integers(256, size=shape)]
    levels[:2] = np.array(codec.level_range)[:, None]
    stored, peak = {}, max(map(abs, codec.level_range))
    for factors, size in ((codec.scale, 1 / peak), (codec.offset, 0.5)):
        if size == 0.5 and factors[:1] == codec.scale[:1]:  # zero points
            count = matrix.rows, factors[1].count(matrix.columns)
            stored[factors[1]] = factors[1].narrow(rng.integers(*codec.level_range, count, endpoint=True))
            continue
        for factor in factors:
            wide = size * matrix.columns**-0.5 / (factors[1].largest if factors[1:] else 1)
            values = rng.uniform(-1, 1, (matrix.rows, factor.count(matrix.columns + -matrix.columns % 32)))
            values *= 0.5 ** rng.choice([0, 0, 0, 3, 15], values.shape) * (
                factor.largest if factor in factors[1:] else wide
            )
            stored[factor] = factor.narrow(np.float32(np.abs(values) if factor.kind in UNSIGNED else values))
    arrays = codec.pack(levels, stored)
    return arrays, dequantize(arrays, matrix.format, matrix.columns)


UNSIGNED = ("uint8", "low4", "high4")


def inputs(op, n, rng):
    x = rng.standard_normal((n, op.matrix.columns), np.float32)
    x[0] = 1  # with the rows of extreme levels, this would saturate a narrow sum
    return round_activations(x).copy() if op.quantized_input else x.astype(op.x_dtype)


def check_embedding(target, matrix, packed, values):
    indices = np.arange(matrix.rows, dtype=np.int32)
    np.testing.assert_array_equal(target.call("embed", Embed(matrix), indices, *packed), values)


@in_rotation(CPUS, 2)
def test_a_cpu_matches_numpy_and_has_the_same_bits_in_any_batch(target, form):
    rng, op = np.random.default_rng(0), linear_op(target, form, 77, 620)
    stored, values = random_arrays(op.matrix, rng)
    packed, x = target.pack(op.matrix, stored), inputs(op, 15, rng)
    whole = run(target, op, x, packed)
    np.testing.assert_allclose(whole, expected(op, x, values), atol=3e-5)
    for part in (slice(0, 1), slice(3, 5), slice(6, 11)):
        np.testing.assert_array_equal(run(target, op, x[part], packed), whole[part])
    check_embedding(target, op.matrix, packed, values)


@in_rotation(GPUS, len(KEPT))
def test_every_gpu_kernel_matches_numpy(target, form):
    rng, dtype = np.random.default_rng(0), target.input_dtype(Matrix(77, COLUMNS, FORMATS[form]))
    assert (dtype == "float16") == target.has("matrix unit")
    op = linear_op(target, form, 77, COLUMNS if dtype == "float16" else 620, x_dtype=dtype)
    stored, exact = random_arrays(op.matrix, rng)
    packed = target.pack(op.matrix, stored)
    for n in (1, 2, 9, 37, 131) if dtype == "float16" else (1, 6, 37):
        # A GEMV multiplies by the exact weights. A matrix unit takes them rounded once, to 16 bits.
        x, values = inputs(op, n, rng), exact if n <= target.gemv_tokens(op) else narrowed(exact, dtype)
        np.testing.assert_allclose(run(target, op, x, packed), expected(op, x, values), 1e-5, 3e-5)
    check_embedding(target, op.matrix, packed, exact)


@in_rotation([*CPUS, *GPUS], 9, ["q4_k", "mxfp4", "fp8"])
def test_gated_experts(target, form):
    dtype = target.input_dtype(Matrix(86, COLUMNS, FORMATS[form], paired=True))
    layer = experts.Layer(
        target, linear_op(target, form, 86, COLUMNS, True, x_dtype=dtype, activation=GATED), True
    )
    stored, exact = random_arrays(layer.op.matrix, layer.rng)
    layer.packed = target.pack(layer.op.matrix, stored)
    for n in (1, 40):
        layer.values = narrowed(exact, dtype if n > 1 else "float32").reshape(layer.values.shape)
        x, chosen = layer.inputs(n)
        np.testing.assert_allclose(layer.run(x, chosen), layer.expected(x, chosen), atol=3e-5)
