"""What a machine that cannot run a ROCm library is told. Each case has its own process and mock HIP."""

import json
import os
import subprocess
import sys

import pytest

from tvm_stack.backends.link import link
from tvm_stack.runtime.rocm.api import SIGNATURES

_ANSWERS = """
#include <cstdlib>
#include <cstring>
static int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
extern "C" {
const char* hipGetErrorString(int) { return "initialization error"; }
int hipGetDeviceCount(int* count) { *count = setting("MOCK_COUNT", 1); return setting("MOCK_STATUS", 0); }
int hipRuntimeGetVersion(int* version) { *version = 60342134; return 0; }
int hipDeviceGetPCIBusId(char* out, int, int) { strcpy(out, "0000:C5:00.0"); return 0; }
int hipMemGetInfo(size_t* free, size_t* total) { *free = 5l << 32, *total = 6l << 32; return 0; }
int hipGetDevicePropertiesR0600(char* out, int) {
  strcpy(out, "Radeon"), strcpy(out + 1160, getenv("MOCK_CHIP") ? getenv("MOCK_CHIP") : "gfx1100");
  *(size_t*)(out + 296) = 65536, *(int*)(out + 320) = 1024, *(int*)(out + 396) = setting("MOCK_APU", 0);
  *(size_t*)(out + 288) = 6l << 32, *(int*)(out + 388) = setting("MOCK_PROCESSORS", 20);
  return 0;
}
}
"""
# The machine's own ROCm, if it has one, stays out of sight.
_PROBE = """
import ctypes, json, sys
from pathlib import Path
from tvm_stack.artifact.manifest import Requirements
from tvm_stack.runtime.rocm import carve_out, driver as rocm, api as rocm_api
from tvm_stack.support import host

folder, index, needs = Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
rocm.KERNEL_DEVICE, rocm_api.SYSTEM_FOLDER, rocm_api._NAME = folder / "kfd", folder / "opt", "libmockhip.so"
rocm.os.access = lambda path, mode: Path(path).exists() and Path(path).stat().st_mode >> 6 & mode == mode
for path in folder.glob("torch/*.so"):
    ctypes.CDLL(path)
sys.path.append(str(folder / "site"))
carve_out._PCI_DEVICES, host.free_memory = folder, lambda: 1000
host.total_memory = lambda: int(rocm.os.environ.get("HOST_GIB", 64)) << 30
rocm._RELEASE_FILE = folder / "version"
card = lambda: vars(rocm.card(index)) | {"identity": rocm.identity(index)}
reason = rocm.obstacle(Requirements("rocm", "", "", **needs), index)
found = [] if reason else [card(), rocm.free_memory(index), rocm_api.open_hip().file]
print(json.dumps([reason, rocm.device_count(), *found]))
"""


@pytest.fixture(scope="module")
def mocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hip")
    rest = "".join(
        f'extern "C" int {name}() {{ return 0; }}\n' for name in SIGNATURES if name not in _ANSWERS
    )
    for name, source in {"new": _ANSWERS + rest, "old": (_ANSWERS + rest).replace("R0600", "")}.items():
        (folder / "hip.cc").write_text(source)
        link(str(folder / name), [str(folder / "hip.cc")])
    (folder / "broken").write_text("not a library")
    return folder


@pytest.fixture
def probe(mocks, tmp_path):
    def ask(files=("opt/lib/libmockhip.so.7",), mock="new", kfd=0o600, index=0, needs=None, **variables):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).symlink_to(mocks / mock)
        if kfd is not None:
            (tmp_path / "kfd").touch(kfd)
        clean = {
            key: value for key, value in os.environ.items() if not key.endswith(("_DEVICES", "_VERSION"))
        }
        paths = {"ROCM_PATH": str(tmp_path / "chosen"), "LD_LIBRARY_PATH": str(tmp_path / "system")}
        command = [
            sys.executable,
            "-c",
            _PROBE,
            tmp_path,
            str(index),
            json.dumps(needs or {"chip": "gfx1100"}),
        ]
        return json.loads(subprocess.check_output(command, env=clean | paths | variables))

    return ask


PLACES = [
    "chosen/lib/libmockhip.so.6",
    "system/libmockhip.so.7",
    "opt/lib/libmockhip.so.6",
    "site/_rocm_sdk_core/lib/libmockhip.so.7",
]


@pytest.mark.parametrize("first", range(len(PLACES)))
def test_hip_is_found_in_order(probe, tmp_path, first):
    *found, file = probe(PLACES[first:])
    assert file == ("libmockhip.so.7" if first == 1 else str(tmp_path / PLACES[first]))
    assert found[:2] == [None, 1] and found[2]["name"] == "Radeon (gfx1100)" and found[3] == 5 << 32
    assert not found[2]["integrated"]


