"""Models with weights on the host, on the emulated GPUs and lavapipe."""

import bisect
import contextlib
import json
import re
import subprocess
import sys
import urllib.request

import numpy as np
import pytest

from tests.conformance.rotation import also, has_turn
from tests.emulator.process import environment
from tests.models import expected_logits
from tests.runtime.offload import on_device
from tests.runtime.offload.builds import built, on, profile_of, source
from tests.shared import unmet_devices
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.memory import parameter_bytes, plan_memory

CUDA, VULKAN = ("experts", "q8", "cuda"), ("experts", "q8", "vulkan-dot")
OTHERS = also(
    ("experts", "f32", "rocm-gfx1100"),
    ("dense", "q8", "cuda"),
    ("dense", "q8", "cuda-sm90"),
    ("dense", "bf16", "rocm-gfx1100"),
    ("dense", "f32", "vulkan-baseline"),
    ("sandwich", "q8", "cuda"),
    ("biased", "f32", "vulkan-subgroup"),
)
IN_TURN = [VULKAN] if has_turn(0, 0) else []
CASES = [CUDA, *IN_TURN, *OTHERS]
TOLERANCE = {"f32": 0.005, "bf16": 0.05, "q8": 0.1}  # of logits that deviate by about 0.6; KV pages are f16
TOKENS = np.random.default_rng(0).integers(3, 259, 52).tolist()
STEPS = [48, 1, 3]  # the first copies the matrices to the card, and the CPU takes the others
ALL = 1  # GiB
# Bytes that no plan counts: RoPE's frequencies, and while it loads, a row of logits for the sampler's check.
UNPLANNED = 4 * 16 + 4 * 259


def least_memory(artifact, tokens):
    """The smallest budget in which the whole model takes steps of so many tokens."""
    manifest = read_manifest(artifact)
    loads = [(manifest.model, manifest.libraries[0])]

    def fits(memory):
        with contextlib.suppress(DeviceError):
            return plan_memory(loads, 10**9, memory, 64, 2).step.tokens >= tokens
        return False

    return bisect.bisect_left(range(10**9), True, key=fits)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_model_that_is_too_large_matches_transformers_within_its_plan(case):
    name, quant, target = case
    artifact = built(*case)
    half = parameter_bytes(read_manifest(artifact).libraries[0]) // 2
    memory = min(least_memory(artifact, 64) - half, least_memory(artifact, 1) - 1)
    facts = on(target, on_device.run, artifact, TOKENS, STEPS, answer=3, memory=memory)

    errors = np.abs(facts.logits[0] - expected_logits(source(name), TOKENS)).max(axis=1)
    # Rounded weights may change a token's experts at a near tie, which later tokens then attend to.
    typical = np.median if (name, quant) == ("experts", "q8") else np.max
    assert max(typical(errors[:48]), typical(errors[48:])) < TOLERANCE[quant]
    after = expected_logits(source(name), TOKENS[:4] + facts.answer[:-1])[3:]
    assert (after.max(axis=1) - after[range(3), facts.answer] < 2 * TOLERANCE[quant]).all()
    assert set(facts.ways) == {"HostTable", "HostMatmul", "CopiedMatmul"}
    assert (facts.offload.experts[0] > 0) == (name in ("experts", "biased"))
    plan = facts.plan
    assert facts.peak - UNPLANNED <= plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes <= memory
    assert facts.left == 0
    (warning,) = facts.warnings
    assert "cannot hold the whole model" in warning and facts.offload.lines[0] in warning
    assert facts.offload.lines[0] in facts.summary and "no graphs" in facts.summary


@pytest.mark.parametrize("case", [CUDA, *also(VULKAN), *OTHERS], ids="-".join)
def test_without_a_cpu_library_the_card_computes_all_with_the_bits_of_a_whole_model(case):
    arguments = case[2], on_device.run, built(*case), TOKENS[:4], [3, 1]
    whole, split = on(*arguments, max_batch=1), on(*arguments, cpu=False, cpu_offload_gb=ALL)
    assert not whole.ways and not whole.offload and set(split.ways) == {"HostTable", "CopiedMatmul"}
    np.testing.assert_array_equal(split.logits[0], whole.logits[0])
    assert "`tvmstack build ARTIFACT --target cpu`" in split.summary and not split.warnings
    assert split.plan.weight_bytes < whole.plan.weight_bytes


@pytest.mark.parametrize("case", [CUDA, *also(VULKAN), *OTHERS], ids="-".join)
def test_a_deterministic_split_gives_the_same_bits_in_any_steps(case):
    plans = [50], [1, 46, 3]
    facts = on(case[2], on_device.run, built(*case), TOKENS, *plans, deterministic=True, cpu_offload_gb=ALL)
    np.testing.assert_array_equal(*facts.logits)
    assert set(facts.ways) == {"HostTable", "HostMatmul"}


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_self_test_passes(case):
    test = on(case[2], on_device.self_test, built(*case), cpu_offload_gb=ALL, max_context=128)
    assert test.passed and test.divergence is not None, test.problem


@pytest.mark.parametrize(
    ("fault", "kernel"),
    [
        ("HostTable", r"embed\w+ on the host"),
        ("HostMatmul", r"\w*linear\w+ on the host"),
        ("CopiedMatmul", r"\w*linear\w+"),
    ],
)
def test_the_self_test_names_a_wrong_stand_in(fault, kernel):
    test = on("cuda", on_device.self_test, built(*CUDA), fault, cpu_offload_gb=ALL, max_context=128)
    assert not test.loads and re.fullmatch(kernel, test.disagreement.kernel)


def test_a_draft_model_stays_whole_and_takes_its_room_from_the_weights():
    artifact = built(*CUDA)
    arguments = "cuda", on_device.run, artifact, TOKENS[:4]
    memory = 2 * least_memory(artifact, 1) - 1000
    alone, drafted = (on(*arguments, answer=3, memory=memory, draft=each) for each in ("none", artifact))
    assert not alone.offload and drafted.offload and drafted.answer == alone.answer
    assert drafted.peak - 2 * UNPLANNED <= memory


def test_a_server_checks_its_split_at_the_first_load_and_shows_it(tmp_path):
    artifact = built(*CUDA)
    (tmp_path / "serve.yaml").write_text("cpu-offload-gb: 0.00005\n")
    command = [sys.executable, "-m", "tvm_stack", "serve", artifact, "--config", tmp_path / "serve.yaml"]
    command += [
        "--device",
        "cuda",
        "--port",
        "0",
        "--max-context",
        "16",
        "--max-batch",
        "1",
        "--threads",
        "1",
    ]
    variables = environment(profile_of("cuda")) | unmet_devices(tmp_path)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as server:
        try:
            log = server.stderr.readline()
            while not (url := re.search(r"http://[\d.:]+", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            with urllib.request.urlopen(f"{url[0]}/status") as reply:
                offload = json.load(reply)["offload"]
        finally:
            server.terminate()
    assert "the whole model" in log and "Offloaded: " in log
    assert (offload["tables"], offload["experts"], offload["copied"]) == (1, [1, 4], "long")
    assert [path.name for path in tmp_path.glob("tvmstack/devices/*.default*.json") if "-split-" in path.name]
