"""Which CPU variants a target stands for, building them for another machine, and which one loads."""

import importlib.util
import platform
import subprocess

import pytest
import torch
from msgspec.structs import replace

import tvm_stack
from tvm_stack import machine
from tvm_stack.artifact.profiles import machine_of, resolve_target
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.backends.cpu.backend import CpuBackend
from tvm_stack.errors import BuildError, DeviceError
from tvm_stack.runtime.devices import choose_device
from tvm_stack.support import host

V3 = "abm avx2 bmi1 bmi2 f16c fma movbe"
V4 = f"{V3} avx512f avx512bw avx512cd avx512dq avx512vl"
A76 = "asimd asimddp asimdhp asimdrdm atomics fphp lrcpc"
OTHER, OTHER_TARGET, ELF_NAME = (
    ("x86_64", "cpu-avx2", "X86-64")
    if platform.machine() == "aarch64"
    else ("aarch64", "cpu-neon-dot", "AArch64")
)


def names(target):
    return [profile.name for profile in resolve_target(str(target))]


def pretend(monkeypatch, architecture, flags=""):
    monkeypatch.setattr(platform, "machine", lambda: architecture)
    monkeypatch.setattr(host, "cpu_flags", lambda: frozenset(flags.split()))


@pytest.fixture(scope="module")
def cross_built(tmp_path_factory):
    module, output = torch.nn.Linear(40, 9).eval(), tmp_path_factory.mktemp("foreign") / "artifact"
    return tvm_stack.build(module, OTHER_TARGET, quant="q8", example_inputs=torch.ones(2, 40), output=output)


def test_cpu_is_the_build_machines_architecture(monkeypatch):
    arm = ["cpu-neon-i8mm", "cpu-neon-dot"]
    for architecture, variants in [
        ("x86_64", ["cpu-avx512vnni", "cpu-avxvnni", "cpu-avx2"]),
        ("aarch64", arm),
        ("riscv64", []),
    ]:
        pretend(monkeypatch, architecture)
        assert names("cpu") == [*variants, "cpu-portable"]
        assert names("cpu-arm64") == [*arm, "cpu-neon"]
        assert resolve_target("cpu-portable")[0].converts_f16 == (architecture == "aarch64")


def test_on_arm_the_portable_variant_is_the_one_that_qemu_tests(monkeypatch):
    pretend(monkeypatch, "aarch64")
    (portable,), (neon,) = resolve_target("cpu-portable"), resolve_target("cpu-neon")
    assert portable == replace(neon, name=portable.name, description=portable.description, machine="")


def test_a_library_for_another_architecture(cross_built):
    (library,) = open_artifact(cross_built).libraries
    command = ["readelf", "--file-header", "--dynamic", cross_built / library.file]
    facts = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert library.requires.machine == OTHER and ELF_NAME in facts and "[libm.so.6]" in facts
    assert not machine.runs_here(*resolve_target(OTHER_TARGET))
    with pytest.raises(DeviceError, match=f"it is for Linux on {OTHER}, and this is Linux on"):
        tvm_stack.load(cross_built)


def test_the_avxvnni_library_has_nothing_of_avx512(artifact):
    """Every AVX-512 instruction starts with the byte 0x62, which 64-bit code has no other use for."""
    for library in open_artifact(artifact).libraries:
        if "vnni" in library.target:
            command = ["objdump", "--disassemble", "--wide", artifact / library.file]
            code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            assert "vpdpbusd" in code and (":\t62 " in code) == (library.target == "cpu-avx512vnni")


def test_a_build_for_another_architecture_needs_lld(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match=rf"A build for {OTHER} needs the linker LLD.*pip install"):
        CpuBackend(*resolve_target(OTHER_TARGET))


@pytest.mark.parametrize(
    ("architecture", "flags", "best", "better"),
    [
        ("x86_64", f"{V4} avx512_vnni avx_vnni", "cpu-avx512vnni", 0),  # Sapphire Rapids
        ("x86_64", f"{V4} avx512_vnni", "cpu-avx512vnni", 0),  # Zen 4
        ("x86_64", f"{V3} avx_vnni", "cpu-avxvnni", 1),  # Alder Lake
        ("x86_64", V4, "cpu-avx2", 2),  # Skylake-SP
        ("x86_64", "sse2", "cpu-portable", 3),
        ("aarch64", f"{A76} i8mm", "cpu-neon-i8mm", 0),
        ("aarch64", A76, "cpu-neon-dot", 1),
        ("aarch64", "asimd", "cpu-neon", 2),
    ],
)
def test_loading_takes_the_best_variant(cross_built, monkeypatch, architecture, flags, best, better):
    manifest = open_artifact(cross_built)
    library = manifest.libraries[0]
    pretend(monkeypatch, "x86_64")
    libraries = [
        replace(library, target=p.name, requires=replace(library.requires, **needs))
        for p in reversed([*resolve_target("cpu"), *resolve_target("cpu-arm64")])
        for needs in [{"machine": machine_of(p), "cpu_flags": p.requires}]
    ]
    pretend(monkeypatch, architecture, flags)
    choice = choose_device(replace(manifest, libraries=tuple(libraries)), "cpu")
    assert choice.library.target == best
    assert len(choice.passed_over) == better  # the other architecture's libraries are no news
    assert machine.best_cpu_profile().name == ("cpu-portable" if best == "cpu-neon" else best)


def test_on_arm_the_auxiliary_vector_overrules_cpuinfo(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(host, "system_file", lambda _: "flags\t: avx2\nFeatures\t: fp asimd sve mops\n")
    monkeypatch.setattr(host, "_auxiliary_value", {16: 1 << 20 | 0b11, 26: 1 << 13}.get)
    assert host.cpu_flags.__wrapped__() == {"fp", "asimd", "asimddp", "i8mm", "mops"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('machine = "arm64"', "is for the machine 'arm64'.*x86_64 or aarch64"),
        ('machine = "aarch64"\nllvm_cpu = "znver3"', "'znver3', which LLVM does not know for aarch64"),
        ('machine = "aarch64"\nint8_dot = "neon-i8mm"\nllvm_cpu = "cortex-a76"', r'Add "\+i8mm" to'),
        ('machine = "x86_64"\nint8_dot = "neon-dot"', 'needs machine = "aarch64"'),
        ('machine = "x86_64"\nint8_dot = "avxvnni"', "vector_bits = 256. It has x86_64 and 128"),
    ],
)
def test_a_profile_that_llvm_could_not_compile_is_refused(tmp_path, keys, words):
    path = tmp_path / "mine.toml"
    path.write_text(f'kind = "cpu"\nvector_bits = 128\nschedule = "cpu-portable"\n{keys}\n')
    with pytest.raises(BuildError, match=words):
        CpuBackend(*resolve_target(str(path)))
