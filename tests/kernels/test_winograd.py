"""Winograd's convolution, against PyTorch's plain one in f64."""

import numpy as np
import pytest
import torch
import tvm

from tests.conformance import guarded
from tests.kernels import harness
from tests.kernels.test_dense import CPU, GELU, PORTABLE, normal
from tvm_stack.formats import FORMATS, ArrayType, dequantize, quantize
from tvm_stack.ops import Formula, Linear, Matrix, Winograd, formula

RELU = formula.apply("maximum", Formula("input"), 0.0)


def convolution(outputs, channels, form, tile, before, **epilogue):
    return Winograd(Linear(Matrix(outputs, 9 * channels, FORMATS[form]), **epilogue), before, tile)


CASES = {
    "ragged": (CPU, convolution(75, 70, "f32", 4, (1, 1), bias=True, residual=True, after=RELU)),
    "q8": (CPU, convolution(16, 20, "q8", 2, (0, 2), activation=GELU)),
    "bf16": (PORTABLE, convolution(18, 16, "bf16", 4, (0, 0))),
}


@pytest.mark.parametrize(("target", "op"), CASES.values(), ids=CASES)
def test_it_matches_at_any_size_and_has_the_same_bits_in_any_batch(target, op):
    templates, matrix = harness.backend(target).templates, op.matrix
    function = templates.kernel(op)
    kernel, pack = (harness.compiled(target, f) for f in (function, templates.pack(matrix)))
    stored = quantize(normal(matrix.rows, matrix.columns) / np.float32(matrix.columns**0.5), matrix.format)
    packed = guarded.call(tvm.cpu(), pack, [*stored, *templates.matrix_arrays(matrix)])
    weights = torch.tensor(dequantize(stored, matrix.format, matrix.columns), dtype=torch.float64)
    weights = weights.reshape(matrix.rows, 3, 3, -1).permute(0, 3, 1, 2)
    scratch = ArrayType((int(function.params[-2].ty.shape[0]),), "float32")

    def run(x, extras, size):
        out = ArrayType((len(x), *size, matrix.rows), "float32")
        return guarded.call(tvm.cpu(), kernel, [x, packed, *extras, scratch, out])

    # The first has more tiles than fit in the scratch memory, and an output may reach past any edge.
    for shape, size in [((3, 33, 38), (33, 37)), ((1, 1, 1), (2, 3)), ((2, 7, 7), (5, 7))]:
        x = normal(*shape, matrix.channels)
        bias, residual = normal(matrix.rows), normal(len(x), *size, matrix.rows)
        extras = [bias] * op.linear.bias + [residual] * op.linear.residual
        padded = torch.nn.functional.pad(torch.tensor(x).double(), (0, 0, op.before[1], 9, op.before[0], 9))
        plain = torch.conv2d(padded.permute(0, 3, 1, 2), weights).permute(0, 2, 3, 1)[:, : size[0], : size[1]]
        result = run(x, extras, size)
        np.testing.assert_allclose(result, op.linear.epilogue(plain.numpy(), *extras), atol=2e-5)
        alone = run(x[-1:], [each[-1:] if each.ndim > 1 else each for each in extras], size)
        np.testing.assert_array_equal(alone, result[-1:])
    x[0, 0, 0, 3] = np.nan
    spoilt = np.isnan(run(x, extras, size)).all(axis=-1)
    assert spoilt[0, : op.before[0] + 1, : op.before[1] + 1].all() and spoilt.sum() <= 2 * op.tile**2
