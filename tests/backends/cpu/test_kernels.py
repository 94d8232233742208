"""The conformance cases, on CPU variants that this machine may lack.

Arm's real machine code runs under qemu. The VNNI variants run with `vpdpbusd` replaced by its definition.
Each variant takes the cases in which its code differs; TVMSTACK_TEST_EVERY_CASE=1 gives each of them all.
"""

import numpy as np
import pytest

from tests.backends.cpu import foreign
from tests.conformance import test_attention as attention
from tests.conformance import test_experts as experts
from tests.conformance import test_formats as formats
from tests.conformance import test_matmul as matmul
from tests.conformance import test_norm as norm
from tests.conformance.local import Cpu
from tests.kernels import test_dense as dense
from tvm_stack.ops import BatchMatmul, BiasAxes, GroupedConv, Norm, Patches

AVX512, AVXVNNI, I8MM, DOT, NEON = map(Cpu, foreign.ALL)


def on(*cases):
    """Each case is a target, or a target and an argument."""
    names = "target, case" if isinstance(cases[0], tuple) else "target"
    return pytest.mark.parametrize(names, cases, ids=lambda value: getattr(value, "name", value))


@on(*((target, form) for target in (AVX512, AVXVNNI, I8MM, DOT) for form in ("q4", "q8")), (NEON, "q4"))
def test_integer_matmuls_and_embeddings(target, case):
    matmul.test_many_rows_match_numpy_and_gemv_has_the_bits_of_gemm(target, case, 77, 172)
    matmul.test_extreme_integers_do_not_saturate(target, case)
    if (target, case) in [(AVX512, "q8"), (I8MM, "q4")]:  # between them, each change to the packed weights
        matmul.test_embedding_reads_the_matmul_layout(target, case, 172)
    if case == "q8":
        matmul.test_non_finite_activations_reach_only_their_own_row(target, float("nan"), 20)


@on((AVX512, "nvfp4"), (AVXVNNI, "q6_k"), (I8MM, "q5_k"), (DOT, "iq4_xs"))
def test_split_codes_tables_and_offsets(target, case):
    formats.test_a_cpu_matches_numpy_and_has_the_same_bits_in_any_batch(target, case)


@on((AVX512, "f16"), (DOT, "f16"))
def test_float_matmuls(target, case):
    matmul.test_many_rows_match_numpy_and_gemv_has_the_bits_of_gemm(target, case, 77, 172)


@on(NEON)
def test_f16_values_and_activations(target):
    matmul.test_every_f16_value_is_widened_exactly(target)
    matmul.test_activations_over_their_whole_range(target, "gelu")


@on((AVX512, "q4"), (I8MM, "q4"))
def test_experts_with_a_gated_epilogue(target, case):
    experts.test_a_row_matches_numpy_and_has_the_same_bits_in_any_batch(target, case)


@on((AVX512, "gqa"), (DOT, "gqa"), (NEON, "int8, odd head"))
def test_page_writes_and_attention(target, case):
    op = attention.CASES[case]
    mixed = attention.check(target, op, [(0, 3, 1), (1, 70, 1), (1, 1, 1)])
    decoded = attention.run_steps(
        op, [(1, 1, 1)] * 2 + [(0, 1, 1), (0, 68, 0)] + [(0, 1, 0)] * 3, attention.on_kernels(target, op)
    )
    np.testing.assert_array_equal(decoded, mixed)


@on(AVX512, NEON)
def test_norms_and_top_k(target):
    op = Norm(172, 1e-5, centered=True, weight=True, bias=True)
    norm.test_neither_the_batch_nor_fusing_quantization_changes_a_bit(target, op)
    experts.test_top_k_ranks_nan_first_and_gives_ties_to_the_lower_column(target, 300, 7)


@on(AVX512)  # they have no code for Arm, and 128 bits are cpu-portable's
def test_the_kernels_of_tensor_models(target):
    dense.test_attention(target.name, dense.attention(2, 1, 13, 7, bias=BiasAxes(True, False, True)))
    dense.test_batch_matmul(target.name, BatchMatmul())
    dense.test_patches(target.name, Patches(dense.SKEWED, 10))
    dense.test_grouped_conv(target.name, GroupedConv(dense.SAME, 76, 76, 76, bias=True))
