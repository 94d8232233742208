"""The GEMM tiles of the shipped variants, on CUDA and ROCm: lean, unpacked, int8 and split."""

import functools
import itertools
from pathlib import Path

import numpy as np
import pytest
import tvm
from msgspec.structs import replace
from tvm import tirx

from tests.backends.cuda.harness import HOPPER, SHIPPED
from tests.conformance import on_cuda, on_rocm
from tests.conformance.rotation import also, has_turn
from tests.conformance.test_matmul import GATED
from tests.conformance.test_tensor_matmul import FUSED, random_inputs
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.autotune.schedule_records import schedule_variants
from tvm_stack.compiler.functions import signature
from tvm_stack.compiler.passes.activations import changed
from tvm_stack.compiler.tuned.templates import with_changes
from tvm_stack.formats import FORMATS, dequantize, quantize
from tvm_stack.kernels.gpu import matmul, split_k
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.measure.compare import as_stored
from tvm_stack.ops import COUNTERS, GroupedLinear, Linear, Matrix
from tvm_stack.ops.narrow import narrowed
from tvm_stack.ops.quantize import round_activations, rounding_slack

CHIPS = ["gfx90a", "gfx942", "gfx1100", "gfx1201"]
PROFILES = {"cuda": SHIPPED} | {chip: resolve_target(f"rocm-{chip}")[0] for chip in CHIPS}
CASES = {  # a variant, and a matrix whose tiles do not fill the last wave of the emulator's 4 multiprocessors
    "lean q4": ("many-blocks", Matrix(2 * 192, 2304, FORMATS["q4"], paired=True), FUSED),
    "int8 q4": ("deep", Matrix(128, 1536, FORMATS["q4"]), {"residual": True}),
    "int8 q8": ("deep", Matrix(2 * 64, 1280, FORMATS["q8"], paired=True), FUSED),
    "ragged q8": ("many-blocks", Matrix(133, 1344, FORMATS["q8"]), {}),
    "lean bf16": ("many-blocks", Matrix(256, 1024, FORMATS["bf16"]), {"bias": True}),
    "unpacked q4_k": ("deep", Matrix(2 * 68, 1280, FORMATS["q4_k"], paired=True), FUSED),
}
TOKENS = [3, 37, 131]  # one for each tile


def of_variant(templates, variant):
    path = Path(templates.gpu.profile.schedule)
    return with_changes(templates, schedule_variants(path, templates.schedule)[variant])


def in_rotation(test):
    """CUDA takes the first case and one other, and each AMD chip one case in two runs."""
    pairs = [
        (name, case)
        for (i, name), (j, case) in itertools.product(enumerate(PROFILES), enumerate(CASES))
        if (has_turn(j, 3 * i, 12) if i else not j or has_turn(j, 0, 5))
    ]
    return pytest.mark.parametrize(("name", "case"), pairs)(test)


def with_outputs(arguments, params):
    kinds = {param.name: param.array_type(len(arguments[0])) for param in params[len(arguments) :]}
    return [*arguments, *(np.zeros(x.shape, x.dtype) if name == COUNTERS else x for name, x in kinds.items())]


class Kernel:
    def __init__(self, name, case, conservative=False):
        variant, matrix, options = CASES[case]
        self._machine, self._profile = on_cuda if name == "cuda" else on_rocm, PROFILES[name]
        backend = self._machine.backend(self._profile)
        templates = backend.templates if conservative else of_variant(backend.templates, variant)
        # Every tile is taken, however few its blocks, and no GEMV is.
        tensor = replace(templates.schedule.tensor, busy_blocks=1, gemv_tokens=1, integer_gemv_tokens=1)
        templates = templates.with_schedule(replace(templates.schedule, tensor=tensor))
        types = {"x_dtype": templates.input_dtype(matrix), "rounds_to": templates.rounds_to(matrix)}
        self.op, self.rounds = Linear(matrix, **types, **options), case.startswith("int8")
        function = templates.kernel(self.op)
        self._params, self._library = signature(function), self._machine.build(backend, function)
        values = np.random.default_rng(0).standard_normal((matrix.rows, matrix.columns), np.float32)
        self.stored = quantize(values * np.float32(matrix.columns**-0.5), matrix.format)
        self.values = dequantize(self.stored, matrix.format, matrix.columns)

    def __call__(self, x, extras, deterministic=False, twice=False):
        arguments = [*map(as_stored, [x, *self.stored, *extras]), int(deterministic)]
        return self._machine.run(self._profile, self._library, with_outputs(arguments, self._params), twice)


kernel_of = functools.cache(Kernel)


@in_rotation
def test_each_tile_matches_numpy_whichever_block_is_last(name, case):
    rng, kernel = np.random.default_rng(1), kernel_of(name, case)
    for n in TOKENS:
        x, extras = random_inputs(kernel.op, n, rng)
        x[1, 5], x[2, -1] = np.nan, np.inf
        inputs, values = x.astype(np.float32), narrowed(kernel.values, kernel.op.x_dtype)
        if kernel.rounds and n > 32:
            x[0], x[3], x[4] = 0, x[3] * 1e-5, x[4] * 50
            finite = np.nan_to_num(x.astype(np.float32), posinf=0)
            x[(rounding_slack(finite) > 0) & np.isfinite(x)] = 0  # these could round either way
            with np.errstate(invalid="ignore"):
                inputs, values = round_activations(x.astype(np.float32)), kernel.values
        with np.errstate(invalid="ignore"):
            expected = np.delete(kernel.op.epilogue(inputs.astype(np.float64) @ values.T, *extras), [1, 2], 0)
        result = kernel(x, extras, twice=True)
        assert not np.isfinite(result[1:3]).any()
        size = np.sqrt(np.square(expected).mean(1, keepdims=True))
        assert (np.abs(np.delete(result, [1, 2], 0) - expected) <= 2e-5 * (size + np.abs(expected))).all()


