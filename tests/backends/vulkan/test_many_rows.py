"""A convolution gives our kernels far more rows than a step has, or than one axis of a grid holds."""

import numpy as np
import pytest

from tests.conformance.targets import Gpu
from tests.conformance.test_matmul import expected, linear_op, random_matrix, run
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Embed, Matrix, Narrow, Norm
from tvm_stack.ops.quantize import round_activations

ROWS, WIDTH = 100_003, 8
TARGET = Gpu("vulkan-dot")
X = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)


@pytest.mark.parametrize("form", ["f32", "q8"])
def test_linear_and_quantize(form):
    op = linear_op(TARGET, form, 5, WIDTH)
    packed, values = random_matrix(TARGET, op.matrix, np.random.default_rng(1))
    x = round_activations(X).copy()
    np.testing.assert_allclose(run(TARGET, op, x, packed), expected(op, x, values), atol=3e-5)


def test_norm_narrow_and_embed():
    norm, matrix = Norm(WIDTH, 1e-5, centered=True), Matrix(50, WIDTH, FORMATS["f32"])
    np.testing.assert_allclose(TARGET.call("norm", norm, X), norm.reference(X), atol=1e-5)
    np.testing.assert_array_equal(TARGET.call("narrow", Narrow(WIDTH, "float16"), X), np.float16(X))
    packed, values = random_matrix(TARGET, matrix, np.random.default_rng(1))
    indices = np.arange(ROWS, dtype=np.int32) % 50
    np.testing.assert_array_equal(TARGET.call("embed", Embed(matrix), indices, *packed), values[indices])
