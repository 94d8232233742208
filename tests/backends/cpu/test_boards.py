"""The boards' profiles, GPU libraries for another host, and what a board loads. `on_arm.py` runs them."""

import platform
import re
import subprocess
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from tvm.target import codegen

from tests.artifact.test_devices import INTEGRATED, Driver
from tests.backends.cpu.test_variants import pretend
from tests.backends.cuda.harness import export
from tests.mock_driver import build_driver
from tvm_stack import machine
from tvm_stack.artifact.manifest import Library, Requirements
from tvm_stack.artifact.profiles import CpuProfile, CudaProfile, machine_of, resolve_target
from tvm_stack.backends import native
from tvm_stack.backends.cpu.target import llvm_target
from tvm_stack.backends.cuda.backend import CudaBackend
from tvm_stack.backends.link import find_compiler
from tvm_stack.backends.vulkan import needs as vulkan_needs
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Embed, Matrix
from tvm_stack.runtime import devices
from tvm_stack.runtime.cuda import driver as cuda
from tvm_stack.support import host

# As /proc/cpuinfo has them on the boards.
PI_5 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"
ORIN = f"{PI_5} uscat ilrcpc flagm paca pacg"
# LLVM's names for what its code generator may use unasked, and Linux's.
FLAGS = {
    "aes": "aes",
    "bf16": "bf16",
    "complxnum": "fcma",
    "dotprod": "asimddp",
    "flagm": "flagm",
    "fp16fml": "asimdfhm",
    "fullfp16": "asimdhp",
    "i8mm": "i8mm",
    "lse": "atomics",
    "neon": "asimd",
    "rcpc": "lrcpc",
    "rcpc-immo": "ilrcpc",
    "rdm": "asimdrdm",
    "sha2": "sha2",
    "sha3": "sha3",
    "sve": "sve",
}
OTHER = "x86_64" if platform.machine() == "aarch64" else "aarch64"


@pytest.mark.parametrize(("name", "flags"), [("raspberry-pi-5", PI_5), ("jetson-orin", ORIN)])
def test_llvm_assumes_only_what_loading_checks_and_the_board_has(name, flags):
    profile = resolve_target(name)[-1]
    target = llvm_target(profile)
    assumed = {flag for feature, flag in FLAGS.items() if codegen.target_has_features(feature, target)}
    assert "asimddp" in assumed and assumed <= set(profile.requires) <= set(flags.split())


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_the_orins_gpu_profiles_are_the_usual_ones_for_an_arm_host(monkeypatch, architecture):
    pretend(monkeypatch, architecture)
    *gpus, cpu = resolve_target("jetson-orin")
    assert isinstance(cpu, CpuProfile) and machine_of(cpu) == "aarch64"
    for profile, name in zip(gpus, ["cuda-orin", "vulkan-matrix", "vulkan-dot"], strict=True):
        (usual,) = resolve_target(name)
        assert machine_of(usual) == architecture
        assert profile == replace(
            usual, name=profile.name, description=profile.description, machine="aarch64"
        )


def test_a_gpu_library_for_another_host_has_the_same_device_code(tmp_path):
    (usual,) = resolve_target("cuda-orin")
    files = []
    for profile in (usual, replace(usual, machine=OTHER)):
        backend, folder = CudaBackend(profile), tmp_path / machine_of(profile)
        folder.mkdir()
        files.append(export(backend, {"embed": ("embed", Embed(Matrix(8, 64, FORMATS["f32"])))}, folder))
        assert backend.requirements.machine == machine_of(profile)
    assert len({device_code(file) for file in files}) == 1 and b"\x7fELF" in device_code(files[0])
    facts = readelf("--file-header", "--segments", tmp_path / "aarch64" / "library.so")
    assert "AArch64" in facts and set(re.findall(r"LOAD.* (0x\w+)\n", facts)) == {"0x10000"}  # any page size
    assert "X86-64" in readelf("--file-header", tmp_path / "x86_64" / "library.so")


def readelf(*arguments):
    return subprocess.run(["readelf", "-W", *arguments], capture_output=True, text=True, check=True).stdout


def device_code(library):
    """The serialized modules: the VM's program and the GPU's kernels."""
    address, size = re.search(r": (\w+) +(\w+) .* __tvm_ffi__library_bin", readelf("-s", library)).groups()
    address, size = int(address, 16), int(size, 0)
    loads = re.findall(r"LOAD +(\w+) (\w+)", readelf("--segments", library))
    offset, base = [(int(at, 16), int(start, 16)) for at, start in loads if int(start, 16) <= address][-1]
    return library.read_bytes()[address - base + offset :][:size]


