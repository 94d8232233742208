"""TopK and GroupedLinear."""

import numpy as np
import pytest

from tests.conformance.rotation import has_turn
from tests.conformance.targets import CPUS, PROFILES, Gpu, on_all_targets
from tests.conformance.test_matmul import GATED, linear_op
from tvm_stack.formats import FORMATS, dequantize, quantize
from tvm_stack.ops import GroupedLinear, Matrix, Quantize, TopK
from tvm_stack.ops.narrow import narrowed
from tvm_stack.ops.quantize import round_activations

EXPERTS, K = 7, 3
UNUSED = [2, 6]  # experts that nobody chooses, and whose weights are NaN
CASES = {  # format, columns, gated. A matrix unit takes all but "ragged" and "f32".
    "q4": ("q4", 192, True),
    "q8": ("q8", 64, False),
    "ragged": ("q8", 70, False),
    "f16": ("f16", 72, False),
    "bf16": ("bf16", 72, True),
    "f32": ("f32", 21, False),
}
# Compiling every case for every target would take minutes. A target runs these, and one more in turns.
ALWAYS = {
    "cpu-avx512vnni": ["q4", "ragged"],
    "cpu-avx2": ["q4", "ragged", "bf16", "f32"],
    "cpu-portable": ["ragged", "f16"],
    "cuda-ordinary": ["q4", "bf16", "f32"],
    "cuda-small": ["f16"],
    "cuda-dot": ["ragged"],
    "rocm-gfx90a": ["q8"],
    "rocm-gfx1100": ["f16"],
    "vulkan-baseline": ["f32"],
    "vulkan-dot": ["ragged"],
    "vulkan-lavapipe": ["f16"],
}


class Layer:
    """Random experts, as the kernel and as the reference take them."""

    def __init__(self, target, linear, shared_input):
        self.target, self.op = target, GroupedLinear(linear, EXPERTS, K, shared_input)
        self.rng, matrix = np.random.default_rng(0), self.op.matrix
        values = self.rng.standard_normal((matrix.rows, matrix.columns), np.float32)
        stored = quantize(values / np.float32(matrix.columns**0.5), matrix.format)
        if matrix.format.name in ("q4", "q8"):  # a matrix unit would round any other scale's products
            stored[1] = np.ldexp(np.sign(stored[1]), np.frexp(stored[1])[1] - 1)
        if stored[-1].dtype != np.uint8:
            stored[-1].reshape(EXPERTS, -1)[UNUSED] = np.nan
        self.values = dequantize(stored, matrix.format, matrix.columns).reshape(EXPERTS, -1, matrix.columns)
        self.packed = target.pack(matrix, stored)
        self.bias = [self.rng.standard_normal(matrix.rows, np.float32)] if linear.bias else []

    def inputs(self, n):
        """One expert gets most choices, often several of one token's, and another gets very few."""
        linear = self.op.linear
        x = self.rng.standard_normal((n * self.op.inputs, linear.matrix.columns), np.float32)
        if linear.quantized_input:  # a value halfway between two levels may round either way
            x = round_activations(x)
        chosen = self.rng.choice(EXPERTS, (n, K), p=[0.15, 0.6, 0, 0.02, 0.08, 0.15, 0]).astype(np.int32)
        if n > 1:
            chosen[1, 0], chosen[-1, -1] = -1, EXPERTS
        return narrowed(x, linear.x_dtype).reshape(n, -1), chosen

    def run(self, x, chosen, **options):
        op, linear = self.op, self.op.linear
        if linear.quantized_input:
            x = self.target.call("quantize", Quantize(linear.matrix.columns, op.inputs), x)
        else:
            x = x.astype(linear.x_dtype)
        result = self.target.call("grouped_linear", op, x, *self.packed, chosen, *self.bias, **options)
        return result.astype(np.float32)

    def expected(self, x, chosen):
        return self.op.reference(x.astype(float), self.values.__getitem__, chosen, *self.bias)


def layer(target, case):
    """Gate and up with a bias, on a shared input; or a plain matrix, with an input for each choice."""
    form, columns, gated = CASES[case]
    rows, options = (86, {"bias": True, "activation": GATED}) if gated else (37, {})
    dtype = target.input_dtype(Matrix(rows, columns, FORMATS[form], gated))
    if form == "bf16":
        options["out_dtype"] = dtype
    return Layer(target, linear_op(target, form, rows, columns, gated, x_dtype=dtype, **options), gated)


def on_each(targets):
    pairs = [
        (target, case)
        for i, target in enumerate(targets)
        for j, case in enumerate(CASES)
        if case in ALWAYS.get(target.name, ()) or has_turn(j, i, len(CASES))
    ]
    return pytest.mark.parametrize(("target", "case"), pairs, ids=lambda x: getattr(x, "name", x))


@on_each(CPUS)
def test_a_row_matches_numpy_and_has_the_same_bits_in_any_batch(target, case):
    experts = layer(target, case)
    x, chosen = experts.inputs(5500)  # more choices than are sorted at a time
    whole = experts.run(x, chosen)
    np.testing.assert_allclose(whole, experts.expected(x, chosen), atol=3e-5)
    for start, count in [(0, 1), (1, 1), (5499, 1), (3, 2), (11, 5), (40, 17)]:
        part = slice(start, start + count)
        np.testing.assert_array_equal(experts.run(x[part], chosen[part]), whole[part])


@on_each(map(Gpu, PROFILES))
def test_every_gpu_kernel_matches_numpy_and_deterministic_rows_keep_their_bits(target, case):
    experts = layer(target, case)
    rounding = 0 if experts.op.linear.out_dtype == "float32" else 2**-8
    # Each kernel in turn. The last count is more than a step may have, and than scratch memory holds.
    for n in (1, 2, 11, 80, 150, 513) if case == "f32" else (1, 2, 11, 80, 150):
        x, chosen = experts.inputs(n)
        result = experts.run(x, chosen, twice=n < 100)
        np.testing.assert_allclose(result, experts.expected(x, chosen), atol=3e-5, rtol=rounding)
    whole = experts.run(x[:150], chosen[:150], deterministic=True, twice=False)
    for part in (slice(149, 150), slice(1, 6)):
        np.testing.assert_array_equal(experts.run(x[part], chosen[part], deterministic=True), whole[part])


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
    np.testing.assert_array_equal(target.call("top_k", op, scores), op.reference(scores))