@in_rotation
def test_a_deterministic_call_splits_nothing_and_has_the_same_bits_in_any_batch(name, case):
    kernel = kernel_of(name, case)
    x, extras = random_inputs(kernel.op, 67, np.random.default_rng(2))

    def run(rows, deterministic=True):
        return kernel(x[rows], [each[rows] if each.ndim > 1 else each for each in extras], deterministic)

    whole = run(slice(None))
    for rows in (slice(66, 67), slice(20, 60)):
        np.testing.assert_array_equal(run(rows), whole[rows])
    assert (run(slice(None), deterministic=False) != whole).any()


def test_lean_tiles_have_the_bits_of_the_conservative_ones():
    kernels = kernel_of("cuda", "lean q4"), Kernel("cuda", "lean q4", conservative=True)
    x, extras = random_inputs(kernels[0].op, 5, np.random.default_rng(5))
    np.testing.assert_array_equal(*(kernel(x, extras, deterministic=True) for kernel in kernels))


@pytest.mark.parametrize(
    ("name", "form"), [("cuda", "q4"), *also(("gfx1100", "q8"), ("hopper", "q8"), ("hopper", "fp8"))]
)
def test_experts_split_k_and_take_int8_products_or_unpacked_weights(name, form):
    """Each choice has an input row of its own, which the copies find through the sorted choices."""
    rng, profile = np.random.default_rng(4), PROFILES.get(name, HOPPER)
    machine = on_rocm if name in CHIPS else on_cuda
    backend, matrix = machine.backend(profile), Matrix(128, 2048, FORMATS[form], paired=True)
    templates = of_variant(backend.templates, "deep")
    tensor = replace(templates.schedule.tensor, busy_blocks=1, gemm=templates.schedule.tensor.gemm[:2])
    op = GroupedLinear(Linear(matrix, activation=GATED, x_dtype="float16"), 2, k=2, shared_input=False)
    op = changed(op, rounds_to=templates.rounds_to(op.matrix))
    function = templates.with_schedule(replace(templates.schedule, tensor=tensor)).kernel(op)
    library, params = machine.build(backend, function), signature(function)
    stored = quantize(rng.standard_normal((2 * 128, 2048), np.float32) / 45, matrix.format)
    exact = dequantize(stored, matrix.format, 2048).reshape(2, 128, 2048)
    for n in (5, 35):
        x = rng.standard_normal((n, 2 * 2048)).astype(np.float16)
        x[rounding_slack(x.astype(np.float32)) > 0] = 0  # these could round either way
        chosen = rng.choice(3, (n, 2), p=[0.75, 0.2, 0.05]).astype(np.int32)
        inputs, values = x.astype(np.float32), narrowed(exact, "float16")
        if n > 32 and form != "fp8":
            inputs, values = round_activations(inputs), exact
        results = []
        for deterministic in (0, 1)[: 1 + (n > 32)]:
            arguments = with_outputs([x, *map(as_stored, stored), chosen, deterministic], params)
            results.append(machine.run(profile, library, arguments, not deterministic))
            expected = op.reference(inputs.astype(np.float64), values.__getitem__, chosen)
            np.testing.assert_allclose(results[-1], expected, atol=3e-5)
    assert np.array_equal(*results, equal_nan=True) == (name == "hopper")  # whose experts split nothing


def dealt(*arguments):
    simplify, (tiles, turns, depth, wave, room) = tvm.sym.Analyzer().simplify, arguments
    tiles, wave = (tirx.const(each, "int32") for each in (tiles, wave))
    return tuple(map(int, split_k.deal(simplify, tiles, turns, depth, wave, room)))


def test_shares_cover_each_turn_once_and_their_parts_fit_scratch_memory():
    rng = np.random.default_rng(3)
    for tiles, turns, wave, room in rng.integers(1, [700, 200, 300, 400], (300, 4)).tolist():
        whole, share, blocks = dealt(tiles, turns, 64, wave, room)
        assert share <= turns and blocks - whole <= wave
        assert (blocks - whole - 1) * share < (tiles - whole) * turns <= (blocks - whole) * share
        assert share == turns or (blocks - whole - 1) + (tiles - whole - 1) < room
        assert dealt(tiles, turns, 64, 1, room)[::2] == (tiles, tiles)


@pytest.mark.parametrize(
    ("name", "cards"),
    [
        ("cuda", [28, 58, 72, 82, 108, 128, 132, 142, 148, 170, 188]),
        ("gfx942", [104, 304]),
        ("gfx1100", [32, 48]),
    ],
)
def test_prefill_waves_are_nine_tenths_full_for_qwen3_8b(name, cards):
    """The share of the card's time that is work, if a turn takes the same time in every block."""
    gpu = of_variant(GpuTemplates(PROFILES[name]), "many-blocks").gpu
    least = 1
    for rows, columns in [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]:
        last = matmul.kernels(gpu, Linear(Matrix(rows, columns, FORMATS["q4"]), x_dtype="float16"))[-1]
        tiling = last.launch.keywords["tiling"]
        turns, room = (
            columns // tiling.depth,
            gpu.schedule.split_k_bytes // 4 // (tiling.tokens * tiling.rows),
        )
        for card, tokens in itertools.product(cards, [512, 640, 1024, 1536, 2048, 4096, 8192]):
            tiles, wave = tokens // tiling.tokens * rows // tiling.rows, card * tiling.blocks
            whole, share, blocks = dealt(tiles, turns, tiling.depth, wave, room)
            least = min(least, tiles * turns / (whole * turns + (blocks > whole) * share * wave))
        assert last.first <= 512
    assert least >= 0.9
