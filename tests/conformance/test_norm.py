import numpy as np
import pytest
from msgspec.structs import replace

from tests.conformance.rotation import in_turns
from tests.conformance.targets import on_all_targets, on_cpus, on_float_profiles, on_int8_gpus
from tvm_stack.ops import Norm, Quantize

on_all_norms = pytest.mark.parametrize(
    "op",
    [
        Norm(1, 1e-6),
        Norm(8, 1e-6),
        Norm(33, 1e-5, weight=True),
        Norm(576, 1e-5, weight=True),
        Norm(172, 1e-5, centered=True, weight=True, bias=True),
        Norm(4546, 1e-5, centered=True, bias=True),
    ],
    ids=lambda op: str(op.width),
)


def check(target, op, rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, op.width), np.float32) * 30 + 10
    x[1] = 0
    affine = [rng.standard_normal(op.width, np.float32) for _ in range(op.weight + op.bias)]
    result = target.call("norm", op, x, *affine)
    np.testing.assert_allclose(result, op.reference(**op.bind([x.astype(np.float64), *affine])), atol=1e-5)
    return x, affine, result


@on_float_profiles
@on_all_norms
@in_turns
def test_norm_matches_numpy(target, op):
    check(target, op, 131)


@on_cpus
@on_all_norms
def test_neither_the_batch_nor_fusing_quantization_changes_a_bit(target, op):
    x, affine, result = check(target, op, 2100)  # enough rows to go parallel
    np.testing.assert_array_equal(target.call("norm", op, x[7:8], *affine), result[7:8])
    fused = target.call("norm", replace(op, quantize=True), x, *affine)
    np.testing.assert_array_equal(fused, target.call("quantize", Quantize(op.width), result))


@on_int8_gpus
@on_all_norms
def test_fusing_quantization_changes_no_bit(target, op):
    x, affine, result = check(target, op, 131)
    fused = target.call("norm", replace(op, quantize=True), x, *affine)
    np.testing.assert_array_equal(fused, target.call("quantize", Quantize(op.width), result))


@on_all_targets
def test_an_overflowing_row_is_not_silently_zeroed(target):
    assert np.isnan(target.call("norm", Norm(8, 1e-6), np.full((1, 8), 1e30, np.float32))).all()
