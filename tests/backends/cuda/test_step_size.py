"""The size of a GPU's step, in memory plans for Qwen3-8B's shapes."""

import pytest
from msgspec.structs import replace
from tvm import relax, tirx

from benchmarks.shaped_model import build_shaped, qwen3_config
from tests.backends.cuda.harness import PTX_ONLY
from tvm_stack.artifact.entry_points import state_groups
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.building import options
from tvm_stack.compiler.step import _need
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.memory import byte_size, plan_memory, sampler_workspace, scratch_sizes
from tvm_stack.runtime.step_size import StepSize

PLENTY = 80 * 10**9
PARTS = 2 * 24 * 2**20  # for split GEMMs, in the layers and in the head, at any step size


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Two layers are built, as all layers share their scratch memory. It is given the pools of all 36."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(options, "resolve_target", lambda name: [PTX_ONLY])
        manifest = build_shaped(qwen3_config(2), tmp_path_factory.mktemp("qwen") / "out", "cuda")
    (library,) = manifest.libraries
    return manifest.model, replace(library, pools=library.pools * 18, state=state_groups((0,) * 36))


def fixed(load):
    """As a library whose `scratch` takes no sizes, and allocates for 512 tokens and 64 rows."""
    (model, library), size = load, StepSize(512, 64, 64)
    step = replace(library.step, scratch=(), workspace=tuple(sampler_workspace(library, size)))
    total = sum(scratch_sizes(library, size))
    return model, replace(library, step=step, max_step_tokens=512, max_head_rows=64, scratch_bytes=total)


def plan(load, memory=None, context=None, sequences=None, card=None, chip="sm_90", tokens=None):
    return plan_memory([load], PLENTY, memory, context, sequences, card, chip, tokens)


@pytest.mark.parametrize(
    ("chips", "tokens"),
    [
        ("sm_80 sm_90 sm_100 sm_103 gfx90a gfx942 gfx950", 8192),
        ("sm_75 sm_86 sm_89 sm_120 gfx1100 new", 2048),
    ],
)
def test_the_chip_decides(qwen, chips, tokens):
    assert {plan(qwen, chip=chip).step for chip in chips.split()} == {(tokens, 256, 256)}


def test_each_data_centre_profile_has_room_for_its_chips_step():
    for name in ("cuda-tensor", "cuda-sm80", "cuda-sm90", "cuda-sm100", "rocm-gfx90a", "rocm-gfx950"):
        assert [(p.max_step_tokens, p.max_head_rows) for p in resolve_target(name)] == [(8192, 256)]


def test_the_users_numbers_win_within_the_librarys_bounds(qwen):
    assert plan(qwen, chip="sm_89", tokens=5000).step == (5000, 256, 256)
    assert plan(qwen, tokens=10**6, sequences=1000).step == (8192, 256, 1000)
    assert plan(qwen, tokens=600, sequences=8).step == (600, 64, 8)
    short = plan(qwen).weight_bytes + 4 * PARTS + 5 * 10**9  # too little for the whole context
    assert plan(qwen, short).step == (512, 64, 64)
    assert plan(qwen, short, sequences=200).step == (512, 64, 200)
    assert plan(qwen, short, tokens=4096).step == (4096, 256, 256)
    assert plan(qwen, short, context=8192).step == (8192, 256, 256)


@pytest.mark.parametrize(
    "windows", [(0,) * 36, (0, 1024, 1024) * 12, (4096,) * 36], ids=["full", "mixed", "all"]
)
@pytest.mark.parametrize("context", [None, 100, 40960])
def test_steps_shrink_so_that_all_fits_that_does_with_512_tokens(qwen, windows, context):
    load, seen = (qwen[0], replace(qwen[1], state=state_groups(windows))), set()
    weights = plan(load).weight_bytes + PARTS
    for memory in (weights + int(2e7 * 1.03**power) for power in range(220)):
        try:
            before = plan(fixed(load), memory, context, 64)
        except DeviceError:
            continue
        after = plan(load, memory, context)
        assert after.max_context >= before.max_context
        assert after.weight_bytes + after.scratch_bytes + after.kv_bytes <= memory
        seen.add(after.step)
    assert {(512, 64, 64), (8192, 256, 256)} <= seen


def test_steps_go_below_512_tokens_before_a_model_is_refused(qwen):
    weights = plan(qwen).weight_bytes + PARTS
    with pytest.raises(DeviceError, match="Raise --memory"):
        plan(fixed(qwen), weights + 60 * 10**6, 64)
    assert plan(qwen, weights + 60 * 10**6, 64).step == (128, 16, 64)
    with pytest.raises(DeviceError, match="Raise --memory"):
        plan(qwen, weights + 10**6, 64)


def test_a_library_with_fixed_scratch_keeps_its_step_and_its_context(qwen):
    old = fixed(qwen)
    assert plan(old).step == (512, 64, 256)
    short = plan(old).weight_bytes + 2 * 10**8
    assert plan(old, short) == plan(old, short, sequences=64) and plan(old, short).step == (512, 64, 64)


def test_no_scratch_buffer_outgrows_the_device_or_an_int32(qwen):
    model, library = qwen[0], replace(qwen[1], parameters=())
    card = Card("small", largest_buffer=2**27)
    step = plan((model, library), card=card).step
    assert step == (1024, 128, 128) and max(scratch_sizes(library, step)) <= 2**27
    wide = replace(library.step.scratch[0], token_bytes=2**18)
    assert plan((model, replace(library, step=replace(library.step, scratch=(wide,))))).step.tokens == 4096
    with pytest.raises(DeviceError, match="A step of 16 tokens needs a buffer of"):
        plan((model, library), card=Card("tiny", largest_buffer=4 * byte_size(library.pools[0])))


def test_the_manifest_gives_the_scratch_memory_at_the_bounds(qwen):
    library = qwen[1]
    assert library.scratch_bytes == sum(scratch_sizes(library, StepSize(8192, 256, 256)))
    assert sum(scratch_sizes(library, StepSize(512, 64, 64))) - PARTS < library.scratch_bytes / 10


def test_a_tensor_that_is_not_in_proportion_to_the_tokens_keeps_its_largest_size():
    n = tirx.Var("n", "int64")
    shapes = [(n, 8), (n * 4, 2), (5, 3), (n + 1, 2), (n, n)]
    needs = [_need(relax.Var("x", relax.TensorType(shape, "float16")), 100) for shape in shapes]
    assert needs == [(16, 0), (16, 0), (0, 30), (0, 404), (0, 20_000)]
