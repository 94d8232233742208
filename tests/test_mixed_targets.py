"""One artifact for several kinds of device, on machines that lavapipe and a mock NVIDIA driver play."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import tvm_stack
from tests.backends.vulkan import building, shim, tools
from tests.dumps import passes_only_in
from tests.mock_driver import build_driver
from tests.models import save, tiny_model, tvmstack
from tests.shared import unmet_devices
from tvm_stack.artifact.profiles import data_folder
from tvm_stack.artifact.reader import read_manifest

CARD = {"type": "discrete", "name": "Big"}
# Each load runs a step of every batch size, up to 256 or this. The self-test's longest step still fits.
SHORT_STEPS = "max_step_tokens = 72\n"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Its GPU targets are added after its source has gone."""
    folder = tmp_path_factory.mktemp("fleet")
    source = save(tiny_model(), folder / "source")
    artifact = tvm_stack.build(source, "cpu-portable", output=folder / "artifact")
    shutil.rmtree(source)
    before = read_manifest(artifact)
    vulkan = folder / "vulkan-baseline.toml"
    vulkan.write_text((data_folder("targets") / vulkan.name).read_text() + SHORT_STEPS)
    with building.with_tools():
        tvm_stack.build(artifact, ["cuda-sm80", "rocm-gfx1100", vulkan])
    return artifact, before


def self_test(artifact, environment, *options):
    """With no program on PATH. Returns what it said of its choice."""
    done = tvmstack("verify", artifact, "--json", *options, env=environment | {"PATH": ""})
    assert done.returncode == 0 and not tools.complaints(done.stderr), done.stdout + done.stderr
    report = json.loads(done.stdout[done.stdout.index("{") :])  # validation announces itself first
    assert report["agrees"] and report["self_test"]["kernels"] > 10
    return done.stderr


def test_added_targets_share_the_weights_as_they_were(fleet):
    artifact, before = fleet
    after = read_manifest(artifact)
    assert [library.requires.device for library in after.libraries] == ["cpu", "cuda", "rocm", "vulkan"]
    assert after.weight_files == before.weight_files and before.files.items() <= after.files.items()
    assert all(name.startswith("lib/") for name in after.files.keys() - before.files.keys())


def test_an_nvidia_driver_that_is_too_old_gives_way_to_vulkan(fleet, tmp_path):
    environment = shim.environment({"name": "Pipe"}, CARD) | {"MOCK_VERSION": "12080"}
    environment["LD_LIBRARY_PATH"] += os.pathsep + str(build_driver(tmp_path).parent)
    said = self_test(fleet[0], environment, "--self-test")
    assert "Running vulkan-baseline on vulkan:1 (Big)" in said
    assert "Passed over cuda-sm80: The NVIDIA driver supports CUDA 12.8" in said
    assert "Passed over rocm-gfx1100: There is no HIP runtime" in said
    refused = tvmstack("verify", fleet[0], "--device", "cuda", env=environment)
    assert (
        refused.returncode == 1 and "supports CUDA 12.8" in refused.stderr and "Running" not in refused.stderr
    )


def test_vulkan_keeps_to_the_card_that_cuda_is_allowed(fleet, tmp_path):
    cards = (CARD | {"vendorID": 0x10DE, "uuid": number} for number in (0, 1))
    mock = {"MOCK_VERSION": "12080", "MOCK_FIRST": "1", "CUDA_VISIBLE_DEVICES": "1"}
    environment = shim.environment(*cards) | mock
    environment["LD_LIBRARY_PATH"] += os.pathsep + str(build_driver(tmp_path).parent)
    said = self_test(fleet[0], environment, "--self-test")
    assert "Running vulkan-baseline on vulkan:1" in said
    assert "vulkan:0 (Big) is hidden by CUDA_VISIBLE_DEVICES='1'" in said


def test_a_device_that_fails_to_open_and_a_software_one_give_way_to_the_cpu(fleet, tmp_path):
    environment = shim.environment(CARD | {"broken": 1}, {"name": "Pipe"}) | unmet_devices(tmp_path)
    said = self_test(fleet[0], environment, "--self-test")
    assert "Running cpu-portable" in said and "vulkan:1 is a software device" in said
    assert re.search(r"Passed over vulkan-baseline: .*vulkan", said)
    refused = tvmstack("verify", fleet[0], "--device", "vulkan:0", env=environment)
    assert refused.returncode == 1 and "Running" not in refused.stderr


def test_a_device_that_is_lost_while_loading_gives_way_to_the_cpu_until_it_recovers(fleet, tmp_path):
    home = unmet_devices(tmp_path)
    losing, sound = (shim.environment(CARD | x, validate=False) | home for x in ({"lose_after": 3}, {}))
    bench = "bench", fleet[0], "--repeat=1", "--prompt-tokens=4", "--decode-tokens=2", "--max-batch=1"
    said = tvmstack(*bench, env=losing).stderr
    assert "Running cpu-portable" in said and re.search(r"Passed over vulkan-baseline: .*was lost", said)
    assert "Running vulkan-baseline" in tvmstack(*bench, env=sound).stderr
    refused = tvmstack(*bench, "--device", "vulkan", env=losing)
    assert refused.returncode == 1 and re.search(r"^Error: .*was lost", refused.stderr, re.M)
    checked = tvmstack("verify", fleet[0], "--self-test", "--json", env=losing)
    report = json.loads(checked.stdout)
    assert checked.returncode == 1 and "was lost" in report["self_test"]["problem"]
    assert report["other_libraries"]["cpu-portable"].startswith("passes")


def test_after_a_lost_device_requests_fail_and_health_is_bad(fleet, tmp_path):
    environment = shim.environment(CARD | {"lose_if": tmp_path / "lost"}, validate=False)
    command = [sys.executable, "-m", "tvm_stack", "serve", fleet[0], "--port", "0", "--max-batch", "1"]
    request = {"model": "any", "prompt": [5] * 697, "max_tokens": 2, "ignore_eos": True}  # the whole context
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.post("/v1/completions", json=request).json()["usage"]["completion_tokens"] == 2
                assert http.get("/health").status_code == 200
                (tmp_path / "lost").touch()
                for _ in range(2):
                    failed = http.post("/v1/completions", json=request)
                    assert failed.status_code >= 500 and "lost" in failed.text
                assert http.get("/health").status_code == 503
        finally:
            server.terminate()
        server.communicate(timeout=60)
    assert server.returncode == 0


def test_the_manual_brings_up_an_invented_gpu(fleet, tmp_path):
    page = (Path(__file__).parents[1] / "docs/reference/profiles.md").read_text()
    (tmp_path / "pebble.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1] + SHORT_STEPS)
    limits = {"maxComputeWorkGroupInvocations": 64, "maxComputeSharedMemorySize": 8192}
    environment = shim.environment({"type": "integrated", "name": "Pebble", **limits})
    assert re.search(r"NO  (The GPU.*?):? \.\.\.", page)[1] in tvmstack("doctor", env=environment).stdout
    with building.with_tools(), passes_only_in():
        artifact = tvm_stack.build(
            fleet[0], tmp_path / "pebble.toml", output=tmp_path / "out", dump=tmp_path / "dump"
        )
    building.check_shaders(tmp_path / "dump" / "pebble", read_manifest(artifact).libraries[-1].requires)
    assert "Running pebble on vulkan:0 (Pebble)" in self_test(artifact, environment, "--self-test")
