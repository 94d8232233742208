"""A CPU profile, or the host of a GPU profile, as a target of LLVM."""

import platform

import tvm
from tvm.target import codegen

from tvm_stack.artifact.profiles import CpuProfile, machine_of
from tvm_stack.backends.link import is_foreign
from tvm_stack.errors import BuildError

# What each kind of integer dot product needs: the machine, the vector bits, and LLVM's features.
_DOT_NEEDS = {
    "avx2": ("x86_64", 256, ["avx2"]),
    "avxvnni": ("x86_64", 256, ["avxvnni"]),
    "avx512vnni": ("x86_64", 512, ["avx512vnni"]),
    "neon-dot": ("aarch64", 128, ["dotprod"]),
    "neon-i8mm": ("aarch64", 128, ["dotprod", "i8mm"]),
}


def baseline(machine: str) -> dict[str, str]:
    """The fields of a target that every processor of that architecture runs."""
    fields = {"kind": "llvm", "mcpu": "x86-64" if (machine or platform.machine()) == "x86_64" else "generic"}
    return {**fields, "mtriple": f"{machine}-unknown-linux-gnu"} if is_foreign(machine) else fields


def llvm_target(profile: CpuProfile) -> tvm.target.Target:
    machine = machine_of(profile)
    fields = baseline(machine)
    processor = profile.llvm_cpu or fields["mcpu"]
    if not codegen.llvm_is_valid_cpu(processor, fields.get("mtriple") or codegen.llvm_get_system_triple()):
        raise BuildError(
            f"The profile {profile.name} has llvm_cpu = {processor!r}, which LLVM does not know for "
            f"{machine}. Use a name that clang takes for -mcpu or -march, or leave the key out."
        )
    target = tvm.target.Target({**fields, "mcpu": processor, "mattr": list(profile.llvm_features)})
    _check_dot(profile, target)
    return target


def _check_dot(profile: CpuProfile, target: tvm.target.Target) -> None:
    """LLVM ends the process when it meets an instruction that its target lacks."""
    if profile.int8_dot not in _DOT_NEEDS:
        return
    machine, bits, features = _DOT_NEEDS[profile.int8_dot]
    start = f'The profile {profile.name} has int8_dot = "{profile.int8_dot}", which needs'
    if (machine_of(profile), profile.vector_bits) != (machine, bits):
        raise BuildError(
            f'{start} machine = "{machine}" and vector_bits = {bits}. It has {machine_of(profile)} and '
            f"{profile.vector_bits}: change those, or choose another int8_dot."
        )
    if missing := [name for name in features if not codegen.target_has_features(name, target)]:
        names = " and ".join(f'"+{name}"' for name in missing)
        raise BuildError(f"{start} more than its llvm_cpu gives. Add {names} to its llvm_features.")
