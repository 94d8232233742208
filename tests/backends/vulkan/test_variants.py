"""The kernels that only a schedule's variants have: pipelined tiles, limbs, and FlashAttention."""

import numpy as np
import pytest

from tests.autotune import planted
from tests.autotune.test_gpus import GATED, source
from tests.backends.vulkan import building, lavapipe, variants
from tests.backends.vulkan.variants import AsPtx, Lavapipe
from tests.conformance import test_attention as paged
from tests.conformance import test_experts as experts
from tests.conformance import test_folding as folding
from tests.conformance.rotation import also
from tests.conformance.specs import attention_op
from tests.conformance.test_matmul import check, linear_op, random_matrix
from tests.conformance.test_tensor_matmul import FUSED, random_inputs
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.autotune.tuner import Autotuner
from tvm_stack.compiler.functions import signature
from tvm_stack.formats import FORMATS, dequantize, quantize
from tvm_stack.kernels.gpu import attention, cooperative_unit, flash_attention, gemm, matmul
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.measure.catalog import read_catalog
from tvm_stack.ops import Linear, Matrix
from tvm_stack.ops.narrow import narrowed
from tvm_stack.runtime.devices import choose_device
from tvm_stack.runtime.options import LoadOptions

SMALL, ROOMY = AsPtx("vulkan-matrix", "pipelined"), AsPtx("vulkan-matrix", "pipelined-48k")
ROOMIEST = AsPtx("vulkan-matrix", "pipelined-64k")
LAVAPIPE = Lavapipe("vulkan-lavapipe", "pipelined")


def cases(*pairs):
    return pytest.mark.parametrize(("target", "case"), pairs, ids=lambda x: getattr(x, "name", x))


LINEARS = {  # the columns end within a turn
    "q4": Linear(Matrix(2 * 68, 1112, FORMATS["q4"], paired=True), x_dtype="float16", **FUSED),
    "q8": Linear(Matrix(133, 1096, FORMATS["q8"]), x_dtype="float16", residual=True),
    "f16": Linear(Matrix(70, 328, FORMATS["f16"]), x_dtype="float16"),
    "q4_k": Linear(Matrix(40, 512, FORMATS["q4_k"]), x_dtype="float16"),
}


@cases(
    (SMALL, "q4"), *also((ROOMY, "q8"), (ROOMIEST, "q4"), (LAVAPIPE, "q8"), (SMALL, "f16"), (SMALL, "q4_k"))
)
def test_every_matmul_kernel_matches_numpy(target, case):
    rng, op = np.random.default_rng(0), LINEARS[case]
    packed, exact = random_matrix(target, op.matrix, rng)
    for n in (1, 2, 5, 19, 37, 131):
        x, extras = random_inputs(op, n, rng)
        gemv = n <= target.gemv_tokens(op)
        if gemv:  # limbs hold these exactly
            x = (np.round(x * 256) / 256).astype(np.float16)
        expected = op.epilogue(
            x.astype(np.float64) @ (exact if gemv else narrowed(exact, op.x_dtype)).T, *extras
        )
        np.testing.assert_allclose(target.call("linear", op, x, *packed, *extras), expected, 1e-5, 3e-5)


def test_deterministic_rows_have_the_same_bits_in_any_batch_and_other_calls_split_k():
    rng, op = np.random.default_rng(1), LINEARS["q4"]
    packed, _ = random_matrix(SMALL, op.matrix, rng)
    x, (bias, residual) = random_inputs(op, 67, rng)
    whole, few = (
        SMALL.call("linear", op, x[rows], *packed, bias, residual[rows], deterministic=True, twice=False)
        for rows in (slice(None), slice(3, 5))
    )
    np.testing.assert_array_equal(few, whole[3:5])
    split = SMALL.call("linear", op, x, *packed, bias, residual, twice=False)
    assert 0 < np.abs(split - whole).max() < 3e-5


def test_experts_take_the_pipelined_tiles():
    experts.test_every_gpu_kernel_matches_numpy_and_deterministic_rows_keep_their_bits(ROOMY, "f16")


@pytest.mark.parametrize("tokens", [3, 9])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_activation_reaches_only_its_own_row(tokens, bad):
    rng, op = np.random.default_rng(2), LINEARS["q4"]
    packed, _ = random_matrix(SMALL, op.matrix, rng)
    x, extras = random_inputs(op, tokens, rng)
    x[1, 0] = bad  # just past the end of row 0
    finite = np.isfinite(SMALL.call("linear", op, x, *packed, *extras, twice=False))
    assert np.delete(finite, 1, axis=0).all() and not finite[1].any()


@pytest.mark.parametrize("target", [SMALL, *also(LAVAPIPE)], ids=lambda x: x.name)
def test_limbs_keep_every_f16_value_within_a_part_of_its_pieces_largest(target):
    """Each output reads one column back. Neighbours range from equal to far smaller."""
    op, rng = Linear(Matrix(32, 32, FORMATS["q8"]), x_dtype="float16"), np.random.default_rng(3)
    stored = quantize(np.eye(32, dtype=np.float32) * 127, op.matrix.format)
    assert (dequantize(stored, op.matrix.format, 32) == np.eye(32) * 127).all()
    for peak in (65504, 2047 / 1024, 1, 2**-10, 0):
        x = (peak * rng.uniform(-1, 1, (4, 32)) * 0.25 ** np.arange(4)[:, None]).astype(np.float16)
        x[:, 0], x[:, 16] = peak, -peak
        result = target.call("linear", op, x, *stored) / 127
        np.testing.assert_allclose(result, x.astype(np.float64), rtol=2e-7, atol=2**-14 * peak)


