"""What each ROCm kernel uses, read from the assembly and its metadata."""

import re

from tvm_stack.artifact.manifest import KernelUsage
from tvm_stack.backends.rocm.chips import Chip

_REGISTER_BYTES = 4


def kernel_bodies(assembly: str) -> dict[str, str]:
    """Each kernel's instructions and labels."""
    functions = re.split(r"^\s*\.type\s+(\S+),@function\n", assembly, flags=re.M)[1:]
    bodies = (text.partition(".amdhsa_kernel")[0] for text in functions[1::2])
    return dict(zip(functions[::2], bodies, strict=True))


def kernel_usage(chip: Chip, assembly: str) -> list[KernelUsage]:
    bodies, kernels = kernel_bodies(assembly), []
    listing = assembly.partition("amdhsa.kernels:")[2].partition("\namdhsa.")[0]
    for entry in re.split(r"^  - ", listing, flags=re.M)[1:]:
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", "    " + entry, re.M))
        threads, registers = int(fields["max_flat_workgroup_size"]), int(fields["vgpr_count"])
        shared = int(fields["group_segment_fixed_size"])
        kernels.append(
            KernelUsage(
                name=fields["name"],
                chip=chip.name,
                threads=threads,
                registers=registers,
                shared_bytes=shared,
                local_bytes=int(fields["private_segment_fixed_size"]),
                spill_bytes=int(fields["vgpr_spill_count"]) * _REGISTER_BYTES,
                tensor_cores=bool(re.search(r"\bv_(mfma|wmma)_", bodies[fields["name"]])),
                occupancy=round(chip.occupancy(threads, registers, shared), 4),
            )
        )
    return kernels
