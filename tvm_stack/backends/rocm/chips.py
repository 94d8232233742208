"""What an AMD chip has, from the features that LLVM lists for it."""

import functools
import re
from dataclasses import dataclass

import tvm

from tvm_stack.artifact.profiles import RocmProfile
from tvm_stack.errors import BuildError

TRIPLE = "amdgcn-amd-amdhsa"
LDS_BYTES = 64 * 1024  # the most that a workgroup may take
_MOST_THREADS = 1024
_SUPPORTED = re.compile(r"gfx(90a|942|950|103.|11[05].|120.)")  # CDNA 2 to 4, and RDNA 2 to 4


@dataclass(frozen=True)
class Chip:
    name: str
    features: frozenset[str]

    @property
    def is_cdna(self) -> bool:
        return "mai-insts" in self.features

    @property
    def wave(self) -> int:
        return 64 if self.is_cdna else 32

    @property
    def matrix_unit(self) -> str:
        units = {"mai-insts": "mfma", "gfx12-insts": "wmma12", "gfx11-insts": "wmma11"}
        return next((unit for feature, unit in units.items() if feature in self.features), "none")

    @property
    def variants(self) -> dict[str, str]:
        """The suffixes of its functions in intrinsics.ll."""
        return {
            "barrier": {"wmma11": "gfx11", "wmma12": "gfx12"}.get(self.matrix_unit, "gfx9"),
            "dot4": "mixed" if "dot8-insts" in self.features else "signed",
            "mask_and_flip": "cdna" if self.is_cdna else "rdna",
            "multiply_fragments_f16": self.matrix_unit,
            "multiply_fragments_bf16": self.matrix_unit,
            "multiply_fragments_s8": "cdna3" if "gfx940-insts" in self.features else self.matrix_unit,
        }

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> float:
        """Resident waves over the most, on the four SIMDs of a CDNA compute unit or an RDNA WGP."""
        if self.is_cdna:
            most, file, unit = 8, 512, 8
            lds = 160 * 1024 if "gfx950-insts" in self.features else LDS_BYTES
        else:
            file, unit = (1536, 24) if "allocate1_5xvgprs" in self.features else (1024, 16)
            most, lds = 16, 2 * LDS_BYTES
        waves = -(-threads // self.wave)
        bounds = [4 * min(most, file // (-(-max(registers, 1) // unit) * unit)) // waves]
        if waves > 1:  # each such workgroup takes one of the barriers
            bounds.append(16 if self.is_cdna else 32)
        if shared_bytes:
            bounds.append(lds // (-(-shared_bytes // 512) * 512))
        return min(bounds) * waves / (4 * most)


def llvm_target(chip: str, **options: int) -> tvm.target.Target:
    return tvm.target.Target({"kind": "llvm", "mtriple": TRIPLE, "mcpu": chip, **options})


@functools.cache
def chip_named(name: str) -> Chip:
    return Chip(name, frozenset(map(str, tvm.target.codegen.llvm_get_cpu_features(llvm_target(name)))))


def chip_of(profile: RocmProfile) -> Chip:
    """Finds the profile's chip, and checks the profile against it."""
    listed = tvm.target.codegen.llvm_get_cpu_archlist(llvm_target("gfx90a"))
    known = [str(name) for name in listed if _SUPPORTED.fullmatch(name)]
    if profile.chip not in known:
        raise BuildError(
            f"The profile {profile.name} asks for {profile.chip}, which tvmstack cannot compile for. "
            f"Choose `chip` from {', '.join(known)}, or use `--target vulkan`."
        )
    chip = chip_named(profile.chip)
    rules = {
        "subgroup_size": (profile.subgroup_size == chip.wave, chip.wave),
        "matrix_unit": (profile.matrix_unit in ("none", chip.matrix_unit), f'"{chip.matrix_unit}"'),
        "shared_memory_bytes": (profile.shared_memory_bytes <= LDS_BYTES, LDS_BYTES),
        "max_threads_per_block": (chip.wave <= profile.max_threads_per_block <= _MOST_THREADS, _MOST_THREADS),
    }
    for key, (right, value) in rules.items():
        if not right:
            raise BuildError(
                f"The profile {profile.name} has a `{key}` of {getattr(profile, key)}, "
                f"and {chip.name}'s is {value}. Set it to that."
            )
    return chip
