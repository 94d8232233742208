"""`tvmstack doctor`, on machines made of a mock driver and a few variables."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tests.backends.vulkan import shim, tools
from tests.mock_driver import build_driver
from tests.models import tvmstack
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.artifact.writer import write_manifest
from tvm_stack.backends.link import link


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    driver = build_driver(tmp_path_factory.mktemp("driver"))
    variables = {"TVM_USE_RUNTIME_LIB": "1", "LD_LIBRARY_PATH": str(driver.parent), "VK_DRIVER_FILES": "none"}
    return os.environ | tools.build_variables() | variables


@pytest.fixture(scope="module")
def for_sm86(artifact, tmp_path_factory):
    """The doctor loads none of an artifact's code, so a relabelled CPU library will do."""
    folder = shutil.copytree(artifact, tmp_path_factory.mktemp("gpu") / "artifact")
    manifest = read_manifest(folder)
    (folder / "manifest.json").unlink()  # or the new one would list it
    library = manifest.libraries[0]
    needs = replace(library.requires, device="cuda", cpu_flags=(), cubins=(86,), ptx=86, cuda_version=13000)
    write_manifest(folder, replace(manifest, libraries=(replace(library, target="cuda", requires=needs),)))
    return folder


def doctor(environment, *args, setup="", **variables):
    """The report, with the checks that failed by name."""
    script = (
        f"import atexit, sys\n{setup}\n"
        "atexit.register(lambda: 'torch' in sys.modules and print('torch was imported', file=sys.stderr))\n"
        "from tvm_stack.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "doctor", "--json", *args]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=False)
    assert not done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (report["artifact_runs"] == [])
    return report | {
        "failed": {check["name"]: check["detail"] for check in report["checks"] if not check["ok"]}
    }


def test_a_sound_machine(machine, for_sm86):
    report = doctor(machine, for_sm86, MOCK_CHIP="86", MOCK_COUNT="2")
    assert report["builds"] == ["cpu", "cuda", "rocm", "vulkan"] and report["runs"] == ["cpu", "cuda"]
    assert set(report["failed"]) == {"rocm:0", "vulkan:0"}
    assert report["artifact_runs"] == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("variables", "words", "gpu_works"),
    [
        ({"MOCK_VERSION": "12080"}, "supports CUDA 12.8, and the library needs 13.0: update", False),
        ({"MOCK_VERSION": "12060", "MOCK_CHIP": "87"}, "move to a JetPack", False),
        ({"MOCK_STATUS": "100"}, "driver sees 0", False),
        ({"MOCK_STATUS": "803"}, "driver/library mismatch", False),
        ({"MOCK_CHIP": "75"}, "is sm_75, and the library holds sm_86", True),
        ({"MOCK_FREE": "1000"}, "The model needs", True),
    ],
)
def test_the_reason_is_the_one_that_loading_gives(machine, for_sm86, variables, words, gpu_works):
    environment = machine | {"MOCK_CHIP": "86"} | variables
    report = doctor(environment, for_sm86)
    reason = report["failed"]["artifact on cuda:0"]
    assert words in reason and report["artifact_runs"] == [] and ("cuda" in report["runs"]) == gpu_works
    assert reason.rstrip(".") in tvmstack("bench", for_sm86, env=environment).stderr


def test_no_driver_and_no_compiler(machine, artifact):
    setup = "from tvm_stack.runtime.cuda import driver as cuda; cuda._DRIVER = 'libabsent.so'"
    report = doctor(machine, artifact, setup=setup, CXX="absent++")
    assert "no NVIDIA driver" in report["failed"]["NVIDIA driver"]
    assert "absent++ is not on PATH" in report["failed"]["C++ compiler"]
    assert (report["builds"], report["runs"]) == ([], ["cpu"]) and "cpu-portable" in report["artifact_runs"]


def test_a_driver_and_a_compiler_that_are_broken(machine, tmp_path):
    (tmp_path / "empty.cc").touch()
    link(str(tmp_path / "libcuda.so.1"), [str(tmp_path / "empty.cc")])
    failed = doctor(machine, LD_LIBRARY_PATH=str(tmp_path), CXX="false")["failed"]
    assert "has no cuDriverGetVersion" in failed["NVIDIA driver"] and "Linking" in failed["C++ compiler"]


def test_missing_nvidia_packages(machine):
    # For cudart, a path that is not there: with none, an installed toolkit's would load.
    setup = (
        "from tvm_stack.runtime.cuda import driver as cuda\n"
        "cuda.nvidia_file = lambda name: '/absent/libcudart.so.13' if 'cudart' in name else None"
    )
    report = doctor(machine, setup=setup)
    assert (report["builds"], report["runs"]) == (["cpu", "rocm", "vulkan"], ["cpu"])
    assert "pip install 'nvidia-cuda-nvrtc" in report["failed"]["CUDA compiler"]
    assert all(
        "pip install 'nvidia-cuda-runtime" in report["failed"][name] for name in ("CUDA runtime", "cuda:0")
    )


def test_a_broken_tvm(machine):
    report = doctor(machine, setup="sys.modules['tvm'] = None")
    assert report["builds"] == report["runs"] == [] and "Reinstall" in report["failed"]["TVM"]


def test_the_text_and_a_missing_artifact(machine, tmp_path):
    done = tvmstack("doctor", tmp_path / "nothing", env=machine)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 1 and not done.stderr and "no artifact folder" in done.stdout
    assert (
        "cuda:0 ok NVIDIA sm_80, 21.47 GB free; takes cuda-tensor" in lines
        and lines[-1] == "artifact runs on nothing"
    )


def test_each_vulkan_device_gets_its_variant_or_its_reason():
    devices = {"type": "discrete", "name": "Big"}, {"subgroupShuffle": 0}, {"storageBuffer8BitAccess": 0}
    report = doctor(shim.environment(*devices, validate=False), TVM_USE_RUNTIME_LIB="1")
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert details["vulkan:0"].startswith("Big") and details["vulkan:0"].endswith("takes vulkan-dot")
    assert details["vulkan:1"].endswith("takes vulkan-baseline, but in software")
    assert "lacks storageBuffer8BitAccess" in report["failed"]["vulkan:2"] and "vulkan" in report["runs"]


@pytest.mark.parametrize(
    ("kind", "has_tools", "targets"),
    [("discrete", True, "cpu vulkan"), ("discrete", False, "cpu"), ("software", True, "cpu")],
)
def test_a_build_with_no_target_takes_a_real_vulkan_device(kind, has_tools, targets):
    environment = shim.environment({"type": kind}, validate=False) | ({} if has_tools else {"PATH": ""})
    script = "from tvm_stack.machine import default_targets; print(*default_targets())"
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == targets and ("needs glslang" in done.stderr) != has_tools
