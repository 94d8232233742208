import numpy as np
import pytest

from tests.conformance.targets import on_all_targets, on_cpus, on_gpu_profiles
from tests.conformance.test_matmul import GATED, linear_op
from tvm_stack.artifact.weights import FORMATS
from tvm_stack.kernels import reference
from tvm_stack.kernels.ops import GroupedLinear, Matrix, Quantize, TopK
from tvm_stack.quant.quantize import dequantize, quantize

EXPERTS, K = 7, 3
UNUSED = [2, 6]  # experts that nobody chooses, and whose weights are NaN


class Layer:
    """Random experts, as the kernel and as the reference take them."""

    def __init__(self, target, linear, shared_input):
        self.target, self.op = target, GroupedLinear(linear, EXPERTS, K, shared_input)
        self.rng, matrix = np.random.default_rng(0), self.op.matrix
        values = self.rng.standard_normal((matrix.rows, matrix.columns), np.float32)
        stored = quantize(values / np.float32(matrix.columns**0.5), matrix.format)
        stored[-1].reshape(EXPERTS, -1)[UNUSED] = np.nan
        self.values = dequantize(stored, matrix.format, matrix.columns).reshape(EXPERTS, -1, matrix.columns)
        self.packed = target.pack(matrix, stored)
        self.bias = [self.rng.standard_normal(matrix.rows, np.float32)] * linear.bias

    def inputs(self, n):
        """One expert gets most choices, often several of one token's, and another gets very few."""
        linear = self.op.linear
        x = self.rng.standard_normal((n * self.op.inputs, linear.matrix.columns), np.float32)
        if linear.quantized_input:  # a value halfway between two levels may round either way
            x = reference.round_activations(x)
        chosen = self.rng.choice(EXPERTS, (n, K), p=[0.15, 0.6, 0, 0.02, 0.08, 0.15, 0]).astype(np.int32)
        if n > 1:
            chosen[1, 0], chosen[-1, -1] = -1, EXPERTS
        return reference.narrow(x, linear.x_dtype).reshape(n, -1), chosen

    def run(self, x, chosen, **options):
        op, linear = self.op, self.op.linear
        if linear.quantized_input:
            x = self.target.call("quantize", Quantize(linear.matrix.columns, op.inputs), x)
        else:
            x = x.astype(linear.x_dtype)
        result = self.target.call("grouped_linear", op, x, *self.packed, chosen, *self.bias, **options)
        return result.astype(np.float32)

    def expected(self, x, chosen):
        return reference.grouped_linear(self.op, x.astype(float), chosen, self.values.__getitem__, *self.bias)


def layer(target, form, columns, gated, **options):
    """Gate and up with a bias, on a shared input; or a plain matrix, with an input for each choice."""
    if gated:
        options |= {"paired": True, "bias": True, "activation": GATED}
    return Layer(target, linear_op(target, form, 86 if gated else 37, columns, **options), gated)


@on_cpus
@pytest.mark.parametrize(
    ("form", "gated"), [("q4", True), ("q8", False), ("f16", False), ("bf16", True), ("f32", False)]
)
def test_a_row_matches_numpy_and_has_the_same_bits_in_any_batch(target, form, gated):
    experts = layer(target, form, 70, gated)
    x, chosen = experts.inputs(5500)  # more choices than are sorted at a time
    whole = experts.run(x, chosen)
    np.testing.assert_allclose(whole, experts.expected(x, chosen), atol=3e-5)
    for start, count in [(0, 1), (1, 1), (5499, 1), (3, 2), (11, 5), (40, 17)]:
        part = slice(start, start + count)
        np.testing.assert_array_equal(experts.run(x[part], chosen[part]), whole[part])


@on_gpu_profiles
@pytest.mark.parametrize(
    ("form", "columns", "gated"),
    [("q4", 192, True), ("q8", 70, False), ("f16", 72, False), ("bf16", 72, True), ("f32", 21, False)],
)
def test_every_gpu_kernel_matches_numpy(target, form, columns, gated):
    dtype = target.input_dtype(Matrix(86, columns, FORMATS[form], gated))
    experts = layer(target, form, columns, gated, x_dtype=dtype)
    for n in (1, 2, 11, 90, 160):
        x, chosen = experts.inputs(n)
        np.testing.assert_allclose(
            experts.run(x, chosen), experts.expected(x, chosen), atol=3e-5 if dtype == "float32" else 1e-2
        )


@on_all_targets
@pytest.mark.parametrize(("width", "k"), [(5, 5), (300, 7)])
def test_top_k_ranks_nan_first_and_gives_ties_to_the_lower_column(target, width, k):
    rng, op = np.random.default_rng(0), TopK(width, k)
    special = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, -1e-40, -1, 1])
    scores = np.concatenate(
        [
            rng.standard_normal((2, width), np.float32),
            -np.abs(rng.standard_normal((1, width), np.float32)),
            rng.choice(special, (4, width)),
            rng.choice(special[:2], (1, width)),
            np.full((1, width), -np.inf, np.float32),
        ]
    )
    np.testing.assert_array_equal(target.call("top_k", op, scores), reference.top_k(op, scores))
