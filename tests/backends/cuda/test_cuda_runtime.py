import ctypes
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from msgspec.structs import replace
from packaging.requirements import Requirement

from tests.mock_driver import build_driver
from tvm_stack.artifact.manifest import Requirements
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.cuda import driver as cuda

REQUIRES = Requirements("cuda", "Linux", "x86_64", cubins=(80, 90), ptx=80, cuda_version=13020)


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def machine(mock_driver, monkeypatch):
    monkeypatch.setattr(cuda, "_DRIVER", str(mock_driver))
    library = ctypes.CDLL(str(mock_driver))

    def configure(**settings):
        for name, value in {"status": 0, "version": 13020, "count": 2, "chip": 80, **settings}.items():
            ctypes.c_int.in_dll(library, name).value = value
        return library

    return configure


def test_without_a_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "_DRIVER", str(tmp_path / "libcuda.so.1"))
    assert cuda.device_count() == 0
    assert "no NVIDIA driver" in cuda.obstacle(REQUIRES, 0)
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        cuda.free_memory(0)


@pytest.mark.parametrize(("status", "count"), [(0, 2), (100, 0), (803, 0)])
def test_device_count(machine, status, count):
    machine(status=status)
    assert cuda.device_count() == count


@pytest.mark.parametrize("settings", [{}, {"chip": 86, "version": 13000}, {"chip": 120}])
def test_a_covered_chip_has_no_obstacle(machine, settings):
    machine(**settings)
    assert cuda.obstacle(REQUIRES, 1) is None


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"version": 12080}, "supports CUDA 12.8, and the library needs 13.0"),
        ({"chip": 120, "version": 13000}, "supports CUDA 13.0, and the library needs 13.2"),
        ({"chip": 75}, "is sm_75, and the library holds sm_80, sm_90, PTX for sm_80"),
        ({"version": 12080}, "update the driver to release 580 or later"),
        ({"chip": 70}, "is sm_70, and CUDA 13 needs sm_75 or later"),
        ({"chip": 87, "version": 12060}, "supports CUDA 12.6, and the library needs 13.2: move to a JetPack"),
        ({"count": 1}, "no GPU cuda:1, as the NVIDIA driver sees 1"),
        ({"status": 100}, "driver sees 0"),
        ({"status": 803}, "driver/library mismatch"),
    ],
)
def test_obstacles(machine, settings, words):
    machine(**settings)
    assert words in cuda.obstacle(REQUIRES, 1)


def test_a_cubin_does_not_run_on_an_earlier_chip_of_its_generation(machine):
    machine(chip=80)
    assert "is sm_80" in cuda.obstacle(replace(REQUIRES, cubins=(86,), ptx=86), 0)


@pytest.mark.parametrize(("cubin", "chip", "runs"), [(87, 87, True), (86, 87, False), (87, 89, False)])
def test_a_jetson_shares_no_cubin_with_other_chips(machine, cubin, chip, runs):
    machine(chip=chip)
    assert (cuda.obstacle(replace(REQUIRES, cubins=(cubin,), ptx=0), 0) is None) == runs


def test_free_memory_leaves_no_context_current(machine):
    library = machine()
    assert cuda.free_memory(0) == 5 << 32
    assert ctypes.c_int.in_dll(library, "contexts").value == 0


@pytest.mark.parametrize(
    ("text", "release"),
    [
        ("580.65.06\n", "580.65.06"),
        ("NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.82  Sun Jul 27\nGCC version: 12.2.0", "580.82"),
        ("NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  540.4.0  Release Build", "540.4.0"),
        ("", "unknown"),
    ],
)
def test_the_identity_has_the_drivers_release_and_makes_no_context(machine, monkeypatch, text, release):
    retained = ctypes.c_int.in_dll(machine(chip=90, retained=0), "retained")
    monkeypatch.setattr(cuda, "_RELEASE_FILES", (Path("absent"), Path("version")))
    monkeypatch.setattr(cuda.host, "system_file", lambda path: text if path.name == "version" else "")
    assert cuda.identity(1) == f"NVIDIA Mock 80GB, sm_90, driver {release}, CUDA 13.2"
    assert retained.value == 0


def test_the_context_that_measured_the_free_memory_can_be_given_back(machine, monkeypatch):
    retained = ctypes.c_int.in_dll(machine(retained=0, count=2), "retained")
    monkeypatch.setattr(cuda, "_retained", [])
    for index in (0, 1, 0):
        cuda.free_memory(index)
    cuda.release_context(0)
    cuda.release_context(0)
    assert retained.value == 1


def test_without_the_kernels_files_the_release_is_in_the_librarys_name(mock_driver, tmp_path):
    (library := tmp_path / "libcuda.so.581.15.02").write_bytes(mock_driver.read_bytes())
    script = f"cuda._DRIVER, cuda._RELEASE_FILES = {str(library)!r}, (); print(cuda.identity(0))"
    said = subprocess.check_output(
        [sys.executable, "-c", f"from tvm_stack.runtime.cuda import driver as cuda; {script}"]
    )
    assert b"driver 581.15.02," in said


def load_runtime(driver_folder, setup=""):
    script = (
        "import sys; from tvm_stack.runtime.cuda import driver as cuda; assert 'tvm' not in sys.modules;"
        f"sys.modules['torch'] = None; import tvm; {setup} cuda.load_runtime(); cuda.load_runtime();"
        "tvm.get_global_func('ffi.Module.load_from_bytes.cuda');"
        "print(open('/proc/self/maps').read())"
    )
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1", "LD_LIBRARY_PATH": str(driver_folder)}
    return subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )


def test_the_runtime_loads_with_a_driver_and_pips_cudart(mock_driver):
    done = load_runtime(mock_driver.parent)
    assert done.returncode == 0, done.stderr
    mapped = {Path(path) for path in re.findall(r"/.*", done.stdout)}
    assert "libtvm_runtime_cuda.so" in {path.name for path in mapped}
    # A toolkit may be installed too, so see which of NVIDIA's libraries were really taken.
    assert {path for path in mapped if re.match(r"lib(cu|nv)", path.name)} == {
        mock_driver.resolve(),
        cuda.nvidia_file("lib/libcudart.so.13").resolve(),
    }


def test_a_cudart_that_does_not_load_is_reported(mock_driver):
    done = load_runtime(mock_driver.parent, "cuda.nvidia_file = lambda _: '/dev/null';")
    assert "DeviceError: Running on CUDA needs libcudart.so.13" in done.stderr


def test_a_plain_install_gets_the_toolchain_that_is_tested():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    wanted = [Requirement(line) for line in project["dependencies"] if line.startswith("nvidia-")]
    assert len(wanted) == 5 and {str(each.specifier) for each in wanted} == {"==13.0.*"}
    assert all(version(each.name) in each.specifier for each in wanted)
