"""One tiny kit for both, on the AMDGPU emulator and on lavapipe, in an interpreter that has no packages."""

import os

import pytest
from msgspec.structs import replace

from benchmarks.gpu_kit.build import KitOptions, write_bundle
from benchmarks.gpu_kit.card import library_obstacles
from benchmarks.gpu_kit.contents import PROGRAM
from benchmarks.shaped_model import qwen3_config
from tests.backends.vulkan.building import with_tools
from tests.gpu_kit.amd import emulated_hip
from tests.gpu_kit.machine import bare_python, lavapipe, run
from tests.gpu_kit.test_kit import CONFIG, PYTHON, SIZES
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.backends.vulkan.needs import requirements
from tvm_stack.runtime.vulkan import probe as vulkan_probe
from tvm_stack.support.progress import Progress

AMD, DOT = "rocm-gfx1030", "vulkan-dot"
TESTS = "test_an_overflowing_row"  # which CI runs on neither of these profiles
TASKS = ("conformance/", "bandwidth", "logits/q4/mixed", "gate/q4/matrix_q4_64x64", "model/q4/decode-1")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu kit") / "bundle"
    options = KitOptions([AMD, DOT], ["q4"], None, "none", None, PYTHON, qwen3_config(**CONFIG), SIZES, TESTS)
    with with_tools():
        write_bundle(folder, options, Progress(False))
    return folder


def prove(bundle, folder, library, *arguments, variables=os.environ):
    """One task of each kind. Returns the report."""
    only = [word for task in TASKS for word in ("--only", task)]
    done, found = run(bare_python(folder), bundle / PROGRAM, folder, *only, *arguments, variables=variables)
    assert done.returncode == 0, done.stdout
    assert [each.status for each in found.results] == ["passed"] * (1 + len(TASKS))
    assert any(each.name.endswith(f"is_not_silently_zeroed[{library}]") for each in found.results)
    assert found.emulated and "tokens/s" not in done.stdout and f"library {library}" in done.stdout
    return found


def test_rocm_is_chosen_tested_and_timed(bundle, tmp_path):
    with emulated_hip(tmp_path, resolve_target(AMD)[0]):
        found = prove(bundle, tmp_path, AMD)
    assert found.card["libraries"][DOT] == "The library is for vulkan, and this run is on rocm:0."
    assert not list(bundle.rglob("libcudart*"))


def test_vulkan_is_tested_and_timed_on_quantized_activations(bundle, tmp_path):
    with lavapipe(tmp_path) as variables:
        found = prove(bundle, tmp_path, DOT, "--device", "vulkan", variables=variables)
    assert found.card["libraries"][AMD] and (bundle / "vulkan" / "libvulkan.so.1").is_file()


def test_a_software_device_is_not_taken_unasked(bundle, tmp_path):
    with lavapipe(tmp_path) as variables:
        done, found = run(bare_python(tmp_path), bundle / PROGRAM, tmp_path, variables=variables)
    assert done.returncode == 2 and not found.card and "only `--device vulkan:0` takes" in done.stdout


@pytest.mark.parametrize(
    ("device", "shape", "tested", "reason"),
    [
        ("vulkan", (16, 16, 16), "matrix dot subgroup baseline", ""),
        ("vulkan", (8, 8, 16), "dot subgroup baseline", "the library needs 16x16x16"),
        ("vulkan-dot", (16, 16, 16), "dot", "names another library"),
    ],
)
def test_every_variant_that_a_card_can_run_is_tested(bundle, monkeypatch, device, shape, tested, reason):
    manifest = read_manifest(bundle / "cases" / "q4")
    libraries = [
        replace(manifest.libraries[0], target=profile.name, requires=requirements(profile))
        for profile in reversed(resolve_target("vulkan"))
    ]
    features = frozenset({"bufferDeviceAddress"}.union(*(each.requires.features for each in libraries)))
    card = vulkan_probe.Device(
        "played", (1, 3), False, False, 0, 0, 0, features, (32, 32), 32, (shape,), 1024, 49152
    )
    monkeypatch.setattr(vulkan_probe, "count", lambda: 1)
    monkeypatch.setattr(vulkan_probe, "device", lambda index: card)
    found = library_obstacles(replace(manifest, libraries=tuple(libraries)), device)
    assert [name.removeprefix("vulkan-") for name, why in found.items() if not why] == tested.split()
    assert len(found) == 4 and reason in found["vulkan-matrix"]