@cases((SMALL, "gqa"), *also((LAVAPIPE, "slopes, chunks"), (ROOMY, "int8, head of 80"), (SMALL, "wide")))
def test_attention_matches_numpy(target, case):
    assert isinstance(
        attention.attender(target.templates.gpu, paged.CASES[case], True), flash_attention.Tiling
    )
    paged.check(target, paged.CASES[case], paged.MIXED)


@pytest.mark.parametrize("target", [LAVAPIPE, *also(ROOMY)], ids=lambda x: x.name)
def test_decode_writes_its_pages_and_merges_its_parts_in_one_launch(target):
    folding.test_decode_writes_its_pages_and_merges_its_parts(target, "qwen")


def test_decode_splits_and_merges_a_long_context():
    paged.test_a_long_context_is_split_and_merged(SMALL)


def test_the_emulator_finds_a_missing_barrier_among_a_subgroups_lanes(monkeypatch):
    op = attention_op(2, 1, 16)
    monkeypatch.setattr(
        cooperative_unit.CooperativeUnit, "_reading", lambda _: GpuBuilder.guard(None, False, None)
    )
    with pytest.raises(RuntimeError, match="race"):
        paged.check(SMALL, op, [(3, 0, 0)])


@pytest.mark.parametrize("name", ["vulkan-matrix", "vulkan-arc-a", "vulkan-arc-b"])
def test_qwen3_8b_has_64_attention_rows_a_block_and_a_tile_for_each_size_of_step(name):
    gpu = variants.templates(building.profile(name), "pipelined").gpu
    shape = attention.attender(gpu, attention_op(32, 8, 128), lone=False).shape
    assert shape.tokens * shape.heads >= 64
    op = Linear(Matrix(24576, 4096, FORMATS["q8"], paired=True), x_dtype="float16")
    assert [each.tile.tokens for each in gemm.tilings(gpu, op)] == [16, 64, 128]
    assert matmul.switches(gpu, op) == [1, 2, 5, 33, 65]


def test_the_roomy_variant_has_128_attention_rows_a_block():
    shape = attention.attender(ROOMY.templates.gpu, attention_op(32, 8, 128), lone=False).shape
    assert (shape.tokens * shape.heads, shape.keys) == (128, 64)


def test_the_roomiest_variant_fills_64_kib_with_tiles_for_long_steps():
    op = Linear(Matrix(24576, 4096, FORMATS["q8"], paired=True), x_dtype="float16")
    tilings = gemm.tilings(variants.templates(building.profile("vulkan-matrix"), "pipelined-64k").gpu, op)
    assert [(x.tile.tokens, x.tile.rows, x.depth) for x in tilings] == [(64, 128, 128), (128, 256, 64)]
    assert all(48 * 1024 < each.shared_bytes <= 64 * 1024 for each in tilings)


@pytest.mark.parametrize("form", ["q8", *also("f32")])
def test_a_gpu_without_a_matrix_unit_has_pipelined_tiles_too(form):
    """The emulator runs ROCm's portable kernels as PTX, with integer dot products or on floats."""
    target = AsPtx("rocm-gfx1030", "many-blocks")
    op = linear_op(target, form, 86, 1100, True, **FUSED)
    assert all(each.pipelined for each in gemm.tilings(target.templates.gpu, op))
    check(target, op)


@pytest.mark.parametrize("target", [SMALL, ROOMY, ROOMIEST], ids=lambda x: x.name)
def test_a_variant_takes_the_parameters_of_the_conservative_kernel(target):
    """Otherwise a build would leave it out. The second attention has more heads than a portable block."""
    conservative = variants.templates(building.profile(target.profile), "")
    for op in (attention_op(32, 8, 128), attention_op(64, 4, 128), LINEARS["q8"]):
        assert signature(target.templates.kernel(op)) == signature(conservative.kernel(op))


def tried(folder):
    manifest = read_manifest(folder)
    choice = choose_device(manifest, "vulkan")
    return [
        each.name
        for each in Autotuner(LoadOptions()).job(folder, manifest, choice, 1).catalog[GATED].variants
    ]


def test_a_device_tries_only_the_variants_that_it_has_the_shared_memory_for(tmp_path):
    """Lavapipe has 32 KiB, and this library needs 16."""
    tiles = "gemm.tiles = [{ threads = 128, tokens = 64, rows = 64, depth = 64 }]"
    variants = {f"{size}k": f"shared_bytes = {size * 1024}\n{tiles}" for size in (32, 48)}
    with building.with_tools():
        profile = planted.profile_with("vulkan-baseline", tmp_path, variants)
        built = planted.build(source(), profile, tmp_path / "built")
    manifest = read_manifest(built)
    library = next(each for each in manifest.libraries if each.target == "vulkan-baseline")
    carried = read_catalog(built, manifest, library)[GATED].variants
    assert [each.shared_bytes for each in carried] == [0, 32768, 49152]
    assert lavapipe.on_lavapipe(tried, built) == ["conservative", "32k"]
