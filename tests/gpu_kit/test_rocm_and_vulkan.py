"""One tiny kit for both, on the AMDGPU emulator and on lavapipe, in an interpreter that has only NumPy."""

import copy
import os
import shutil
import sys

import pytest
from benchmarks.gpu_kit.gpu import library_obstacles
from benchmarks.gpu_kit.supervisor import Result
from msgspec.structs import replace

from benchmarks.gpu_kit import report
from benchmarks.gpu_kit.build import build_kit
from benchmarks.gpu_kit.contents import read_contents
from benchmarks.gpu_kit.main import unpack
from benchmarks.shaped_model import qwen3_config
from tests.gpu_kit.amd import emulated_hip
from tests.gpu_kit.machine import ROOT, bare_python, lavapipe, run, site_packages
from tests.gpu_kit.test_kit import CONFIG, EFFORT
from tests.vulkan.building import with_tools
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.backends.vulkan_needs import requirements
from tvm_stack.profiles import resolve_target
from tvm_stack.runtime import vulkan_probe

AMD, DOT = "rocm-gfx1030", "vulkan-dot"
TESTS = "test_an_overflowing_row"  # which CI runs on neither of these profiles


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("gpu kit") / "kit", "{}.{}".format(*sys.version_info)
    with with_tools():
        build_kit(folder, [AMD, DOT], python, qwen3_config(**CONFIG), ["q8"], EFFORT, TESTS)
    return folder


@pytest.fixture(scope="module")
def unpacked(kit, tmp_path_factory):
    unpack(kit, folder := tmp_path_factory.mktemp("unpacked"))
    return folder


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    python = bare_python(tmp_path_factory.mktemp("machine"), emulator=False)
    shutil.copy(ROOT / "tests" / "gpu_kit" / "fake_torch.py", site_packages(python) / "torch.py")
    return python


@pytest.fixture(scope="module")
def on_rocm(python, kit, tmp_path_factory):
    with emulated_hip(site_packages(python), resolve_target(AMD)[0]):
        return run(
            python, kit, tmp_path_factory.mktemp("run"), variables=os.environ | {"FAKE_TORCH_HIP": "6.4"}
        )


@pytest.fixture(scope="module")
def on_vulkan(python, kit, tmp_path_factory):
    with lavapipe(folder := tmp_path_factory.mktemp("run")) as variables:
        return run(python, kit, folder, "--device", "vulkan", variables=variables)


def check_run(done, found, library):
    """Returns why the tests of each other library were skipped."""
    assert done.returncode == 0, done.stdout
    assert [test.name.partition("::")[2] for test in found.tests if test.status == "passed"] == [
        f"test_an_overflowing_row_is_not_silently_zeroed[{library}]"
    ]
    assert [each for each in found.measurements if each.status != "passed"] == []
    assert found.emulated and found.headline == {} and "/s" not in done.stdout and "%" not in done.stdout
    assert found.card["name"] in done.stdout and f"library {library}" in done.stdout
    return {test.name[:-1].partition("[")[2]: test.detail for test in found.tests if test.status == "skipped"}


def test_rocm_is_chosen_tested_and_timed_beside_torch(on_rocm, kit):
    done, found = on_rocm
    skipped = check_run(done, found, AMD)
    assert skipped == {DOT: "The library is for vulkan, and this run is on rocm:0."}
    assert "on the emulator" in done.stdout and found.card["chip"] == "gfx1030"
    compared = [each.figures for each in found.measurements if each.name.startswith("attention/f16")]
    assert [each["torch_seconds"] for each in compared] == pytest.approx([0.001] * 3)
    assert not list(kit.rglob("libcudart*"))


def test_vulkan_is_tested_and_timed_on_quantized_activations(on_vulkan):
    done, found = on_vulkan
    assert check_run(done, found, DOT).keys() == {AMD}
    assert "on a software device" in done.stdout and found.card["software"]
    assert not any(key.startswith("torch") for each in found.measurements for key in each.figures)


def test_a_software_device_is_not_taken_unasked(python, kit, tmp_path):
    with lavapipe(tmp_path) as variables:
        done, found = run(python, kit, tmp_path, variables=variables)
    assert done.returncode == 2 and not found.card and "only `--device vulkan:0` takes" in done.stdout


@pytest.mark.parametrize(
    ("device", "shape", "tested", "reason"),
    [
        ("vulkan", (16, 16, 16), "matrix dot subgroup baseline", ""),
        ("vulkan", (8, 8, 16), "dot subgroup baseline", "the library needs 16x16x16"),
        ("vulkan-dot", (16, 16, 16), "dot", "names another library"),
    ],
)
def test_every_variant_that_a_card_can_run_is_tested(unpacked, monkeypatch, device, shape, tested, reason):
    manifest = read_manifest(unpacked / "q8")
    libraries = [
        replace(manifest.libraries[0], target=profile.name, requires=requirements(profile))
        for profile in reversed(resolve_target("vulkan"))
    ]
    features = frozenset({"bufferDeviceAddress"}.union(*(each.requires.features for each in libraries)))
    card = vulkan_probe.Device("played", (1, 3), False, False, features, (32, 32), 32, (shape,), 1024, 49152)
    monkeypatch.setattr(vulkan_probe, "count", lambda: 1)
    monkeypatch.setattr(vulkan_probe, "device", lambda index: card)
    found = library_obstacles(replace(manifest, libraries=tuple(libraries)), device)
    assert [name.removeprefix("vulkan-") for name, why in found.items() if not why] == tested.split()
    assert len(found) == 4 and reason in found["vulkan-matrix"]


def test_summaries_have_no_target_and_vulkan_has_no_torch(on_rocm, on_vulkan, unpacked):
    for (_, found), compared in ((copy.deepcopy(on_rocm), True), (copy.deepcopy(on_vulkan), False)):
        found.emulated, found.headline = False, report.headline(found.measurements, read_contents(unpacked))
        text = report.summary(found)
        assert "GB/s" in text and "Whole model, q8, tokens/s" in text
        assert "target" not in text.partition("Conformance")[2] and ("PyTorch" in text) == compared


def test_a_run_in_which_nothing_ran_is_no_pass():
    assert report.verdict([Result("test", "skipped")]) == report.verdict([]) == "incomplete"
