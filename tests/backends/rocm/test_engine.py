"""A tiny transformer, built for ROCm and served by the real engine and runtime, against Transformers."""

import functools

import pytest

import tvm_stack
from tests.dumps import passes_only_in
from tests.emulator import engine
from tests.emulator.process import emulate, scratch
from tests.emulator.test_engine import SAMPLED, prompts
from tests.mixed_batches import check_mixed_batches
from tests.models import expected_logits, save, tiny_model
from tests.quick_builds import as_shipped
from tools.emulator import hip
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.engine.options import resolve
from tvm_stack.engine.sampling.sampler import Sampler

WAVE64, WAVE32 = "rocm-gfx90a", "rocm-gfx1100"
TOLERANCE = 0.02  # matrix units take f16, at which Transformers itself is 0.015 off on this model
on_both = pytest.mark.parametrize("target", [WAVE64, WAVE32])


def on(target, function, *arguments, **options):
    return emulate(resolve_target(target)[0], functools.partial(function, **options), *arguments)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """One artifact for both chips. The model's widths suit the matrix units, and f16 holds its weights."""
    folder = tmp_path_factory.mktemp("rocm")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_attention_heads": 4}
    model = tiny_model(**sizes).half().float()
    options = {"output": folder / "artifact", "dump": folder / "dump"}
    with passes_only_in(), as_shipped():
        artifact = tvm_stack.build(save(model, folder / "source"), [WAVE64, WAVE32], "f16", **options)
    hip.register_dump(scratch(), folder / "dump")
    return model, artifact


@on_both
def test_mixed_batches_a_shared_prefix_and_wrong_guesses(built, target):
    model, artifact = built
    on(target, hip.newly_launched)
    check_mixed_batches(model, functools.partial(on, target, engine.answer, artifact), TOLERANCE)

    (library,) = (each for each in read_manifest(artifact).libraries if each.target == target)
    used = on(target, hip.newly_launched) & {kernel.name for kernel in library.kernels if kernel.tensor_cores}
    assert any("attention" in name for name in used) and any("linear" in name for name in used)


@on_both
def test_a_decode_step_is_one_pinned_upload_and_one_graph(built, target):
    model, artifact = built
    jobs = [
        (p, {**o, "max_tokens": n}) for p, o, n in zip(prompts(2, 9, 3), SAMPLED, (3, 5, 4), strict=False)
    ]
    ((done, steps, calls),), facts = on(target, engine.serve, artifact, [jobs], max_batch=3)
    for (prompt, options), each in zip(jobs, done, strict=True):
        sampler = Sampler(resolve(options, {}), slice(None))
        rows = expected_logits(model, prompt + each.token_ids[:-1])[len(prompt) - 1 :]
        assert each.token_ids == [sampler.sample(row) for row in rows]
    assert [len(tokens) for tokens in steps] == [14, 3, 3, 2, 1]
    assert calls["uploads"] == calls["pinned_uploads"] == 5 and calls["graph_launches"] == 4
    assert calls["download_bytes"] == 4 * 12
    plan, constants = facts["plan"], 4 * 16  # RoPE's frequencies, which are part of the library
    assert facts["allocated"] - constants == plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes


def test_two_models_run_at_once_on_two_devices(built):
    model, artifact = built
    (prompt,) = prompts(3)
    answers = on(WAVE32, engine.answer_on_each, artifact, ["rocm:0", "rocm:1"], prompt)
    for index, (summary, tokens) in enumerate(answers):
        assert f"Running {WAVE32} on" in summary and f"{index}" in summary.partition(" on ")[2].split(",")[0]
        assert tokens == expected_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :].argmax(-1).tolist()


def test_a_chip_that_the_artifact_lacks_is_named_beside_those_that_it_has(built):
    with pytest.raises(RuntimeError, match=r"DeviceError.*is gfx1030, and the library is for gfx1100"):
        on("rocm-gfx1030", tvm_stack.load, built[1], "rocm")
