"""Dense attention on a matrix unit."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.backends.vulkan.variants import AsPtx, Lavapipe
from tests.conformance.rotation import also
from tests.conformance.targets import Gpu
from tests.kernels.test_dense import LOWEST, attention, attention_inputs, normal
from tvm_stack.errors import BuildError
from tvm_stack.formats import ArrayType
from tvm_stack.ops import BiasAxes

OPS = {
    "padding": attention(2, 2, 32, 32, bias=BiasAxes(True, False, False)),
    "mask": attention(2, 1, 13, 7, bias=BiasAxes(True, False, True), zero_empty_rows=True),
    "causal": attention(4, 2, 8, 20, bias=BiasAxes(False, True, True), causal=True, zero_empty_rows=True),
    "wide": attention(1, 1, 160, 136, causal=True),  # its queries wait in shared memory
}
CUDA, COOPERATIVE = Gpu("ordinary"), AsPtx("vulkan-matrix")
CASES = [
    (CUDA, "mask"),
    (Gpu("rocm-gfx90a"), "causal"),
    (COOPERATIVE, "padding"),
    *also((Gpu("sm90"), "wide"), (Gpu("rocm-gfx1100"), "wide"), (Lavapipe("vulkan-lavapipe"), "mask")),
]
on_cases = pytest.mark.parametrize(("target", "case"), CASES, ids=lambda x: getattr(x, "name", x))


def run(target, case, inputs):
    """Returns the result and the reference's."""
    op = replace(OPS[case], operand_dtype="float16")
    expected = op.reference(*inputs)
    return target.call("dense", op, *inputs, out=ArrayType(expected.shape, "float32")), expected


def plain_inputs(op):
    bias = (
        [np.zeros((1, op.q.count if op.bias.heads else 1, 5 if op.bias.queries else 1, 5), np.float32)]
        if op.bias
        else []
    )
    return [normal(1, 5, op.q.width).copy() for _ in range(3)] + bias


@on_cases
def test_it_matches_numpy_under_every_kind_of_mask(target, case):
    for size in [(1, 1, 1), (3, 19, 5), (0, 4, 4), (1, 3, 0), (2, 70, 101)]:
        result, expected = run(target, case, attention_inputs(OPS[case], *size))
        np.testing.assert_allclose(result, expected, atol=2**-8)
    # The f32 kernel would also mend a NaN that a fault had made. But it would leave no trace of rounding.
    errors = np.abs(result - expected).max(axis=-1)
    assert (errors[expected.any(axis=-1)] > 1e-5).all()


@on_cases
@pytest.mark.parametrize("part", range(3), ids=list("qkv"))
def test_a_value_beyond_f16_gives_the_right_result(target, case, part):
    op, inputs = OPS[case], plain_inputs(OPS[case])
    inputs[part][0, 2, (op.q, op.k, op.v)[part].offset] = -3e6
    result, expected = run(target, case, inputs)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2**-8)


def test_the_lowest_biases_keep_their_order():
    """Times log2(e), both would be minus infinity."""
    inputs = plain_inputs(OPS["mask"])
    inputs[2] = inputs[2].astype(np.float16).astype(np.float32) * np.float32(1 + 2**-13)
    inputs[3][:] = LOWEST
    inputs[3][..., 3] = -3e38
    result, expected = run(CUDA, "mask", inputs)
    np.testing.assert_array_equal(result, expected.astype(np.float16))


def test_a_device_without_a_matrix_unit_refuses_rounded_operands():
    with pytest.raises(BuildError, match=r"float16 operands, and .* takes float32"):
        run(Gpu("small"), "mask", plain_inputs(OPS["mask"]))
