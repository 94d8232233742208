"""The x86 kernels that multiply int16s: q8 GEMM with AVX2, and dense attention."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.conformance.local import Cpu
from tests.conformance.test_matmul import GATED, expected, linear_op, run
from tests.kernels.dense import call
from tests.kernels.harness import backend
from tests.kernels.test_dense import attention, attention_inputs, normal
from tvm_stack.formats import dequantize, quantize
from tvm_stack.kernels.cpu import widened
from tvm_stack.ops import BiasAxes

AVX2 = Cpu("cpu-avx2")
MASKED = attention(2, 1, 22, 7, bias=BiasAxes(True, False, True), zero_empty_rows=True, operand_dtype="int16")
CAUSAL = attention(2, 2, 64, 64, causal=True, operand_dtype="int16")


def test_a_widened_gemm_has_the_bits_of_short_steps():
    """Its rows take two rounds, and end within a tile. Some codes and inputs are at their limits."""
    op = linear_op(AVX2, "q8", 2 * 21, 1700, paired=True, bias=True, activation=GATED, residual=True)
    assert widened.takes(backend(AVX2.name).templates.cpu, op)
    codes, *factors = quantize(normal(42, 1700) / 40, op.matrix.format)
    codes.view(np.int8)[:2, :64] = [[-128], [127]]
    packed, values = (
        AVX2.pack(op.matrix, [codes, *factors]),
        dequantize([codes, *factors], op.matrix.format, 1700),
    )
    x, bias, residual = normal(391, 1700), normal(42), normal(391, 21)
    x[:2], x[7, 100] = [[1], [-1]], np.nan
    whole = run(AVX2, op, x, packed, bias, residual)
    np.testing.assert_allclose(whole, expected(op, x, values, bias, residual), atol=2e-3)
    for size in (23, 50):
        for part in (slice(start, start + size) for start in range(0, len(x), size)):
            np.testing.assert_array_equal(run(AVX2, op, x[part], packed, bias, residual[part]), whole[part])


def attend(target, op, *inputs):
    wanted = op.reference(*inputs)
    result = call(target, op, inputs, wanted.shape)
    np.testing.assert_allclose(result, wanted, atol=1e-3 * np.nanmax(np.abs(wanted), initial=0))
    return result


@pytest.mark.parametrize(
    ("target", "op"), [("cpu-avx2", MASKED), ("cpu-avx2", CAUSAL), ("cpu-avx512vnni", MASKED)]
)
def test_integer_attention_matches_numpy(target, op):
    for sizes in [(2, 70, 101), (1, 1, 1), (3, 19, 5), (0, 4, 4), (1, 3, 0), (1, 700, 250)]:
        attend(target, op, *attention_inputs(op, *sizes))


@pytest.mark.parametrize("size", [1e-12, 1.0, -1e12])
def test_equal_vectors_have_the_largest_sums_and_do_not_overflow(size):
    ones = np.ones((1, 200, CAUSAL.q.width), np.float32)
    attend(AVX2.name, CAUSAL, ones / size, ones * size, ones * size)


def test_a_row_has_the_same_bits_whatever_it_does_not_see():
    x = normal(1, 150, CAUSAL.q.width)
    whole = attend(AVX2.name, CAUSAL, x, x, x)
    np.testing.assert_array_equal(attend(AVX2.name, CAUSAL, *[x[:, :101]] * 3), whole[:, :101])
    x[:, 101:] *= 1e6
    np.testing.assert_array_equal(call(AVX2.name, CAUSAL, [x] * 3, whole.shape)[:, :101], whole[:, :101])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("part", "qkv")
def test_a_value_that_no_scale_holds_is_not_silent(part, value):
    x = normal(1, 5, CAUSAL.q.width)
    x[0, 4, getattr(CAUSAL, part).offset] = value
    assert np.isnan(call(AVX2.name, CAUSAL, [x] * 3, (1, 5, 128))[0, 4, :64]).all()


def test_other_processors_and_odd_heads_keep_f32():
    assert backend("cpu-neon").templates.attention_dtype(CAUSAL) == "float32"
    assert backend(AVX2.name).templates.attention_dtype(replace(CAUSAL, head_dim=63)) == "float32"