def test_a_host_that_cannot_be_built_for_is_refused(tmp_path):
    path = tmp_path / "mine.toml"
    limits = "subgroup_size = 1\nmax_threads_per_block = 128\nshared_memory_bytes = 16384"
    path.write_text(f'kind = "vulkan"\nmachine = "arm64"\nschedule = "gpu"\n{limits}\n')
    with pytest.raises(BuildError, match=r"is for the machine 'arm64'.*x86_64 or aarch64"):
        resolve_target(str(path))


def test_a_missing_or_wrong_cross_compiler_is_named(monkeypatch, tmp_path):
    variable = f"CXX_{OTHER.upper()}"
    monkeypatch.setenv(variable, find_compiler())
    with pytest.raises(BuildError, match=f"does not compile for {OTHER}. Set {variable}"):
        native.compile_runtime(tmp_path, machine=OTHER)
    monkeypatch.delenv(variable)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match=rf"apt-get install g\+\+-{OTHER.replace('_', '-')}-linux-gnu"):
        native.compile_runtime(tmp_path, machine=OTHER)


@pytest.fixture
def fleet(monkeypatch):
    """As if built on x86-64, for that machine and for the Orin."""

    def needs(profile):
        where = "Linux", machine_of(profile)
        if isinstance(profile, CpuProfile):
            return Requirements("cpu", *where, cpu_flags=profile.requires)
        if isinstance(profile, CudaProfile):
            return Requirements("cuda", *where, cubins=profile.cubins, ptx=profile.ptx, cuda_version=13000)
        return vulkan_needs.requirements(profile)

    with monkeypatch.context() as patch:
        pretend(patch, "x86_64")
        libraries = tuple(
            Library(profile.name, "", needs(profile), 1, 1, 0, (), ())
            for target in ("cpu-portable", "jetson-orin")
            for profile in resolve_target(target)
        )
    return SimpleNamespace(libraries=libraries, files={})


@pytest.fixture
def orin(fleet, monkeypatch, tmp_path):
    """Gives the choice under a driver for that CUDA, and with such Vulkan devices."""

    def choose(version, *vulkan):
        monkeypatch.setenv("MOCK_CHIP", "87")
        monkeypatch.setenv("MOCK_VERSION", str(version))
        monkeypatch.setattr(cuda, "_DRIVER", str(build_driver(tmp_path)))
        monkeypatch.setattr(devices, "driver", {"cuda": cuda, "vulkan": Driver(list(vulkan))}.__getitem__)
        pretend(monkeypatch, "aarch64", ORIN)
        return devices.choose_device(fleet, "auto")

    return choose


@pytest.mark.parametrize("has_vulkan", [True, False])
def test_on_jetpack_6_an_orin_says_why_it_leaves_cuda(orin, has_vulkan):
    features = vulkan_needs.requirements(*resolve_target("vulkan-dot")).features
    choice = orin(12060, *[(INTEGRATED, *features)] * has_vulkan)
    assert choice.library.target == ("jetson-orin-vulkan" if has_vulkan else "cpu-neon-dot")
    assert "jetson-orin-cuda: The NVIDIA driver supports CUDA 12.6" in "\n".join(choice.passed_over)


def test_with_cuda_13_an_orin_takes_it_and_plans_within_the_hosts_memory(orin, monkeypatch):
    monkeypatch.setenv("MOCK_FREE", str(10**8))  # the rest is file caches
    monkeypatch.setattr(host, "free_memory", lambda: 6 * 10**9)
    choice = orin(13020, (INTEGRATED,))
    assert (choice.library.target, choice.passed_over) == ("jetson-orin-cuda", ())
    assert 5 * 10**9 < choice.free_memory() < 6 * 10**9  # the process needs some of it too


def test_another_architectures_gpu_libraries_load_no_driver(fleet, monkeypatch):
    pretend(monkeypatch, "x86_64")
    for module in (devices, machine):
        monkeypatch.setattr(module, "driver", lambda kind: pytest.fail(f"{kind} was asked"))
    monkeypatch.setattr(cuda, "_Driver", lambda: pytest.fail("cuda was asked"))
    choice = devices.choose_device(fleet, "auto")
    assert choice.library.target == "cpu-portable"
    assert [line.partition(": ")[2] for line in choice.passed_over] == [
        "it is for Linux on aarch64, and this is Linux on x86_64"
    ]
    assert not any(map(machine.runs_here, resolve_target("jetson-orin")))
