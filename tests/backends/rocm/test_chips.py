"""Every AMD chip that the compiler takes has a target, whether or not it has a profile file."""

import json

import pytest
import tvm
from click.testing import CliRunner
from msgspec.structs import replace

from tests.backends.cuda import harness
from tests.backends.rocm.builds import PROFILES, gated_linear
from tests.conformance.specs import attention_op
from tvm_stack import doctor, machine
from tvm_stack.artifact.profiles import derived_profiles, resolve_target, shipped_profiles
from tvm_stack.backends.rocm.backend import RocmBackend
from tvm_stack.backends.rocm.chips import _SUPPORTED, chip_named, llvm_target
from tvm_stack.cli.targets import targets
from tvm_stack.errors import BuildError
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.rocm import driver as rocm

DERIVED = {profile.chip: profile for profile in derived_profiles()}


def test_the_targets_are_the_chips_that_the_compiler_takes():
    listed = map(str, tvm.target.codegen.llvm_get_cpu_archlist(llvm_target("gfx90a")))
    taken = sorted(f"rocm-{chip}" for chip in listed if _SUPPORTED.fullmatch(chip))
    assert [profile.name for profile in shipped_profiles() if profile.name.startswith("rocm-")] == taken


@pytest.mark.parametrize("chip", DERIVED)
def test_each_chip_compiles_a_matmul_and_attention(chip, tmp_path):
    (profile,) = resolve_target(f"rocm-{chip}")
    assert profile.matrix_unit == chip_named(chip).matrix_unit
    like = next(name for name, shipped in PROFILES.items() if shipped.matrix_unit == profile.matrix_unit)
    specs = {
        "linear": ("linear", gated_linear(like, "q4")),
        "attention": ("attention", attention_op(8, 2, 64)),
    }
    harness.export(RocmBackend(profile), specs, tmp_path)
    assembly = (tmp_path / "kernels.s").read_text()
    instruction = {"none": "v_dot4", "mfma": "v_mfma"}.get(profile.matrix_unit, "v_wmma")
    assert f"amdhsa--{chip}" in assembly and instruction in assembly
    assert (tmp_path / "kernels.hsaco").read_bytes().startswith(b"\x7fELF")


def test_a_family_may_name_one_and_an_unknown_chip_lists_them(tmp_path):
    (family := tmp_path / "mine.toml").write_text('kind = "family"\nmembers = ["rocm-gfx1151"]\n')
    (found,) = resolve_target(str(family))
    own = {"name": "rocm-gfx1151", "chip": "gfx1151", "description": found.description}
    assert found == replace(PROFILES["gfx1100"], **own)
    with pytest.raises(BuildError, match=r"no target named 'rocm-gfx803'.*rocm-gfx1151"):
        resolve_target("rocm-gfx803")


@pytest.mark.parametrize("chip", ["gfx1151", "gfx950", "gfx1100"])
def test_the_chip_that_is_detected_gets_its_target(monkeypatch, chip):
    for name, answer in {
        "device_count": lambda: 1,
        "card": lambda index: Card("Radeon"),
        "free_memory": lambda index: 10**9,
        "obstacle": lambda requires, index: None if requires.chip == chip else "It is another chip.",
    }.items():
        monkeypatch.setattr(rocm, name, answer)
    target = f"rocm-{chip}"
    assert [name for name in machine.default_targets() if name not in ("cpu", "cuda")] == [target]
    assert machine.device_targets("rocm:0") == [target]
    assert doctor._gpu("rocm", 0).endswith(f"takes {target}")
    rows = json.loads(CliRunner().invoke(targets, ["--json"], catch_exceptions=False).stdout)
    assert [row["name"] for row in rows if row["runs_here"] and row["name"].startswith("rocm-")] == [target]