def test_the_hip_that_torch_has_loaded_comes_first_though_its_name_has_no_number(probe, mocks, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "libmockhip.so").write_bytes((mocks / "new").read_bytes())
    assert probe(LD_LIBRARY_PATH=str(tmp_path / "torch"))[-1] == "libmockhip.so"


def test_features_after_the_chips_name_do_not_count(probe):
    reason, _, card, *_ = probe(needs={"chip": "gfx942"}, MOCK_CHIP="gfx942:sramecc+:xnack-", MOCK_APU="1")
    assert reason is None and card["name"] == "Radeon (gfx942)" and card["integrated"]


def test_the_identity_has_the_exact_runtime_and_kernel_driver(probe, tmp_path):
    start = "Radeon (gfx1100), HIP 6.3.42134, amdgpu"
    assert probe()[2]["identity"] == f"{start} of Linux {os.uname().release}"
    (tmp_path / "version").write_text("6.10.5\n")
    assert probe(files=())[2]["identity"] == f"{start} 6.10.5"


@pytest.mark.parametrize(
    ("carve_out", "host", "own"), [(24, 64, True), (1, 64, False), (None, 8, True), (None, 64, False)]
)
def test_an_apu_has_its_carve_out_or_else_what_the_host_has_free(probe, tmp_path, carve_out, host, own):
    """In GiB. HIP reports 24, and 20 of them free."""
    if carve_out:
        (tmp_path / "0000:c5:00.0").mkdir()
        (tmp_path / "0000:c5:00.0" / "mem_info_vram_total").write_text(f"{carve_out << 30}\n")
    _, _, card, free, _ = probe(MOCK_APU="1", HOST_GIB=str(host))
    assert (card["carve_out"], free) == ((24 << 30, 20 << 30) if own else (0, 1000))
    assert card["address"] == "0000:c5:00.0" and not card["small"]


def test_a_desktop_processors_own_gpu_is_small(probe):
    assert probe(MOCK_APU="1", MOCK_PROCESSORS="1")[2]["small"]


def test_an_overridden_chip_runs_and_says_so(probe):
    reason, _, card, *_ = probe(HSA_OVERRIDE_GFX_VERSION="11.0.0")
    assert reason is None and "gfx1100 under HSA_OVERRIDE_GFX_VERSION=11.0.0" in card["name"]


NONE = {"MOCK_STATUS": "100", "MOCK_COUNT": "0"}
OBSTACLES = {
    "no runtime": ({"files": []}, 0, ["There is no HIP runtime", "ROCm 6 or 7", "ROCM_PATH"]),
    "ROCm 5": ({"files": ["opt/lib/libmockhip.so.5"], "mock": "old"}, 0, ["that of ROCm 5", "ROCm 6 or 7"]),
    "a missing call": ({"mock": "old"}, 0, ["has no hipGetDevicePropertiesR0600", "older than ROCm 6"]),
    "a broken runtime": ({"mock": "broken"}, 0, ["libmockhip.so.7 does not load", "too short"]),
    "no kernel driver": ({"kfd": None, **NONE}, 0, ["kfd is missing", "amdgpu", "--device /dev/kfd"]),
    "no permission": ({"kfd": 0o400, **NONE}, 0, ["may not open", "usermod -aG render,video"]),
    "no device": (NONE, 0, ["no GPU rocm:0, as HIP sees 0", "rocminfo"]),
    "a hidden device": ({"HIP_VISIBLE_DEVICES": "7", **NONE}, 0, ["check HIP_VISIBLE_DEVICES=7"]),
    "a failure": ({"MOCK_STATUS": "3"}, 0, ["hipGetDeviceCount (initialization error)"]),
    "an index too large": ({"index": 2, "MOCK_COUNT": "2"}, 2, ["no GPU rocm:2, as HIP sees 2"]),
    "another chip": ({"MOCK_CHIP": "gfx1030:xnack-"}, 1, ["is gfx1030, and the library is for gfx1100"]),
    "an override": (
        {"MOCK_CHIP": "gfx1030", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"},
        1,
        ["gfx1030 under HSA_OVERRIDE_GFX_VERSION=10.3.0", "for gfx1100", "unset HSA_OVERRIDE_GFX_VERSION"],
    ),
    "shared memory": (
        {"needs": {"chip": "gfx1100", "shared_bytes": 70000}},
        1,
        ["65536 bytes", "needs 70000"],
    ),
}


@pytest.mark.parametrize("case", OBSTACLES)
def test_an_obstacle_says_what_was_found_and_what_to_do(probe, case):
    machine, devices, words = OBSTACLES[case]
    reason, count = probe(**machine)
    assert count == devices and [each for each in words if each not in reason] == []
